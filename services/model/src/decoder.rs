//! The decoder layer: `h += attention(norm(h))`, then `h += ffn(norm(h))`.

use tandem_checkpoint::{AttentionSpec, ModelSpec};
use tandem_kernels::{DeviceError, Dtype, Ops, Softmax};

use crate::ffn::{Ffn, FfnBuffers, FfnPass};
use crate::kv_pools::{KvPool, KvPools};
use crate::layers::{Linear, Projection, Residual, RmsNorm};
use crate::parallel::{Allocator, ProjectionInputs};

pub struct DecoderLayer<B: Ops> {
    pub input_norm: RmsNorm<B>,
    pub attention: Attention<B>,
    pub post_attention_norm: RmsNorm<B>,
    pub ffn: Ffn<B>,
}

impl<B: Ops> DecoderLayer<B> {
    pub fn attention_block(
        &self,
        pass: &mut Pass<'_, B>,
        buffers: &mut Buffers<B>,
        hidden: &mut B::Rows,
    ) -> Result<(), DeviceError> {
        let normed = self.input_norm.forward(pass.backend, hidden, &mut buffers.normed);
        self.attention.forward_add(
            pass,
            &mut buffers.attention,
            &mut buffers.residual,
            normed,
            hidden,
        )
    }

    pub fn ffn_block(&self, pass: &FfnPass<'_, B>, buffers: &mut Buffers<B>, hidden: &mut B::Rows) {
        let normed = self.post_attention_norm.forward(pass.backend, hidden, &mut buffers.normed);
        self.ffn.forward_add(pass, &mut buffers.ffn, &mut buffers.residual, normed, hidden);
    }
}

/// What the layers of one forward pass share.
pub struct Pass<'a, B: Ops> {
    pub backend: &'a B,
    pub pools: &'a KvPools<B>,
    pub angles: &'a B::Rows,
    /// A layer whose output nothing reads, so that it only has to write its KV.
    pub kv_only_layer: Option<usize>,
    /// Called with each layer as soon as the write of its KV is queued.
    pub on_kv_write: &'a mut dyn FnMut(usize) -> Result<(), DeviceError>,
}

pub struct Attention<B: Ops> {
    /// With this rank's heads.
    pub spec: AttentionSpec,
    /// Its layer in the model.
    pub layer: usize,
    pub qkv: Linear<B>,
    /// A row for the queries and one for the keys.
    pub qk_norm: Option<RmsNorm<B>>,
    pub sinks: Option<B::Rows>,
    pub output: Projection<B>,
}

impl<B: Ops> Attention<B> {
    pub fn forward_add(
        &self,
        pass: &mut Pass<'_, B>,
        buffers: &mut AttentionBuffers<B>,
        Residual { columns, add }: &mut Residual<B>,
        x: &B::Rows,
        hidden: &mut B::Rows,
    ) -> Result<(), DeviceError> {
        let Pass { backend, pools, angles, .. } = *pass;
        let (KvPool { kv, step }, kv_layer) = pools.of_layer(self.layer);
        let AttentionBuffers { qkv, attended } = buffers;
        self.qkv.forward(backend, x, qkv);
        if let Some(norm) = &self.qk_norm {
            backend.norm_heads(qkv, self.spec.heads, &norm.weight, norm.eps);
        }
        backend.rope_and_store(qkv, (!self.spec.lacks_rope).then_some(angles), step, kv, kv_layer);
        (pass.on_kv_write)(self.layer)?;
        if pass.kv_only_layer != Some(self.layer) {
            let attend =
                |out: &mut _| backend.attend(qkv, step, kv, kv_layer, &self.softmax(), out);
            let attended = attended.compute(backend, attend);
            columns.update(backend, hidden, |own| add.apply(backend, &self.output, attended, own));
        }
        Ok(())
    }

    fn softmax(&self) -> Softmax<'_, B::Rows> {
        let AttentionSpec { heads, scale, sliding_window: window, is_bidirectional, .. } =
            self.spec;
        Softmax {
            scale: scale.unwrap_or(heads.scale()),
            window,
            sinks: self.sinks.as_ref(),
            is_bidirectional,
        }
    }
}

/// The activations inside a layer. All layers use the same ones.
pub struct Buffers<B: Ops> {
    pub normed: B::Rows,
    pub attention: AttentionBuffers<B>,
    pub residual: Residual<B>,
    ffn: FfnBuffers<B>,
}

pub struct AttentionBuffers<B: Ops> {
    qkv: B::Rows,
    attended: ProjectionInputs<B>,
}

impl<B: Ops> Buffers<B> {
    /// The inputs of GEMMs are kept in the precision `operands`.
    pub fn new(
        allocator: &Allocator<'_, B>,
        spec: &ModelSpec,
        operands: Dtype,
    ) -> Result<Self, DeviceError> {
        let heads = spec.heads();
        let attended = allocator.rank.sharding.query_heads(heads).scaled(heads.dim);
        Ok(Self {
            normed: allocator.backend.operands(allocator.rows, spec.hidden_size, operands)?,
            attention: AttentionBuffers {
                qkv: allocator.rows(allocator.rank.heads(heads).qkv_width())?,
                attended: allocator.projection_inputs(attended, 1, operands)?,
            },
            residual: Residual::new(allocator, spec)?,
            ffn: FfnBuffers::new(allocator, spec, operands)?,
        })
    }

    /// Values in all the buffers for one row.
    pub fn row_values(spec: &ModelSpec) -> usize {
        let heads = spec.heads();
        let branches = spec.multipliers.map_or(0, |_| spec.hidden_size);
        let attention = heads.qkv_width() + heads.query * heads.dim;
        spec.hidden_size + attention + branches + FfnBuffers::<B>::row_values(spec)
    }
}
