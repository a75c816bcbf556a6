//! What the converter changes in the models with gated delta-rule layers.

use tandem_kernels::{DeltaHeads, Format, math};

use super::blocks::block_size;
use crate::files::Entries;
use crate::tiling::{Tiled, Tiling};
use crate::{Mixer, ModelSpec};

/// Makes the spec of such a model say how its file stores norms and projections.
pub fn describe_storage(spec: &mut ModelSpec, entries: &Entries) {
    // The converter has added the one.
    spec.norms_add_one = false;
    let has_split_qkvz = entries.keys().any(|name| name.ends_with(".in_proj_z.weight"));
    for layer in &mut spec.layers {
        if let Mixer::GatedDelta(delta) = &mut layer.mixer {
            delta.has_split_qkvz = delta.has_fused_projections && has_split_qkvz;
        }
    }
}

/// Marks the tensors of a Qwen3.5 that have value heads.
pub fn mark_tiled(entries: &mut Entries, heads: DeltaHeads) {
    if heads.group() == 1 {
        return;
    }
    let values = Tiling { heads, first: 0, each: heads.value_dim };
    let gates = Tiling { each: 1, ..values };
    for (name, entry) in entries {
        let Some((_, name)) = name.split_once(".linear_attn.") else { continue };
        let has_whole_blocks = block_size(&entry.kind)
            .is_some_and(|[weights, _]| heads.value_dim.is_multiple_of(weights));
        entry.tiled = Some(match name.trim_end_matches(".weight") {
            "in_proj_qkv" | "conv1d" => {
                Tiled::Rows(Tiling { first: 2 * heads.key_width(), ..values })
            }
            "in_proj_z" => Tiled::Rows(values),
            "in_proj_b" | "in_proj_a" => Tiled::Rows(gates),
            "A_log" | "dt_bias" => Tiled::Columns(gates),
            "out_proj" if has_whole_blocks => Tiled::Columns(values),
            "out_proj" => Tiled::Inputs(values),
            _ => continue,
        });
    }
}

/// `A_log` in fp32, from `count` values of `-exp(A_log)`, if each is such a value.
pub fn a_log(format: Format, stored: &[u8], count: usize) -> Option<Vec<u8>> {
    let rates = format.decode(stored, count);
    let is_valid = rates.iter().all(|rate| rate.is_finite() && *rate < 0.0);
    is_valid.then(|| rates.iter().flat_map(|rate| math::ln(-rate).to_le_bytes()).collect())
}
