//! The manager's part in a pull: a handoff of whole blocks from a peer's prefix cache into this one.
//!
//! The receiver takes its blocks before it asks, and the peer needs none but those that it has cached. So
//! neither waits for blocks while the other holds some, and two full nodes can pull from each other.

use std::ops::Range;

use tandem_domain::{BlockId, Blocks, GroupId, Location, PerGroup, TokenId};

use super::{KvCacheManager, SequenceBlocks};
use crate::snapshots::GENERATION_PROMPT_TOKENS;
use crate::{CacheGroup, Handoff, HandoffRole, Retention, null_block};

/// Blocks that are reserved for a prefix whose length the peer has yet to name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PullReservation {
    /// The peer is asked for the longest prefix of these that it has.
    pub prompt: Vec<TokenId>,
    /// The leading tokens that need no computing without the pull.
    pub cached: usize,
    /// Those that a handoff may move.
    groups: PerGroup<CacheGroup>,
    /// For the longest prefix, but with a window's or a snapshot's blocks at the start of their table.
    longest: Handoff,
}

impl PullReservation {
    /// This node's end of the handoff of so many `tokens`, if they are whole blocks that it can use.
    pub fn handoff(&self, tokens: usize) -> Option<Handoff> {
        let end = Blocks::filled_by(tokens);
        if end.tokens() != tokens || tokens <= self.cached || tokens >= self.prompt.len() {
            return None;
        }
        let mut handoff = self.longest.clone();
        for (group, CacheGroup { retention, .. }) in self.groups.iter() {
            let places = places_of_hit(*retention, end, self.prompt.len());
            place(&mut handoff.blocks[group], *retention, places.start);
            handoff.blocks[group].truncate(end.0);
            handoff.computed[group] = handoff.computed[group].max(Blocks(places.start).tokens());
            handoff.goal[group] = handoff.goal[group].min(tokens);
        }
        Some(handoff)
    }

    /// The leading tokens that can be cached if the handoff of so many `tokens` has `arrived` so far. A part of a
    /// window or of recurrent state is of no use.
    pub fn usable(&self, tokens: usize, arrived: &PerGroup<usize>) -> usize {
        let required = || self.groups.iter().filter(|(_, group)| group.is_required());
        let usable = required().map(|(group, _)| arrived[group]).fold(tokens, usize::min);
        let is_divisible =
            required().all(|(_, group)| matches!(group.retention, Retention::Required(_)));
        if usable == tokens || is_divisible { usable } else { 0 }
    }
}

/// The places that a group needs for a prompt of `len` tokens to hit at `end`.
fn places_of_hit(retention: Retention, end: Blocks, len: usize) -> Range<usize> {
    let first = match retention {
        Retention::Window(_, window) => window.first_needed(end, len),
        Retention::Snapshots(_) => end.0.saturating_sub(1),
        _ => 0,
    };
    first..end.0
}

/// Moves a window's or a snapshot's blocks from the start of their table to the place `first`.
fn place(blocks: &mut Vec<BlockId>, retention: Retention, first: usize) {
    let size = match retention {
        Retention::Window(size, _) => size,
        Retention::Snapshots(pools) => pools.snapshots,
        _ => return,
    };
    blocks.splice(..0, std::iter::repeat_n(null_block(size), first));
}

impl KvCacheManager {
    /// The leading blocks of `tokens` that the pools have in every required group.
    fn pool_hit(&self, blocks: &mut SequenceBlocks, tokens: &[TokenId]) -> Blocks {
        let reusable = self.hash_required(blocks, tokens, usize::MAX);
        Blocks(self.reach(blocks, tokens.len(), reusable, Location::Pool).whole)
    }

    /// The start of a sequence's `tokens` for which a peer is to be asked.
    fn pulled_prompt<'a>(&self, blocks: &SequenceBlocks, tokens: &'a [TokenId]) -> &'a [TokenId] {
        // A pull brings one snapshot, and an export can start only from one that is not past the first of its tail.
        let has_tail = self.snapshot_group.is_some() && blocks.role == Some(HandoffRole::Export);
        let left_out = if has_tail { GENERATION_PROMPT_TOKENS - 1 } else { 0 };
        &tokens[..tokens.len().saturating_sub(left_out).max(1)]
    }

    /// Whether a peer that has so many `offered` tokens has more for a sequence than the pools do.
    pub fn gains_by_pull(
        &self,
        blocks: &mut SequenceBlocks,
        tokens: &[TokenId],
        offered: usize,
    ) -> bool {
        let prompt = self.pulled_prompt(blocks, tokens);
        self.pool_hit(blocks, prompt) < Blocks::filled_by(offered.min(prompt.len() - 1))
    }

    /// Reserves blocks for a sequence that has none and [gains by a pull](Self::gains_by_pull), unless fewer than
    /// `watermark` would be left. The groups that are not required move if it `has_proposer`, and they have room.
    pub fn reserve_pull(
        &mut self,
        blocks: &mut SequenceBlocks,
        tokens: &[TokenId],
        has_proposer: bool,
        watermark: Blocks,
    ) -> Option<PullReservation> {
        let prompt = self.pulled_prompt(blocks, tokens);
        let cached = self.pool_hit(blocks, prompt).tokens();
        let end = Blocks::filled_by(prompt.len() - 1);
        let mut plans = Vec::new();
        for (group, spec) in self.groups.iter().filter(|(_, spec)| spec.is_transferable()) {
            let pool = &self.pools[group];
            let (hits, spare) = match spec.retention {
                Retention::Window(..) => (Vec::new(), watermark),
                Retention::Snapshots(_) => (Vec::new(), Blocks(0)),
                Retention::Alongside(_) => continue,
                Retention::BestEffort(_) if !has_proposer => continue,
                Retention::Required(_) | Retention::BestEffort(_) => {
                    (pool.find_prefix(&mut blocks.tables[group], prompt, usize::MAX), watermark)
                }
            };
            let size = Blocks(places_of_hit(spec.retention, end, prompt.len()).len());
            if pool.fits(&hits, size - Blocks(hits.len()), spare) {
                plans.push((group, hits, size));
            } else if spec.is_required() {
                return None;
            }
        }
        for (group, hits, size) in plans {
            self.pools[group].allocate(&mut blocks.tables[group], hits, size.tokens());
        }
        self.reserve(blocks);
        let longest = self.handoff(blocks, end.tokens(), |_| has_proposer);
        let groups = longest.goal.map(|group, _| self.groups[group]);
        Some(PullReservation { prompt: prompt.into(), cached, groups, longest })
    }

    /// Ends a pull, and frees all the sequence's blocks. The leading tokens that have `arrived` in each group enter
    /// the prefix cache. They are empty unless some are [usable](PullReservation::usable).
    pub fn end_pull(
        &mut self,
        blocks: &mut SequenceBlocks,
        tokens: &[TokenId],
        arrived: &PerGroup<usize>,
    ) {
        self.end_reservation(blocks);
        if !arrived.0.is_empty() {
            self.cache_pulled(blocks, self.pulled_prompt(blocks, tokens), arrived);
        }
        self.free(blocks);
    }

    fn cache_pulled(
        &mut self,
        blocks: &mut SequenceBlocks,
        prompt: &[TokenId],
        arrived: &PerGroup<usize>,
    ) {
        let had = blocks.computed();
        let pulled = self.required().map(|group| arrived[group]).fold(usize::MAX, usize::min);
        // Last to first, so that a block's gaps are known by the time that it is cached.
        for (group, got) in arrived.0.iter().enumerate().rev() {
            let group = GroupId(group);
            match self.groups[group].retention {
                Retention::Required(_) => self.cache_group_blocks(group, blocks, &prompt[..pulled]),
                Retention::BestEffort(_) => self.cache_group_blocks(group, blocks, &prompt[..*got]),
                Retention::Alongside(owner) => {
                    self.pools[owner].mark_missing(&blocks.tables[owner], had.max(*got)..pulled)
                }
                retention @ (Retention::Window(..) | Retention::Snapshots(_)) => {
                    let places = places_of_hit(retention, Blocks::filled_by(pulled), prompt.len());
                    let pool = &mut self.pools[group];
                    let table = &mut blocks.tables[group];
                    place(&mut table.blocks, retention, places.start);
                    pool.hash_blocks(table, &prompt[..pulled]);
                    places.for_each(|at| pool.cache_block(table, at));
                }
            }
        }
    }

    /// The peer's end: holds the longest prefix of a `prompt` that the pools have, in tables that were empty.
    pub fn hold_prefix(&mut self, blocks: &mut SequenceBlocks, prompt: &[TokenId]) -> Handoff {
        let end = self.pool_hit(blocks, prompt);
        for (group, spec) in self.groups.iter().filter(|(_, spec)| spec.is_transferable()) {
            let pool = &mut self.pools[group];
            let table = &mut blocks.tables[group];
            let places = places_of_hit(spec.retention, end, prompt.len());
            let hits = places.clone().map_while(|at| pool.find_block(table, prompt, at));
            table.blocks = hits.collect();
            table.blocks.iter().for_each(|id| pool.hold(*id));
            place(&mut table.blocks, spec.retention, places.start);
            table.computed = table.places().tokens();
        }
        let handoff = self.handoff(blocks, end.tokens(), |group| self.has_no_gaps(blocks, group));
        let goal = handoff.goal.map(|group, goal| handoff.computed[group].min(*goal));
        Handoff { goal, ..handoff }
    }
}
