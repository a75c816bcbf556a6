//! The operations of a forward pass.

use crate::{Batch, Device, Heads, SlotList};

/// The operations on a [`Device`]'s buffers. Each has a [reference](crate::Reference) and
/// [conformance](crate::conformance) cases.
///
/// Operations are queued in order and may return before they have run; a fault surfaces at the next
/// call that waits. An operation sets how many rows of its output are in use. Mismatched shapes are a
/// bug in the caller, and panic.
pub trait Ops: Device {
    /// Makes `batch` the content of `step`.
    fn stage(&self, batch: &Batch, step: &mut Self::Step);
    /// Looks up the embedding of each row's token.
    fn embed(
        &self,
        table: &Self::Matrix,
        step: &Self::Step,
        sampled: &Self::SampledTokens,
        out: &mut Self::Rows,
    );
    /// Scales each row to a root mean square of one, then by `weight`.
    fn rms_norm(&self, x: &Self::Rows, weight: &Self::Rows, eps: f32, out: &mut Self::Rows);
    /// Sets `out` to the product of each row of `x` with `weight`.
    fn gemm(&self, x: &Self::Rows, weight: &Self::Matrix, out: &mut Self::Rows);
    /// Adds that product to `out`. The weight is not gated.
    fn add_gemm(&self, x: &Self::Rows, weight: &Self::Matrix, out: &mut Self::Rows);
    /// Adds the one row of `bias` to each row.
    fn add_bias(&self, bias: &Self::Rows, x: &mut Self::Rows);
    /// Sets `out` to `silu(first half of x) * second half`, for weights whose biases come between
    /// their GEMM and their gating.
    fn gate(&self, x: &Self::Rows, out: &mut Self::Rows);
    /// Normalises each query and key head in place, as [`rms_norm`](Self::rms_norm) does a row.
    /// `weights` has a row for the queries and one for the keys.
    fn norm_heads(&self, qkv: &mut Self::Rows, heads: Heads, weights: &Self::Rows, eps: f32);
    /// Rotates queries and keys in place, and writes keys and values to the pool. Row `p` of
    /// `angles` holds the cosines of position `p`, then the sines.
    fn rope_and_store(
        &self,
        qkv: &mut Self::Rows,
        angles: &Self::Rows,
        step: &Self::Step,
        kv: &Self::Kv,
        layer: usize,
    );
    /// Attends each row's queries to the stored keys and values up to its own position; with a
    /// `window`, to the last that many of them.
    fn attend(
        &self,
        qkv: &Self::Rows,
        step: &Self::Step,
        kv: &Self::Kv,
        layer: usize,
        window: Option<usize>,
        out: &mut Self::Rows,
    );
    /// Copies the row of each of the step's sample requests.
    fn gather(&self, x: &Self::Rows, step: &Self::Step, out: &mut Self::Rows);
    /// Rounds each row that has a [kept](SlotList::Kept) slot to bfloat16, into a layer of `states`.
    fn scatter_states(&self, x: &Self::Rows, step: &Self::Step, states: &Self::Kv, layer: usize);
    /// Sets each of the step's rows to its slot of `list` in a layer of `states`, or else to zeros.
    fn gather_states(
        &self,
        states: &Self::Kv,
        layer: usize,
        step: &Self::Step,
        list: SlotList,
        out: &mut Self::Rows,
    );
    /// Copies each row into that of `out`, from `column` on.
    fn copy_columns(&self, x: &Self::Rows, column: usize, out: &mut Self::Rows);
    /// Sets each column of `out` to the column of `x` that the one row of `columns` names for it,
    /// or to [`UNLIKELY`](crate::UNLIKELY) where that is negative.
    fn expand_vocab(&self, x: &Self::Rows, columns: &Self::Rows, out: &mut Self::Rows);
    /// Samples each request from its row of `logits`, among the ids below `vocab`, into its slot.
    fn sample(
        &self,
        logits: &Self::Rows,
        vocab: usize,
        step: &Self::Step,
        sampled: &mut Self::SampledTokens,
    );
}
