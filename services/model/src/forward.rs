//! The forward pass.

use std::sync::Arc;

use tandem_domain::Blocks;
use tandem_kernels::{Backend, Batch, DeviceError, KvShape};

use crate::{Config, Model};

/// A model with a KV pool and all the buffers of a step, allocated once.
pub struct Runner<B: Backend> {
    model: Arc<Model<B>>,
    kv: Arc<B::Kv>,
    step: B::Step,
    angles: B::Rows,
    residual: B::Rows,
    normed: B::Rows,
    qkv: B::Rows,
    attended: B::Rows,
    activated: B::Rows,
    drawn: B::Rows,
    logits: B::Rows,
}

impl<B: Backend> Runner<B> {
    /// Prepares for batches of up to `rows` rows over a pool of `blocks`.
    pub fn new(
        backend: &B,
        model: Arc<Model<B>>,
        rows: usize,
        blocks: Blocks,
    ) -> Result<Self, DeviceError> {
        let config = &model.checkpoint.config;
        let Config { layers, width, inner_width, heads, embeddings, context, .. } = *config;
        let shape = KvShape { layers, heads, blocks };
        Ok(Self {
            kv: Arc::new(backend.kv(shape)?),
            step: backend.step(rows, shape)?,
            angles: backend.upload(&angles(config, context.min(blocks.tokens())), heads.dim)?,
            residual: backend.rows(rows, width)?,
            normed: backend.rows(rows, width)?,
            qkv: backend.rows(rows, heads.qkv_width())?,
            attended: backend.rows(rows, heads.query * heads.dim)?,
            activated: backend.rows(rows, inner_width)?,
            drawn: backend.rows(rows, width)?,
            logits: backend.rows(rows, embeddings)?,
            model,
        })
    }

    /// Bytes that the buffers of a step take for each row.
    pub fn row_bytes(config: &Config) -> u64 {
        let Config { width, inner_width, heads, embeddings, .. } = *config;
        let values =
            3 * width + heads.qkv_width() + heads.query * heads.dim + inner_width + embeddings;
        (values * size_of::<f32>()) as u64
    }

    /// The KV pool.
    pub fn kv(&self) -> &Arc<B::Kv> {
        &self.kv
    }

    /// Queues one pass over `batch`, and its draws among the ids below `vocab`. `stored` is
    /// called with each layer as soon as the write of that layer's KV is queued.
    pub fn forward(
        &mut self,
        backend: &B,
        batch: &Batch,
        vocab: usize,
        picks: &mut B::Picks,
        mut stored: impl FnMut(usize),
    ) {
        let Self { model, kv, step, angles, residual, normed, qkv, attended, activated, .. } = self;
        let eps = model.checkpoint.config.norm_eps;
        backend.stage(batch, step);
        backend.embed(&model.embedding, step, picks, residual);
        for (index, layer) in model.layers.iter().enumerate() {
            backend.rms_norm(residual, &layer.attention_norm, eps, normed);
            backend.product(normed, &layer.qkv, qkv);
            backend.rope_and_store(qkv, angles, step, kv, index);
            stored(index);
            if index + 1 == model.layers.len() && batch.draws().is_empty() {
                return;
            }
            backend.attend(qkv, step, kv, index, attended);
            backend.add_product(attended, &layer.attention_out, residual);
            backend.rms_norm(residual, &layer.mlp_norm, eps, normed);
            backend.product(normed, &layer.gate_up, activated);
            backend.add_product(activated, &layer.down, residual);
        }
        backend.gather(residual, step, &mut self.drawn);
        backend.rms_norm(&self.drawn, &model.final_norm, eps, normed);
        backend.product(
            normed,
            model.output.as_ref().unwrap_or(&model.embedding),
            &mut self.logits,
        );
        backend.sample(&self.logits, vocab, step, picks);
    }
}

/// Each position's cosines, then its sines. Frequencies and angles are rounded to fp32 as they
/// were in training. The functions are libm's pure-Rust ones, which agree on every platform.
fn angles(config: &Config, positions: usize) -> Vec<f32> {
    let dim = config.heads.dim;
    let frequency =
        |i: usize| 1.0 / libm::pow(config.rope_theta, (2 * i) as f64 / dim as f64) as f32;
    let frequencies: Vec<f32> = (0..dim / 2).map(frequency).collect();
    let mut table = Vec::with_capacity(positions * dim);
    for position in 0..positions {
        table.extend(frequencies.iter().map(|f| libm::cosf(position as f32 * f)));
        table.extend(frequencies.iter().map(|f| libm::sinf(position as f32 * f)));
    }
    table
}
