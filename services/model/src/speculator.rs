//! What drafts that read hidden states share: the states that a target records, the weights that fuse them,
//! and logits for a part of the vocabulary.

use std::sync::Arc;

use tandem_checkpoint::{ModelSpec, SpeculatorSpec};
use tandem_domain::Blocks;
use tandem_kernels::{DeviceError, KvShape, Ops, SlotList};

use crate::layers::{Linear, RmsNorm};
use crate::parallel::{Allocator, OwnColumns};

/// The hidden states that a target records for its draft.
pub struct AuxHiddenStates<B: Ops> {
    /// The layers whose inputs are recorded. One past the last stands for that one's output.
    pub layers: Vec<usize>,
    pub pool: Arc<B::Kv>,
    /// Those that this rank keeps.
    columns: OwnColumns<B>,
}

impl<B: Ops> AuxHiddenStates<B> {
    pub fn new(
        allocator: &Allocator<'_, B>,
        layers: &[usize],
        hidden_size: usize,
        blocks: Blocks,
    ) -> Result<Self, DeviceError> {
        let shape = KvShape::of_states(
            layers.len(),
            allocator.rank.state_columns(hidden_size).len(),
            blocks,
        );
        let pool = Arc::new(allocator.backend.states(shape)?);
        Ok(Self { layers: layers.into(), pool, columns: allocator.state_columns(hidden_size)? })
    }

    /// Records `hidden`, which is the input of `layer`, if that layer is wanted.
    pub fn record(&mut self, backend: &B, step: &B::Step, layer: usize, hidden: &B::Rows) {
        for (index, wanted) in self.layers.iter().enumerate() {
            if *wanted == layer {
                backend.scatter_states(
                    self.columns.slice(backend, hidden),
                    step,
                    &self.pool,
                    index,
                );
            }
        }
    }
}

/// The weights that a draft has beside its layers.
pub struct SpeculatorWeights<B: Ops> {
    pub spec: SpeculatorSpec,
    pub hidden_size: usize,
    pub joint_norm: Option<RmsNorm<B>>,
    /// One for each auxiliary layer, or none.
    pub aux_norms: Vec<RmsNorm<B>>,
    /// Fuses the target's states into one, or in an MTP draft an embedding and a state.
    pub fc: B::Matrix,
    pub state_norm: RmsNorm<B>,
    /// Only an MTP draft has it.
    pub embedding_norm: Option<RmsNorm<B>>,
    /// For each token, the column of its logit, or −1.
    pub columns: B::Rows,
    /// A block draft's embeddings of the token before, and what turns them into logits.
    pub markov: Option<[B::Matrix; 2]>,
    pub confidence: Option<Linear<B>>,
}

/// Values in all of such a draft's own buffers for one row, with the 16-bit copies that a device may make.
pub fn row_values(spec: &ModelSpec) -> usize {
    spec.speculator.as_ref().map_or(0, |speculator| {
        let aux = (2 + 3 * speculator.aux_layer_count()) * speculator.target_hidden_size;
        let of_blocks =
            speculator.block().map_or(0, |block| 5 * block.markov_rank + speculator.logits);
        let trimmed = if spec.is_mtp() && spec.shares_head() { 0 } else { speculator.logits };
        aux + 7 * spec.hidden_size + trimmed + of_blocks
    })
}

/// Rows before a norm, and after it.
pub struct NormBuffers<B: Ops> {
    pub raw: B::Rows,
    pub normed: B::Rows,
}

impl<B: Ops> NormBuffers<B> {
    pub fn new(allocator: &Allocator<'_, B>, size: usize) -> Result<Self, DeviceError> {
        Ok(Self { raw: allocator.rows(size)?, normed: allocator.rows(size)? })
    }

    /// The raw rows after `norm`, if there is one.
    fn apply(&mut self, backend: &B, norm: Option<&RmsNorm<B>>) -> &B::Rows {
        match norm {
            Some(norm) => norm.forward(backend, &self.raw, &mut self.normed),
            None => &self.raw,
        }
    }
}

/// The target's pool of states, as its draft reads it.
pub struct TargetStates<B: Ops> {
    pool: Arc<B::Kv>,
    one_layer: NormBuffers<B>,
    joined: NormBuffers<B>,
    /// Those that this rank keeps.
    columns: OwnColumns<B>,
}

impl<B: Ops> TargetStates<B> {
    pub fn new(
        allocator: &Allocator<'_, B>,
        spec: &SpeculatorSpec,
        pool: Arc<B::Kv>,
    ) -> Result<Self, DeviceError> {
        let size = spec.target_hidden_size;
        Ok(Self {
            pool,
            one_layer: NormBuffers::new(allocator, size)?,
            joined: NormBuffers::new(allocator, spec.aux_layer_count() * size)?,
            columns: allocator.state_columns(size)?,
        })
    }

    /// Each row's states side by side, as the fusing matrix takes them. A row with no slot has zeros.
    pub fn join(
        &mut self,
        backend: &B,
        weights: &SpeculatorWeights<B>,
        step: &B::Step,
    ) -> &B::Rows {
        let Self { pool, one_layer, joined, columns } = self;
        for index in 0..weights.spec.aux_layer_count() {
            columns.compute(backend, &mut one_layer.raw, |own| {
                backend.gather_states(pool, index, step, SlotList::Target, own);
            });
            let rows = one_layer.apply(backend, weights.aux_norms.get(index));
            backend.copy_columns(rows, index * weights.spec.target_hidden_size, &mut joined.raw);
        }
        joined.apply(backend, weights.joint_norm.as_ref())
    }
}
