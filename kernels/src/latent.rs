//! Multi-head latent attention (MLA), in its absorbed form for every row.
//!
//! A token's *latent* is its compressed KV and one rotated key, which all heads share. Each head's key projection
//! is folded into its query, the heads attend to the latents, and each then applies its value projection. Expanding
//! the latents for prefill would take fewer operations, but would give other bits than decoding does.

use crate::{Device, DeviceError, LatentHeads};

/// One layer of a [pool of latents](LatentHeads::pool_heads), and the batch over it.
pub struct LatentCache<'a, Step, Kv> {
    /// It was made for the [step's heads](LatentHeads::step_heads).
    pub step: &'a Step,
    /// The pool.
    pub kv: &'a Kv,
    /// The layer in that pool.
    pub layer: usize,
}

/// The operations of latent attention. *Head rows* have one row for each head of each of a step's rows, row by row.
pub trait LatentOps: Device {
    /// A layer's heads, and how a step's head rows are grouped by head.
    type LatentPlan: Send;

    /// Allocates a plan for steps of up to so many `rows`. A device refuses heads that it has no kernel for.
    fn latent_plan(&self, rows: usize, heads: LatentHeads)
    -> Result<Self::LatentPlan, DeviceError>;
    /// Writes each row's latent to the pool. Its compressed KV is first [normalised](crate::Ops::rms_norm) with the
    /// one row of `norm`, and its key rotated by its position's row of `angles`.
    fn store_latents(
        &self,
        projected: &Self::Rows,
        norm: &Self::Rows,
        eps: f32,
        angles: &Self::Rows,
        cache: &LatentCache<'_, Self::Step, Self::Kv>,
        plan: &Self::LatentPlan,
    );
    /// Makes head rows of the two parts of the `queries`, rotates the second, and plans the step. `unrotated` may be
    /// [operands](Device::operands).
    fn split_queries(
        &self,
        queries: &Self::Rows,
        angles: &Self::Rows,
        step: &Self::Step,
        plan: &mut Self::LatentPlan,
        unrotated: &mut Self::Rows,
        rotated: &mut Self::Rows,
    );
    /// Multiplies each head row by its head's weight, as a [grouped GEMM](crate::Ops::grouped_gemm) whose experts
    /// are the heads.
    fn head_gemm(
        &self,
        x: &Self::Rows,
        weights: &Self::Experts,
        plan: &Self::LatentPlan,
        out: &mut Self::Rows,
    );
    /// Attends each head row to the latents on its row's [path](crate::Batch::path), and sets `out` to its mix of
    /// their compressed KV. Eight-bit latents are first scaled and rounded to bfloat16. `out` may be
    /// [operands](Device::operands).
    fn attend_latents(
        &self,
        absorbed: &Self::Rows,
        rotated: &Self::Rows,
        scale: f32,
        cache: &LatentCache<'_, Self::Step, Self::Kv>,
        plan: &Self::LatentPlan,
        out: &mut Self::Rows,
    );
    /// Sets each row of `out` to its head rows of `x`, side by side. `out` may be [operands](Device::operands).
    fn concat_heads(&self, x: &Self::Rows, plan: &Self::LatentPlan, out: &mut Self::Rows);
}
