//! What EAGLE-3 and MTP drafts add to a forward pass: a state beside each token's embedding, and a state of their
//! own for the next draft token. EAGLE-3 gives both to its first attention, and MTP projects them to one row first.

use std::sync::Arc;

use tandem_checkpoint::{EagleSpec, ModelSpec};
use tandem_domain::Blocks;
use tandem_kernels::{DeviceError, KvShape, Ops, SlotList};

use crate::decoder::{Buffers, DecoderLayer};
use crate::layers::RmsNorm;
use crate::parallel::{Allocator, OwnColumns};
use crate::pass::Pass;
use crate::speculator::{NormBuffers, SpeculatorWeights, TargetStates};

/// A draft's pools of states and its buffers.
pub struct EagleDraft<B: Ops> {
    /// Absent in an MTP draft.
    eagle3: Option<EagleSpec>,
    weights: Arc<SpeculatorWeights<B>>,
    target_states: TargetStates<B>,
    /// A slot for each row that is expanded in a step.
    own_states: B::Kv,
    state: NormBuffers<B>,
    /// An embedding and a state side by side.
    input: B::Rows,
    /// Absent if the output layer is the target's.
    trimmed_logits: Option<B::Rows>,
    /// This rank's columns of the fused state and of the logits.
    state_columns: OwnColumns<B>,
    logit_columns: OwnColumns<B>,
}

impl<B: Ops> EagleDraft<B> {
    /// For an output layer with so many `outputs`.
    pub fn new(
        allocator: &Allocator<'_, B>,
        spec: &ModelSpec,
        weights: Arc<SpeculatorWeights<B>>,
        target_states: Arc<B::Kv>,
        outputs: usize,
    ) -> Result<Self, DeviceError> {
        let hidden_size = weights.hidden_size;
        let own_states = KvShape::of_states(1, hidden_size, Blocks::covering(allocator.rows));
        Ok(Self {
            eagle3: spec.eagle(),
            target_states: TargetStates::new(allocator, &weights.spec, target_states)?,
            own_states: allocator.backend.states(own_states)?,
            state: NormBuffers::new(allocator, hidden_size)?,
            input: allocator.rows(2 * hidden_size)?,
            trimmed_logits: (!spec.shares_head()).then(|| allocator.rows(outputs)).transpose()?,
            state_columns: allocator.output_columns(hidden_size)?,
            logit_columns: allocator.output_columns(outputs)?,
            weights,
        })
    }

    /// Loads each row's state: the draft's own, or if `reads_target` the target's where a row has one.
    pub fn load_states(&mut self, backend: &B, step: &B::Step, reads_target: bool) {
        let Self { weights, target_states, own_states, state, .. } = self;
        backend.gather_states(own_states, 0, step, SlotList::Own, &mut state.raw);
        if !reads_target {
            return;
        }
        // A row with no slot gains nothing, since zeros stay zeros all the way.
        let joined = target_states.join(backend, weights, step);
        if self.eagle3.is_none() {
            return backend.add_scaled(joined, 1.0, &mut state.raw);
        }
        self.state_columns
            .update(backend, &mut state.raw, |own| backend.add_gemm(joined, &weights.fc, own));
    }

    /// The first layer's attention block. `hidden` holds the embeddings, which do not start the residual stream.
    pub fn attention_block(
        &mut self,
        layer: &DecoderLayer<B>,
        pass: &mut Pass<'_, B>,
        buffers: &mut Buffers<B>,
        hidden: &mut B::Rows,
    ) -> Result<(), DeviceError> {
        let backend = pass.backend;
        let Self { weights, state: NormBuffers { raw, normed }, input, .. } = self;
        let embedding_norm = weights.embedding_norm.as_ref().unwrap_or(&layer.input_norm);
        backend.copy_columns(embedding_norm.forward(backend, hidden, normed), 0, input);
        let normed = weights.state_norm.forward(backend, raw, normed);
        backend.copy_columns(normed, weights.hidden_size, input);
        let Some(eagle3) = self.eagle3 else {
            self.state_columns
                .compute(backend, hidden, |own| backend.gemm(input, &weights.fc, own));
            return layer.mixer_block(pass, buffers, hidden);
        };
        backend.copy_columns(if eagle3.norms_residual { normed } else { raw }, 0, hidden);
        layer.mix_add(pass, &mut buffers.mixer, &mut buffers.residual, input, hidden)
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
        let own =
            if self.eagle3.is_none_or(|eagle3| eagle3.norms_output) { normed } else { hidden };
        backend.scatter_states(own, step, own_states, 0);
        let project = |own: &mut _| backend.gemm(normed, lm_head, own);
        let Some(trimmed_logits) = trimmed_logits else {
            return self.logit_columns.compute(backend, logits, project);
        };
        self.logit_columns.compute(backend, trimmed_logits, project);
        backend.expand_vocab(trimmed_logits, &weights.columns, logits);
    }
}
