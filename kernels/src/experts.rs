//! Mixtures of experts: how rows choose their experts, and what a grouped GEMM does with its sums.
//!
//! An *assignment* is one row's use of one expert. Row `r` has the assignments from `r × active` on,
//! its best expert first. No expert has a capacity, so no assignment is ever dropped.

use serde::Serialize;

use crate::math;

/// The most experts in a layer.
pub const MAX_EXPERTS: usize = 512;

/// The most experts that one row uses, and the most groups of experts.
pub const MAX_ACTIVE_EXPERTS: usize = 32;

/// What keeps a sum of sigmoids from being zero.
pub(crate) const SIGMOID_SUM_FLOOR: f32 = 1e-20;

/// A score as it is ranked by its bits. −0 equals 0. Any NaN comes first, so its expert is chosen and the
/// request fails on every backend, whatever sign the processor gave the NaN.
#[inline(always)]
pub(crate) fn canonical_score(score: f32) -> f32 {
    if score.is_nan() { f32::from_bits(0x7fc0_0000) } else { score + 0.0 }
}

/// How a row's router logits become experts and weights. Ties go to the lower expert.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Router {
    /// Experts in the layer.
    pub experts: usize,
    /// Those that each row uses.
    pub active: usize,
    /// What turns logits into weights.
    pub scoring: Scoring,
    /// Whether a row's weights are divided by their sum. That equals a softmax after the top-k.
    pub renormalizes: bool,
    /// Set if a row first chooses some groups of experts.
    pub groups: Option<ExpertGroups>,
    /// Multiplies every weight.
    pub scale: f32,
}

/// The function of a router's logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Scoring {
    /// Experts are ranked by their logits.
    Softmax,
    /// Experts are ranked by the sigmoids of their logits.
    Sigmoid,
}

/// Equal runs of at least two experts. A group is ranked by the sum of its two best experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct ExpertGroups {
    /// Groups in the layer.
    pub count: usize,
    /// Those among whose experts a row chooses.
    pub kept: usize,
}

impl Router {
    /// A softmax over the `active` best of so many `experts`.
    pub const fn top_k(experts: usize, active: usize) -> Self {
        let scoring = Scoring::Softmax;
        Self { experts, active, scoring, renormalizes: true, groups: None, scale: 1.0 }
    }

    /// The sigmoid of one logit, which is how a shared expert is gated.
    pub const GATE: Self =
        Self { scoring: Scoring::Sigmoid, renormalizes: false, ..Self::top_k(1, 1) };
}

impl std::fmt::Display for Router {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let scoring = format!("{:?}", self.scoring).to_lowercase();
        write!(f, "{} of {} experts by {scoring}", self.active, self.experts)?;
        if let Some(ExpertGroups { count, kept }) = self.groups {
            write!(f, " in {kept} of {count} groups")?;
        }
        f.write_str(if self.renormalizes { ", renormalized" } else { "" })
    }
}

/// Which of a step's rows a buffer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowSet {
    /// One for each token.
    All,
    /// One for each sample request, as [`gather`](crate::Ops::gather) leaves them.
    Sampled,
}

/// How a gate and the value that it gates are combined.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Activation {
    /// `silu(gate) × up`.
    SwiGlu,
    /// `gate × sigmoid(alpha × gate) × (up + 1)`, with `gate` at most `limit` and `up` within ± `limit`.
    #[allow(missing_docs, reason = "the formula says it")]
    ClampedSwiGlu { alpha: f32, limit: f32 },
}

impl Activation {
    /// A NaN in either input gives a NaN.
    #[inline(always)]
    pub(crate) fn apply(self, gate: f32, up: f32) -> f32 {
        let Self::ClampedSwiGlu { alpha, limit } = self else { return math::gated(gate, up) };
        let gate = if gate > limit { limit } else { gate };
        let up = if up > limit { limit } else { up };
        let up = if up < -limit { -limit } else { up };
        gate / (1.0 + math::exp(-(alpha * gate))) * (up + 1.0)
    }
}

/// What a grouped GEMM does with its sums.
pub struct Epilogue<'a, Rows> {
    /// A row for each expert, which is added first. With gated weights, the gates' biases come first in it.
    pub bias: Option<&'a Rows>,
    /// Applies to gated weights only.
    pub activation: Activation,
}

impl<Rows> Epilogue<'_, Rows> {
    /// For weights with no bias and no gate.
    pub(crate) const NONE: Self = Self { bias: None, activation: Activation::SwiGlu };
}
