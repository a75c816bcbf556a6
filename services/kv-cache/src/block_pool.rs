//! One cache group's pool of blocks, with its prefix cache.
//!
//! Taking and releasing a block costs O(1).

use std::hash::BuildHasher;
use std::ops::Range;

use hashbrown::{DefaultHashBuilder, HashTable};
use tandem_domain::{BLOCK_TOKENS, BlockHash, BlockId, Blocks, Digest, KvEvent, Location, TokenId};

use crate::free_block_queue::FreeBlockQueue;
use crate::group::null_block;

/// The blocks that one sequence holds in one pool. Only the manager can fill or free a table, and a table
/// cannot be cloned, so each block is freed once, and not while the table is borrowed.
#[derive(Debug)]
pub struct BlockTable {
    pub(crate) blocks: Vec<BlockId>,
    pub(crate) computed: usize,
    /// The hashes of the sequence's leading blocks. They stay when the blocks are freed.
    hashes: Vec<BlockHash>,
    salt: Digest,
}

impl BlockTable {
    pub(crate) fn new(salt: Digest) -> Self {
        Self { blocks: Vec::new(), computed: 0, hashes: Vec::new(), salt }
    }

    /// The block ids, in the order of the tokens. Outside a sliding window, and where there is no snapshot, they are the pool's null block.
    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    /// How many places it has.
    pub fn places(&self) -> Blocks {
        Blocks(self.blocks.len())
    }

    /// How many leading tokens have their data in the blocks, or need none because of a shift.
    pub fn computed(&self) -> usize {
        self.computed
    }

    fn hash_up_to(&mut self, revision: &str, shift: usize, tokens: &[TokenId], blocks: Blocks) {
        for at in self.hashes.len()..blocks.0 {
            let block = &tokens[at * BLOCK_TOKENS..][..BLOCK_TOKENS + shift];
            let root = || BlockHash::root(revision, self.salt);
            self.hashes.push(self.hashes.last().copied().unwrap_or_else(root).then(block));
        }
    }
}

/// How a pool's blocks are used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PoolUse {
    /// Held by sequences.
    pub used: Blocks,
    /// Held by none, and kept for later prompts until the room is needed.
    pub cached: Blocks,
    /// Empty.
    pub free: Blocks,
}

impl PoolUse {
    /// All of the pool's blocks.
    pub fn size(&self) -> Blocks {
        self.used + self.cached + self.free
    }
}

#[derive(Clone, Copy, Default)]
struct Block {
    ref_count: u32,
    /// Set while the block is in the prefix cache.
    hash: Option<BlockHash>,
    /// Whether routers have been told of it.
    is_published: bool,
    /// Leading slots that were imported without the groups that are kept alongside.
    missing_slots: u8,
    /// The pool's epoch when it was last released, or zero if it is to be evicted first.
    released_in: u64,
}

/// How soon a cached block is evicted once nobody holds it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Eviction {
    LeastRecentlyUsed,
    /// Before all others, since a hit on it is unlikely.
    First,
}

pub struct BlockPool {
    revision: String,
    /// How many later tokens a slot depends on.
    shift: usize,
    blocks: Vec<Block>,
    /// A stack, so that memory that is already resident is used again first.
    free: Vec<BlockId>,
    /// The blocks that have a hash, by that hash. With ids alone it is small enough to stay in the
    /// processor's caches.
    cache: HashTable<BlockId>,
    hasher: DefaultHashBuilder,
    /// Cached blocks that nobody holds.
    evictable: FreeBlockQueue,
    /// Orders releases, in this pool and across the pools of a node.
    pub epoch: u64,
    /// No block that was released before this epoch is still cached.
    pub evicted_until: u64,
    /// The prefix hashes that have entered the cache or left it, if anybody follows them.
    pub changes: Option<Vec<KvEvent>>,
}

impl BlockPool {
    pub fn new(size: Blocks, revision: Digest, shift: usize) -> Self {
        Self {
            revision: revision.to_string(),
            shift,
            blocks: vec![Block::default(); size.0],
            free: (0..size.0 as u32).rev().map(BlockId).collect(),
            cache: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
            evictable: FreeBlockQueue::new(size),
            epoch: 0,
            evicted_until: 0,
            changes: None,
        }
    }

    /// The slots that hold KV in a table that has computed so many tokens.
    pub fn slots(&self, tokens: usize) -> usize {
        tokens.saturating_sub(self.shift)
    }

    /// Records that these positions of a table, the first at the start of a block, lack the
    /// groups that are kept alongside.
    pub fn mark_missing(&mut self, table: &BlockTable, positions: Range<usize>) {
        for start in positions.clone().step_by(BLOCK_TOKENS) {
            let block = &mut self.blocks[table.blocks[start / BLOCK_TOKENS].index()];
            block.missing_slots = (positions.end - start).min(BLOCK_TOKENS) as u8;
        }
    }

    /// The block of a computed position, unless it was [marked missing](Self::mark_missing).
    pub fn complete_block(&self, table: &BlockTable, position: usize) -> Option<BlockId> {
        debug_assert!(position < table.computed);
        let id = table.blocks[position / BLOCK_TOKENS];
        (position % BLOCK_TOKENS >= self.blocks[id.index()].missing_slots.into()).then_some(id)
    }

    pub fn usage(&self) -> PoolUse {
        let cached = Blocks(self.evictable.len());
        let free = Blocks(self.free.len());
        PoolUse { used: Blocks(self.blocks.len()) - cached - free, cached, free }
    }

    pub fn free_blocks(&self) -> &[BlockId] {
        &self.free
    }

    fn find(&self, hash: BlockHash) -> Option<BlockId> {
        let has_it = |id: &BlockId| self.blocks[id.index()].hash == Some(hash);
        self.cache.find(self.hasher.hash_one(Some(hash)), has_it).copied()
    }

    pub fn available(&self) -> Blocks {
        Blocks(self.free.len() + self.evictable.len())
    }

    /// The cached blocks of the longest prefix of `tokens` that has at most `max_tokens`. The last token
    /// is never among them, since its row has to be computed for its logits, and so shared blocks are
    /// never written.
    pub fn find_prefix(
        &self,
        table: &mut BlockTable,
        tokens: &[TokenId],
        max_tokens: usize,
    ) -> Vec<BlockId> {
        let reusable = Blocks::filled_by(self.slots(max_tokens.min(tokens.len() - 1)));
        table.hash_up_to(&self.revision, self.shift, tokens, reusable);
        table.hashes[..reusable.0].iter().map_while(|hash| self.find(*hash)).collect()
    }

    /// The cached block for one place of a table, which `tokens` fill.
    pub fn find_block(
        &self,
        table: &mut BlockTable,
        tokens: &[TokenId],
        at: usize,
    ) -> Option<BlockId> {
        table.hash_up_to(&self.revision, self.shift, tokens, Blocks(at + 1));
        self.find(table.hashes[at])
    }

    /// Works out the hash of each place of a table that `tokens` fill.
    pub fn hash_blocks(&self, table: &mut BlockTable, tokens: &[TokenId]) {
        table.hash_up_to(
            &self.revision,
            self.shift,
            tokens,
            Blocks::filled_by(self.slots(tokens.len())),
        );
    }

    /// Whether taking the cached `hits` and so many `fresh` blocks would leave `watermark` blocks.
    pub fn fits(&self, hits: &[BlockId], fresh: Blocks, watermark: Blocks) -> bool {
        let unheld = hits.iter().filter(|id| self.blocks[id.index()].ref_count == 0).count();
        fresh + Blocks(unheld) + watermark <= self.available()
    }

    /// Fills an empty table for a sequence that [fits](Self::fits).
    pub fn allocate(&mut self, table: &mut BlockTable, hits: Vec<BlockId>, len: usize) {
        debug_assert!(table.blocks.is_empty());
        hits.iter().for_each(|id| self.hold(*id));
        table.computed = Blocks(hits.len()).tokens() + self.shift;
        table.blocks = hits;
        self.grow(table, len);
    }

    /// Adds a holder to a cached block.
    pub fn hold(&mut self, id: BlockId) {
        let block = &mut self.blocks[id.index()];
        if block.ref_count == 0 {
            self.evictable.remove(id);
        }
        block.ref_count += 1;
    }

    pub fn null_block(&self) -> BlockId {
        null_block(Blocks(self.blocks.len()))
    }

    /// The blocks that a table holds.
    pub fn blocks_in(&self, table: &BlockTable) -> Blocks {
        Blocks(table.blocks.iter().filter(|id| **id != self.null_block()).count())
    }

    /// Whether a table could be extended to `len` tokens, and leave `watermark` blocks if it took any.
    pub fn can_grow(&self, table: &BlockTable, len: usize, watermark: Blocks) -> bool {
        let wanted = Blocks::covering(len);
        wanted <= table.places() || wanted + watermark <= table.places() + self.available()
    }

    /// Extends a table that [can grow](Self::can_grow).
    pub fn grow(&mut self, table: &mut BlockTable, len: usize) {
        while table.places() < Blocks::covering(len) {
            table.blocks.push(self.take());
        }
    }

    /// Takes an available block. It evicts a cached one when none is free.
    pub fn take(&mut self) -> BlockId {
        let id = self.free.pop().unwrap_or_else(|| self.evict_oldest());
        let block = &mut self.blocks[id.index()];
        block.ref_count = 1;
        block.missing_slots = 0;
        id
    }

    /// Frees the cached blocks that nobody has held since before `epoch`.
    pub fn evict_before(&mut self, epoch: u64) {
        while self.evictable.oldest().is_some_and(|id| self.blocks[id.index()].released_in < epoch)
        {
            let id = self.evict_oldest();
            self.free.push(id);
        }
    }

    fn evict_oldest(&mut self) -> BlockId {
        let id = self.evictable.oldest().expect("a block is available");
        self.evicted_until = self.evicted_until.max(self.blocks[id.index()].released_in);
        let hash = self.uncache(id);
        let prefix_hash = hash.prefix_hash(0).filter(|_| self.blocks[id.index()].is_published);
        if let Some(changes) = &mut self.changes {
            changes.extend(prefix_hash.map(|prefix_hash| KvEvent {
                prefix_hash,
                location: Location::Pool,
                is_cached: false,
            }));
        }
        id
    }

    /// Takes a block that nobody holds out of the prefix cache.
    fn uncache(&mut self, id: BlockId) -> BlockHash {
        self.evictable.remove(id);
        let hash = self.blocks[id.index()].hash.take().expect("an evictable block has a hash");
        let entry = self.cache.find_entry(self.hasher.hash_one(Some(hash)), |other| *other == id);
        entry.expect("a block with a hash is cached").remove();
        hash
    }

    /// Records that the table holds the KV of `tokens`, all of them final, and caches the blocks
    /// that this fills, from place `first` on.
    pub fn cache_blocks(&mut self, table: &mut BlockTable, tokens: &[TokenId], first: usize) {
        assert!((table.computed..=table.places().tokens()).contains(&tokens.len()));
        let full = |tokens| Blocks::filled_by(self.slots(tokens)).0;
        let filled = full(table.computed).max(first)..full(tokens.len());
        self.hash_blocks(table, tokens);
        filled.for_each(|at| self.cache_block(table, at));
        table.computed = tokens.len();
    }

    /// Caches a table's block that is full of final tokens, unless a sequence holds another block with the same.
    ///
    /// It replaces one that nobody holds. That one would be evicted sooner, and cut off the blocks that follow.
    pub fn cache_block(&mut self, table: &BlockTable, at: usize) {
        let hash = table.hashes[at];
        let id = table.blocks[at];
        let cached = self.find(hash);
        if let Some(other) = cached {
            if self.blocks[other.index()].ref_count > 0 {
                return;
            }
            self.uncache(other);
            self.free.push(other);
        }
        let block = &mut self.blocks[id.index()];
        let prefix_hash = hash.prefix_hash(at);
        block.hash = Some(hash);
        block.is_published = prefix_hash.is_some();
        if let Some(changes) = self.changes.as_mut().filter(|_| cached.is_none()) {
            changes.extend(prefix_hash.map(|prefix_hash| KvEvent {
                prefix_hash,
                location: Location::Pool,
                is_cached: true,
            }));
        }
        let place = |id: &BlockId| self.hasher.hash_one(self.blocks[id.index()].hash);
        self.cache.insert_unique(place(&id), id, place);
    }

    /// Caches those of a table's full blocks whose like another sequence held when they were filled.
    pub fn cache_duplicates(&mut self, table: &BlockTable) {
        for at in 0..Blocks::filled_by(self.slots(table.computed)).0 {
            if self.blocks[table.blocks[at].index()].hash.is_none() {
                self.cache_block(table, at);
            }
        }
    }

    /// Takes a holder from a block. The null block has none.
    pub fn release(&mut self, id: BlockId, eviction: Eviction) {
        let Some(block) = self.blocks.get_mut(id.index()) else { return };
        block.ref_count -= 1;
        block.released_in = if eviction == Eviction::First { 0 } else { self.epoch };
        match (block.ref_count, block.hash, eviction) {
            (0, None, _) => self.free.push(id),
            (0, Some(_), Eviction::LeastRecentlyUsed) => self.evictable.push(id),
            (0, Some(_), Eviction::First) => self.evictable.push_oldest(id),
            _ => {}
        }
    }

    /// Frees a table's blocks. Its last blocks are evicted first, since a block is of no use without
    /// those before it.
    pub fn free(&mut self, table: &mut BlockTable) {
        table.computed = 0;
        for id in table.blocks.drain(..).rev() {
            self.release(id, Eviction::LeastRecentlyUsed);
        }
    }
}
