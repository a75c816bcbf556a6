//! The operations of latent attention as launches. Each argument list is that of its kernel.

use std::sync::Arc;

use super::Cuda;
use super::grouped_gemm::Experts;
use super::kv::Kv;
use super::latent_programs::{BLOCK_QUERIES, RANKS, ROPE_DIM};
use super::launch::{Argument, Kernel, arguments};
use super::limits::NO_WINDOW;
use super::program::Program;
use super::routing::Routing;
use super::rows::{Rows, covered};
use super::step::Step;
use crate::{DeviceError, Epilogue, KvDtype, KvStore, LatentCache, LatentHeads, LatentOps, Router};

/// A layer's heads, as the experts that every row uses, and their kernels.
pub struct LatentPlan {
    heads: LatentHeads,
    kv_dtype: KvDtype,
    routing: Routing,
    store: Arc<Kernel>,
    split: Arc<Kernel>,
    concat: Arc<Kernel>,
    attention: Arc<Kernel>,
}

impl LatentPlan {
    /// The pages of a cache that was made for these heads.
    fn pages<'a>(&self, cache: &LatentCache<'a, Step, Kv>) -> Argument<'a> {
        let LatentCache { step, kv, layer } = *cache;
        assert!(kv.shape().heads == self.heads.pool_heads() && kv.dtype == self.kv_dtype);
        assert!(step.shape.heads == self.heads.step_heads());
        assert!(step.shape.blocks == kv.shape().blocks);
        kv.layer(layer)
    }

    fn check_angles(&self, angles: &Rows, step: &Step) {
        assert!(angles.width == self.heads.rope_dim && step.limits.position <= angles.len);
    }
}

impl LatentOps for Cuda {
    type LatentPlan = LatentPlan;

    fn latent_plan(&self, rows: usize, heads: LatentHeads) -> Result<LatentPlan, DeviceError> {
        let rank = RANKS.into_iter().find(|rank| heads.kv_lora_rank <= *rank);
        let Some(rank) = rank.filter(|_| heads.rope_dim <= ROPE_DIM) else {
            let [.., most] = RANKS;
            return Err(DeviceError::Unavailable(format!(
                "a GPU takes a kv_lora_rank of up to {most} and a qk_rope_head_dim of up to \
                 {ROPE_DIM}, and this model has {heads}; use --device cpu"
            )));
        };
        let mut programs = Vec::from(Program::latent_rows());
        programs.push(Program::latent_attention(rank, self.kv_dtype));
        let kernels = self.device.kernels(&programs)?;
        let [store, split, concat, attention] = std::array::from_fn(|at| Arc::clone(&kernels[at]));
        let routing = self.new_routing(rows, Router::top_k(heads.query, heads.query))?;
        Ok(LatentPlan { heads, kv_dtype: self.kv_dtype, routing, store, split, concat, attention })
    }

    fn store_latents(
        &self,
        projected: &Rows,
        norm: &Rows,
        eps: f32,
        angles: &Rows,
        cache: &LatentCache<'_, Step, Kv>,
        plan: &LatentPlan,
    ) {
        let heads = plan.heads;
        assert!(projected.width == heads.latent_dim() && projected.len == cache.step.len());
        assert!(norm.width == heads.kv_lora_rank && norm.len > 0);
        plan.check_angles(angles, cache.step);
        let arguments = arguments![
            &cache.step.records,
            projected.fp32(),
            projected.stride(),
            norm.fp32(),
            eps,
            angles.fp32(),
            angles.stride(),
            usize::from(heads.is_interleaved),
            plan.pages(cache),
            heads.pool_heads().dim,
            heads.kv_lora_rank,
            heads.rope_at(),
            heads.rope_dim,
            usize::from(plan.kv_dtype == KvDtype::Int8),
        ];
        self.launch(&plan.store, covered(projected.len), arguments);
    }

    fn split_queries(
        &self,
        queries: &Rows,
        angles: &Rows,
        step: &Step,
        plan: &mut LatentPlan,
        unrotated: &mut Rows,
        rotated: &mut Rows,
    ) {
        let heads = plan.heads;
        assert!(queries.width == heads.query * heads.query_dim() && queries.len == step.len());
        plan.check_angles(angles, step);
        unrotated.resize(step.len() * heads.query, heads.nope_dim);
        rotated.resize(step.len() * heads.query, heads.rope_dim);
        self.choose_grouped_tiling(step.len(), &mut plan.routing);
        let arguments = arguments![
            &step.records,
            queries.fp32(),
            queries.stride(),
            heads.query,
            heads.nope_dim,
            heads.rope_dim,
            angles.fp32(),
            usize::from(heads.is_interleaved),
            &unrotated.memory,
            unrotated.stride(),
            unrotated.dtype as usize,
            rotated.fp32(),
            rotated.stride(),
            plan.routing.tiling.rows,
            &plan.routing.plan,
            &plan.routing.sorted,
        ];
        let warps = covered(step.len()) * heads.query;
        self.launch(&plan.split, warps.div_ceil(plan.split.threads as usize / 32), arguments);
    }

    fn head_gemm(&self, x: &Rows, weights: &Experts, plan: &LatentPlan, out: &mut Rows) {
        self.defer(self.launch_grouped_gemm(x, weights, &Epilogue::NONE, &plan.routing, out));
    }

    fn attend_latents(
        &self,
        absorbed: &Rows,
        rotated: &Rows,
        scale: f32,
        cache: &LatentCache<'_, Step, Kv>,
        plan: &LatentPlan,
        out: &mut Rows,
    ) {
        let heads = plan.heads;
        let step = cache.step;
        assert_eq!([absorbed.width, rotated.width], [heads.kv_lora_rank, heads.rope_dim]);
        assert_eq!([absorbed.len, rotated.len], [step.len() * heads.query; 2]);
        out.resize(absorbed.len, heads.kv_lora_rank);
        // The kernels take a row's head rows, with their padding, for one row of whole heads.
        let dim = out.stride();
        assert_eq!(dim, heads.step_heads().dim);
        let arguments = arguments![
            &step.records,
            step.tiling.task_queries() / BLOCK_QUERIES,
            absorbed.fp32(),
            rotated.fp32(),
            heads.query,
            dim,
            plan.pages(cache),
            heads.pool_heads().dim,
            heads.rope_at(),
            heads.rope_dim,
            NO_WINDOW,
            scale * std::f32::consts::LOG2_E,
            &out.memory,
            out.dtype as usize,
            &step.partials,
        ];
        // Blocks loop over the tasks, and a multiprocessor has room for one.
        let rows = covered(step.len());
        let waves = (rows / 8).clamp(1, 16);
        self.launch(&plan.attention, self.gpu().multiprocessors * waves, arguments);
        self.merge_splits(step, NO_WINDOW, false, None, out, heads.query * dim);
    }

    fn concat_heads(&self, x: &Rows, plan: &LatentPlan, out: &mut Rows) {
        let heads = plan.heads.query;
        let rows = out.resize(x.len / heads, heads * x.width);
        let arguments = arguments![
            &plan.routing.plan,
            x.fp32(),
            x.stride(),
            heads,
            x.width,
            &out.memory,
            out.stride(),
            out.dtype as usize,
        ];
        let row_blocks = out.width.div_ceil(plan.concat.threads as usize);
        self.launch(&plan.concat, rows * row_blocks, arguments);
    }
}
