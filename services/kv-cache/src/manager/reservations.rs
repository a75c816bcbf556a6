//! The manager's part in a handoff: blocks reserved for an import, and the tables that a transfer may use.

use tandem_domain::{Blocks, GroupId, PerGroup, TokenId};

use super::{KvCacheManager, SequenceBlocks};
use crate::snapshots::IMPORTED_SNAPSHOTS;
use crate::{Handoff, Retention};

impl KvCacheManager {
    /// Whether `len` more tokens may be reserved. Slow prefill nodes must not be able to tie up a whole pool,
    /// so reservations take at most half of it, unless there is only one.
    pub fn may_reserve(&self, len: usize) -> bool {
        let has_room = |group: GroupId| {
            let needed = match self.groups[group].retention {
                Retention::Window(_, window) => Blocks::covering(len).min(window.most_blocks()),
                Retention::Snapshots(_) => IMPORTED_SNAPSHOTS,
                _ => Blocks::covering(len),
            };
            (self.reserved[group] + needed).0 <= self.pools[group].usage().size().0 / 2
        };
        self.reservations == 0 || self.required().all(has_room)
    }

    /// Counts allocated blocks as a reservation that a prefill node will fill.
    pub fn reserve(&mut self, blocks: &mut SequenceBlocks) {
        blocks.is_reserved = true;
        self.reservations += 1;
        for group in self.required() {
            self.reserved[group] = self.reserved[group] + self.held(blocks, group);
        }
    }

    /// The reservations that are not yet filled.
    pub fn reservations(&self) -> usize {
        self.reservations
    }

    /// Ends a reservation in which each group got so many leading `tokens`. A group that is left out got none.
    ///
    /// Returns whether the sequence can go on in its blocks. Without its recurrent state it cannot: it would compute
    /// cached KV again, which others may be reading. It then has to be freed and allocated anew.
    #[must_use]
    pub fn end_import(
        &mut self,
        blocks: &mut SequenceBlocks,
        tokens: &[TokenId],
        arrived: &PerGroup<usize>,
    ) -> bool {
        self.end_reservation(blocks);
        let arrived = |group| arrived.get(group).copied().unwrap_or(0);
        let cached = blocks.computed();
        let mut computed = self.required().map(arrived).fold(usize::MAX, usize::min);
        if let Some((group, cursor)) = &mut blocks.window
            && !cursor.accept_import(&mut self.pools[*group], &mut blocks.tables[*group], computed)
        {
            computed = cached;
        }
        if let Some((group, cursor)) = &mut blocks.snapshots {
            let pool = &mut self.pools[*group];
            let table = &mut blocks.tables[*group];
            pool.hash_blocks(table, tokens);
            let Some(end) = cursor.accept_import(pool, table, computed) else { return false };
            computed = end;
        }
        for group in self.groups.ids() {
            match self.groups[group].retention {
                Retention::Required(_) | Retention::Window(..) | Retention::Snapshots(_) => {
                    self.cache_group_blocks(group, blocks, &tokens[..computed])
                }
                Retention::BestEffort(_) => {
                    self.cache_group_blocks(group, blocks, &tokens[..arrived(group)])
                }
                Retention::Alongside(owner) => {
                    let missing = arrived(group).max(cached)..computed;
                    self.pools[owner].mark_missing(&blocks.tables[owner], missing);
                }
            }
        }
        true
    }

    /// This node's end of a handoff of `goal` leading tokens. A group that is not required moves if it
    /// `is_wanted` and the sequence has blocks for it.
    pub fn handoff(
        &self,
        blocks: &SequenceBlocks,
        goal: usize,
        is_wanted: impl Fn(GroupId) -> bool,
    ) -> Handoff {
        let transferable = self.groups.ids().filter(|group| self.groups[*group].is_transferable());
        let tables: PerGroup<_> = transferable.map(|group| self.table(blocks, group)).collect();
        let goal = tables.map(|group, table| {
            let moves = self.groups[group].is_required() || is_wanted(group);
            if moves && !table.blocks().is_empty() { goal } else { 0 }
        });
        let mut handoff = Handoff {
            blocks: tables.map(|_, table| table.blocks().to_vec()),
            computed: tables.map(|_, table| table.computed()),
            goal,
        };
        if let Some((group, cursor)) = &blocks.window {
            // Blocks before the tail change hands during the handoff, so no transfer may know them.
            let unmoved = cursor.unmoved();
            handoff.blocks[*group][..unmoved.0].fill(self.pools[*group].null_block());
            if blocks.is_reserved {
                handoff.computed[*group] = handoff.computed[*group].max(unmoved.tokens());
            }
        }
        if let Some((group, cursor)) = &blocks.snapshots {
            // Only the snapshots of the tail move, and the others may change hands meanwhile.
            let moved = cursor.moved();
            handoff.blocks[*group][..moved.start].fill(self.pools[*group].null_block());
            handoff.goal[*group] = Blocks(moved.end).tokens();
            if blocks.is_reserved {
                handoff.computed[*group] =
                    handoff.computed[*group].max(Blocks(moved.start).tokens());
            }
        }
        handoff
    }

    /// The blocks that a sequence holds in a group.
    fn held(&self, blocks: &SequenceBlocks, group: GroupId) -> Blocks {
        match &blocks.snapshots {
            Some((id, cursor)) if *id == group => cursor.blocks(),
            _ => self.pools[group].blocks_in(&blocks.tables[group]),
        }
    }

    pub(super) fn end_reservation(&mut self, blocks: &mut SequenceBlocks) {
        if std::mem::take(&mut blocks.is_reserved) {
            self.reservations -= 1;
            for group in self.required() {
                self.reserved[group] = self.reserved[group] - self.held(blocks, group);
            }
        }
    }
}
