//! The blocks of one tier, and those that wait to be stored in it.

use std::collections::VecDeque;

use hashbrown::HashMap;
use tandem_domain::BlockHash;

use super::protocol::{CopyId, StoredBlock, TierSize, TierUse};
use crate::eviction_queue::EvictionQueue;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It takes no room yet, but has its place in the order of eviction.
    Queued,
    Storing(CopyId),
    Stored,
}

#[derive(Clone, Copy)]
pub struct Entry {
    pub block: StoredBlock,
    pub state: State,
}

pub struct TierIndex {
    size: TierSize,
    /// Below the size once others have filled the disk, which then takes a new block only in place
    /// of an old one.
    limit: u64,
    /// The bytes to store before the whole size is tried again.
    until_whole: u64,
    ids: HashMap<BlockHash, u32>,
    entries: Vec<Entry>,
    free_ids: Vec<u32>,
    order: EvictionQueue,
    /// Oldest first. Some may have been evicted since.
    queue: VecDeque<StoredBlock>,
    queued_bytes: u64,
    pub usage: TierUse,
}

impl TierIndex {
    pub fn new(size: TierSize) -> Self {
        Self {
            limit: size.bytes,
            until_whole: 0,
            ids: HashMap::new(),
            entries: Vec::new(),
            free_ids: Vec::new(),
            order: EvictionQueue::new(size.bytes),
            queue: VecDeque::new(),
            queued_bytes: 0,
            usage: TierUse { size: size.bytes, ..TierUse::default() },
            size,
        }
    }

    pub fn size(&self) -> &TierSize {
        &self.size
    }

    pub fn bytes(&self, block: &StoredBlock) -> u64 {
        self.size.block_bytes[block.group]
    }

    pub fn state(&self, hash: BlockHash) -> Option<State> {
        self.ids.get(&hash).map(|id| self.entries[*id as usize].state)
    }

    /// A block as it was stored. Its key may have had another id then.
    pub fn block(&self, hash: BlockHash) -> StoredBlock {
        self.entries[self.ids[&hash] as usize].block
    }

    /// Takes in the blocks of an earlier run, given in the order in which they were written.
    ///
    /// A conversation's first blocks were written long before its last, so each block counts as used just after the
    /// latest that follows it.
    pub fn restore(&mut self, found: &[StoredBlock]) {
        let mut unplaced: HashMap<_, _> =
            found.iter().map(|block| (block.hash.0.short(), block)).collect();
        let mut newest_first = Vec::new();
        for block in found.iter().rev() {
            let start = newest_first.len();
            let mut next = block.hash.0.short();
            while let Some(block) = unplaced.remove(&next) {
                newest_first.push(*block);
                next = block.parent;
            }
            newest_first[start..].reverse();
        }
        for block in newest_first.into_iter().rev() {
            self.insert(block);
            self.set_state(block.hash, State::Stored);
        }
    }

    /// Makes a block the most recently used, and queues it if the tier lacks it. The queue is no larger than the tier.
    pub fn offer(&mut self, block: StoredBlock) {
        if let Some(id) = self.ids.get(&block.hash) {
            return self.order.touch(*id);
        }
        if self.queued_bytes + self.bytes(&block) <= self.size.bytes {
            self.insert(block);
            self.queued_bytes += self.bytes(&block);
            self.queue.push_back(block);
        }
    }

    /// The block that has waited longest.
    pub fn next_queued(&mut self) -> Option<StoredBlock> {
        while self.state(self.queue.front()?.hash) != Some(State::Queued) {
            let left = self.queue.pop_front()?;
            self.queued_bytes -= self.bytes(&left);
        }
        self.queue.front().copied()
    }

    pub fn has_queue(&self) -> bool {
        !self.queue.is_empty()
    }

    /// A block takes its room when it leaves the queue.
    pub fn set_state(&mut self, hash: BlockHash, state: State) {
        let id = self.ids[&hash];
        let Entry { block, state: before } = self.entries[id as usize];
        self.entries[id as usize].state = state;
        if before == State::Queued {
            self.usage.used += self.bytes(&block);
            self.order.set_weight(id, self.bytes(&block));
        }
    }

    pub fn remove(&mut self, hash: BlockHash) -> Option<Entry> {
        let id = *self.ids.get(&hash)?;
        self.order.remove(id);
        Some(self.forget(id))
    }

    /// Evicts a block if the tier holds too much.
    pub fn evict_surplus(&mut self) -> Option<Entry> {
        if self.usage.used <= self.limit {
            return None;
        }
        self.order.evict(|_| true).map(|id| self.forget(id))
    }

    /// Counts a store that has ended.
    pub fn note_store(&mut self, stored_bytes: u64, failures: u64) {
        self.usage.stored_bytes += stored_bytes;
        self.usage.failed_stores += failures;
        self.until_whole = self.until_whole.saturating_sub(stored_bytes);
        if self.until_whole == 0 {
            self.limit = self.size.bytes;
        }
    }

    /// Grows no further than it is, or than `least`, until it has been replaced once.
    pub fn limit_to_used(&mut self, least: u64) {
        self.limit = self.usage.used.max(least).min(self.size.bytes);
        self.until_whole = self.limit;
    }

    fn insert(&mut self, block: StoredBlock) {
        let entry = Entry { block, state: State::Queued };
        let id = self.free_ids.pop().unwrap_or(self.entries.len() as u32);
        self.entries.resize(self.entries.len().max(id as usize + 1), entry);
        self.entries[id as usize] = entry;
        self.ids.insert(block.hash, id);
        self.order.push(id, block.key, 0);
    }

    /// Drops an entry that has left the order of eviction.
    fn forget(&mut self, id: u32) -> Entry {
        let entry = self.entries[id as usize];
        self.ids.remove(&entry.block.hash);
        self.free_ids.push(id);
        if entry.state != State::Queued {
            self.usage.used -= self.bytes(&entry.block);
        }
        entry
    }
}
