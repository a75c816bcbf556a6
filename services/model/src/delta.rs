//! The gated delta rule: a short convolution, a recurrence over its output, and a gated norm.

use tandem_checkpoint::ModelSpec;
use tandem_domain::LOG_ENTRIES;
use tandem_kernels::{DeltaHeads, DeviceError, Dtype, Ops, RecurrentState};

use crate::kv_pools::KvPools;
use crate::layers::{Linear, RmsNorm};
use crate::parallel::{Allocator, ProjectionInputs};
use crate::pass::Pass;

pub struct GatedDelta<B: Ops> {
    /// This rank's.
    pub heads: DeltaHeads,
    /// Its layer in the model.
    pub layer: usize,
    pub projections: Linear<B>,
    pub conv: B::Rows,
    pub rates: B::Rows,
    pub norm: RmsNorm<B>,
}

impl<B: Ops> GatedDelta<B> {
    /// Returns the input of the output projection, if that is wanted.
    pub fn forward<'a>(
        &self,
        pass: &mut Pass<'_, B>,
        DeltaBuffers { projected, qkv, read, normed, logs, .. }: &'a mut DeltaBuffers<B>,
        x: &B::Rows,
    ) -> Result<Option<&'a B::Rows>, DeviceError> {
        let Pass { backend, pools, .. } = *pass;
        let step = &pools.whole.step;
        let layer = pools.layers[self.layer].index;
        let state = &mut state(self.heads, pools, layer, &mut logs[layer]);
        self.projections.forward(backend, x, projected);
        backend.causal_conv(projected, &self.conv, step, state, qkv);
        backend.gated_delta_rule(qkv, projected, &self.rates, step, state, read);
        if !pass.end_write(self.layer)? {
            return Ok(None);
        }
        let RmsNorm { weight, eps } = &self.norm;
        let norm = |out: &mut _| backend.gated_norm(read, projected, self.heads, weight, *eps, out);
        Ok(Some(normed.compute(backend, norm)))
    }
}

fn state<'a, B: Ops>(
    heads: DeltaHeads,
    pools: &'a KvPools<B>,
    layer: usize,
    log: &'a mut B::Rows,
) -> RecurrentState<'a, B> {
    let snapshots = pools.snapshots.as_deref().expect("a model with the delta rule has snapshots");
    RecurrentState { heads, snapshots, layer, log }
}

/// The activations of all delta-rule layers, and the replay logs of each.
pub struct DeltaBuffers<B: Ops> {
    /// This rank's.
    heads: DeltaHeads,
    projected: B::Rows,
    qkv: B::Rows,
    /// What the queries read from the state.
    read: B::Rows,
    normed: ProjectionInputs<B>,
    logs: Vec<B::Rows>,
}

impl<B: Ops> DeltaBuffers<B> {
    /// For a model with these `heads`, and so many sequences' `logs`.
    pub fn new(
        allocator: &Allocator<'_, B>,
        spec: &ModelSpec,
        heads: DeltaHeads,
        logs: usize,
        operands: Dtype,
    ) -> Result<Self, DeviceError> {
        let Allocator { backend, rank, .. } = *allocator;
        let own = rank.delta_heads(heads);
        let outputs = rank.sharding.key_heads(heads).scaled(heads.group() * heads.value_dim);
        let log = |_| backend.rows(logs * LOG_ENTRIES, own.log_width());
        Ok(Self {
            heads: own,
            projected: allocator.rows(own.projected_width())?,
            qkv: allocator.rows(own.channels())?,
            read: allocator.rows(own.value_width())?,
            normed: allocator.projection_inputs(outputs, 1, operands)?,
            logs: (0..spec.recurrent_layers()).map(log).collect::<Result<_, _>>()?,
        })
    }

    /// Values in all the activations for one row.
    pub fn row_values(heads: DeltaHeads) -> usize {
        heads.projected_width() + heads.channels() + 2 * heads.value_width()
    }

    /// Stores the snapshots of the staged batch, which has no rows, in every layer.
    pub fn store_snapshots(&mut self, backend: &B, pools: &KvPools<B>) {
        for (layer, log) in self.logs.iter_mut().enumerate() {
            backend.store_snapshots(&pools.whole.step, &mut state(self.heads, pools, layer, log));
        }
    }
}
