//! The decoder layer: `h += attention(norm(h))`, then `h += mlp(norm(h))`.

use tandem_checkpoint::{AttentionSpec, DenseSpec, ModelSpec};
use tandem_kernels::{DeviceError, Dtype, Ops};

use crate::layers::{Linear, RmsNorm};

pub struct DecoderLayer<B: Ops> {
    pub input_norm: RmsNorm<B>,
    pub attention: Attention<B>,
    pub post_attention_norm: RmsNorm<B>,
    pub mlp: Mlp<B>,
}

impl<B: Ops> DecoderLayer<B> {
    pub fn attention_block(
        &self,
        pass: &mut Pass<'_, B>,
        buffers: &mut Buffers<B>,
        hidden: &mut B::Rows,
    ) -> Result<(), DeviceError> {
        let normed = self.input_norm.forward(pass.backend, hidden, &mut buffers.normed);
        self.attention.forward_add(pass, &mut buffers.attention, normed, hidden)
    }

    pub fn mlp_block(&self, backend: &B, buffers: &mut Buffers<B>, hidden: &mut B::Rows) {
        let normed = self.post_attention_norm.forward(backend, hidden, &mut buffers.normed);
        self.mlp.forward_add(backend, &mut buffers.mlp, normed, hidden);
    }
}

/// What the layers of one forward pass share.
pub struct Pass<'a, B: Ops> {
    pub backend: &'a B,
    pub step: &'a B::Step,
    pub kv: &'a B::Kv,
    pub angles: &'a B::Rows,
    /// A layer whose output nothing reads, so that it only has to write its KV.
    pub kv_only_layer: Option<usize>,
    /// Called with each layer as soon as the write of its KV is queued.
    pub on_kv_write: &'a mut dyn FnMut(usize) -> Result<(), DeviceError>,
}

pub struct Attention<B: Ops> {
    pub spec: AttentionSpec,
    /// Its layer in the KV pool.
    pub layer: usize,
    pub qkv: Linear<B>,
    /// A row for the queries and one for the keys.
    pub qk_norm: Option<RmsNorm<B>>,
    pub output: Linear<B>,
}

impl<B: Ops> Attention<B> {
    pub fn forward_add(
        &self,
        pass: &mut Pass<'_, B>,
        buffers: &mut AttentionBuffers<B>,
        x: &B::Rows,
        residual: &mut B::Rows,
    ) -> Result<(), DeviceError> {
        let Pass { backend, step, kv, angles, .. } = *pass;
        let AttentionBuffers { qkv, attended } = buffers;
        self.qkv.forward(backend, x, qkv);
        if let Some(norm) = &self.qk_norm {
            backend.norm_heads(qkv, self.spec.heads, &norm.weight, norm.eps);
        }
        backend.rope_and_store(qkv, angles, step, kv, self.layer);
        (pass.on_kv_write)(self.layer)?;
        if pass.kv_only_layer != Some(self.layer) {
            backend.attend(qkv, step, kv, self.layer, self.spec.sliding_window, attended);
            self.output.forward_add(backend, attended, residual);
        }
        Ok(())
    }
}

pub struct Mlp<B: Ops> {
    /// Its GEMM also gates, unless it has biases, which have to come first.
    pub gate_up: Linear<B>,
    pub down: Linear<B>,
}

impl<B: Ops> Mlp<B> {
    fn forward_add(
        &self,
        backend: &B,
        buffers: &mut MlpBuffers<B>,
        x: &B::Rows,
        residual: &mut B::Rows,
    ) {
        let MlpBuffers { ungated, activated } = buffers;
        match ungated {
            Some(ungated) => {
                self.gate_up.forward(backend, x, ungated);
                backend.gate(ungated, activated);
            }
            None => self.gate_up.forward(backend, x, activated),
        }
        self.down.forward_add(backend, activated, residual);
    }
}

/// The activations inside a layer. All layers use the same ones.
pub struct Buffers<B: Ops> {
    pub normed: B::Rows,
    pub attention: AttentionBuffers<B>,
    mlp: MlpBuffers<B>,
}

pub struct AttentionBuffers<B: Ops> {
    qkv: B::Rows,
    attended: B::Rows,
}

struct MlpBuffers<B: Ops> {
    /// Only where the MLP has biases.
    ungated: Option<B::Rows>,
    activated: B::Rows,
}

impl<B: Ops> Buffers<B> {
    /// For up to `rows` rows. The inputs of GEMMs are kept in the precision `operands`.
    pub fn new(
        backend: &B,
        spec: &ModelSpec,
        rows: usize,
        operands: Dtype,
    ) -> Result<Self, DeviceError> {
        let heads = spec.heads();
        let DenseSpec { intermediate_size, bias } = spec.dense();
        Ok(Self {
            normed: backend.operands(rows, spec.hidden_size, operands)?,
            attention: AttentionBuffers {
                qkv: backend.rows(rows, heads.qkv_width())?,
                attended: backend.operands(rows, heads.query * heads.dim, operands)?,
            },
            mlp: MlpBuffers {
                ungated: bias.then(|| backend.rows(rows, 2 * intermediate_size)).transpose()?,
                activated: backend.operands(rows, intermediate_size, operands)?,
            },
        })
    }

    /// Values in all the buffers for one row.
    pub fn row_values(spec: &ModelSpec) -> usize {
        let heads = spec.heads();
        let DenseSpec { intermediate_size, bias } = spec.dense();
        let mlp = intermediate_size * if bias { 3 } else { 1 };
        spec.hidden_size + heads.qkv_width() + heads.query * heads.dim + mlp
    }
}
