//! Several groups under one manager. The scheduler's tests cover eviction and random traffic.

use tandem_domain::{Blocks, Digest, GroupId, PerGroup, RecurrentPools, TokenId};

use crate::{CacheGroup, CacheLayout, KvCacheManager, Retention, SequenceBlocks};

const SECOND: GroupId = GroupId(1);

fn manager(layout: CacheLayout, retention: Retention) -> KvCacheManager {
    let primary = CacheGroup::required_kv(Digest::default(), Blocks(8));
    let second = CacheGroup { layout, retention, revision: Digest([1; 32]) };
    KvCacheManager::new(PerGroup(vec![primary, second]))
}

fn tokens(len: usize, token: u32) -> Vec<TokenId> {
    vec![TokenId(token); len]
}

fn allocate(manager: &mut KvCacheManager, tokens: &[TokenId]) -> Option<SequenceBlocks> {
    let mut blocks = manager.empty_blocks(Digest::default(), Default::default());
    manager.allocate(&mut blocks, tokens, usize::MAX, Blocks(0)).then_some(blocks)
}

#[test]
fn required_groups_give_blocks_together_or_not_at_all() {
    let mut manager = manager(CacheLayout::Kv, Retention::Required(Blocks(3)));
    assert!(allocate(&mut manager, &tokens(49, 1)).is_none());
    let mut blocks = allocate(&mut manager, &tokens(48, 1)).unwrap();
    assert!(!manager.grow(&mut blocks, 49, Blocks(0)));
    assert_eq!(manager.usage(GroupId::PRIMARY).used, Blocks(3));
    assert_eq!(manager.available(), Blocks(0));
    manager.free(&mut blocks);
    assert_eq!(manager.usage(SECOND).used, Blocks(0));
}

#[test]
fn a_prefix_is_cached_only_as_far_as_every_required_group_has_it() {
    let mut manager = manager(CacheLayout::Kv, Retention::Required(Blocks(4)));
    let cached = [tokens(49, 1), tokens(17, 2), tokens(49, 1)].map(|tokens| {
        let mut blocks = allocate(&mut manager, &tokens).unwrap();
        let cached = [GroupId::PRIMARY, SECOND].map(|group| blocks.table(group).computed());
        manager.cache_blocks(&mut blocks, &tokens);
        manager.free(&mut blocks);
        cached
    });
    assert_eq!(cached, [[0, 0], [0, 0], [32, 32]]);
}

#[test]
fn an_import_counts_as_far_as_every_required_group_arrived() {
    let mut manager = manager(CacheLayout::Kv, Retention::Required(Blocks(8)));
    let tokens = tokens(49, 1);
    let mut blocks = allocate(&mut manager, &tokens).unwrap();
    manager.reserve(&mut blocks);
    assert!(!manager.may_reserve(1));
    assert!(manager.end_import(&mut blocks, &tokens, &PerGroup(vec![48, 16])));
    assert_eq!((blocks.computed(), manager.reservations()), (16, 0));
}

#[test]
fn hidden_states_that_never_arrived_stay_missing_for_whoever_reuses_their_blocks() {
    let mut manager = manager(CacheLayout::HiddenStates, Retention::Alongside(GroupId::PRIMARY));
    let tokens = tokens(49, 1);
    let mut blocks = allocate(&mut manager, &tokens).unwrap();
    manager.reserve(&mut blocks);
    assert!(manager.end_import(&mut blocks, &tokens, &PerGroup(vec![48, 16])));
    manager.free(&mut blocks);
    let blocks = allocate(&mut manager, &tokens).unwrap();
    let found = [15, 16, 47].map(|position| manager.locate(&blocks, SECOND, position).is_some());
    assert_eq!(found, [true, false, false]);
    assert!(
        manager.has_no_gaps(&blocks, GroupId::PRIMARY) && !manager.has_no_gaps(&blocks, SECOND)
    );
}

/// Computes the rest of a sequence in as few steps as its snapshots allow.
fn compute(manager: &mut KvCacheManager, blocks: &mut SequenceBlocks, tokens: &[TokenId]) {
    while blocks.computed() < tokens.len() {
        let end = tokens.len().min(blocks.chunk_limit());
        let update = blocks.plan_state(end - blocks.computed(), tokens.len()).unwrap();
        manager.cache_blocks(blocks, &tokens[..end]);
        manager.commit_state(blocks, &update, &[]);
    }
}

fn hybrid(blocks: usize) -> KvCacheManager {
    let kv = CacheGroup::required_kv(Digest::default(), Blocks(blocks));
    KvCacheManager::new(PerGroup(vec![
        kv,
        CacheGroup::snapshots(kv.revision, RecurrentPools::of(4)),
    ]))
}

/// Serves short requests until the prefix cache has turned over.
fn churn(manager: &mut KvCacheManager, requests: u32) {
    for tokens in (0..requests).map(|request| tokens(30, 100 + request)) {
        let mut blocks = allocate(manager, &tokens).unwrap();
        compute(manager, &mut blocks, &tokens);
        manager.free(&mut blocks);
    }
}

#[test]
fn a_prompts_snapshot_outlasts_its_answer_on_a_busy_node() {
    let mut manager = hybrid(100);
    let mut blocks = allocate(&mut manager, &tokens(60, 1)).unwrap();
    compute(&mut manager, &mut blocks, &tokens(60, 1));
    assert!(manager.grow(&mut blocks, 100, Blocks(0)));
    compute(&mut manager, &mut blocks, &tokens(100, 1));
    churn(&mut manager, 30);
    manager.free(&mut blocks);
    let next_turn = [tokens(58, 1), tokens(20, 2)].concat();
    assert_eq!(allocate(&mut manager, &next_turn).unwrap().computed(), 48);
}

#[test]
fn kv_that_is_computed_again_stays_cached_after_its_earlier_copy_would_have_gone() {
    for is_concurrent in [false, true] {
        let mut manager = hybrid(100);
        let [first, second] = [2, 3].map(|own| [tokens(40, 1), tokens(20, own)].concat());
        let mut earlier = allocate(&mut manager, &first).unwrap();
        compute(&mut manager, &mut earlier, &first);
        if !is_concurrent {
            manager.free(&mut earlier);
        }
        let mut later = allocate(&mut manager, &second).unwrap();
        compute(&mut manager, &mut later, &second);
        manager.free(&mut earlier);
        churn(&mut manager, 30);
        manager.free(&mut later);
        assert_eq!(allocate(&mut manager, &second).unwrap().computed(), 48);
    }
}
