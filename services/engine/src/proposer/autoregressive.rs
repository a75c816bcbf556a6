//! Drafts a chain with one pass for each token.

use tandem_domain::{DraftTree, DraftWork, NonFiniteLogits, Proposal, Sampled, Sampler, TokenId};
use tandem_kernels::{Batch, DeviceError, Feed, LogitsEdits, Ops};

use crate::LogitsProcessor;
use crate::rank_runner::ModelKind;
use crate::step_context::StepContext;

/// A model that drafts token by token.
pub struct Autoregressive {
    /// It samples among the ids below this.
    pub vocab: usize,
    /// How far a sequence's rows trail its tokens.
    pub shift: usize,
    /// Adds what the model reads beside a sequence's tokens in the pass with this number.
    pub add_inputs: fn(&mut Batch, &DraftWork<'_>, usize),
}

impl Autoregressive {
    /// Runs a round. `on_layer` is called with each layer once it has stored the chunks' KV.
    ///
    /// Each pass is fed the tokens that the one before sampled. That needs no return to the host,
    /// unless a grammar has to see them. Penalties do without, at the cost of a few wrong draft tokens.
    pub fn propose<B: Ops>(
        &self,
        context: &mut StepContext<B>,
        work: &[DraftWork<'_>],
        mut on_layer: impl FnMut(usize),
    ) -> Result<Vec<Proposal>, DeviceError> {
        let counts = work.iter().map(|work| work.propose);
        let has_grammar = |work: &&DraftWork| {
            context.processors.get(&work.chunk.seq).is_some_and(LogitsProcessor::has_grammar)
        };
        let grammar_passes =
            work.iter().filter(has_grammar).map(|work| work.propose).fold(0, usize::max);
        let mut seen = vec![Vec::new(); work.len()];
        self.make_batch(context, work, 0, &seen);
        let unreported = context.ranks.forward(ModelKind::Draft, &context.batch, &mut on_layer)?;
        for pass in 1..counts.clone().fold(1, usize::max) {
            if pass < grammar_passes {
                let known = |sampled: Vec<Sampled>| {
                    sampled.iter().take(pass).map(|sampled| sampled.token).collect()
                };
                seen = context.ranks.read_sampled(counts.clone())?.into_iter().map(known).collect();
            }
            self.make_batch(context, work, pass, &seen);
            context.ranks.forward(ModelKind::Draft, &context.batch, |_| {})?;
        }
        let sampled = context.ranks.read_sampled(counts)?;
        unreported.for_each(on_layer);
        Ok(sampled.iter().map(|sampled| chain(sampled)).collect())
    }

    /// Makes the batch of one pass, given those of the round's draft tokens that the host has `seen`.
    fn make_batch<B: Ops>(
        &self,
        context: &mut StepContext<B>,
        work: &[DraftWork<'_>],
        pass: usize,
        seen: &[Vec<TokenId>],
    ) {
        let StepContext { batch, processors, .. } = context;
        let mut first_slot = 0;
        batch.clear();
        for (work, seen) in work.iter().zip(seen) {
            let DraftWork { chunk, draft_tokens, propose, sampler, .. } = work;
            let slot = first_slot + pass;
            first_slot += propose;
            if pass == 0 && !chunk.tokens.is_empty() {
                let feeds = chunk.tokens.iter().copied().map(Feed::Token);
                batch.push(chunk.start - self.shift, feeds, chunk.blocks);
            } else if pass < *propose {
                let position = chunk.end() + pass - 1;
                batch.push(position - self.shift, [Feed::Sampled(slot - 1)], chunk.blocks);
            }
            (self.add_inputs)(batch, work, pass);
            if pass >= *propose {
                continue;
            }
            let logits_edits =
                processors.get_mut(&chunk.seq).map_or(LogitsEdits::NONE, |processor| {
                    let shared = processor.shared_edits(batch);
                    let known = [*draft_tokens, seen].concat();
                    processor.edits_for_row(
                        batch,
                        shared,
                        &known,
                        draft_tokens.len() + pass,
                        self.vocab,
                    )
                });
            let sampler = Sampler { top_logprobs: 0, ..*sampler };
            let request = &mut batch.sample(sampler, slot..slot + 1)[0];
            request.logits_edits = logits_edits;
            request.position += self.shift;
        }
    }
}

fn chain(sampled: &[Sampled]) -> Proposal {
    if sampled.iter().any(|sampled| sampled.logprob.is_nan()) {
        return Err(NonFiniteLogits);
    }
    Ok(DraftTree::chain(
        sampled.iter().map(|sampled| (sampled.token, sampled.logprob.exp().into())),
    ))
}
