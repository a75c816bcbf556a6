//! One model's pool of KV blocks, with its prefix cache.
//!
//! Taking and releasing a block costs O(1).

use std::hash::BuildHasher;
use std::ops::Range;

use hashbrown::{DefaultHashBuilder, HashTable};
use tandem_domain::{BLOCK_TOKENS, BlockHash, BlockId, Blocks, Digest, Mark, TokenId};

use crate::free_block_queue::FreeBlockQueue;

/// The blocks that one sequence holds in one pool. It cannot be cloned, so each hold is released
/// once.
#[derive(Debug, Default)]
pub struct Table {
    blocks: Vec<BlockId>,
    computed: usize,
    /// The hashes of the sequence's leading blocks. They outlive a release.
    hashes: Vec<BlockHash>,
    salt: Digest,
}

impl Table {
    pub fn new(salt: Digest) -> Self {
        Self { salt, ..Self::default() }
    }

    pub fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    pub fn held(&self) -> Blocks {
        Blocks(self.blocks.len())
    }

    /// How many leading tokens have their KV in the blocks, or [need none](BlockPool::with_lead).
    pub fn computed(&self) -> usize {
        self.computed
    }

    fn hash_up_to(&mut self, revision: &str, lead: usize, tokens: &[TokenId], blocks: Blocks) {
        for at in self.hashes.len()..blocks.0 {
            let block = &tokens[at * BLOCK_TOKENS..][..BLOCK_TOKENS + lead];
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

#[derive(Clone, Copy, Default)]
struct Block {
    holders: u32,
    /// Set while the block is in the prefix cache.
    hash: Option<BlockHash>,
    /// Whether routers have been told of it.
    is_marked: bool,
    /// Leading slots whose KV was imported without the hidden states that go with it.
    stateless: u8,
}

pub struct BlockPool {
    revision: String,
    lead: usize,
    blocks: Vec<Block>,
    /// A stack, so that memory that is already resident is used again first.
    free: Vec<BlockId>,
    /// The blocks that have a hash, by that hash. With ids alone it is small enough to stay in the
    /// processor's caches.
    cache: HashTable<BlockId>,
    hasher: DefaultHashBuilder,
    /// Cached blocks that nobody holds.
    idle: FreeBlockQueue,
    /// The marks that have entered the cache or left it, if anybody follows them.
    pub changes: Option<Vec<(Mark, bool)>>,
}

impl BlockPool {
    pub fn new(size: Blocks, model: Digest) -> Self {
        Self {
            revision: model.to_string(),
            lead: 0,
            blocks: vec![Block::default(); size.0],
            free: (0..size.0 as u32).rev().map(BlockId).collect(),
            cache: HashTable::new(),
            hasher: DefaultHashBuilder::default(),
            idle: FreeBlockQueue::new(size),
            changes: None,
        }
    }

    /// For a model in which the KV of a slot depends on the next `lead` tokens too. A table's slots
    /// then trail its tokens by so many.
    pub fn with_lead(self, lead: usize) -> Self {
        Self { lead, ..self }
    }

    /// The slots that hold KV in a table that has computed so many tokens.
    pub fn slots(&self, tokens: usize) -> usize {
        tokens.saturating_sub(self.lead)
    }

    /// Records that these positions of a table, the first at the start of a block, lack their states.
    pub fn lack_states(&mut self, table: &Table, positions: Range<usize>) {
        for start in positions.clone().step_by(BLOCK_TOKENS) {
            let block = &mut self.blocks[table.blocks[start / BLOCK_TOKENS].index()];
            block.stateless = (positions.end - start).min(BLOCK_TOKENS) as u8;
        }
    }

    /// The block with the states of a position that has been computed, unless it lacks them.
    pub fn states(&self, table: &Table, position: usize) -> Option<BlockId> {
        debug_assert!(position < table.computed);
        let id = table.blocks[position / BLOCK_TOKENS];
        (position % BLOCK_TOKENS >= self.blocks[id.index()].stateless.into()).then_some(id)
    }

    pub fn usage(&self) -> PoolUse {
        let cached = Blocks(self.idle.len());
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
        Blocks(self.free.len() + self.idle.len())
    }

    /// Fills an empty table with blocks for all of `tokens`, or with none unless `spare` would be
    /// left. Cached blocks come first. The last token is never among them, since its row has to
    /// be computed for its logits, and so shared blocks are never written.
    pub fn open(&mut self, table: &mut Table, tokens: &[TokenId], spare: Blocks) -> bool {
        self.open_reusing(table, tokens, tokens.len() - 1, spare)
    }

    /// Opens a block table with no more than `reused` tokens from the cache.
    pub fn open_reusing(
        &mut self,
        table: &mut Table,
        tokens: &[TokenId],
        reused: usize,
        spare: Blocks,
    ) -> bool {
        debug_assert!(table.blocks.is_empty());
        let reusable = Blocks::filled_by(self.slots(reused.min(tokens.len() - 1)));
        table.hash_up_to(&self.revision, self.lead, tokens, reusable);
        let hashes = &table.hashes[..reusable.0];
        let hits: Vec<_> = hashes.iter().map_while(|hash| self.find(*hash)).collect();
        let in_use = hits.iter().filter(|id| self.blocks[id.index()].holders > 0).count();
        if Blocks::covering(tokens.len()) - Blocks(in_use) + spare > self.available() {
            return false;
        }
        for id in &hits {
            let block = &mut self.blocks[id.index()];
            if block.holders == 0 {
                self.idle.remove(*id);
            }
            block.holders += 1;
        }
        table.computed = Blocks(hits.len()).tokens() + self.lead;
        table.blocks = hits;
        self.grow(table, tokens.len())
    }

    /// Extends a table to hold `tokens` tokens, or leaves it as it is.
    pub fn grow(&mut self, table: &mut Table, tokens: usize) -> bool {
        let wanted = Blocks::covering(tokens);
        if wanted > table.held() + self.available() {
            return false;
        }
        while table.held() < wanted {
            let id = self.free.pop().or_else(|| self.idle.take_oldest());
            let id = id.expect("a block is available");
            let block = &mut self.blocks[id.index()];
            if let Some(hash) = block.hash.take() {
                let entry =
                    self.cache.find_entry(self.hasher.hash_one(Some(hash)), |other| *other == id);
                entry.expect("a block with a hash is cached").remove();
                let mark = hash.mark(0).filter(|_| block.is_marked);
                self.changes.iter_mut().for_each(|all| all.extend(mark.map(|mark| (mark, false))));
            }
            block.holders = 1;
            block.stateless = 0;
            table.blocks.push(id);
        }
        true
    }

    /// Records that the table holds the KV of `tokens`, all of them final, and caches the blocks
    /// that this fills.
    pub fn advance(&mut self, table: &mut Table, tokens: &[TokenId]) {
        assert!((table.computed..=table.held().tokens()).contains(&tokens.len()));
        let full = |tokens| Blocks::filled_by(self.slots(tokens)).0;
        let filled = full(table.computed)..full(tokens.len());
        table.hash_up_to(&self.revision, self.lead, tokens, Blocks(filled.end));
        for at in filled {
            let hash = &table.hashes[at];
            let id = &table.blocks[at];
            if self.find(*hash).is_none() {
                let block = &mut self.blocks[id.index()];
                let mark = hash.mark(at);
                block.hash = Some(*hash);
                block.is_marked = mark.is_some();
                self.changes.iter_mut().for_each(|all| all.extend(mark.map(|mark| (mark, true))));
                let place = |id: &BlockId| self.hasher.hash_one(self.blocks[id.index()].hash);
                self.cache.insert_unique(place(id), *id, place);
            }
        }
        table.computed = tokens.len();
    }

    /// Empties a table. Its last blocks are evicted first, since a block is of no use without
    /// those before it.
    pub fn release(&mut self, table: &mut Table) {
        table.computed = 0;
        for id in table.blocks.drain(..).rev() {
            let block = &mut self.blocks[id.index()];
            block.holders -= 1;
            if block.holders > 0 {
                continue;
            }
            if block.hash.is_some() {
                self.idle.push(id);
            } else {
                self.free.push(id);
            }
        }
    }
}
