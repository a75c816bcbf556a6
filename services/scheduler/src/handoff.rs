//! Which KV of a handoff has moved, kept alike at both ends.

use std::ops::Range;

use tandem_domain::{BLOCK_TOKENS, BlockId, Blocks, ModelKind, PerModel, SeqId};

use crate::Scheduler;
use crate::sequence::Job;

/// One node's end of a handoff. Its blocks stay pinned until the scheduler is told that it ended.
///
/// The draft's part is its KV. For a draft that reads the target's hidden states it is those, which
/// lie under the ids of the target's blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handoff {
    /// The sequence's block tables.
    pub blocks: PerModel<Vec<BlockId>>,
    /// Leading tokens whose KV this node already has.
    pub computed: PerModel<usize>,
    /// Leading tokens that the handoff covers: all but the last, or none for an absent draft.
    pub goal: PerModel<usize>,
}

impl Handoff {
    /// The last block that moves, if the handoff ends inside it. It is never shared.
    pub fn partial_block(&self, model: ModelKind) -> Option<BlockId> {
        let goal = self.goal[model];
        (!goal.is_multiple_of(BLOCK_TOKENS)).then(|| self.blocks[model][goal / BLOCK_TOKENS])
    }
}

impl Scheduler {
    pub(crate) fn handoff(&self, seq: SeqId) -> Handoff {
        let sequence = &self.sequences[&seq];
        let target = &sequence.tables.target;
        let goal = sequence.tokens.len() - 1;
        let has_part = match sequence.job {
            _ if !self.has_states => sequence.has_draft_blocks(),
            // States cannot be made up for later, and they stay in the cache with their blocks.
            Job::Generate { .. } => self.has_draft_model(),
            Job::Export { wants_draft, .. } => {
                let mut starts = (0..target.computed()).step_by(BLOCK_TOKENS);
                wants_draft && starts.all(|start| self.pools.target.states(target, start).is_some())
            }
        };
        let table = |model| if self.has_states { target } else { &sequence.tables[model] };
        Handoff {
            blocks: PerModel::from_fn(|model| table(model).blocks().to_vec()),
            computed: PerModel::from_fn(|model| table(model).computed()),
            goal: PerModel { target: goal, draft: if has_part { goal } else { 0 } },
        }
    }
}

/// A piece that is not the next one of its layer, or lies outside the handoff.
#[derive(Debug, thiserror::Error)]
#[error("blocks {blocks:?} of {model:?} layer {layer} were not expected")]
pub struct Misplaced {
    model: ModelKind,
    layer: usize,
    blocks: Range<usize>,
}

/// For each model and layer, how many leading blocks the decode node has.
#[derive(Debug)]
pub struct TransferProgress {
    moved: PerModel<Vec<Blocks>>,
    goal: PerModel<usize>,
}

impl TransferProgress {
    /// Starts with the decode node holding `held` tokens in whole blocks.
    pub fn new(layers: PerModel<usize>, held: PerModel<usize>, goal: PerModel<usize>) -> Self {
        let held = |model| Blocks::filled_by(held[model]).min(Blocks::covering(goal[model]));
        Self { moved: PerModel::from_fn(|model| vec![held(model); layers[model]]), goal }
    }

    /// The sender's side: `tokens` leading tokens of a layer are computed. Returns the places in
    /// the block table to send now. A block that later chunks will add to has to wait.
    pub fn take_ready(&mut self, model: ModelKind, layer: usize, tokens: usize) -> Range<usize> {
        let goal = self.goal[model];
        let ready = if tokens >= goal { Blocks::covering(goal) } else { Blocks::filled_by(tokens) };
        let moved = &mut self.moved[model][layer];
        let first = std::mem::replace(moved, ready.max(*moved));
        first.0..moved.0
    }

    /// The receiver's side: checks that a piece is the next one of its layer.
    pub fn expect(
        &self,
        model: ModelKind,
        layer: usize,
        blocks: Range<usize>,
    ) -> Result<(), Misplaced> {
        let end = Blocks::covering(self.goal[model]).0;
        match self.moved[model].get(layer) {
            Some(moved) if blocks.start == moved.0 && (moved.0..=end).contains(&blocks.end) => {
                Ok(())
            }
            _ => Err(Misplaced { model, layer, blocks }),
        }
    }

    /// Counts such a piece as arrived.
    pub fn accept(
        &mut self,
        model: ModelKind,
        layer: usize,
        blocks: Range<usize>,
    ) -> Result<(), Misplaced> {
        self.expect(model, layer, blocks.clone())?;
        self.moved[model][layer] = Blocks(blocks.end);
        Ok(())
    }

    /// The leading tokens that the decode node has in every layer.
    pub fn tokens(&self) -> PerModel<usize> {
        let in_all_layers =
            |model| self.moved[model].iter().min().map_or(0, |b: &Blocks| b.tokens());
        PerModel::from_fn(|model| in_all_layers(model).min(self.goal[model]))
    }

    /// Whether all of `model` has moved.
    pub fn is_complete(&self, model: ModelKind) -> bool {
        self.tokens()[model] == self.goal[model]
    }
}

#[cfg(test)]
mod tests {
    use ModelKind::{Draft, Target};

    use super::*;

    fn progress(held: usize, goal: usize) -> TransferProgress {
        let target = |target| PerModel { target, draft: 0 };
        TransferProgress::new(target(2), target(held), target(goal))
    }

    #[test]
    fn a_partial_block_is_sent_only_at_the_end_and_held_ones_never() {
        let mut progress = progress(16, 50);
        let sent = [10, 40, 49, 50, 50].map(|tokens| progress.take_ready(Target, 0, tokens));
        assert_eq!(sent, [1..1, 1..2, 2..3, 3..4, 4..4]);
    }

    #[test]
    fn a_missing_layer_holds_the_count_back() {
        let mut progress = progress(16, 50);
        progress.accept(Target, 1, 1..4).unwrap();
        progress.accept(Target, 0, 1..2).unwrap();
        assert_eq!((progress.tokens().target, progress.is_complete(Target)), (32, false));
        progress.accept(Target, 0, 2..4).unwrap();
        assert_eq!((progress.tokens().target, progress.is_complete(Target)), (50, true));
    }

    #[test]
    fn pieces_that_overwrite_skip_or_stray_are_refused() {
        for (model, layer, blocks) in [
            (Target, 0, 0..2),
            (Target, 0, 2..3),
            (Target, 0, 1..5),
            (Target, 2, 1..2),
            (Draft, 0, 0..1),
        ] {
            assert!(progress(16, 50).accept(model, layer, blocks).is_err());
        }
    }
}
