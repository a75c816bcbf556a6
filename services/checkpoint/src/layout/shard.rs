//! Narrows the groups of tensors to what one rank loads.

use std::ops::Range;

use tandem_kernels::LEAVES;

use super::attention::AttentionGroups;
use super::delta::DeltaGroups;
use super::latent::LatentGroups;
use super::layer::{ExpertLinears, LayerGroups, MixerGroups, MlpGroups};
use super::linear::{Group, LinearGroups};
use crate::Rank;
use crate::tensors::Wanted;

impl Wanted {
    /// Keeps some rows of a matrix, or some values of a vector.
    fn keep_outputs(&mut self, outputs: Range<usize>) {
        match self.shape.len() {
            1 => self.columns = Some(outputs),
            _ => self.outputs = Some(outputs),
        }
        self.is_copy = false;
    }
}

/// Every rank loads these whole.
pub(super) fn replicate<'a>(rank: Rank, groups: impl IntoIterator<Item = &'a mut Group>) {
    groups.into_iter().flatten().for_each(|wanted| wanted.is_copy = rank.index > 0);
}

/// Each rank loads its part of their outputs.
pub(super) fn divide<'a>(rank: Rank, groups: impl IntoIterator<Item = &'a mut Group>) {
    for wanted in groups.into_iter().flatten() {
        wanted.keep_outputs(rank.columns(wanted.whole_outputs()));
    }
}

impl LinearGroups {
    /// Divides a projection into the residual stream. With a tree, the weight becomes this rank's leaves.
    fn divide_last(&mut self, rank: Rank) {
        let whole = self.weight[0].clone();
        let Some(leaves) = rank.sharding.leaves(whole.inputs()) else {
            return divide(rank, self.groups());
        };
        let count = LEAVES / rank.sharding.width;
        let own = leaves.parts().skip(rank.index * count).take(count);
        self.weight = own.map(|inputs| Wanted { columns: Some(inputs), ..whole.clone() }).collect();
        replicate(rank, &mut self.bias);
    }
}

impl AttentionGroups {
    fn divide(&mut self, rank: Rank) {
        let heads = self.heads;
        let values = |own: Range<usize>| own.start * heads.dim..own.end * heads.dim;
        let queries = rank.query_heads(heads);
        let gate = self.output_gate.iter_mut().flat_map(LinearGroups::groups);
        for group in self.qkv.groups().chain(gate) {
            group[0].keep_outputs(values(queries.clone()));
            for wanted in &mut group[1..] {
                wanted.keep_outputs(values(rank.kv_heads(heads)));
                wanted.is_copy = !queries.start.is_multiple_of(heads.query / heads.kv);
            }
        }
        replicate(rank, &mut self.head_norms);
        self.sinks.iter_mut().flatten().for_each(|sinks| sinks.keep_outputs(queries.clone()));
    }
}

impl DeltaGroups {
    fn divide(&mut self, rank: Rank) {
        let own = rank.key_heads(self.heads);
        for wanted in
            [&mut self.projections.weight, &mut self.conv, &mut self.rates].into_iter().flatten()
        {
            let each = wanted.whole_outputs() / self.heads.key;
            wanted.keep_outputs(own.start * each..own.end * each);
        }
        replicate(rank, [&mut self.norm]);
    }
}

impl LatentGroups {
    fn divide(&mut self, rank: Rank) {
        let own = rank.query_heads(self.heads.pool_heads());
        for wanted in self.queries.weight.iter_mut().chain(&mut self.expansion) {
            let each = wanted.whole_outputs() / self.heads.query;
            wanted.keep_outputs(own.start * each..own.end * each);
        }
        for compression in self.compressed_queries.iter_mut().chain([&mut self.compressed_kv]) {
            replicate(rank, compression.linear.groups().chain([&mut compression.norm]));
        }
    }
}

impl MlpGroups {
    fn divide(&mut self, rank: Rank) {
        for wanted in self.gate_up.groups().flatten() {
            wanted
                .keep_outputs(rank.sharding.intermediate(wanted.whole_outputs()).part(rank.index));
        }
        self.down.divide_last(rank);
    }
}

impl ExpertLinears {
    fn divide(&mut self, rank: Rank) {
        divide(rank, self.weights.iter_mut().chain([&mut self.biases]));
    }
}

impl LayerGroups {
    pub(super) fn of_rank(mut self, rank: Rank) -> Self {
        replicate(rank, [&mut self.mixer_norm, &mut self.mlp_norm]);
        match &mut self.mixer {
            MixerGroups::Attention(attention) => attention.divide(rank),
            MixerGroups::GatedDelta(delta) => delta.divide(rank),
            MixerGroups::LatentAttention(latent) => latent.divide(rank),
        }
        self.mixer_out.divide_last(rank);
        if let Some(mlp) = &mut self.mlp {
            mlp.divide(rank);
        }
        if let Some(experts) = &mut self.experts {
            let routers = [&mut experts.router].into_iter().chain(&mut experts.shared_gate);
            replicate(rank, routers.flat_map(LinearGroups::groups));
            replicate(rank, &mut experts.selection_bias);
            experts.gate_up.divide(rank);
            experts.down.divide(rank);
        }
        self
    }
}
