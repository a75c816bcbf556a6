//! A group that keeps only a sliding window, over pools whose slots remember what was written to them.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use fastrand::Rng;
use tandem_domain::{
    BLOCK_TOKENS, BlockHash, BlockId, Blocks, Digest, GroupId, KeyId, KvEvent, PerGroup, Tier,
    TokenId,
};

use crate::tiers::{LoadOutcome, Source, TierAction, TierSize};
use crate::{CacheGroup, KvCacheManager, Retention, SequenceBlocks, SlidingWindow, null_block};

const WINDOW: GroupId = GroupId(1);

/// A manager, and for each slot of its window pool a hash of the tokens that it was computed from.
struct Node {
    cache: KvCacheManager,
    window: SlidingWindow,
    slots: HashMap<(BlockId, usize), u64>,
    /// The slots of the windows' blocks in its tier, if it has one.
    stored: HashMap<BlockHash, [u64; BLOCK_TOKENS]>,
    /// Whose requests it takes.
    key: KeyId,
}

fn prefix_hashes(tokens: &[TokenId]) -> Vec<u64> {
    let next = |hash: &mut u64, token: &TokenId| {
        *hash = hash.wrapping_mul(1_000_003).wrapping_add(u64::from(token.0) + 1);
        Some(*hash)
    };
    tokens.iter().scan(0, next).collect()
}

fn text(name: u32, len: usize) -> Vec<TokenId> {
    (0..len as u32).map(|at| TokenId(name * 10_000 + at)).collect()
}

impl Node {
    fn new(window: SlidingWindow, size: Blocks) -> Self {
        let whole = CacheGroup::required_kv(Digest::default(), Blocks(4096));
        let groups =
            vec![whole, CacheGroup { retention: Retention::Window(size, window), ..whole }];
        Self {
            cache: KvCacheManager::new(PerGroup(groups)),
            window,
            slots: HashMap::new(),
            stored: HashMap::new(),
            key: KeyId::default(),
        }
    }

    fn admit(&mut self, tokens: &[TokenId]) -> Option<SequenceBlocks> {
        let mut blocks = self.cache.empty_blocks(Digest::default(), self.key);
        let plans = self.cache.plan_loads(&mut blocks, tokens, usize::MAX, Blocks(0), true);
        if let Some(plan) = plans.ok()?.pop() {
            self.cache.start_load(plan, Default::default());
            self.copy();
        }
        self.cache.allocate(&mut blocks, tokens, usize::MAX, Blocks(0)).then_some(blocks)
    }

    fn with_tier(mut self, blocks: u64) -> Self {
        let size = TierSize { bytes: blocks, block_bytes: PerGroup(vec![1, 1]) };
        self.cache.add_tier(Tier::Host, size, &[], Blocks(32));
        self
    }

    /// Does all that the tier is asked for.
    fn copy(&mut self) {
        while let Some(action) = self.cache.poll_tiers(true) {
            match action {
                TierAction::Store(store) => {
                    for (block, source) in store.blocks.iter().filter(|own| own.0.group == WINDOW) {
                        let Source::Pool(id) = *source else { panic!("there is one tier") };
                        self.stored.insert(
                            block.hash,
                            std::array::from_fn(|slot| self.slots[&(id, slot)]),
                        );
                    }
                    self.cache.end_reading(store.id);
                    self.cache.end_store(store.id, &vec![true; store.blocks.len()], false);
                }
                TierAction::Load(load) => {
                    for own in load.blocks.iter().filter(|own| own.block.group == WINDOW) {
                        let slots = (0..).zip(self.stored[&own.block.hash]);
                        self.slots.extend(slots.map(|(slot, hash)| ((own.into, slot), hash)));
                    }
                    let loaded = self
                        .cache
                        .end_load(load.id, &vec![LoadOutcome::Arrived; load.blocks.len()]);
                    self.cache.release_prefix(loaded.held);
                }
                TierAction::Evict(_, blocks) => {
                    blocks.iter().for_each(|block| _ = self.stored.remove(&block.hash))
                }
            }
        }
    }

    fn write(&mut self, table: &[BlockId], tokens: &[TokenId], positions: Range<usize>) {
        let null = null_block(self.cache.usage(WINDOW).size());
        let hashes = prefix_hashes(tokens);
        for position in positions {
            let block = table[position / BLOCK_TOKENS];
            assert_ne!(block, null, "position {position} has no block");
            self.slots.insert((block, position % BLOCK_TOKENS), hashes[position]);
        }
    }

    fn check(&self, table: &[BlockId], tokens: &[TokenId], positions: Range<usize>) {
        let hashes = prefix_hashes(tokens);
        for position in positions {
            let slot = (table[position / BLOCK_TOKENS], position % BLOCK_TOKENS);
            assert_eq!(self.slots.get(&slot), Some(&hashes[position]), "position {position}");
        }
    }

    /// Computes up to a step of rows, no further than `end`. Every key that they see has to be right.
    fn step(&mut self, blocks: &mut SequenceBlocks, tokens: &[TokenId], end: usize) {
        let start = blocks.computed();
        let end = end.min(start + self.window.step_tokens);
        self.write(blocks.window_blocks(), tokens, start..end);
        self.check(
            blocks.window_blocks(),
            tokens,
            (start + 1).saturating_sub(self.window.tokens)..end,
        );
        self.cache.cache_blocks(blocks, &tokens[..end]);
        self.copy();
    }

    /// Serves a prompt to its end, and returns how much of it was cached.
    fn serve(&mut self, tokens: &[TokenId]) -> usize {
        let mut blocks = self.admit(tokens).unwrap();
        let cached = blocks.computed();
        while blocks.computed() < tokens.len() {
            self.step(&mut blocks, tokens, tokens.len());
        }
        self.cache.free(&mut blocks);
        cached
    }
}

const GPT_OSS: SlidingWindow = SlidingWindow { tokens: 128, step_tokens: 64 };

#[test]
fn a_long_prompt_runs_in_a_few_blocks_and_ends_with_only_its_window() {
    let mut node = Node::new(GPT_OSS, GPT_OSS.most_blocks());
    let tokens = text(1, 2048);
    let mut blocks = node.admit(&tokens).unwrap();
    while blocks.computed() < tokens.len() {
        node.step(&mut blocks, &tokens, tokens.len());
    }
    assert_eq!(node.cache.usage(GroupId::PRIMARY).used, Blocks(128));
    assert_eq!(node.cache.usage(WINDOW).used, Blocks(9));
}

#[test]
fn a_long_prompt_does_not_evict_the_window_that_another_chats_next_turn_needs() {
    let mut node = Node::new(GPT_OSS, Blocks(48));
    let first_turn = text(1, 1010);
    node.serve(&first_turn);
    node.serve(&text(2, 8000));
    // The template changes the last few tokens of a turn once it is history.
    assert_eq!(node.serve(&[&first_turn[..1005], &text(3, 300)].concat()), 992);
}

#[test]
fn a_shared_prefix_hits_once_two_prompts_have_parted_there() {
    let mut node = Node::new(GPT_OSS, Blocks(64));
    node.serve(&text(9, 1000));
    let prompt = |user| [text(1, 1600), text(user, 2000)].concat();
    let cached = [2, 3, 4, 5].map(|user| node.serve(&prompt(user)));
    assert_eq!(cached, [0, 0, 1600, 1600]);
}

#[test]
fn a_prefix_is_withdrawn_from_routers_once_its_windows_are_evicted() {
    let mut node = Node::new(GPT_OSS, Blocks(48));
    node.cache.take_events();
    for chat in 1..=20 {
        node.serve(&text(chat, 200));
    }
    let mut published = HashSet::new();
    for KvEvent { prefix_hash, is_cached, .. } in node.cache.take_events() {
        assert!(if is_cached {
            published.insert(prefix_hash)
        } else {
            published.remove(&prefix_hash)
        });
    }
    let root = BlockHash::root(&Digest::default().to_string(), Digest::default());
    let is_published = |chat: &u32| published.contains(&root.prefix_hashes(&text(*chat, 200))[0]);
    let chats = Vec::from_iter((1..=20).filter(is_published));
    // The pool has room for five windows, and a part of the one before.
    assert!(chats.ends_with(&[17, 18, 19, 20]) && chats.len() <= 6, "{chats:?}");
    assert_eq!(node.serve(&text(17, 200)), 192);
}

#[test]
fn a_tier_keeps_and_gives_only_the_last_window_of_a_chat() {
    let mut node = Node::new(GPT_OSS, Blocks(48)).with_tier(10_000);
    (1..=20).for_each(|chat| _ = node.serve(&text(chat, 1000)));
    assert_eq!(node.stored.len(), 20 * 9);
    assert_eq!(node.serve(&text(1, 1200)), 992);
    assert_eq!(node.cache.tier_usage()[Tier::Host].loaded_bytes, 8);
}

#[test]
fn the_windows_that_a_flooding_key_evicts_take_no_other_keys_prefix_with_them() {
    let mut node = Node::new(GPT_OSS, Blocks(64));
    node.serve(&text(1, 200));
    node.key = KeyId(1);
    (2..30).for_each(|chat| _ = node.serve(&text(chat, 200)));
    node.key = KeyId::default();
    assert_eq!(node.serve(&text(1, 200)), 192);
}

#[test]
fn a_node_whose_windows_fill_their_pool_counts_as_full() {
    let mut node = Node::new(GPT_OSS, Blocks(48));
    let admitted = Vec::from_iter((1..).map_while(|chat| node.admit(&text(chat, 128))));
    assert_eq!((admitted.len(), node.cache.usage(GroupId::PRIMARY).used), (6, Blocks(48)));
    assert_eq!(
        (node.cache.required_usage().used, node.cache.available()),
        (Blocks(4096), Blocks(0))
    );
}

#[test]
fn a_handoff_names_only_the_last_window() {
    let mut node = Node::new(GPT_OSS, Blocks(64));
    let mut blocks = node.admit(&text(1, 2048)).unwrap();
    node.cache.reserve(&mut blocks);
    let handoff = node.cache.handoff(&blocks, 2047, |_| true);
    let named = handoff.blocks[WINDOW].iter().filter(|id| **id != null_block(Blocks(64)));
    assert_eq!((named.count(), &handoff.computed.0[..]), (10, &[0, 118 * BLOCK_TOKENS][..]));
}

/// A sequence in the random trial.
struct Live {
    tokens: Vec<TokenId>,
    blocks: SequenceBlocks,
    /// An export stops before its last token, and its handoff's blocks have to stay right.
    exported: Option<Vec<BlockId>>,
}

/// Writes what a prefill node would, up to a random token, and ends the import.
fn import(node: &mut Node, rng: &mut Rng, tokens: &[TokenId], blocks: &mut SequenceBlocks) {
    let goal = tokens.len() - 1;
    node.cache.reserve(blocks);
    let handoff = node.cache.handoff(blocks, goal, |_| true);
    let cut = if rng.bool() { goal } else { Blocks::filled_by(rng.usize(..=goal)).tokens() };
    let arrived = handoff.computed.map(|_, held| cut.max(*held));
    node.write(&handoff.blocks[WINDOW], tokens, handoff.computed[WINDOW]..arrived[WINDOW]);
    assert!(node.cache.end_import(blocks, tokens, &arrived));
    assert!(cut < goal || blocks.computed() == goal, "a whole import is used");
}

#[test]
fn every_row_finds_its_window_under_sharing_imports_exports_and_pressure() {
    let mut hits = 0;
    let mut loaded = 0;
    for seed in 0..180 {
        let rng = &mut Rng::with_seed(seed);
        let tokens = [1, 2, 16, 17, 40, 100][seed as usize % 6];
        let window = SlidingWindow { tokens, step_tokens: [1, 16, 50][rng.usize(..3)] };
        let mut node = Node::new(window, window.most_blocks() + Blocks(rng.usize(..30)));
        if seed % 12 >= 6 {
            node = node.with_tier(rng.u64(20..200));
        }
        let mut live = Vec::<Live>::new();
        for _ in 0..400 {
            if live.len() < 4 && rng.u8(..4) == 0 {
                let tokens =
                    [text(1, rng.usize(..300)), text(rng.u32(2..4), rng.usize(1..200))].concat();
                let Some(mut blocks) = node.admit(&tokens) else {
                    assert!(!live.is_empty(), "an empty pool takes any sequence");
                    continue;
                };
                hits += usize::from(blocks.computed() > 0);
                let mut exported = None;
                match rng.u8(..3) {
                    0 => import(&mut node, rng, &tokens, &mut blocks),
                    1 => {
                        exported = Some(
                            node.cache.handoff(&blocks, tokens.len() - 1, |_| true).blocks[WINDOW]
                                .clone(),
                        )
                    }
                    _ => {}
                }
                live.push(Live { tokens, blocks, exported });
            }
            let index = rng.usize(..4);
            let Some(Live { tokens, blocks, exported }) = live.get_mut(index) else { continue };
            let goal = tokens.len() - usize::from(exported.is_some());
            let goes_on = match exported {
                _ if blocks.computed() < goal => {
                    node.step(blocks, tokens, goal);
                    rng.u8(..100) > 0
                }
                Some(table) => {
                    node.check(table, tokens, Blocks(window.first_kept(goal)).tokens()..goal);
                    false
                }
                None => {
                    tokens.push(TokenId(rng.u32(..2)));
                    rng.u8(..30) > 0 && node.cache.grow(blocks, tokens.len(), Blocks(0))
                }
            };
            if !goes_on {
                node.cache.free(&mut live.remove(index).blocks);
            }
        }
        live.iter_mut().for_each(|sequence| node.cache.free(&mut sequence.blocks));
        assert_eq!(node.cache.usage(WINDOW).used, Blocks(0), "seed {seed}");
        loaded += node.cache.tier_usage()[Tier::Host].loaded_bytes;
    }
    assert!(hits > 200 && loaded > 100, "{hits} {loaded}");
}
