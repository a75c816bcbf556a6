//! The operations of latent attention, each as one parallel loop or a few.

use std::cell::RefCell;

use super::grouped_gemm::Experts;
use super::kv::Kv;
use super::latent_attention::{TASK_GROUPS, Task};
use super::pool::Disjoint;
use super::routing::Routing;
use super::simd::vectorised;
use super::step::Step;
use super::{Cpu, gemm, latent_pages, rowwise};
use crate::host::Rows;
use crate::math::LANES;
use crate::{DeviceError, Epilogue, KvDtype, KvStore, LatentCache, LatentHeads, LatentOps, Ops};

thread_local! {
    /// What a task of attention works in, which is too large for a stack.
    static SCRATCH: RefCell<Vec<gemm::Line>> = const { RefCell::new(Vec::new()) };
}

/// A layer's heads, as the experts that every row uses.
pub struct LatentPlan {
    heads: LatentHeads,
    routing: Routing,
}

impl LatentOps for Cpu {
    type LatentPlan = LatentPlan;

    fn latent_plan(&self, _rows: usize, heads: LatentHeads) -> Result<LatentPlan, DeviceError> {
        Ok(LatentPlan { heads, routing: Routing::of_heads(heads.query) })
    }

    fn store_latents(
        &self,
        projected: &Rows,
        norm: &Rows,
        eps: f32,
        angles: &Rows,
        &LatentCache { step, kv, layer }: &LatentCache<'_, Step, Kv>,
        LatentPlan { heads, .. }: &LatentPlan,
    ) {
        assert_eq!([projected.width, norm.width], [heads.latent_dim(), heads.kv_lora_rank]);
        assert_eq!(kv.shape().heads, heads.pool_heads());
        self.pool.for_each(step.writes.len(), |index| {
            let write = &step.writes[index];
            let (block, first_slot) = write.slot.place();
            let page = &mut *kv.page_mut(layer, block);
            let mut latent = vec![0.0; 2 * heads.pool_heads().dim];
            for (row, slot) in write.rows.clone().zip(first_slot..) {
                let (compressed, key) = projected.row(row).split_at(heads.kv_lora_rank);
                let angles = angles.row(step.batch.path(row).position());
                vectorised!(self.vectors, |simd| {
                    rowwise::rms_norm(compressed, norm.row(0), eps, &mut latent);
                    heads.rotate(key, angles, &mut latent[heads.rope_at()..]);
                    latent_pages::write(heads, kv.dtype, &latent, page, slot);
                });
            }
        });
    }

    fn split_queries(
        &self,
        queries: &Rows,
        angles: &Rows,
        step: &Step,
        LatentPlan { heads, routing }: &mut LatentPlan,
        unrotated: &mut Rows,
        rotated: &mut Rows,
    ) {
        assert_eq!(queries.width, heads.query * heads.query_dim());
        assert_eq!([angles.width, rotated.width], [heads.rope_dim; 2]);
        routing.assign_all_experts(queries.len);
        let head_rows = queries.len * heads.query;
        let query = |index: usize| &queries.values()[index * heads.query_dim()..];
        self.for_rows(unrotated, head_rows, |index, out| {
            out.copy_from_slice(&query(index)[..heads.nope_dim]);
        });
        self.for_rows(rotated, head_rows, |index, out| {
            let angles = angles.row(step.batch.path(index / heads.query).position());
            let part = &query(index)[heads.nope_dim..];
            vectorised!(self.vectors, |simd| heads.rotate(part, angles, out));
        });
    }

    fn head_gemm(&self, x: &Rows, weights: &Experts, plan: &LatentPlan, out: &mut Rows) {
        self.grouped_gemm(x, weights, &Epilogue::NONE, &plan.routing, out);
    }

    fn attend_latents(
        &self,
        absorbed: &Rows,
        rotated: &Rows,
        scale: f32,
        &LatentCache { step, kv, layer }: &LatentCache<'_, Step, Kv>,
        LatentPlan { heads, .. }: &LatentPlan,
        out: &mut Rows,
    ) {
        let batch = &step.batch;
        assert_eq!([absorbed.width, out.width], [heads.kv_lora_rank; 2]);
        assert_eq!([absorbed.len, rotated.len], [batch.feeds().len() * heads.query; 2]);
        let guards: Vec<_> = batch.blocks().iter().map(|block| kv.page(layer, *block)).collect();
        let pages: Vec<_> = guards.iter().map(|page| &**page).collect();
        let out = &Disjoint::new(out.resize(absorbed.len));

        // Larger tasks widen each latent less often, but every thread needs one.
        let row_groups = heads.query.div_ceil(LANES);
        let size = (batch.feeds().len() * row_groups / self.pool.threads()).clamp(1, TASK_GROUPS);
        let mut tasks = Vec::new();
        for span in batch.spans() {
            let count = span.rows.len() * row_groups;
            let pages = &pages[span.table.clone()];
            for first in (0..count).step_by(size) {
                let groups = first..count.min(first + size);
                tasks.push(Task {
                    heads,
                    groups,
                    batch,
                    span,
                    pages,
                    absorbed,
                    rotated,
                    scale,
                    out,
                });
            }
        }
        self.pool.for_each(tasks.len(), |index| {
            let task = &tasks[index];
            SCRATCH.with_borrow_mut(|scratch| match kv.dtype {
                KvDtype::Bf16 => {
                    vectorised!(self.vectors, |simd| task.run::<_, u16>(simd, scratch))
                }
                KvDtype::Int8 => vectorised!(self.vectors, |simd| task.run::<_, i8>(simd, scratch)),
            });
        });
    }

    fn concat_heads(&self, x: &Rows, LatentPlan { heads, .. }: &LatentPlan, out: &mut Rows) {
        let width = heads.query * x.width;
        self.for_rows(out, x.len / heads.query, |row, out| {
            out.copy_from_slice(&x.values()[row * width..][..width]);
        });
    }
}
