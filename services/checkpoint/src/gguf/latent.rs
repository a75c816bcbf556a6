//! Latent attention's `kv_b_proj`, which newer files store as two tensors.
//!
//! `attn_k_b` has each head's rows for its key, transposed. `attn_v_b` has each head's rows for its value.

use std::ops::Range;

use tandem_kernels::cpu::Cpu;
use tandem_kernels::{Dtype, Format, LatentHeads};

use super::blocks::Blocks;
use crate::ModelError;
use crate::config::Flaw;
use crate::files::{Bytes, Entries, Entry};

/// Replaces each such pair with the tensor that it was made from.
pub fn join_halves(entries: &mut Entries, heads: LatentHeads) -> Result<(), Flaw> {
    let LatentHeads { query, kv_lora_rank, nope_dim, value_dim, .. } = heads;
    let modules = entries.keys().filter_map(|name| name.strip_suffix("attn_k_b.weight"));
    let mut layers = Vec::from_iter(modules.map(String::from));
    // The same fault is then named on every run.
    layers.sort_unstable();
    for layer in layers {
        let whole_name = format!("{layer}self_attn.kv_b_proj.weight");
        let mut take = |module: &str, shape: [usize; 3]| {
            let name = format!("{layer}{module}.weight");
            let entry = entries.remove(&name).filter(|entry| entry.shape == shape);
            entry.ok_or_else(|| Flaw::Inconsistent(format!("it has no tensor {name} of {shape:?}")))
        };
        let keys = take("attn_k_b", [query, kv_lora_rank, nope_dim]);
        let values = take("attn_v_b", [query, value_dim, kv_lora_rank]);
        // Some files have the whole tensor too.
        if entries.contains_key(&whole_name) {
            continue;
        }
        let halves = [keys?, values?];
        let [keys, values] = &halves;
        let is_plain = keys.kind == values.kind && keys.dtype().is_some();
        let whole = Entry {
            kind: if is_plain { keys.kind.clone() } else { "BF16".into() },
            shape: vec![query * (nope_dim + value_dim), kv_lora_rank],
            ..keys.clone()
        };
        entries.insert(whole_name, Entry { halves: Some(halves.into()), ..whole });
    }
    Ok(())
}

/// Some `rows` of the tensor that has these halves. They are those of whole heads.
pub fn joined_rows(
    cpu: &Cpu,
    [keys, values]: &[Entry; 2],
    rows: Range<usize>,
    dtype: Dtype,
) -> Result<Bytes, ModelError> {
    let nope_dim = keys.shape[2];
    let head_rows = nope_dim + values.shape[1];
    let mut all = Vec::new();
    for head in rows.start / head_rows..rows.end / head_rows {
        let transposed = decode_head(cpu, keys, head)?;
        all.extend((0..nope_dim).flat_map(|row| transposed.iter().skip(row).step_by(nope_dim)));
        all.extend(decode_head(cpu, values, head)?);
    }
    Ok(Bytes::Made(dtype.encode(&all)))
}

fn decode_head(cpu: &Cpu, half: &Entry, head: usize) -> Result<Vec<f32>, ModelError> {
    let rows = half.shape[1];
    let inputs = half.shape[2];
    let stored = half.map_part(head * rows..(head + 1) * rows, 0..inputs)?;
    if let Some(dtype) = half.dtype() {
        return Ok(Format::Plain(dtype).decode(&stored, rows * inputs));
    }
    let blocks = Blocks::named(&half.kind).expect("a file with any other type was refused");
    let converted = blocks.rows(cpu, &stored, inputs);
    let decode = |row| Format::Quantized(blocks.scheme()).decode(row, inputs);
    Ok(converted.chunks(converted.len() / rows).flat_map(decode).collect())
}
