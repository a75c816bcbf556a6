//! One sequence's recurrent state: its snapshots, and its entries in a replay log.
//!
//! A snapshot is the state at a block boundary, and its table has it in the place of the block before. A sequence has
//! a *working* snapshot, which moves on in place and enters the prefix cache when the sequence ends. At a few
//! boundaries of its prompt it stores a *kept* one instead, which enters the prefix cache at once:
//!
//! - the *fork*, where the prompt parts from an earlier one whose KV is cached, since later ones may part there too;
//! - the *tail*: the last boundary, and the one before if the prompt ends soon after. A handoff moves only these.

use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};

use tandem_domain::{BLOCK_TOKENS, BlockId, Blocks, LOG_ENTRIES, StateUpdate, TokenId};

use crate::HandoffRole;
use crate::block_pool::{BlockPool, Eviction};
use crate::block_table::BlockTable;

/// Chat templates end a prompt with up to so many tokens that the next turn leaves out, such as `<think>`.
pub const GENERATION_PROMPT_TOKENS: usize = 8;

/// The most snapshots that a reservation takes: a hit, a tail of two, and the working one.
pub const IMPORTED_SNAPSHOTS: Blocks = Blocks(4);

/// The boundaries of the tail of a prompt of `len` tokens.
fn tail(len: usize) -> RangeInclusive<usize> {
    let boundary_before = |left_out| Blocks::filled_by(len.saturating_sub(left_out)).0;
    boundary_before(GENERATION_PROMPT_TOKENS).max(1)..=boundary_before(1)
}

/// The places of the latest snapshots within `cached` blocks that a cache `has`, and that a prompt of `len` tokens can
/// start from.
pub fn snapshot_hits(
    len: usize,
    cached: usize,
    role: Option<HandoffRole>,
    mut has: impl FnMut(usize) -> bool,
) -> Range<usize> {
    // A decode node may ask for all of the tail.
    let is_sent = role == Some(HandoffRole::Export);
    let places = |boundary: usize| {
        let first = if is_sent { boundary.min(*tail(len).start()) } else { boundary };
        first - 1..boundary
    };
    (1..=cached).rev().map(places).find(|places| places.clone().all(&mut has)).unwrap_or_default()
}

/// The snapshots that a prompt finds and those that it will keep. Boundaries are counted in blocks.
pub struct SnapshotPlan {
    /// The cached ones, by boundary. The prompt is computed from the last.
    hits: Vec<(usize, BlockId)>,
    kept: VecDeque<usize>,
    tail: RangeInclusive<usize>,
}

impl SnapshotPlan {
    /// For a prompt that finds the KV of so many `cached` blocks.
    pub fn new(
        pool: &BlockPool,
        table: &mut BlockTable,
        tokens: &[TokenId],
        cached: usize,
        role: Option<HandoffRole>,
    ) -> Self {
        let mut find = |at| pool.find_block(table, tokens, at);
        let places = snapshot_hits(tokens.len(), cached, role, |at| find(at).is_some());
        let hits = places.filter_map(|at| Some((at + 1, find(at)?))).collect();
        let mut plan = Self { hits, kept: VecDeque::new(), tail: tail(tokens.len()) };
        let has_fork = cached < *plan.tail.start() && role != Some(HandoffRole::Import);
        let boundaries = has_fork.then_some(cached).into_iter().chain(plan.tail.clone());
        plan.kept = boundaries.filter(|boundary| *boundary > plan.cached()).collect();
        plan
    }

    /// The leading blocks that need not be computed.
    pub fn cached(&self) -> usize {
        self.hits.last().map_or(0, |(boundary, _)| *boundary)
    }

    pub fn fits(&self, pool: &BlockPool) -> bool {
        let hits = Vec::from_iter(self.hits.iter().map(|(_, id)| *id));
        pool.fits(&hits, Blocks(self.kept.len() + 1), Blocks(0))
    }

    /// Fills an empty table from a pool in which the plan fits, for a sequence that has been given this `log`.
    pub fn allocate(
        self,
        pool: &mut BlockPool,
        table: &mut BlockTable,
        log: usize,
    ) -> SnapshotCursor {
        table.blocks.resize(*self.tail.end(), pool.null_block());
        table.computed = Blocks(self.cached()).tokens();
        for (boundary, id) in &self.hits {
            pool.hold(*id);
            table.blocks[boundary - 1] = *id;
        }
        self.kept.iter().for_each(|boundary| table.blocks[boundary - 1] = pool.take());
        let hit_boundaries = self.hits.iter().map(|(boundary, _)| boundary);
        SnapshotCursor {
            boundary: self.cached(),
            latest: self.hits.last().map(|(_, id)| *id),
            working: pool.take(),
            log,
            pending: Vec::new(),
            held: hit_boundaries.chain(&self.kept).copied().collect(),
            to_keep: self.kept,
            tail: self.tail,
        }
    }
}

/// Where a sequence's recurrent state is once all the steps that have been planned for it have run.
#[derive(Debug)]
pub struct SnapshotCursor {
    /// The latest snapshot and its boundary. At boundary zero there is none.
    boundary: usize,
    latest: Option<BlockId>,
    working: BlockId,
    log: usize,
    /// The entries of the tokens after that boundary.
    pending: Vec<usize>,
    /// The boundaries at which the table has a snapshot, and those of them that are yet to be stored. Both are sorted.
    held: Vec<usize>,
    to_keep: VecDeque<usize>,
    tail: RangeInclusive<usize>,
}

impl SnapshotCursor {
    /// The snapshots that the sequence holds.
    pub fn blocks(&self) -> Blocks {
        Blocks(self.held.len() + 1)
    }

    /// The places of the table that a handoff moves.
    pub fn moved(&self) -> Range<usize> {
        self.tail.start() - 1..*self.tail.end()
    }

    /// The position at which the next chunk has to end at the latest, since a step stores one snapshot.
    pub fn chunk_limit(&self) -> usize {
        match self.to_keep.front() {
            Some(boundary) if boundary < self.tail.end() => Blocks(boundary + 1).tokens() - 1,
            _ => usize::MAX,
        }
    }

    /// Plans a step of so many `rows` for a sequence of `len` tokens.
    ///
    /// No snapshot takes in the last token. That one may yet be discarded, and a repeated prompt computes it again.
    pub fn plan(&mut self, table: &BlockTable, rows: usize, len: usize) -> StateUpdate {
        let first = Blocks(self.boundary).tokens();
        let end = first + self.pending.len() + rows;
        let boundary = Blocks::filled_by(end.min(len - 1)).0;
        let initial = self.latest;
        let replayed = self.pending.clone();
        let taken_in = Blocks(boundary).tokens() - first;
        let mut stored = None;
        if taken_in > 0 {
            assert!(
                self.to_keep.front().is_none_or(|kept| *kept >= boundary),
                "a chunk is too long"
            );
            let kept = self.to_keep.pop_front_if(|kept| *kept == boundary);
            let block = kept.map_or(self.working, |boundary| table.blocks[boundary - 1]);
            stored = Some((taken_in, block));
            self.boundary = boundary;
            self.latest = Some(block);
        }
        let own = self.log * LOG_ENTRIES..(self.log + 1) * LOG_ENTRIES;
        let mut logged = Vec::from_iter(own.filter(|entry| !replayed.contains(entry)));
        let mut for_drafts = logged.split_off(rows - taken_in.saturating_sub(replayed.len()));
        // One is left for the token that follows, even if all draft tokens are accepted.
        for_drafts.pop();
        self.pending.drain(..taken_in.min(replayed.len()));
        self.pending.extend(&logged);
        StateUpdate { initial, replayed, stored, logged, for_drafts }
    }

    /// Ends the oldest step that was planned, in which the draft tokens on a `path` were accepted. The table
    /// already counts its tokens as computed.
    pub fn commit(
        &mut self,
        pool: &mut BlockPool,
        table: &mut BlockTable,
        update: &StateUpdate,
        path: &[usize],
    ) {
        self.pending.extend(path.iter().map(|node| update.for_drafts[*node]));
        let Some((_, block)) = update.stored else { return };
        if block != self.working {
            let boundary = self.held.iter().find(|boundary| table.blocks[*boundary - 1] == block);
            return pool.cache_block(table, boundary.expect("a kept snapshot is held") - 1);
        }
        // No later step starts from an earlier snapshot. But the next turn needs the first of the tail if its
        // template leaves the answer's reasoning out, so that one must outlast the answer.
        let for_next_turn = self.held.iter().copied().find(|held| held >= self.tail.start());
        self.held.retain(|&boundary| {
            let is_needed =
                boundary * BLOCK_TOKENS > table.computed || Some(boundary) == for_next_turn;
            if !is_needed {
                let id = std::mem::replace(&mut table.blocks[boundary - 1], pool.null_block());
                pool.release(id, Eviction::LeastRecentlyUsed);
            }
            is_needed
        });
    }

    /// Takes an import that brought so many `tokens`. Returns those that the state then has, unless the tail is
    /// incomplete. The table has the prompt's hashes.
    pub fn accept_import(
        &mut self,
        pool: &mut BlockPool,
        table: &BlockTable,
        tokens: usize,
    ) -> Option<usize> {
        let end = Blocks(*self.tail.end()).tokens();
        if tokens < end && !self.to_keep.is_empty() {
            return None;
        }
        for boundary in self.to_keep.drain(..) {
            pool.cache_block(table, boundary - 1);
            self.boundary = boundary;
            self.latest = Some(table.blocks[boundary - 1]);
        }
        Some(end)
    }

    /// Frees all snapshots, the latest last, and returns the log.
    pub fn free(self, pool: &mut BlockPool, table: &mut BlockTable) -> usize {
        for boundary in self.held {
            pool.release(table.blocks[boundary - 1], Eviction::LeastRecentlyUsed);
        }
        if self.latest == Some(self.working) && Blocks(self.boundary).tokens() <= table.computed {
            table.blocks.resize(self.boundary, pool.null_block());
            table.blocks[self.boundary - 1] = self.working;
            pool.cache_block(table, self.boundary - 1);
        }
        pool.release(self.working, Eviction::LeastRecentlyUsed);
        table.blocks.clear();
        self.log
    }
}
