//! Grouped-query attention.

use tandem_checkpoint::{AttentionSpec, LayerSpec, ModelSpec};
use tandem_kernels::{DeviceError, Dtype, Ops, Softmax};

use crate::kv_pools::KvPool;
use crate::layers::{Linear, RmsNorm};
use crate::parallel::{Allocator, ProjectionInputs};
use crate::pass::Pass;

pub struct Attention<B: Ops> {
    /// With this rank's heads.
    pub spec: AttentionSpec,
    /// Its layer in the model.
    pub layer: usize,
    pub qkv: Linear<B>,
    /// A row for the queries and one for the keys.
    pub qk_norm: Option<RmsNorm<B>>,
    pub sinks: Option<B::Rows>,
    pub output_gate: Option<Linear<B>>,
}

impl<B: Ops> Attention<B> {
    /// Returns the input of the output projection, if that is wanted.
    pub fn forward<'a>(
        &self,
        pass: &mut Pass<'_, B>,
        AttentionBuffers { qkv, gating, attended }: &'a mut AttentionBuffers<B>,
        x: &B::Rows,
    ) -> Result<Option<&'a B::Rows>, DeviceError> {
        let Pass { backend, pools, angles, .. } = *pass;
        let (KvPool { kv, step }, kv_layer) = pools.of_layer(self.layer);
        self.qkv.forward(backend, x, qkv);
        if let Some(norm) = &self.qk_norm {
            backend.norm_heads(qkv, self.spec.heads, &norm.weight, norm.eps);
        }
        backend.rope_and_store(qkv, (!self.spec.lacks_rope).then_some(angles), step, kv, kv_layer);
        if !pass.end_write(self.layer)? {
            return Ok(None);
        }
        let attend = |out: &mut _| backend.attend(qkv, step, kv, kv_layer, &self.softmax(), out);
        let (Some(linear), Some(Gating { gate, ungated })) = (&self.output_gate, gating) else {
            return Ok(Some(attended.compute(backend, attend)));
        };
        attend(ungated);
        linear.forward(backend, x, gate);
        Ok(Some(attended.compute(backend, |out| backend.sigmoid_gate(ungated, gate, out))))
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

/// The activations of all layers with attention.
pub struct AttentionBuffers<B: Ops> {
    qkv: B::Rows,
    gating: Option<Gating<B>>,
    attended: ProjectionInputs<B>,
}

struct Gating<B: Ops> {
    gate: B::Rows,
    ungated: B::Rows,
}

fn gates_output(spec: &ModelSpec) -> bool {
    spec.layers.iter().filter_map(LayerSpec::attention).any(|attention| attention.gates_output)
}

impl<B: Ops> AttentionBuffers<B> {
    /// The inputs of GEMMs are kept in the precision `operands`.
    pub fn new(
        allocator: &Allocator<'_, B>,
        spec: &ModelSpec,
        operands: Dtype,
    ) -> Result<Self, DeviceError> {
        let heads = spec.heads();
        let own = allocator.rank.heads(heads);
        let mut gating = None;
        if gates_output(spec) {
            let rows = || allocator.rows(own.query * own.dim);
            gating = Some(Gating { gate: rows()?, ungated: rows()? });
        }
        let attended = allocator.rank.sharding.query_heads(heads).scaled(heads.dim);
        Ok(Self {
            qkv: allocator.rows(own.qkv_width())?,
            gating,
            attended: allocator.projection_inputs(attended, 1, operands)?,
        })
    }

    /// Values in all the buffers for one row.
    pub fn row_values(spec: &ModelSpec) -> usize {
        let heads = spec.heads();
        let outputs = if gates_output(spec) { 3 } else { 1 };
        heads.qkv_width() + outputs * heads.query * heads.dim
    }
}
