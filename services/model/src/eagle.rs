//! What EAGLE-3 adds to a forward pass: the draft's first layer, which reads hidden states, and its output layer.

use std::sync::Arc;

use tandem_checkpoint::EagleSpec;
use tandem_domain::Blocks;
use tandem_kernels::{DeviceError, KvShape, Ops, SlotList};

use crate::decoder::{Buffers, DecoderLayer};
use crate::layers::RmsNorm;
use crate::parallel::{Allocator, OwnColumns};
use crate::pass::Pass;
use crate::speculator::{NormBuffers, SpeculatorWeights, TargetStates};

/// A draft's pools of states and its buffers.
pub struct EagleDraft<B: Ops> {
    spec: EagleSpec,
    weights: Arc<SpeculatorWeights<B>>,
    target_states: TargetStates<B>,
    /// A slot for each row that is expanded in a step.
    own_states: B::Kv,
    state: NormBuffers<B>,
    /// An embedding and a state side by side, which the first layer projects.
    input: B::Rows,
    trimmed_logits: B::Rows,
    /// This rank's columns of the fused state and of the logits.
    state_columns: OwnColumns<B>,
    logit_columns: OwnColumns<B>,
}

impl<B: Ops> EagleDraft<B> {
    /// For an output layer with so many `outputs`.
    pub fn new(
        allocator: &Allocator<'_, B>,
        spec: EagleSpec,
        weights: Arc<SpeculatorWeights<B>>,
        target_states: Arc<B::Kv>,
        outputs: usize,
    ) -> Result<Self, DeviceError> {
        let hidden_size = weights.hidden_size;
        let own_states = KvShape::of_states(1, hidden_size, Blocks::covering(allocator.rows));
        Ok(Self {
            spec,
            target_states: TargetStates::new(allocator, &weights.spec, target_states)?,
            own_states: allocator.backend.states(own_states)?,
            state: NormBuffers::new(allocator, hidden_size)?,
            input: allocator.rows(2 * hidden_size)?,
            trimmed_logits: allocator.rows(outputs)?,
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
        let Self { spec, weights, state: NormBuffers { raw, normed }, input, .. } = self;
        let backend = pass.backend;
        backend.copy_columns(layer.input_norm.forward(backend, hidden, normed), 0, input);
        let normed = weights.state_norm.forward(backend, raw, normed);
        backend.copy_columns(normed, weights.hidden_size, input);
        backend.copy_columns(if spec.norms_residual { normed } else { raw }, 0, hidden);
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
        let own = if self.spec.norms_output { normed } else { hidden };
        backend.scatter_states(own, step, own_states, 0);
        self.logit_columns
            .compute(backend, trimmed_logits, |own| backend.gemm(normed, lm_head, own));
        backend.expand_vocab(trimmed_logits, &weights.columns, logits);
    }
}
