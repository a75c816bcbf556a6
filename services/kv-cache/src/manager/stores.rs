//! The manager's part in filling the tiers.

use tandem_domain::{Blocks, GroupId, PerTier, Tier};

use super::KvCacheManager;
use crate::tiers::{CopyId, StoredBlock, TierAction, TierSize, TierUse};

impl KvCacheManager {
    /// Adds a tier that has `found` these blocks of an earlier run, oldest first. Its stores have up to so many
    /// blocks of each group `in_flight`.
    pub fn add_tier(
        &mut self,
        tier: Tier,
        size: TierSize,
        found: &[StoredBlock],
        in_flight: Blocks,
    ) {
        self.pools.0.iter_mut().for_each(|pool| _ = pool.offers.get_or_insert_default());
        self.tiers.add(tier, size, found, in_flight);
    }

    /// Whether there is any tier below the pools.
    pub fn has_tiers(&self) -> bool {
        self.tiers.present().next().is_some()
    }

    /// How each tier is used.
    pub fn tier_usage(&self) -> PerTier<TierUse> {
        self.tiers.usage()
    }

    /// What a tier holds for one block of tokens, in the groups that keep all tokens.
    pub fn block_bytes(&self, tier: Tier) -> u64 {
        let keeps_all =
            |group: &GroupId| Some(*group) != self.window_group().or(self.snapshot_group);
        self.groups.ids().filter(keeps_all).map(|group| self.tiers.block_bytes(tier, group)).sum()
    }

    /// The next thing to do for the tiers. The groups that are not required are stored only if `stores_all`.
    pub fn poll_tiers(&mut self, stores_all: bool) -> Option<TierAction> {
        if self.tiers.actions.is_empty() && self.has_tiers() {
            self.tiers.start_stores(&mut self.pools, |group| stores_all || group.0 < self.required);
        }
        self.tiers.actions.pop_front()
    }

    /// Whether blocks wait to be stored, or are being stored.
    pub fn has_unstored_blocks(&self) -> bool {
        let mut offers = self.pools.0.iter().flat_map(|pool| &pool.offers);
        self.tiers.has_unstored_blocks() || offers.any(|offers| !offers.is_empty())
    }

    /// Takes [`TierEvent::Read`](crate::tiers::TierEvent::Read).
    pub fn end_reading(&mut self, id: CopyId) {
        self.tiers.end_reading(id, &mut self.pools);
    }

    /// Takes [`TierEvent::Stored`](crate::tiers::TierEvent::Stored).
    pub fn end_store(&mut self, id: CopyId, is_stored: &[bool], is_full: bool) {
        self.tiers.end_store(id, is_stored, is_full);
    }
}
