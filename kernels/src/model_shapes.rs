//! The shapes at which a model uses a backend's kernels.

use crate::{DeltaHeads, Dtype, Format, Heads, HostMatrix, LatentHeads, Portion, Router};

/// The shape of a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Weight {
    pub format: Format,
    pub inputs: usize,
    pub outputs: usize,
    pub is_gated: bool,
    /// Whether it stores its inputs in an order of its own, as GPTQ can.
    pub has_act_order: bool,
    /// From [`Portion::of_shape`]. The order of its sums depends on it.
    pub portion: Portion,
}

impl Weight {
    /// A whole one that is not gated, and has its inputs in order.
    pub fn new(format: Format, inputs: usize, outputs: usize) -> Self {
        Self {
            format,
            inputs,
            outputs,
            is_gated: false,
            has_act_order: false,
            portion: Portion::Whole,
        }
    }

    /// Panics unless `parts` are one such matrix, or a gate and what it gates.
    pub(crate) fn assert_describes(&self, parts: &[HostMatrix<'_>]) {
        assert_eq!(parts.len(), 1 + usize::from(self.is_gated));
        for part in parts {
            assert!(part.is_like(&parts[0]) && part.rows().len() == self.outputs);
            assert!(part.format == self.format && part.inputs == self.inputs);
            assert!(part.order.is_none() || self.has_act_order);
        }
    }
}

impl std::fmt::Display for Weight {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { format, inputs, outputs, .. } = self;
        let gated = if self.is_gated { " gated" } else { "" };
        let order = if self.has_act_order { ", act-order" } else { "" };
        write!(f, "{inputs} inputs, {outputs}{gated} outputs, {format}{order}")
    }
}

/// The shape of a layer's experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertsShape {
    /// How rows choose among them.
    pub router: Router,
    /// Each one's weight.
    pub weight: Weight,
}

/// The shape of a model's latent attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LatentShape {
    /// Its heads.
    pub heads: LatentHeads,
    /// The precision of each head's two weights.
    pub dtype: Dtype,
}

/// All that a model's kernels depend on.
#[derive(Clone, Debug)]
pub struct Shapes {
    /// Each different weight.
    pub weights: Vec<Weight>,
    /// Each different weight of experts.
    pub experts: Vec<ExpertsShape>,
    /// The attention heads, or with latent attention those of its pool.
    pub heads: Heads,
    /// The heads of its gated delta-rule layers, if it has any.
    pub delta_heads: Option<DeltaHeads>,
    /// Set if its attention is latent.
    pub latent: Option<LatentShape>,
    /// Values in a hidden state.
    pub hidden_size: usize,
    /// Logits in a row.
    pub logits: usize,
    /// How many of those are sampled among.
    pub vocab: usize,
    /// The most rows in a step.
    pub rows: usize,
}
