//! The shapes at which a model uses a backend's kernels.

use crate::{Format, Heads};

/// The shape of a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Weight {
    pub format: Format,
    pub inputs: usize,
    pub outputs: usize,
    pub is_gated: bool,
    /// Whether it stores its inputs in an order of its own, as GPTQ can.
    pub has_act_order: bool,
}

impl Weight {
    /// One that is not gated, and has its inputs in order.
    pub fn new(format: Format, inputs: usize, outputs: usize) -> Self {
        Self { format, inputs, outputs, is_gated: false, has_act_order: false }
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

/// All that a model's kernels depend on.
#[derive(Clone, Debug)]
pub struct Shapes {
    /// Each different weight.
    pub weights: Vec<Weight>,
    /// The attention heads.
    pub heads: Heads,
    /// Values in a hidden state.
    pub hidden_size: usize,
    /// Logits in a row.
    pub logits: usize,
    /// How many of those are sampled among.
    pub vocab: usize,
    /// The most rows in a step.
    pub rows: usize,
}
