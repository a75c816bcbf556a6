//! The gated delta rule and its short convolution.
//!
//! A sequence's recurrent state is a *snapshot* and the tokens that came after it. Those tokens are entries of a
//! *replay log*, and each step applies them again before its own rows. Draft tokens only get entries, so a
//! rejected one never reaches a snapshot. Every token is applied with the same operations in the same order,
//! whether it is a row or an entry, so the bits do not depend on where snapshots or steps begin.

use crate::{DeltaHeads, Device};

/// Where one layer keeps the recurrent state of all sequences.
pub struct RecurrentState<'a, B: Device> {
    /// The layer's heads.
    pub heads: DeltaHeads,
    /// A [pool of snapshots](DeltaHeads::snapshot_pool).
    pub snapshots: &'a B::Kv,
    /// The layer in that pool.
    pub layer: usize,
    /// The layer's replay log: a row of [`log_width`](DeltaHeads::log_width) fp32 values for each entry.
    pub log: &'a mut B::Rows,
}

/// The operations of a gated delta-rule layer. Each row follows its parent in the step's [tree](crate::Batch::set_tree).
pub trait RecurrentOps: Device {
    /// Sets `out` to the SiLU of a causal, depthwise convolution of the channels of `projected`. `weight` has a
    /// row of channels for each token that the convolution spans, the oldest first.
    ///
    /// [`gated_delta_rule`](Self::gated_delta_rule) has to follow, with the same `projected`. Between them, the two
    /// write each stored snapshot and each logged entry.
    fn causal_conv(
        &self,
        projected: &Self::Rows,
        weight: &Self::Rows,
        step: &Self::Step,
        state: &mut RecurrentState<'_, Self>,
        out: &mut Self::Rows,
    );
    /// Applies each row to its value heads' matrices `S`, and sets `out` to what its queries then read.
    ///
    /// `qkv` is the convolution's output, and may be overwritten. Queries and keys are scaled to unit length, and
    /// queries then by one over the root of their size. `rates` has a row of `exp(A_log)` and a row of `dt_bias`.
    /// With `decay = exp(−rate × softplus(a + dt_bias))` and `delta = sigmoid(b) × (v − decay × Sᵀk)`, a row makes
    /// `S = decay × S + k × deltaᵀ` and reads `Sᵀq`.
    fn gated_delta_rule(
        &self,
        qkv: &mut Self::Rows,
        projected: &Self::Rows,
        rates: &Self::Rows,
        step: &Self::Step,
        state: &mut RecurrentState<'_, Self>,
        out: &mut Self::Rows,
    );
    /// Stores the snapshots of a step whose recurrences have no rows. They are no more than it has room for rows.
    fn store_snapshots(&self, step: &Self::Step, state: &mut RecurrentState<'_, Self>);
    /// Scales each value head of `x` to a root mean square of one, then by the one row of `weight` and by the SiLU
    /// of its gates in `projected`. `out` may be [operands](Device::operands).
    fn gated_norm(
        &self,
        x: &Self::Rows,
        projected: &Self::Rows,
        heads: DeltaHeads,
        weight: &Self::Rows,
        eps: f32,
        out: &mut Self::Rows,
    );
    /// Sets `out` to `x × sigmoid(gate)`, which is how hybrids gate their attention. `out` may be
    /// [operands](Device::operands).
    fn sigmoid_gate(&self, x: &Self::Rows, gate: &Self::Rows, out: &mut Self::Rows);
}
