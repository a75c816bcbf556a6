//! The tensors of latent attention.

use tandem_kernels::LatentHeads;

use super::linear::{Group, LinearGroups, tensor};
use crate::LatentSpec;
use crate::tensors::Purpose;

pub struct LatentGroups {
    pub(super) heads: LatentHeads,
    pub compressed_queries: Option<CompressionGroups>,
    pub queries: LinearGroups,
    /// It also gives the rotated key, which its norm leaves out.
    pub compressed_kv: CompressionGroups,
    /// For each head in turn, the projections from the compressed KV to its key and to its value.
    pub expansion: Group,
}

/// A projection to a low rank, and the norm that follows it.
pub struct CompressionGroups {
    pub linear: LinearGroups,
    pub norm: Group,
}

impl LatentGroups {
    pub(super) fn new(layer: &str, spec: LatentSpec, inputs: usize) -> Self {
        let LatentSpec { heads, q_lora_rank, bias, .. } = spec;
        let module = &format!("{layer}.self_attn");
        let compression = |projection, outputs, norm: &str, rank| CompressionGroups {
            linear: LinearGroups::new(module, &[(projection, outputs)], inputs, bias),
            norm: vec![tensor(&format!("{module}.{norm}"), &[rank])],
        };
        let of_heads = |name, dim, inputs| {
            LinearGroups::new(module, &[(name, heads.query * dim)], inputs, false)
        };
        let rank = heads.kv_lora_rank;
        let expansion = of_heads("kv_b_proj", heads.nope_dim + heads.value_dim, rank);
        Self {
            heads,
            compressed_queries: q_lora_rank
                .map(|rank| compression("q_a_proj", rank, "q_a_layernorm", rank)),
            queries: match q_lora_rank {
                Some(rank) => of_heads("q_b_proj", heads.query_dim(), rank),
                None => of_heads("q_proj", heads.query_dim(), inputs),
            },
            compressed_kv: compression(
                "kv_a_proj_with_mqa",
                heads.latent_dim(),
                "kv_a_layernorm",
                rank,
            ),
            expansion: expansion.with_purpose(Purpose::Absorbed).weight,
        }
    }

    pub(super) fn linears(&self) -> impl Iterator<Item = &LinearGroups> {
        let compressions = self.compressed_queries.iter().chain([&self.compressed_kv]);
        compressions.map(|compression| &compression.linear).chain([&self.queries])
    }

    pub(super) fn into_all(self) -> impl Iterator<Item = Group> {
        let compressions = self.compressed_queries.into_iter().chain([self.compressed_kv]);
        let compressions = compressions.flat_map(|own| own.linear.into_all().chain([own.norm]));
        compressions.chain(self.queries.into_all()).chain([self.expansion])
    }
}
