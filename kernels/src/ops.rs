//! The operations of a forward pass.

use crate::{Batch, Collective, Epilogue, Heads, RowSet, SlotList, Softmax};
use crate::{LatentOps, RecurrentOps};

/// The operations on a [`Device`](crate::Device)'s buffers. Each has a [reference](crate::Reference) and
/// [conformance](crate::conformance) cases.
///
/// Operations are queued in order and may return before they have run; a fault surfaces at the next
/// call that waits. An operation sets how many rows of its output are in use. Mismatched shapes are a
/// bug in the caller, and panic.
pub trait Ops: Collective + LatentOps + RecurrentOps {
    /// Makes `batch` the content of `step`.
    fn stage(&self, batch: &Batch, step: &mut Self::Step);
    /// Looks up the embedding of each row's token. A [portion](crate::Portion::Outputs) of a table gives zeros
    /// for the tokens that it lacks.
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
    /// Multiplies each value by `factor`.
    fn scale(&self, factor: f32, x: &mut Self::Rows);
    /// Adds `factor` times each row of `x` to that of `out`.
    fn add_scaled(&self, x: &Self::Rows, factor: f32, out: &mut Self::Rows);
    /// Sets `out` to `silu(first half of x) * second half`, for weights whose biases come between
    /// their GEMM and their gating.
    fn gate(&self, x: &Self::Rows, out: &mut Self::Rows);
    /// Normalises each query and key head in place, as [`rms_norm`](Self::rms_norm) does a row.
    /// `weights` has a row for the queries and one for the keys.
    fn norm_heads(&self, qkv: &mut Self::Rows, heads: Heads, weights: &Self::Rows, eps: f32);
    /// Rotates queries and keys in place, and writes keys and values to the pool. Row `p` of
    /// `angles` holds the cosines of position `p`, then the sines. Only as many leading values of a
    /// head are rotated as such a row has, and without `angles` none are.
    fn rope_and_store(
        &self,
        qkv: &mut Self::Rows,
        angles: Option<&Self::Rows>,
        step: &Self::Step,
        kv: &Self::Kv,
        layer: usize,
    );
    /// Attends each row's queries to the stored keys and values on its [path](Batch::path), in the order of
    /// their positions. Blocks that lie wholly before a row's window may be read, but only have to hold
    /// finite values.
    fn attend(
        &self,
        qkv: &Self::Rows,
        step: &Self::Step,
        kv: &Self::Kv,
        layer: usize,
        softmax: &Softmax<'_, Self::Rows>,
        out: &mut Self::Rows,
    );
    /// Copies each [moved](SlotList::MovedFrom) slot in every layer of a pool of KV or states, one after another.
    fn move_slots(&self, step: &Self::Step, kv: &Self::Kv);
    /// Chooses the experts of each row of router `logits`, which are the step's `rows`. The one row of
    /// `selection_bias` is added to what experts are ranked by, and does not reach their weights.
    fn route(
        &self,
        logits: &Self::Rows,
        selection_bias: Option<&Self::Rows>,
        step: &Self::Step,
        rows: RowSet,
        routing: &mut Self::Routing,
    );
    /// Sets each assignment's row of `out` to a product with its expert's weight, and reads no other
    /// expert. Gated weights take the row of `x` that was routed, and others the assignment's row of `x`.
    fn grouped_gemm(
        &self,
        x: &Self::Rows,
        experts: &Self::Experts,
        epilogue: &Epilogue<'_, Self::Rows>,
        routing: &Self::Routing,
        out: &mut Self::Rows,
    );
    /// Adds to each row of `out` the weighted sum of its assignments' rows of `x`, in their order.
    fn combine(&self, x: &Self::Rows, routing: &Self::Routing, out: &mut Self::Rows);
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
