//! Chooses each row's experts, sorts the assignments by expert, and sums the experts' outputs.

use std::ops::Range;

use super::rowwise::{lane_sum, largest};
use crate::experts::{SIGMOID_SUM_FLOOR, canonical_score};
use crate::host::Rows;
use crate::math::{LANES, exp, sigmoid};
use crate::{ExpertGroups, MAX_ACTIVE_EXPERTS, MAX_EXPERTS, Router, Scoring};

/// One row's use of one expert.
#[derive(Clone, Copy, Default)]
pub(super) struct Assignment {
    pub expert: usize,
    weight: f32,
}

/// A step's assignments.
pub struct Routing {
    pub(super) router: Router,
    /// Row by row.
    pub(super) assignments: Vec<Assignment>,
    /// Their indices, expert by expert.
    pub(super) sorted: Vec<usize>,
    /// Where each expert's begin among those, and where the last one's end.
    starts: Vec<usize>,
}

impl Routing {
    pub(super) fn new(router: Router) -> Self {
        assert!(router.experts <= MAX_EXPERTS && router.active <= MAX_ACTIVE_EXPERTS);
        Self { router, assignments: Vec::new(), sorted: Vec::new(), starts: Vec::new() }
    }

    /// For so many heads of latent attention, all of which each row [uses](Self::assign_all_experts).
    pub(super) fn of_heads(heads: usize) -> Self {
        let router = Router::top_k(heads, heads);
        Self { router, assignments: Vec::new(), sorted: Vec::new(), starts: Vec::new() }
    }

    /// Gives each of so many rows all experts, in order.
    pub(super) fn assign_all_experts(&mut self, rows: usize) {
        let experts = self.router.experts;
        if self.rows() != rows {
            let assignment = |index| Assignment { expert: index % experts, weight: 1.0 };
            self.assignments = (0..rows * experts).map(assignment).collect();
            self.sort_by_expert();
        }
    }

    pub(super) fn rows(&self) -> usize {
        self.assignments.len() / self.router.active
    }

    /// A counting sort.
    pub(super) fn sort_by_expert(&mut self) {
        self.starts.clear();
        self.starts.resize(self.router.experts + 1, 0);
        for assignment in &self.assignments {
            self.starts[assignment.expert] += 1;
        }
        for expert in 0..self.router.experts {
            self.starts[expert + 1] += self.starts[expert];
        }
        self.sorted.resize(self.assignments.len(), 0);
        for (index, assignment) in self.assignments.iter().enumerate().rev() {
            let start = &mut self.starts[assignment.expert];
            *start -= 1;
            self.sorted[*start] = index;
        }
    }

    /// Each expert that has assignments, with their places in `sorted`.
    pub(super) fn groups(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        let places = self.starts.windows(2).map(|pair| pair[0]..pair[1]);
        places.enumerate().filter(|(_, places)| !places.is_empty())
    }

    /// One row of [`Ops::combine`](crate::Ops::combine).
    #[inline(always)]
    pub(super) fn combine_row(&self, x: &Rows, row: usize, out: &mut [f32]) {
        const STRIP: usize = 16 * LANES;
        let active = self.router.active;
        for (strip, out) in out.chunks_mut(STRIP).enumerate() {
            let mut sums = [0.0; STRIP];
            for index in row * active..(row + 1) * active {
                let weight = self.assignments[index].weight;
                for (sum, x) in sums.iter_mut().zip(&x.row(index)[strip * STRIP..]) {
                    *sum = weight.mul_add(*x, *sum);
                }
            }
            for (out, sum) in out.iter_mut().zip(&sums) {
                *out += sum;
            }
        }
    }
}

/// A number that is larger for a larger value, and among equal values for a lower index. It is never zero.
#[inline(always)]
fn rank(value: f32, index: usize) -> u64 {
    let bits = canonical_score(value).to_bits();
    let ordered = if bits >> 31 == 1 { !bits } else { bits | 1 << 31 };
    u64::from(ordered) << 32 | u64::from(!(index as u32))
}

/// The index in the largest of `ranks` that is below `limit`, which then becomes that rank.
#[inline(always)]
fn next_best(ranks: &[u64], limit: &mut u64) -> usize {
    let mut best = 0;
    for &rank in ranks {
        best = best.max(if rank < *limit { rank } else { 0 });
    }
    *limit = best;
    !(best as u32) as usize
}

/// Sets the ranks of the experts outside the best groups to zero.
#[inline(always)]
fn drop_groups(ExpertGroups { count, kept }: ExpertGroups, scores: &[f32], ranks: &mut [u64]) {
    let size = ranks.len() / count;
    let mut of_groups = [0; MAX_ACTIVE_EXPERTS];
    for (group, ranks) in ranks.chunks(size).enumerate() {
        let mut limit = u64::MAX;
        let best = next_best(ranks, &mut limit);
        let second = next_best(ranks, &mut limit);
        of_groups[group] = rank(scores[best] + scores[second], group);
    }
    let mut last_kept = u64::MAX;
    for _ in 0..kept {
        next_best(&of_groups, &mut last_kept);
    }
    for (ranks, of_group) in ranks.chunks_mut(size).zip(of_groups) {
        if of_group < last_kept {
            ranks.fill(0);
        }
    }
}

/// Fills in the assignments of one row.
#[inline(always)]
pub(super) fn route_row(
    router: &Router,
    logits: &[f32],
    selection_bias: &[f32],
    assignments: &mut [Assignment],
) {
    let weights = &mut [0.0; MAX_EXPERTS][..logits.len()];
    let scores = &mut [0.0; MAX_EXPERTS][..logits.len()];
    let ranks = &mut [0; MAX_EXPERTS][..logits.len()];
    if router.scoring == Scoring::Softmax {
        let peak = largest(logits);
        for (weight, logit) in weights.iter_mut().zip(logits) {
            *weight = exp(logit - peak);
        }
        scores.copy_from_slice(logits);
    } else {
        for (weight, logit) in weights.iter_mut().zip(logits) {
            *weight = sigmoid(*logit);
        }
        scores.copy_from_slice(weights);
    }
    for (score, bias) in scores.iter_mut().zip(selection_bias) {
        *score += bias;
    }
    for (expert, (to, score)) in ranks.iter_mut().zip(&*scores).enumerate() {
        *to = rank(*score, expert);
    }
    if let Some(groups) = router.groups {
        drop_groups(groups, scores, ranks);
    }

    let mut limit = u64::MAX;
    let mut of_chosen = 0.0;
    for assignment in assignments.iter_mut() {
        assignment.expert = next_best(ranks, &mut limit);
        of_chosen += weights[assignment.expert];
    }
    let total = match (router.scoring, router.renormalizes) {
        (Scoring::Softmax, true) => of_chosen,
        (Scoring::Softmax, false) => lane_sum(weights, |weight| weight),
        (Scoring::Sigmoid, true) => of_chosen + SIGMOID_SUM_FLOOR,
        (Scoring::Sigmoid, false) => 1.0,
    };
    for assignment in assignments {
        assignment.weight = weights[assignment.expert] / total * router.scale;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conformance::routers;

    #[test]
    fn any_nan_among_a_rows_logits_gives_its_expert_a_weight_of_nan() {
        for router in routers() {
            for bits in [0x7fc0_0000, 0xffc0_0000, 0x7fff_ffff, 0xffff_ffff] {
                for expert in [0, router.experts - 1] {
                    let mut logits = vec![1.0; router.experts];
                    logits[expert] = f32::from_bits(bits);
                    let mut assignments = vec![Assignment::default(); router.active];
                    route_row(&router, &logits, &[], &mut assignments);
                    let first = assignments[0];
                    assert!(first.expert == expert && first.weight.is_nan(), "{router}, {bits:x}");
                }
            }
        }
    }
}
