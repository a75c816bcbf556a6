//! The decoder layer: `h += mixer(norm(h))`, then `h += ffn(norm(h))`.

use tandem_checkpoint::{ModelSpec, Rank};
use tandem_kernels::{DeviceError, Dtype, Ops};

use crate::attention::{Attention, AttentionBuffers};
use crate::delta::{DeltaBuffers, GatedDelta};
use crate::ffn::{Ffn, FfnBuffers, FfnPass};
use crate::kv_pools::KvBlocks;
use crate::latent::{LatentAttention, LatentBuffers};
use crate::layers::{Projection, Residual, RmsNorm};
use crate::parallel::Allocator;
use crate::pass::Pass;

pub struct DecoderLayer<B: Ops> {
    pub input_norm: RmsNorm<B>,
    pub mixer: Mixer<B>,
    pub mixer_output: Projection<B>,
    pub post_attention_norm: RmsNorm<B>,
    pub ffn: Ffn<B>,
}

/// What mixes a token with earlier ones.
pub enum Mixer<B: Ops> {
    Attention(Attention<B>),
    GatedDelta(GatedDelta<B>),
    LatentAttention(LatentAttention<B>),
}

impl<B: Ops> DecoderLayer<B> {
    pub fn mixer_block(
        &self,
        pass: &mut Pass<'_, B>,
        buffers: &mut Buffers<B>,
        hidden: &mut B::Rows,
    ) -> Result<(), DeviceError> {
        let normed = self.input_norm.forward(pass.backend, hidden, &mut buffers.normed);
        self.mix_add(pass, &mut buffers.mixer, &mut buffers.residual, normed, hidden)
    }

    pub fn ffn_block(&self, pass: &FfnPass<'_, B>, buffers: &mut Buffers<B>, hidden: &mut B::Rows) {
        let normed = self.post_attention_norm.forward(pass.backend, hidden, &mut buffers.normed);
        self.ffn.forward_add(pass, &mut buffers.ffn, &mut buffers.residual, normed, hidden);
    }

    /// Adds what the mixer makes of `x` to `hidden`.
    pub fn mix_add(
        &self,
        pass: &mut Pass<'_, B>,
        buffers: &mut MixerBuffers<B>,
        Residual { columns, add }: &mut Residual<B>,
        x: &B::Rows,
        hidden: &mut B::Rows,
    ) -> Result<(), DeviceError> {
        let backend = pass.backend;
        let mixed = match &self.mixer {
            Mixer::Attention(attention) => {
                attention.forward(pass, own(&mut buffers.attention), x)?
            }
            Mixer::GatedDelta(delta) => delta.forward(pass, own(&mut buffers.delta), x)?,
            Mixer::LatentAttention(latent) => latent.forward(pass, own(&mut buffers.latent), x)?,
        };
        if let Some(mixed) = mixed {
            columns
                .update(backend, hidden, |own| add.apply(backend, &self.mixer_output, mixed, own));
        }
        Ok(())
    }
}

fn own<T>(buffers: &mut Option<T>) -> &mut T {
    buffers.as_mut().expect("each mixer has buffers")
}

/// The activations inside a layer. All layers use the same ones.
pub struct Buffers<B: Ops> {
    pub normed: B::Rows,
    pub mixer: MixerBuffers<B>,
    pub residual: Residual<B>,
    ffn: FfnBuffers<B>,
}

/// Those of each kind of mixer that the model has.
pub struct MixerBuffers<B: Ops> {
    attention: Option<AttentionBuffers<B>>,
    latent: Option<LatentBuffers<B>>,
    pub delta: Option<DeltaBuffers<B>>,
}

impl<B: Ops> Buffers<B> {
    /// The inputs of GEMMs are kept in the precision `operands`.
    pub fn new(
        allocator: &Allocator<'_, B>,
        spec: &ModelSpec,
        blocks: KvBlocks,
        operands: Dtype,
    ) -> Result<Self, DeviceError> {
        let delta = spec.delta_heads().zip(blocks.recurrent);
        let delta = delta
            .map(|(heads, pools)| DeltaBuffers::new(allocator, spec, heads, pools.logs, operands));
        let latent = spec.latent().map(|latent| LatentBuffers::new(allocator, latent, operands));
        let attention = latent.is_none().then(|| AttentionBuffers::new(allocator, spec, operands));
        Ok(Self {
            normed: allocator.backend.operands(allocator.rows, spec.hidden_size, operands)?,
            mixer: MixerBuffers {
                attention: attention.transpose()?,
                latent: latent.transpose()?,
                delta: delta.transpose()?,
            },
            residual: Residual::new(allocator, spec)?,
            ffn: FfnBuffers::new(allocator, spec, operands)?,
        })
    }

    /// Values in all the buffers of a rank for one row.
    pub fn row_values(spec: &ModelSpec, rank: Rank) -> usize {
        let branches = spec.multipliers.map_or(0, |_| spec.hidden_size);
        let delta = spec.delta_heads().map_or(0, DeltaBuffers::<B>::row_values);
        let attention = match spec.latent() {
            Some(latent) => LatentBuffers::<B>::row_values(latent, rank.latent_heads(latent.heads)),
            None => AttentionBuffers::<B>::row_values(spec),
        };
        spec.hidden_size + attention + delta + branches + FfnBuffers::<B>::row_values(spec)
    }
}
