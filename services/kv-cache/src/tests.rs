//! Several groups under one manager. The scheduler's tests cover eviction and random traffic.

use tandem_domain::{Blocks, Digest, GroupId, PerGroup, TokenId};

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
    let mut blocks = manager.empty_blocks(Digest::default());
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
