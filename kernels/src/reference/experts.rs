//! Plain routing, grouped GEMMs and the sum of experts' outputs.

use super::matrix::Matrix;
use super::sums::{lane_sum, largest};
use crate::experts::{SIGMOID_SUM_FLOOR, canonical_score};
use crate::host::Rows;
use crate::math::{exp, sigmoid};
use crate::{Epilogue, ExpertGroups, Router, Scoring};

/// One row's use of one expert.
#[derive(Clone, Copy)]
struct Assignment {
    expert: usize,
    weight: f32,
}

/// Each row's assignments.
pub struct Routing {
    router: Router,
    assignments: Vec<Assignment>,
}

/// The indices of `values`, the largest first. The sort is stable, so ties keep the lower index first.
fn ranked(values: &[f32]) -> Vec<usize> {
    let mut indices = Vec::from_iter(0..values.len());
    indices.sort_by(|a, b| canonical_score(values[*b]).total_cmp(&canonical_score(values[*a])));
    indices
}

fn choose_experts(router: &Router, scores: &[f32]) -> Vec<usize> {
    let mut experts = ranked(scores);
    if let Some(ExpertGroups { count, kept }) = router.groups {
        let size = router.experts / count;
        let best_two = |group: &[f32]| {
            let order = ranked(group);
            group[order[0]] + group[order[1]]
        };
        let groups = ranked(&Vec::from_iter(scores.chunks(size).map(best_two)));
        experts.retain(|expert| groups[..kept].contains(&(expert / size)));
    }
    experts.truncate(router.active);
    experts
}

fn route_row(router: &Router, logits: &[f32], selection_bias: Option<&[f32]>) -> Vec<Assignment> {
    let is_softmax = router.scoring == Scoring::Softmax;
    let peak = largest(logits);
    let unnormalized = |logit: &f32| if is_softmax { exp(logit - peak) } else { sigmoid(*logit) };
    let weights = Vec::from_iter(logits.iter().map(unnormalized));
    let mut scores = if is_softmax { logits.to_vec() } else { weights.clone() };
    for (score, bias) in scores.iter_mut().zip(selection_bias.unwrap_or_default()) {
        *score += bias;
    }
    let experts = choose_experts(router, &scores);
    let of_chosen = experts.iter().fold(0.0, |sum, expert| sum + weights[*expert]);
    let total = match (router.scoring, router.renormalizes) {
        (Scoring::Softmax, true) => of_chosen,
        (Scoring::Softmax, false) => lane_sum(weights.iter().copied()),
        (Scoring::Sigmoid, true) => of_chosen + SIGMOID_SUM_FLOOR,
        (Scoring::Sigmoid, false) => 1.0,
    };
    let assignment = |expert| Assignment { expert, weight: weights[expert] / total * router.scale };
    experts.into_iter().map(assignment).collect()
}

impl Routing {
    pub(super) fn new(router: Router) -> Self {
        Self { router, assignments: Vec::new() }
    }

    pub(super) fn route(&mut self, logits: &Rows, selection_bias: Option<&Rows>) {
        let selection_bias = selection_bias.map(|bias| bias.row(0));
        let of_row = |row| route_row(&self.router, logits.row(row), selection_bias);
        self.assignments = (0..logits.len).flat_map(of_row).collect();
    }

    pub(super) fn grouped_gemm(
        &self,
        x: &Rows,
        experts: &[Matrix],
        epilogue: &Epilogue<'_, Rows>,
        out: &mut Rows,
    ) {
        for (index, out) in out.resize_rows(self.assignments.len()).enumerate() {
            let expert = self.assignments[index].expert;
            let weight = &experts[expert];
            let x = x.row(if weight.is_gated { index / self.router.active } else { index });
            let sum = |output: usize| {
                let sum = weight.dot(output, x);
                epilogue.bias.map_or(sum, |bias| sum + bias.row(expert)[output])
            };
            let width = out.len();
            for (output, out) in out.iter_mut().enumerate() {
                *out = match weight.is_gated {
                    true => epilogue.activation.apply(sum(output), sum(width + output)),
                    false => sum(output),
                };
            }
        }
    }

    pub(super) fn combine(&self, x: &Rows, out: &mut Rows) {
        let active = self.router.active;
        for (row, out) in out.resize_rows(self.assignments.len() / active).enumerate() {
            for (column, out) in out.iter_mut().enumerate() {
                let add = |sum, index: usize| {
                    self.assignments[index].weight.mul_add(x.row(index)[column], sum)
                };
                *out += (row * active..(row + 1) * active).fold(0.0, add);
            }
        }
    }
}
