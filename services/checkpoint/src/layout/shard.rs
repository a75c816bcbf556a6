//! Narrows the groups of tensors to what one rank loads.

use std::ops::Range;

use tandem_kernels::{Heads, LEAVES};

use super::layer::{ExpertLinears, Group, LayerGroups, LinearGroups, MlpGroups};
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

    fn whole_outputs(&self) -> usize {
        self.kept.unwrap_or(self.shape[0])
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
    pub(super) fn groups(&mut self) -> impl Iterator<Item = &mut Group> {
        [&mut self.weight].into_iter().chain(&mut self.bias)
    }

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

    fn divide_qkv(&mut self, rank: Rank, heads: Heads) {
        let values = |own: Range<usize>| own.start * heads.dim..own.end * heads.dim;
        let queries = rank.query_heads(heads);
        for group in self.groups() {
            group[0].keep_outputs(values(queries.clone()));
            for wanted in &mut group[1..] {
                wanted.keep_outputs(values(rank.kv_heads(heads)));
                wanted.is_copy = !queries.start.is_multiple_of(heads.query / heads.kv);
            }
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
    pub(super) fn of_rank(mut self, rank: Rank, heads: Heads) -> Self {
        replicate(rank, [&mut self.attention_norm, &mut self.mlp_norm]);
        replicate(rank, &mut self.head_norms);
        self.qkv.divide_qkv(rank, heads);
        for sinks in self.sinks.iter_mut().flatten() {
            sinks.keep_outputs(rank.query_heads(heads));
        }
        self.attention_out.divide_last(rank);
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
