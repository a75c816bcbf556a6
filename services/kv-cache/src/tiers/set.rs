//! A node's tiers together: stores from the pools and from tier to tier, evictions, and what routers hear of them.

use std::collections::{BTreeMap, VecDeque};

use tandem_domain::{
    BlockHash, BlockId, Blocks, GroupId, KvEvent, Location, PerGroup, PerTier, Tier,
};

use super::index::{Entry, State, TierIndex};
use super::naming::GroupTag;
use super::protocol::DISK_BYTES_IN_FLIGHT;
use super::protocol::{CopyId, Source, StoredBlock, TierAction, TierSize, TierStore, TierUse};
use crate::block_pool::BlockPool;
use crate::group::{CacheGroup, CacheLayout};

/// The most blocks in one store, so that the first are unpinned while later ones are copied.
const STORE_BLOCKS: usize = 32;

struct PendingStore {
    store: TierStore,
    bytes: u64,
}

pub struct Tiers {
    groups: PerGroup<CacheGroup>,
    tags: PerGroup<GroupTag>,
    indexes: PerTier<Option<TierIndex>>,
    /// The blocks of each group that a tier's stores may have under way.
    blocks_in_flight: Blocks,
    stores: BTreeMap<CopyId, PendingStore>,
    next_id: u64,
    pub actions: VecDeque<TierAction>,
    pub events: Vec<KvEvent>,
}

impl Tiers {
    /// With no tier yet.
    pub fn new(groups: &PerGroup<CacheGroup>) -> Self {
        Self {
            groups: groups.clone(),
            tags: groups.map(GroupTag::new),
            indexes: PerTier::default(),
            blocks_in_flight: Blocks(0),
            stores: BTreeMap::new(),
            next_id: 0,
            actions: VecDeque::new(),
            events: Vec::new(),
        }
    }

    pub fn add(&mut self, tier: Tier, size: TierSize, found: &[StoredBlock], in_flight: Blocks) {
        self.blocks_in_flight = in_flight;
        self.indexes[tier].insert(TierIndex::new(size)).restore(found);
        found.iter().for_each(|block| self.publish(tier, block, true));
        self.evict_surplus(tier);
    }

    /// Those that the node has, the fastest first.
    pub fn present(&self) -> impl Iterator<Item = Tier> + use<> {
        Tier::ALL.map(|tier| self.indexes[tier].as_ref().map(|_| tier)).into_iter().flatten()
    }

    pub fn usage(&self) -> PerTier<TierUse> {
        PerTier(
            Tier::ALL.map(|tier| {
                self.indexes[tier].as_ref().map(|index| index.usage).unwrap_or_default()
            }),
        )
    }

    pub fn usage_mut(&mut self, tier: Tier) -> &mut TierUse {
        &mut self.index_mut(tier).usage
    }

    pub fn block_bytes(&self, tier: Tier, group: GroupId) -> u64 {
        self.indexes[tier].as_ref().map_or(0, |index| index.size().block_bytes[group])
    }

    pub fn new_id(&mut self) -> CopyId {
        self.next_id += 1;
        CopyId(self.next_id)
    }

    /// The block with this hash in a group's pool, which the tier has.
    pub fn block(&self, tier: Tier, group: GroupId, hash: BlockHash) -> StoredBlock {
        let index = self.indexes[tier].as_ref().expect("the node has this tier");
        index.block(self.tags[group].convert(hash))
    }

    /// The fastest tier that has the block with this hash in a group's pool.
    pub fn find(&self, group: GroupId, hash: BlockHash) -> Option<Tier> {
        let hash = self.tags[group].convert(hash);
        Tier::ALL.into_iter().find(|tier| self.state(*tier, hash) == Some(State::Stored))
    }

    pub fn has_unstored_blocks(&self) -> bool {
        !self.stores.is_empty() || self.indexes.0.iter().flatten().any(TierIndex::has_queue)
    }

    /// Takes the pools' offers of the groups that are `is_wanted`, and starts as many stores as may be under way.
    pub fn start_stores(
        &mut self,
        pools: &mut PerGroup<BlockPool>,
        is_wanted: impl Fn(GroupId) -> bool,
    ) {
        // The groups that are not required come last, and should be evicted first.
        for group in (0..self.groups.0.len()).rev().map(GroupId).filter(|group| is_wanted(*group)) {
            let offers = pools[self.groups[group].pool(group)].offers.iter().flatten();
            for index in self.indexes.0.iter_mut().flatten() {
                offers.clone().for_each(|name| index.offer(self.tags[group].stored(*name)));
            }
        }
        pools.0.iter_mut().flat_map(|pool| &mut pool.offers).for_each(Vec::clear);
        for tier in self.present() {
            while self.start_store(tier, pools, &is_wanted) {}
        }
    }

    /// A store reads no pool any more.
    pub fn end_reading(&mut self, id: CopyId, pools: &mut PerGroup<BlockPool>) {
        for (block, source) in &self.stores[&id].store.blocks {
            if let Source::Pool(id) = source {
                pools[self.groups[block.group].pool(block.group)].unpin(*id);
            }
        }
    }

    pub fn end_store(&mut self, id: CopyId, is_stored: &[bool], is_full: bool) {
        let TierStore { tier, blocks, .. } = self.stores.remove(&id).expect("it was started").store;
        let mut stored_bytes = 0;
        let mut failures = 0;
        for ((block, _), is_stored) in blocks.iter().zip(is_stored) {
            failures += u64::from(!is_stored);
            let index = self.index_mut(tier);
            if index.state(block.hash) != Some(State::Storing(id)) {
                // It was evicted meanwhile.
            } else if *is_stored {
                index.set_state(block.hash, State::Stored);
                stored_bytes += index.bytes(block);
                self.publish(tier, block, true);
            } else {
                index.remove(block.hash);
            }
        }
        let least = self.bytes_in_flight(tier);
        let index = self.index_mut(tier);
        index.note_store(stored_bytes, failures);
        if is_full {
            index.limit_to_used(least);
        }
    }

    /// Evicts a block that a load has found damaged or missing.
    pub fn discard(&mut self, tier: Tier, group: GroupId, hash: BlockHash) {
        let hash = self.tags[group].convert(hash);
        if self.state(tier, hash) == Some(State::Stored) {
            let index = self.index_mut(tier);
            index.usage.damaged_blocks += 1;
            let entry = index.remove(hash);
            self.evicted(tier, entry.into_iter().collect());
        }
    }

    /// Returns whether it has started one.
    fn start_store(
        &mut self,
        tier: Tier,
        pools: &mut PerGroup<BlockPool>,
        is_wanted: impl Fn(GroupId) -> bool,
    ) -> bool {
        let pending = self.stores.values().filter(|pending| pending.store.tier == tier);
        let room =
            self.bytes_in_flight(tier).saturating_sub(pending.map(|pending| pending.bytes).sum());
        let id = self.new_id();
        let mut blocks = Vec::new();
        let mut bytes = 0;
        while bytes < room
            && blocks.len() < STORE_BLOCKS
            && let Some(block) = self.index_mut(tier).next_queued()
        {
            let pool = &mut pools[self.groups[block.group].pool(block.group)];
            let source = match self.state(Tier::Host, block.hash).filter(|_| tier != Tier::Host) {
                Some(State::Stored) => Some(Source::Host),
                // Waiting for the host tier saves reading the block from the device twice.
                Some(_) => break,
                None => self
                    .find_in_pool(pool, &block)
                    .filter(|_| is_wanted(block.group))
                    .map(Source::Pool),
            };
            let index = self.index_mut(tier);
            let Some(source) = source else {
                index.remove(block.hash);
                continue;
            };
            if let Source::Pool(id) = source {
                pool.pin(id);
            }
            index.set_state(block.hash, State::Storing(id));
            bytes += index.bytes(&block);
            blocks.push((block, source));
        }
        if blocks.is_empty() {
            return false;
        }
        self.evict_surplus(tier);
        // Some of them may have been the least recently used themselves.
        blocks.retain(|(block, source)| {
            let is_kept = self.state(tier, block.hash).is_some();
            if let (false, Source::Pool(id)) = (is_kept, source) {
                pools[self.groups[block.group].pool(block.group)].unpin(*id);
            }
            is_kept
        });
        if !blocks.is_empty() {
            let store = TierStore { id, tier, blocks };
            self.actions.push_back(TierAction::Store(store.clone()));
            self.stores.insert(id, PendingStore { store, bytes });
        }
        true
    }

    fn find_in_pool(&self, pool: &BlockPool, block: &StoredBlock) -> Option<BlockId> {
        let id = pool.find(self.tags[block.group].convert(block.hash))?;
        let has_own_pool = self.groups[block.group].pool(block.group) == block.group;
        (has_own_pool || pool.is_complete(id)).then_some(id)
    }

    /// The most that a tier's stores may have under way, give or take a block. A step stores few snapshots.
    fn bytes_in_flight(&self, tier: Tier) -> u64 {
        let of_group = |(id, group): (GroupId, &CacheGroup)| {
            let has_slots = group.layout != CacheLayout::RecurrentState;
            self.block_bytes(tier, id) * if has_slots { self.blocks_in_flight.0 as u64 } else { 2 }
        };
        let bytes: u64 = self.groups.iter().map(of_group).sum();
        if tier == Tier::Disk { bytes.min(DISK_BYTES_IN_FLIGHT) } else { bytes }
    }

    fn evict_surplus(&mut self, tier: Tier) {
        let index = self.index_mut(tier);
        let entries = std::iter::from_fn(|| index.evict_surplus()).collect();
        self.evicted(tier, entries);
    }

    /// Tells routers and the tier's data of entries that have left its index.
    fn evicted(&mut self, tier: Tier, mut entries: Vec<Entry>) {
        entries.retain(|entry| match entry.state {
            State::Queued => false,
            State::Storing(id) => self.stores.contains_key(&id),
            State::Stored => true,
        });
        for entry in entries.iter().filter(|entry| entry.state == State::Stored) {
            self.publish(tier, &entry.block, false);
        }
        if !entries.is_empty() {
            let blocks = entries.into_iter().map(|entry| entry.block).collect();
            self.actions.push_back(TierAction::Evict(tier, blocks));
        }
    }

    fn publish(&mut self, tier: Tier, block: &StoredBlock, is_cached: bool) {
        if block.group == GroupId::PRIMARY
            && let Some(prefix_hash) =
                self.tags[block.group].convert(block.hash).prefix_hash(block.place as usize)
        {
            self.events.push(KvEvent { prefix_hash, location: Location::Tier(tier), is_cached });
        }
    }

    fn state(&self, tier: Tier, hash: BlockHash) -> Option<State> {
        self.indexes[tier].as_ref()?.state(hash)
    }

    fn index_mut(&mut self, tier: Tier) -> &mut TierIndex {
        self.indexes[tier].as_mut().expect("the node has this tier")
    }
}
