//! Which blocks of a handoff have moved, kept alike at both ends.

use std::ops::Range;

use tandem_domain::{BLOCK_TOKENS, BlockId, Blocks, GroupId, PerGroup};

/// Which end of a handoff a sequence is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HandoffRole {
    /// Its blocks are computed for another node.
    Export,
    /// Another node computes them.
    Import,
}

/// One node's end of a handoff. Its blocks stay pinned until the scheduler is told that it ended.
///
/// It has an entry for each [transferable](crate::CacheGroup::is_transferable) cache group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handoff {
    /// The sequence's block tables.
    pub blocks: PerGroup<Vec<BlockId>>,
    /// Leading tokens whose KV this node already has, or on a decode node will never read.
    pub computed: PerGroup<usize>,
    /// Leading tokens that the handoff covers: all but the last, or none for a group that does not move.
    /// Recurrent state covers the whole blocks among them.
    pub goal: PerGroup<usize>,
}

impl Handoff {
    /// The decode node's answer to a prefill node: for each group that it wants and that the sender `has`,
    /// the leading tokens that need not be sent.
    pub fn held(&self, has: impl Fn(GroupId) -> bool) -> PerGroup<Option<usize>> {
        self.computed
            .map(|group, computed| (self.goal[group] > 0 && has(group)).then_some(*computed))
    }

    /// The last block that moves, if the handoff ends inside it. It is never shared.
    pub fn partial_block(&self, group: GroupId) -> Option<BlockId> {
        let goal = self.goal[group];
        (!goal.is_multiple_of(BLOCK_TOKENS)).then(|| self.blocks[group][goal / BLOCK_TOKENS])
    }
}

/// A piece that is not the next one of its layer, or lies outside the handoff.
#[derive(Debug, thiserror::Error)]
#[error("blocks {blocks:?} of layer {layer} in cache group {} were not expected", group.0)]
pub struct Misplaced {
    group: GroupId,
    layer: usize,
    blocks: Range<usize>,
}

/// For each group and layer, how many leading blocks the decode node has.
#[derive(Debug)]
pub struct TransferProgress {
    moved: PerGroup<Vec<Blocks>>,
    goal: PerGroup<usize>,
}

impl TransferProgress {
    /// Starts with the decode node holding `held` tokens in whole blocks.
    pub fn new(layers: &PerGroup<usize>, held: &PerGroup<usize>, goal: &PerGroup<usize>) -> Self {
        let moved = layers.map(|group, layers| {
            vec![Blocks::filled_by(held[group]).min(Blocks::covering(goal[group])); *layers]
        });
        Self { moved, goal: goal.clone() }
    }

    /// The sender's side: `tokens` leading tokens of a layer are computed. Returns the places in
    /// the block table to send now. A block that later chunks will add to has to wait.
    pub fn take_ready(&mut self, group: GroupId, layer: usize, tokens: usize) -> Range<usize> {
        let goal = self.goal[group];
        let ready = if tokens >= goal { Blocks::covering(goal) } else { Blocks::filled_by(tokens) };
        let moved = &mut self.moved[group][layer];
        let first = std::mem::replace(moved, ready.max(*moved));
        first.0..moved.0
    }

    /// The receiver's side: checks that a piece is the next one of its layer.
    pub fn expect(
        &self,
        group: GroupId,
        layer: usize,
        blocks: Range<usize>,
    ) -> Result<(), Misplaced> {
        let is_next =
            self.moved.get(group).and_then(|layers| layers.get(layer)).is_some_and(|moved| {
                let end = Blocks::covering(self.goal[group]).0;
                blocks.start == moved.0 && (moved.0..=end).contains(&blocks.end)
            });
        if is_next { Ok(()) } else { Err(Misplaced { group, layer, blocks }) }
    }

    /// Counts such a piece as arrived.
    pub fn accept(
        &mut self,
        group: GroupId,
        layer: usize,
        blocks: Range<usize>,
    ) -> Result<(), Misplaced> {
        self.expect(group, layer, blocks.clone())?;
        self.moved[group][layer] = Blocks(blocks.end);
        Ok(())
    }

    /// For each group, the leading tokens that the decode node has in every layer.
    pub fn tokens(&self) -> PerGroup<usize> {
        self.goal.map(|group, _| self.tokens_of(group))
    }

    /// Whether all of `group` has moved.
    pub fn is_complete(&self, group: GroupId) -> bool {
        self.tokens_of(group) == self.goal[group]
    }

    fn tokens_of(&self, group: GroupId) -> usize {
        let in_all_layers = self.moved[group].iter().min().map_or(0, |blocks| blocks.tokens());
        in_all_layers.min(self.goal[group])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KV: GroupId = GroupId::PRIMARY;

    fn progress(held: usize, goal: usize) -> TransferProgress {
        TransferProgress::new(&PerGroup(vec![2]), &PerGroup(vec![held]), &PerGroup(vec![goal]))
    }

    #[test]
    fn a_partial_block_is_sent_only_at_the_end_and_held_ones_never() {
        let mut progress = progress(16, 50);
        let sent = [10, 40, 49, 50, 50].map(|tokens| progress.take_ready(KV, 0, tokens));
        assert_eq!(sent, [1..1, 1..2, 2..3, 3..4, 4..4]);
    }

    #[test]
    fn a_missing_layer_holds_the_count_back() {
        let mut progress = progress(16, 50);
        progress.accept(KV, 1, 1..4).unwrap();
        progress.accept(KV, 0, 1..2).unwrap();
        assert_eq!((progress.tokens()[KV], progress.is_complete(KV)), (32, false));
        progress.accept(KV, 0, 2..4).unwrap();
        assert_eq!((progress.tokens()[KV], progress.is_complete(KV)), (50, true));
    }

    #[test]
    fn pieces_that_overwrite_skip_or_stray_are_refused() {
        for (group, layer, blocks) in
            [(KV, 0, 0..2), (KV, 0, 2..3), (KV, 0, 1..5), (KV, 2, 1..2), (GroupId(1), 0, 0..1)]
        {
            assert!(progress(16, 50).accept(group, layer, blocks).is_err());
        }
    }
}
