//! A model's KV pools: one that keeps all tokens, and perhaps one for layers that keep only a window.

use std::sync::Arc;

use tandem_checkpoint::ModelSpec;
use tandem_domain::Blocks;
use tandem_kernels::{Batch, DeviceError, KvShape, Ops};

use crate::parallel::Allocator;

/// The sizes of a model's KV pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvBlocks {
    /// Of the pool that keeps all tokens.
    pub whole: Blocks,
    /// Of the pool of the [freed layers](ModelSpec::freed_layers). Without it they keep all tokens too.
    pub windows: Option<Blocks>,
}

impl KvBlocks {
    /// One pool for all layers.
    pub fn whole(whole: Blocks) -> Self {
        Self { whole, windows: None }
    }
}

/// Where a decoder layer keeps its KV.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvLayer {
    /// Whether that is the pool of windows.
    pub is_windowed: bool,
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
        let mut counts = [0; 2];
        let mut layers = Vec::new();
        for is_freed in spec.freed_layers() {
            let is_windowed = is_freed && blocks.windows.is_some();
            let count = &mut counts[usize::from(is_windowed)];
            layers.push(KvLayer { is_windowed, index: *count });
            *count += 1;
        }
        let pool = |layers, blocks| {
            let shape = KvShape { layers, heads: rank.heads(spec.heads()), blocks };
            let kv = Arc::new(backend.kv(shape)?);
            Ok::<_, DeviceError>(KvPool { kv, step: backend.step(rows, context, shape)? })
        };
        Ok(Self {
            whole: pool(counts[0], blocks.whole)?,
            windows: blocks.windows.map(|blocks| pool(counts[1], blocks)).transpose()?,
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

    /// The pool of a decoder layer, and its layer there.
    pub fn of_layer(&self, layer: usize) -> (&KvPool<B>, usize) {
        let KvLayer { is_windowed, index } = self.layers[layer];
        (self.windows.as_ref().filter(|_| is_windowed).unwrap_or(&self.whole), index)
    }
}
