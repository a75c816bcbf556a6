//! How a model is divided among tensor-parallel ranks, and what the ranks then exchange.
//!
//! Attention is divided by heads and every other matrix by outputs, so no sum crosses a device. The one
//! exception is a large dense model's two projections into the residual stream, on GPUs. Those are divided
//! by inputs, as the leaves of a tree of partial sums that is the same at every width.

use std::ops::Range;

use tandem_kernels::{DeltaHeads, LatentHeads, Partition, Traffic};
use tandem_kernels::{Device, FEW_SUMMED_ROWS, Heads, KvShape, LEAF_UNIT, LEAVES, MAX_RANKS};

use crate::{LayerSpec, ModelError, ModelSpec};

/// Dense models from this hidden size on have the tree. It slows a single GPU, and smaller models
/// seldom run on so many that it would pay.
const LEAST_SUMMED_HIDDEN_SIZE: usize = 8192;

/// How a model is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sharding {
    /// The ranks.
    pub width: usize,
    /// With a tree of partial sums, what the edges of its leaves are multiples of.
    leaf_unit: Option<usize>,
}

impl Sharding {
    /// With gathers alone.
    pub const fn gathered(width: usize) -> Self {
        Self { width, leaf_unit: None }
    }

    /// That of a target on GPUs, as far as its config shows.
    pub fn on_gpus(spec: &ModelSpec, width: usize) -> Self {
        Self::summed(spec, width, LEAF_UNIT)
    }

    /// With a tree whose leaves start at multiples of `unit`, if the model is one that has a tree.
    pub(crate) fn summed(spec: &ModelSpec, width: usize, unit: usize) -> Self {
        let Heads { query, dim, .. } = spec.heads();
        let has_even_leaves = |layer: &LayerSpec| {
            let leaves = |size| Partition::new(size, unit, LEAVES);
            layer.ffn.dense().is_some_and(|mlp| leaves(mlp.intermediate_size).is_balanced())
        };
        let has_tree = spec.hidden_size >= LEAST_SUMMED_HIDDEN_SIZE
            && spec.experts().is_none()
            && spec.delta_heads().is_none()
            && spec.latent().is_none()
            && spec.multipliers.is_none()
            && query.is_multiple_of(LEAVES)
            && (query / LEAVES * dim).is_multiple_of(unit)
            && spec.layers.iter().all(has_even_leaves);
        Self { width, leaf_unit: has_tree.then_some(unit) }
    }

    /// Whether the model has a tree of partial sums.
    pub fn sums_partials(self) -> bool {
        self.leaf_unit.is_some()
    }

    /// Each of its ranks.
    pub fn ranks(self) -> impl Iterator<Item = Rank> {
        (0..self.width).map(move |index| Rank { index, sharding: self })
    }

    /// Divides a matrix's outputs, at the edges of the backends' tiles if that keeps the parts even.
    pub fn columns(self, total: usize) -> Partition {
        let tiled = [32, 16].map(|unit| Partition::new(total, unit, self.width));
        let even = tiled.into_iter().find(Partition::is_balanced);
        even.unwrap_or_else(|| Partition::new(total, 1, self.width))
    }

    /// The leaves of a projection with so many inputs, if the model has a tree.
    pub fn leaves(self, inputs: usize) -> Option<Partition> {
        self.leaf_unit.map(|unit| Partition::new(inputs, unit, LEAVES))
    }

    /// Divides the values between an MLP's gate and its down projection.
    pub fn intermediate(self, size: usize) -> Partition {
        self.leaves(size)
            .map_or_else(|| self.columns(size), |leaves| leaves.joined(LEAVES / self.width))
    }

    /// Divides the query heads. A rank has whole KV heads with all their queries, or where there are more
    /// ranks than KV heads, a copy of one KV head with some of its queries.
    pub fn query_heads(self, heads: Heads) -> Partition {
        let group = heads.query / heads.kv;
        if self.width <= heads.kv {
            return Partition::new(heads.query, group, self.width);
        }
        let mut ends = Vec::new();
        for (head, ranks) in Partition::new(self.width, 1, heads.kv).parts().enumerate() {
            let queries = Partition::new(group, 1, ranks.len());
            ends.extend(queries.parts().map(|part| head * group + part.end));
        }
        Partition::from_ends(ends)
    }

    /// Divides the delta rule's key heads. A rank has all the value heads of each.
    pub fn key_heads(self, heads: DeltaHeads) -> Partition {
        Partition::new(heads.key, 1, self.width)
    }

    /// Divides the columns of stored hidden states, unless they are too few, in which case each rank keeps all.
    pub fn state_columns(self, hidden_size: usize) -> Option<Partition> {
        let columns = Partition::new(hidden_size, KvShape::STATE_HEAD_VALUES, self.width);
        columns.fills_all_parts().then_some(columns)
    }

    /// Whether every rank gets a part of every matrix of a model with so many `logits`. A draft needs no more.
    pub fn divides(self, spec: &ModelSpec, logits: usize) -> bool {
        let mlps = spec.layers.iter().filter_map(|layer| layer.ffn.dense());
        let mut sizes = vec![spec.hidden_size, spec.vocab_size, logits];
        sizes.extend(mlps.map(|mlp| mlp.intermediate_size));
        sizes.extend(spec.experts().map(|experts| experts.intermediate_size));
        sizes.extend(spec.delta_heads().map(|heads| heads.key));
        (1..=MAX_RANKS).contains(&self.width)
            && sizes.iter().all(|size| *size >= self.width)
            && self.query_heads(spec.heads()).fills_all_parts()
    }

    /// Whether it also leaves no rank over a tenth more than its share of the heads, which a target needs.
    pub fn divides_evenly(self, spec: &ModelSpec) -> bool {
        if !self.divides(spec, spec.vocab_size) {
            return false;
        }
        let heads = spec.heads();
        let query_heads = self.query_heads(heads);
        let follows_leaves = LEAVES.is_multiple_of(self.width)
            && query_heads == Partition::new(heads.query, 1, self.width);
        query_heads.is_balanced()
            && spec.delta_heads().is_none_or(|heads| self.key_heads(heads).is_balanced())
            && (follows_leaves || !self.sums_partials())
    }

    /// The widths that divide a target evenly.
    pub fn widths(self, spec: &ModelSpec) -> Vec<usize> {
        (1..=MAX_RANKS)
            .filter(|width| Self { width: *width, ..self }.divides_evenly(spec))
            .collect()
    }

    /// Refuses a width that does not divide the target of this name evenly.
    pub fn check_target(self, model: &str, spec: &ModelSpec) -> Result<(), ModelError> {
        if self.divides_evenly(spec) {
            return Ok(());
        }
        Err(ModelError::Width {
            model: model.into(),
            width: self.width,
            heads: spec.describe_heads(),
            widths: self.widths(spec),
        })
    }

    /// What a rank on a GPU takes part in for one layer of a step of so many rows, with 16-bit operands.
    pub fn layer_traffic(self, spec: &ModelSpec, layer: &LayerSpec, rows: usize) -> Traffic {
        let others = self.width - 1;
        if others == 0 {
            return Traffic::default();
        }
        let partial = rows * spec.hidden_size * size_of::<u16>();
        let (collectives, bytes) = if !self.sums_partials() {
            let operands = layer.mixer.output_width() + layer.ffn.active_intermediate_size();
            let row = operands * size_of::<u16>() + 2 * spec.hidden_size * size_of::<f32>();
            let mlps =
                u64::from(layer.ffn.dense().is_some()) + u64::from(layer.ffn.experts().is_some());
            (3 + mlps, rows * row * others / self.width)
        } else if rows <= FEW_SUMMED_ROWS {
            (2, 2 * others * partial)
        } else {
            (4, 4 * others * partial / self.width)
        };
        Traffic { collectives, bytes: bytes as u64 }
    }
}

/// One rank of a sharding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    /// From zero.
    pub index: usize,
    /// How the model is divided.
    pub sharding: Sharding,
}

impl Rank {
    /// The rank that has a whole model, with no tree of partial sums.
    pub const ONLY: Self = Self { index: 0, sharding: Sharding::gathered(1) };

    /// Its part of a matrix's outputs.
    pub fn columns(self, total: usize) -> Range<usize> {
        self.sharding.columns(total).part(self.index)
    }

    /// Its query heads among all.
    pub fn query_heads(self, heads: Heads) -> Range<usize> {
        self.sharding.query_heads(heads).part(self.index)
    }

    /// Its KV heads among all.
    pub fn kv_heads(self, heads: Heads) -> Range<usize> {
        let group = heads.query / heads.kv;
        let queries = self.query_heads(heads);
        queries.start / group..queries.end.div_ceil(group)
    }

    /// The heads that it computes.
    pub fn heads(self, heads: Heads) -> Heads {
        Heads { query: self.query_heads(heads).len(), kv: self.kv_heads(heads).len(), ..heads }
    }

    /// The heads of latent attention that it computes. Every rank has all the latents.
    pub fn latent_heads(self, heads: LatentHeads) -> LatentHeads {
        LatentHeads { query: self.query_heads(heads.pool_heads()).len(), ..heads }
    }

    /// The heads that its steps over a model's KV are made for.
    pub fn step_heads(self, spec: &ModelSpec) -> Heads {
        self.heads(spec.latent().map_or(spec.heads(), |latent| latent.heads.step_heads()))
    }

    /// Its key heads among all of a delta-rule layer's.
    pub fn key_heads(self, heads: DeltaHeads) -> Range<usize> {
        self.sharding.key_heads(heads).part(self.index)
    }

    /// The heads of the delta rule that it computes.
    pub fn delta_heads(self, heads: DeltaHeads) -> DeltaHeads {
        let key = self.key_heads(heads).len();
        DeltaHeads { key, value: key * heads.group(), ..heads }
    }

    /// The columns of hidden states that it stores.
    pub fn state_columns(self, hidden_size: usize) -> Range<usize> {
        let columns = self.sharding.state_columns(hidden_size);
        columns.map_or(0..hidden_size, |columns| columns.part(self.index))
    }

    /// Its bytes for a block of a model's tokens: their KV, any states that the model reads, and the
    /// recurrent state that comes with so much KV.
    pub fn block_bytes(self, spec: &ModelSpec, backend: &impl Device) -> u64 {
        let kv = spec.kv_layers() * backend.page_bytes(self.heads(spec.heads()));
        let states = spec.speculator.as_ref().map_or(0, |speculator| {
            let columns = self.state_columns(speculator.target_hidden_size).len();
            speculator.aux_layer_count() * KvShape::state_page_bytes(columns)
        });
        let recurrent = spec.recurrent_bytes(self).map_or(0, |bytes| bytes.for_each_block());
        (kv + states + recurrent) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Rope;

    fn dense(query: usize, kv: usize, hidden_size: usize, intermediate_size: usize) -> ModelSpec {
        ModelSpec {
            layers: vec![LayerSpec::plain(Heads { query, kv, dim: 128 }, intermediate_size)],
            hidden_size,
            vocab_size: 1000,
            context: 64,
            norm_eps: 0.5,
            rope: Rope::plain(10.0),
            is_tied: false,
            norms_add_one: false,
            multipliers: None,
            mtp_layers: None,
            speculator: None,
        }
    }

    #[test]
    fn a_target_takes_the_widths_that_leave_no_rank_a_tenth_over_its_share() {
        let widths = |spec| Sharding::on_gpus(&spec, 1).widths(&spec);
        assert_eq!(widths(dense(32, 32, 2048, 8192)), [1, 2, 3, 4, 5, 7, 8]);
        assert_eq!(widths(dense(16, 8, 1024, 512)), [1, 2, 4, 8]);
        assert_eq!(widths(dense(9, 3, 576, 1536)), [1, 3]);
        assert_eq!(widths(dense(28, 4, 3584, 18_944)), [1, 2, 4]);
        assert_eq!(widths(dense(64, 64, 8192, 22_016)), [1, 2, 4, 8], "with a tree");
    }

    #[test]
    fn every_query_head_is_on_one_rank_beside_its_kv_head() {
        for (kv, group, width) in (1..7).flat_map(|kv| {
            (1..6).flat_map(move |group| (1..=MAX_RANKS).map(move |width| (kv, group, width)))
        }) {
            let spec = dense(kv * group, kv, 64, 64);
            let sharding = Sharding::gathered(width);
            assert_eq!(sharding.divides(&spec, 64), width <= kv * group);
            let mut seen = Vec::new();
            for rank in sharding.ranks().filter(|_| width <= kv * group) {
                let own = rank.heads(spec.heads());
                for (local, query) in rank.query_heads(spec.heads()).enumerate() {
                    let kv_head = rank.kv_heads(spec.heads()).start + local / (own.query / own.kv);
                    assert_eq!(kv_head, query / group);
                    seen.push(query);
                }
            }
            assert!(width > kv * group || seen == Vec::from_iter(0..kv * group));
        }
    }

    #[test]
    fn the_tree_gives_a_70b_the_bytes_of_two_all_reduces() {
        let spec = dense(64, 8, 8192, 28_672);
        let traffic = |sharding: Sharding, rows| {
            let Traffic { collectives, bytes } =
                sharding.layer_traffic(&spec, &spec.layers[0], rows);
            [collectives, bytes / rows as u64]
        };
        assert_eq!(traffic(Sharding::gathered(8), 64), [4, 121_856]);
        assert_eq!(traffic(Sharding::on_gpus(&spec, 8), 64), [4, 57_344]);
        assert_eq!(traffic(Sharding::on_gpus(&spec, 8), 1), [2, 229_376]);
    }
}
