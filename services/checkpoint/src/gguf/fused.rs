//! Tensors in which the converter has put several projections end to end.

use tandem_kernels::DeltaHeads;

use crate::ModelSpec;
use crate::config::Flaw;
use crate::files::{Entries, Entry};

/// Gives each projection of a hybrid's mixers a tensor of its own.
pub fn separate(entries: &mut Entries, spec: &ModelSpec, delta: DeltaHeads) -> Result<(), Flaw> {
    let heads = spec.heads();
    let keys = heads.kv * heads.dim;
    let qkvz = [("in_proj_qkv", delta.channels()), ("in_proj_z", delta.value_width())];
    let ba = [("in_proj_b", delta.value), ("in_proj_a", delta.value)];
    let qkv = [("q_proj", 2 * heads.query * heads.dim), ("k_proj", keys), ("v_proj", keys)];
    for index in 0..spec.layers.len() + spec.mtp_layers.unwrap_or(0) {
        let layer = format!("model.layers.{index}");
        let mut split = |fused: &str, mixer: &str, parts: &[(&str, usize)]| {
            split(entries, &format!("{layer}.{fused}.weight"), &format!("{layer}.{mixer}"), parts)
        };
        if spec.layers.get(index).is_some_and(|layer| layer.delta_heads().is_some()) {
            split("attn_qkv_gate", "linear_attn", &qkvz)?;
            split("ssm_beta_alpha", "linear_attn", &ba)?;
        } else {
            // GGUF has one name for this projection in both kinds of layer.
            split("linear_attn.in_proj_qkv", "self_attn", &qkv)?;
        }
    }
    Ok(())
}

/// Replaces the tensor `fused`, if there is one, with modules under `parent` that have so many of its rows each.
fn split(
    entries: &mut Entries,
    fused: &str,
    parent: &str,
    parts: &[(&str, usize)],
) -> Result<(), Flaw> {
    let Some(whole) = entries.remove(fused) else { return Ok(()) };
    let rows = parts.iter().map(|(_, rows)| rows).sum::<usize>();
    if whole.shape.len() != 2 || whole.shape[0] != rows {
        let what = format!("{fused} is {:?}, but its config gives it {rows} rows", whole.shape);
        return Err(Flaw::Inconsistent(what));
    }
    let row_bytes = whole.bytes.len() / rows;
    let mut start = whole.bytes.start;
    for &(module, rows) in parts {
        let name = format!("{parent}.{module}.weight");
        let bytes = start..start + rows * row_bytes;
        start = bytes.end;
        let part = Entry { bytes, shape: vec![rows, whole.shape[1]], ..whole.clone() };
        if entries.insert(name.clone(), part).is_some() {
            return Err(Flaw::Inconsistent(format!("it has {name} both alone and in {fused}")));
        }
    }
    Ok(())
}
