//! A model's KV pools: one that keeps all tokens, and perhaps one for layers that keep only a window, or one
//! for snapshots of recurrent state.

use std::sync::Arc;

use tandem_checkpoint::ModelSpec;
use tandem_domain::{Blocks, RecurrentPools};
use tandem_kernels::{Batch, DeviceError, KvShape, Ops};

use crate::parallel::Allocator;

/// The sizes of a model's KV pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvBlocks {
    /// Of the pool that keeps all tokens.
    pub whole: Blocks,
    /// Of the pool of the [freed layers](ModelSpec::freed_layers). Without it they keep all tokens too.
    pub windows: Option<Blocks>,
    /// Set if the model has recurrent state.
    pub recurrent: Option<RecurrentPools>,
}

impl KvBlocks {
    /// One pool for all layers.
    pub const fn whole(whole: Blocks) -> Self {
        Self { whole, windows: None, recurrent: None }
    }
}

/// Where a decoder layer keeps its KV or its state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvLayer {
    /// The pool.
    pub pool: PoolKind,
    /// Its layer in that pool.
    pub index: usize,
}

/// The pools that a model may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolKind {
    /// The KV of the layers that keep all tokens.
    Whole,
    /// The KV of those that keep only a window.
    Windows,
    /// The recurrent state of the layers that keep no KV.
    Snapshots,
    /// The hidden states that it keeps for its draft.
    States,
}

/// A pool, and the current batch over its block tables.
pub struct KvPool<B: Ops> {
    pub kv: Arc<B::Kv>,
    pub step: B::Step,
}

pub struct KvPools<B: Ops> {
    pub whole: KvPool<B>,
    pub windows: Option<KvPool<B>>,
    pub snapshots: Option<Arc<B::Kv>>,
    /// For each decoder layer.
    pub layers: Vec<KvLayer>,
    window_batch: Batch,
}

impl<B: Ops> KvPools<B> {
    /// For a rank's heads, and sequences of up to `context` tokens.
    pub fn new(
        allocator: &Allocator<'_, B>,
        spec: &ModelSpec,
        blocks: KvBlocks,
        context: usize,
    ) -> Result<Self, DeviceError> {
        let Allocator { backend, rank, rows, .. } = *allocator;
        let mut layers = Vec::<KvLayer>::new();
        let count = |layers: &[KvLayer], pool| layers.iter().filter(|own| own.pool == pool).count();
        for (layer, is_freed) in spec.layers.iter().zip(spec.freed_layers()) {
            let pool = match layer.delta_heads() {
                Some(_) => PoolKind::Snapshots,
                None if is_freed && blocks.windows.is_some() => PoolKind::Windows,
                None => PoolKind::Whole,
            };
            layers.push(KvLayer { pool, index: count(&layers, pool) });
        }
        let snapshots = spec.delta_heads().zip(blocks.recurrent).map(|(heads, pools)| {
            backend.states(
                rank.delta_heads(heads).snapshot_pool(spec.recurrent_layers(), pools.snapshots),
            )
        });
        let pool = |kind, blocks| {
            let shape =
                KvShape { layers: count(&layers, kind), heads: rank.heads(spec.heads()), blocks };
            let kv = Arc::new(backend.kv(shape)?);
            let step =
                backend.step(rows, context, KvShape { heads: rank.step_heads(spec), ..shape })?;
            Ok::<_, DeviceError>(KvPool { kv, step })
        };
        Ok(Self {
            whole: pool(PoolKind::Whole, blocks.whole)?,
            windows: blocks.windows.map(|blocks| pool(PoolKind::Windows, blocks)).transpose()?,
            snapshots: snapshots.transpose()?.map(Arc::new),
            layers,
            window_batch: Batch::default(),
        })
    }

    pub fn stage(&mut self, backend: &B, batch: &Batch) {
        backend.stage(batch, &mut self.whole.step);
        if let Some(windows) = &mut self.windows {
            self.window_batch.set_to_windows_of(batch);
            backend.stage(&self.window_batch, &mut windows.step);
        }
    }

    /// The pool of a layer with attention, and its layer there.
    pub fn of_layer(&self, layer: usize) -> (&KvPool<B>, usize) {
        let KvLayer { pool, index } = self.layers[layer];
        (self.windows.as_ref().filter(|_| pool == PoolKind::Windows).unwrap_or(&self.whole), index)
    }
}
