//! What DFlash and DSpark add to a forward pass: keys and values from the target's hidden states, and an output
//! layer in which the token before may add to a row's logits.

use std::sync::Arc;

use tandem_checkpoint::BlockSpec;
use tandem_domain::{BlockId, TokenId};
use tandem_kernels::{Batch, DeviceError, Feed, Ops, SampleRequest};

use crate::parallel::{Allocator, OwnColumns};
use crate::speculator::{NormBuffers, SpeculatorWeights, TargetStates};

/// A block draft's buffers.
pub struct BlockDraft<B: Ops> {
    pub spec: BlockSpec,
    weights: Arc<SpeculatorWeights<B>>,
    target_states: TargetStates<B>,
    /// The fused states, or the final ones of the rows that sample.
    state: NormBuffers<B>,
    /// For all rows that sample, and for those at one depth.
    trimmed_logits: B::Rows,
    depth_logits: B::Rows,
    /// The embeddings of the token before, likewise.
    previous: B::Rows,
    depth_previous: B::Rows,
    confidence_inputs: B::Rows,
    /// The logit of each sampled token's acceptance.
    confidence: B::Rows,
    /// This rank's columns of the fused state and of the logits.
    state_columns: OwnColumns<B>,
    logit_columns: OwnColumns<B>,
    depth_batch: Batch,
}

impl<B: Ops> BlockDraft<B> {
    /// For an output layer with so many `outputs`.
    pub fn new(
        allocator: &Allocator<'_, B>,
        spec: BlockSpec,
        weights: Arc<SpeculatorWeights<B>>,
        target_states: Arc<B::Kv>,
        outputs: usize,
    ) -> Result<Self, DeviceError> {
        Ok(Self {
            spec,
            target_states: TargetStates::new(allocator, &weights.spec, target_states)?,
            state: NormBuffers::new(allocator, weights.hidden_size)?,
            trimmed_logits: allocator.rows(outputs)?,
            depth_logits: allocator.rows(if spec.markov_rank > 0 { outputs } else { 1 })?,
            previous: allocator.rows(spec.markov_rank.max(1))?,
            depth_previous: allocator.rows(spec.markov_rank.max(1))?,
            confidence_inputs: allocator.rows(spec.confidence_inputs.max(1))?,
            confidence: allocator.rows(1)?,
            state_columns: allocator.output_columns(weights.hidden_size)?,
            logit_columns: allocator.output_columns(outputs)?,
            depth_batch: Batch::default(),
            weights,
        })
    }

    /// The target's states at the step's rows, fused. Every layer projects its keys and values from these.
    pub fn context(&mut self, backend: &B, step: &B::Step) -> &B::Rows {
        let Self { weights, target_states, state, .. } = self;
        let joined = target_states.join(backend, weights, step);
        self.state_columns
            .compute(backend, &mut state.raw, |own| backend.gemm(joined, &weights.fc, own));
        weights.state_norm.forward(backend, &state.raw, &mut state.normed)
    }

    /// Where the final norm leaves the states of the rows that sample.
    pub fn final_states(&mut self) -> &mut B::Rows {
        &mut self.state.normed
    }

    /// Makes the logits of all rows that sample, as far as they do not depend on the token before.
    pub fn block_logits(&mut self, backend: &B, lm_head: &B::Matrix) {
        let Self { state, trimmed_logits, .. } = self;
        self.logit_columns
            .compute(backend, trimmed_logits, |own| backend.gemm(&state.normed, lm_head, own));
    }

    /// The stages in which a block is sampled: one for each depth if the token before counts, and else one.
    pub fn stages(&self) -> usize {
        if self.spec.markov_rank > 0 { self.spec.tokens() } else { 1 }
    }

    /// Makes the `logits` of one stage over the whole vocabulary, and leaves its sample requests in `step`.
    pub fn stage_logits(
        &mut self,
        backend: &B,
        batch: &Batch,
        stage: usize,
        step: &mut B::Step,
        sampled: &B::SampledTokens,
        logits: &mut B::Rows,
    ) {
        let weights = &self.weights;
        let Some([embedding, output]) = &weights.markov else {
            return backend.expand_vocab(&self.trimmed_logits, &weights.columns, logits);
        };
        set_to_depth(&mut self.depth_batch, batch, self.spec.tokens(), stage);
        backend.stage(&self.depth_batch, step);
        backend.embed(embedding, step, sampled, &mut self.previous);
        backend.gather(&self.previous, step, &mut self.depth_previous);
        backend.gather(&self.trimmed_logits, step, &mut self.depth_logits);
        let add_bias = |own: &mut _| backend.add_gemm(&self.depth_previous, output, own);
        self.logit_columns.update(backend, &mut self.depth_logits, add_bias);
        backend.expand_vocab(&self.depth_logits, &weights.columns, logits);
    }

    /// Estimates each sampled token's acceptance, after the last stage.
    pub fn estimate_confidence(&mut self, backend: &B) {
        let Some(head) = &self.weights.confidence else { return };
        backend.copy_columns(&self.state.normed, 0, &mut self.confidence_inputs);
        if self.spec.confidence_inputs > self.weights.hidden_size {
            backend.copy_columns(
                &self.previous,
                self.weights.hidden_size,
                &mut self.confidence_inputs,
            );
        }
        head.forward(backend, &self.confidence_inputs, &mut self.confidence);
    }

    /// The logits of those estimates, if it makes any.
    pub fn confidence(&self) -> Option<&B::Rows> {
        self.weights.confidence.as_ref().map(|_| &self.confidence)
    }
}

/// Makes a batch with a row for each sample request of some `blocks` of so many `tokens`. The rows up to `depth` are
/// fed the token before their own, and those at that depth sample.
fn set_to_depth(batch: &mut Batch, blocks: &Batch, tokens: usize, depth: usize) {
    batch.clear();
    batch.add_words(blocks.words().iter().copied());
    for (span, requests) in blocks.spans().iter().zip(blocks.sample_requests().chunks(tokens)) {
        for (index, request) in requests.iter().enumerate() {
            let previous = match index {
                0 => blocks.feeds()[span.rows.start],
                _ if index <= depth => Feed::Sampled { slot: requests[index - 1].slot, rank: 0 },
                _ => Feed::Token(TokenId(0)),
            };
            // The rows have no position, since only their tokens count.
            let row = batch.feeds().len();
            batch.push(0, [previous], &[BlockId(0)]);
            if index == depth {
                *batch.sample_row(row, request.sampler, request.slot) =
                    SampleRequest { row, ..*request };
            }
        }
    }
}
