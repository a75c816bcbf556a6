//! DFlash and DSpark: one pass over a block gives candidates for several positions.
//!
//! The draft's KV at a position comes from the target's hidden state there, which it reads with the next token, as
//! EAGLE-3 does. The block's own rows take the slots from the last token's position on, until the next step.

use tandem_checkpoint::BlockSpec;
use tandem_core::LayerHook;
use tandem_domain::{DraftTree, DraftWork, Proposal, Sampled, TokenId};
use tandem_kernels::{DeviceError, Feed, Ops, SlotList};
use tandem_kv_cache::{CacheGroup, CacheLayout};
use tandem_scheduler::ProposerSpec;

use super::candidates;
use super::interface::{Proposer, Setup};
use crate::hidden_states;
use crate::step_context::StepContext;

/// Where positions are independent, a side branch goes on as long as it is this likely.
const LEAST_SIDE_PROBABILITY: f64 = 0.05;

/// The candidates for one position with their probabilities, best first.
type Candidates = Vec<(TokenId, f64)>;

pub struct BlockProposer {
    spec: ProposerSpec,
    cache_group: CacheGroup,
    block: BlockSpec,
    /// It samples among the ids below this.
    vocab: usize,
}

impl BlockProposer {
    pub fn new<B: Ops>(setup: &Setup<'_, B>, block: BlockSpec) -> Self {
        let spec = ProposerSpec { block: block.tokens(), ..setup.spec(Some(setup.states_group)) };
        Self {
            spec,
            cache_group: setup.cache_group(CacheLayout::ShiftedKv),
            block,
            vocab: setup.vocab,
        }
    }

    /// Adds a sequence's block to the batch. Its tokens are sampled into the slots from `first_slot` on.
    fn add_block<B: Ops>(
        &self,
        context: &mut StepContext<B>,
        work: &DraftWork<'_>,
        first_slot: usize,
    ) {
        let StepContext { batch, processors, .. } = context;
        let chunk = work.chunk;
        let anchor = *chunk.tokens.last().expect("the round that drafts reads the last token");
        let masks = std::iter::repeat_n(TokenId(self.block.mask_token), self.block.size - 1);
        batch.push(
            chunk.end() - 1,
            [anchor].into_iter().chain(masks).map(Feed::Token),
            chunk.blocks,
        );
        batch.set_block();
        let first_row = batch.feeds().len() - self.block.tokens();
        let mut processor = processors
            .get_mut(&chunk.seq)
            .map(|processor| (processor.shared_edits(batch), processor));
        for depth in 0..self.block.tokens() {
            // A grammar's later masks depend on tokens that are not known yet.
            let processor =
                processor.as_mut().filter(|(_, processor)| depth == 0 || !processor.has_grammar());
            let edits = processor.map(|(shared, processor)| {
                processor.edits_for_row(batch, *shared, &[], depth, self.vocab)
            });
            let request = candidates::request(
                batch,
                work,
                first_row + depth,
                first_slot + depth,
                chunk.end() + depth,
            );
            request.logits_edits = edits.unwrap_or(request.logits_edits);
        }
    }

    /// One sequence's tree, from what its block sampled and any logits of the draft's `confidence` in that.
    fn proposal(
        &self,
        work: &DraftWork<'_>,
        sampled: &[Sampled],
        confidence: &[f32],
        is_edited: bool,
    ) -> Proposal {
        let mut positions = Vec::new();
        for (depth, sampled) in sampled.iter().enumerate() {
            let mut candidates =
                candidates::probabilities(sampled, work, work.chunk.end() + depth, is_edited)?;
            confidence.get(depth).inspect(|logit| weigh_by_confidence(&mut candidates, **logit));
            positions.push(candidates);
        }
        // With a Markov head, a position's candidates hold only after the first choices before it.
        let least = if self.block.markov_rank > 0 { f64::INFINITY } else { LEAST_SIDE_PROBABILITY };
        Ok(Vec::from_iter((!positions.is_empty()).then(|| tree(&positions, least))))
    }
}

/// Moves the first choice's probability halfway to the draft's own estimate of its acceptance. The estimate is
/// trained for that, but knows neither the noise nor the runner-up.
fn weigh_by_confidence(candidates: &mut Candidates, logit: f32) {
    let before = candidates[0].1;
    let after = before.midpoint(1.0 / (1.0 + (-f64::from(logit)).exp()));
    let others = ((1.0 - after) / (1.0 - before)).min(2.0);
    candidates
        .iter_mut()
        .for_each(|(_, probability)| *probability = (*probability * others).min(1.0));
    candidates[0].1 = after;
}

/// The chain of first choices with all their siblings, and each other path while it has the `least` probability.
fn tree(positions: &[Candidates], least: f64) -> DraftTree {
    let mut tree = DraftTree::default();
    let mut parents = vec![(None, 1.0)];
    for candidates in positions {
        let mut children = Vec::new();
        for (parent, of_parent) in parents {
            for (token, probability) in candidates {
                let node = tree.push(parent, *token, *probability);
                if children.is_empty() || of_parent * probability >= least {
                    children.push((Some(node), of_parent * probability));
                }
            }
        }
        parents = children;
    }
    tree
}

impl<B: Ops> Proposer<B> for BlockProposer {
    fn spec(&self) -> ProposerSpec {
        self.spec
    }

    fn cache_group(&self) -> CacheGroup {
        self.cache_group
    }

    fn propose(
        &mut self,
        context: &mut StepContext<B>,
        work: &[DraftWork<'_>],
        _: LayerHook<'_>,
    ) -> Result<Vec<Proposal>, DeviceError> {
        context.batch.clear();
        for work @ DraftWork { chunk, .. } in work {
            context.batch.push(
                chunk.start - 1,
                chunk.tokens.iter().copied().map(Feed::Token),
                chunk.blocks,
            );
            context.batch.add_slots(SlotList::Target, hidden_states::slots_before(work));
        }
        context.ranks.draft(&context.batch, |_| {})?;

        context.batch.clear();
        let tokens = self.block.tokens();
        let drafting = work.iter().filter(|work| work.expansions() > 0);
        drafting
            .zip((0..).step_by(tokens))
            .for_each(|(work, slot)| self.add_block(context, work, slot));
        context.ranks.draft(&context.batch, |_| {})?;
        let sampled =
            context.ranks.read_drafted(work.iter().map(|work| work.expansions() * tokens))?;
        let confidence = if context.batch.feeds().is_empty() {
            Vec::new()
        } else {
            context.ranks.first.confidence()?
        };

        let mut confidence = confidence.chunks(tokens);
        let proposal = |(work, sampled): (&DraftWork<'_>, Vec<Sampled>)| {
            let own = sampled.first().and_then(|_| confidence.next()).unwrap_or_default();
            self.proposal(work, &sampled, own, context.processors.contains_key(&work.chunk.seq))
        };
        Ok(work.iter().zip(sampled).map(proposal).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn position(first: f64, second: f64) -> Candidates {
        vec![(TokenId(1), first), (TokenId(2), second)]
    }

    #[test]
    fn first_choices_go_to_the_end_and_other_paths_while_they_are_likely() {
        let positions = [position(0.01, 0.3), position(0.5, 0.1), position(0.5, 0.1)];
        let comb = [None, None, Some(0), Some(0), Some(2), Some(2)];
        assert_eq!(tree(&positions, f64::INFINITY).parents(), comb);
        let parents =
            [None, None, Some(0), Some(0), Some(1), Some(1), Some(2), Some(2), Some(4), Some(4)];
        assert_eq!(tree(&positions, 0.1).parents(), parents);
    }

    #[test]
    fn low_confidence_moves_probability_from_the_first_choice_to_the_others() {
        let mut candidates = position(0.6, 0.2);
        weigh_by_confidence(&mut candidates, -99.0);
        assert!((candidates[0].1 - 0.3).abs() < 1e-9 && (candidates[1].1 - 0.35).abs() < 1e-9);
    }
}
