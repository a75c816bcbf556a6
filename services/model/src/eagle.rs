//! What EAGLE-3 adds to a forward pass: the hidden states that a target records, and the draft's first
//! layer, which reads them, and its output layer.

use std::sync::Arc;

use tandem_checkpoint::{EagleSpec, ModelSpec};
use tandem_domain::Blocks;
use tandem_kernels::{DeviceError, KvShape, Ops, SlotList};

use crate::decoder::{Buffers, DecoderLayer, Pass};
use crate::layers::RmsNorm;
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
pub struct EagleWeights<B: Ops> {
    pub spec: EagleSpec,
    pub hidden_size: usize,
    pub joint_norm: Option<RmsNorm<B>>,
    /// One for each auxiliary layer, or none.
    pub aux_norms: Vec<RmsNorm<B>>,
    /// Fuses the target's states into one.
    pub fc: B::Matrix,
    pub state_norm: RmsNorm<B>,
    /// For each token, the column of its logit, or −1.
    pub columns: B::Rows,
}

/// Rows before a norm, and after it.
struct NormBuffers<B: Ops> {
    raw: B::Rows,
    normed: B::Rows,
}

impl<B: Ops> NormBuffers<B> {
    fn new(backend: &B, rows: usize, size: usize) -> Result<Self, DeviceError> {
        Ok(Self { raw: backend.rows(rows, size)?, normed: backend.rows(rows, size)? })
    }

    /// The raw rows after `norm`, if there is one.
    fn apply(&mut self, backend: &B, norm: Option<&RmsNorm<B>>) -> &B::Rows {
        match norm {
            Some(norm) => norm.forward(backend, &self.raw, &mut self.normed),
            None => &self.raw,
        }
    }
}

/// A draft's pools of states and its buffers.
pub struct EagleDraft<B: Ops> {
    weights: Arc<EagleWeights<B>>,
    target_states: Arc<B::Kv>,
    /// A slot for each sequence that drafts.
    own_states: B::Kv,
    aux_state: NormBuffers<B>,
    joined: NormBuffers<B>,
    state: NormBuffers<B>,
    /// An embedding and a state side by side, which the first layer projects.
    input: B::Rows,
    trimmed_logits: B::Rows,
    /// This rank's columns of the target's states, of the fused state and of the logits.
    aux_columns: OwnColumns<B>,
    state_columns: OwnColumns<B>,
    logit_columns: OwnColumns<B>,
}

impl<B: Ops> EagleDraft<B> {
    /// For an output layer with so many `outputs`.
    pub fn new(
        allocator: &Allocator<'_, B>,
        weights: Arc<EagleWeights<B>>,
        target_states: Arc<B::Kv>,
        outputs: usize,
    ) -> Result<Self, DeviceError> {
        let Allocator { backend, rows, .. } = *allocator;
        let hidden_size = weights.hidden_size;
        let aux_size = weights.spec.target_hidden_size;
        Ok(Self {
            target_states,
            own_states: backend.states(KvShape::of_states(
                1,
                hidden_size,
                Blocks::covering(rows),
            ))?,
            aux_state: NormBuffers::new(backend, rows, aux_size)?,
            joined: NormBuffers::new(backend, rows, weights.spec.aux_layer_count() * aux_size)?,
            state: NormBuffers::new(backend, rows, hidden_size)?,
            input: backend.rows(rows, 2 * hidden_size)?,
            trimmed_logits: backend.rows(rows, outputs)?,
            aux_columns: allocator.state_columns(aux_size)?,
            state_columns: allocator.output_columns(hidden_size)?,
            logit_columns: allocator.output_columns(outputs)?,
            weights,
        })
    }

    /// Values in all its buffers for one row, with the 16-bit copies that a device may make.
    pub fn row_values(spec: &ModelSpec) -> usize {
        spec.eagle.as_ref().map_or(0, |eagle| {
            let aux = (2 + 3 * eagle.aux_layer_count()) * eagle.target_hidden_size;
            aux + 7 * spec.hidden_size + eagle.logits
        })
    }

    /// Loads each row's state: the draft's own, or if `reads_target` the target's where a row has one.
    pub fn load_states(&mut self, backend: &B, step: &B::Step, reads_target: bool) {
        let Self { weights, target_states, own_states, aux_state, joined, state, .. } = self;
        backend.gather_states(own_states, 0, step, SlotList::Own, &mut state.raw);
        if !reads_target {
            return;
        }
        // A row with no slot gains nothing, since zeros stay zeros all the way.
        for index in 0..weights.spec.aux_layer_count() {
            self.aux_columns.compute(backend, &mut aux_state.raw, |own| {
                backend.gather_states(target_states, index, step, SlotList::Target, own);
            });
            let rows = aux_state.apply(backend, weights.aux_norms.get(index));
            backend.copy_columns(rows, index * weights.spec.target_hidden_size, &mut joined.raw);
        }
        let joined = joined.apply(backend, weights.joint_norm.as_ref());
        self.state_columns
            .update(backend, &mut state.raw, |own| backend.add_gemm(joined, &weights.fc, own));
    }

    /// The first layer's attention block. `hidden` holds the embeddings, and the residual stream starts
    /// from the states instead.
    pub fn attention_block(
        &mut self,
        layer: &DecoderLayer<B>,
        pass: &mut Pass<'_, B>,
        buffers: &mut Buffers<B>,
        hidden: &mut B::Rows,
    ) -> Result<(), DeviceError> {
        let Self { weights, state: NormBuffers { raw, normed }, input, .. } = self;
        let backend = pass.backend;
        backend.copy_columns(layer.input_norm.forward(backend, hidden, normed), 0, input);
        let normed = weights.state_norm.forward(backend, raw, normed);
        backend.copy_columns(normed, weights.hidden_size, input);
        backend.copy_columns(if weights.spec.norms_residual { normed } else { raw }, 0, hidden);
        layer.attention.forward_add(
            pass,
            &mut buffers.attention,
            &mut buffers.residual,
            input,
            hidden,
        )
    }

    /// Records the draft's own state of each row, and makes its logits over the whole vocabulary.
    pub fn logits(
        &mut self,
        backend: &B,
        step: &B::Step,
        final_norm: &RmsNorm<B>,
        lm_head: &B::Matrix,
        hidden: &B::Rows,
        logits: &mut B::Rows,
    ) {
        let Self { weights, own_states, state, trimmed_logits, .. } = self;
        let normed = final_norm.forward(backend, hidden, &mut state.normed);
        let own = if weights.spec.norms_output { normed } else { hidden };
        backend.scatter_states(own, step, own_states, 0);
        self.logit_columns
            .compute(backend, trimmed_logits, |own| backend.gemm(normed, lm_head, own));
        backend.expand_vocab(trimmed_logits, &weights.columns, logits);
    }
}
