//! The manager's part in loading a prefix from the tiers. Its blocks enter the prefix caches, where the sequence that
//! waits for them then finds them as any other hit.

use std::time::Duration;

use hashbrown::HashMap;
use tandem_domain::{BLOCK_TOKENS, BlockId, GroupId, PerTier, Tier};

use super::KvCacheManager;
use crate::block_pool::Eviction;
use crate::prefix_load::{HeldPrefix, LoadPlan, LoadedPrefix, PendingLoad, WantedBlock};
use crate::tiers::{BlockLoad, CopyId, LoadOutcome, TierAction, TierLoad};

impl KvCacheManager {
    /// The load that is already bringing the first block of a plan, if there is one.
    pub fn load_of_first_block(&self, plan: &LoadPlan) -> Option<CopyId> {
        let first = plan.wanted[0].name;
        self.loads.iter().find(|(_, load)| load.wanted[0].0.name == first).map(|(id, _)| *id)
    }

    /// Takes blocks for a plan that has just been made, and asks the tiers to fill them within this time.
    pub fn start_load(&mut self, plan: LoadPlan, patience: Duration) -> CopyId {
        let mut held = Vec::new();
        for (group, id) in plan.hits {
            self.pools[group].hold(id);
            held.push((self.pools[group].place(id), group, id));
        }
        let mut taken = HashMap::new();
        let mut wanted = Vec::new();
        for block in plan.wanted {
            let pool = self.owner(block.group);
            let place = block.name.place;
            let into = *taken.entry((pool, place)).or_insert_with(|| self.pools[pool].take());
            held.extend((pool == block.group).then_some((place, pool, into)));
            wanted.push((block, into));
        }
        let load = |&(WantedBlock { group, name, from }, into): &(WantedBlock, BlockId)| {
            BlockLoad { block: self.tiers.block(from, group, name.hash), from, into }
        };
        let blocks = wanted.iter().map(load).collect();
        let id = self.tiers.new_id();
        self.tiers.actions.push_back(TierAction::Load(TierLoad { id, blocks, patience }));
        self.loads.insert(id, PendingLoad { held: HeldPrefix(held), wanted });
        id
    }

    /// Caches the blocks of a load that have arrived, and evicts the damaged ones from their tiers.
    pub fn end_load(&mut self, id: CopyId, outcomes: &[LoadOutcome]) -> LoadedPrefix {
        let PendingLoad { held, wanted } = self.loads.remove(&id).expect("it was started");
        let mut bytes = PerTier::default();
        // For each block of a pool, how many of the groups that it numbers have arrived.
        let mut arrivals = HashMap::<_, usize>::new();
        for (&(WantedBlock { group, name, from }, into), outcome) in wanted.iter().zip(outcomes) {
            match outcome {
                LoadOutcome::Arrived => {
                    let block_bytes = self.tiers.block_bytes(from, group);
                    bytes[from] += block_bytes;
                    let usage = self.tiers.usage_mut(from);
                    usage.loaded_bytes += block_bytes;
                    usage.loaded_tokens +=
                        if group == GroupId::PRIMARY { BLOCK_TOKENS as u64 } else { 0 };
                    *arrivals.entry((self.owner(group), into)).or_default() += 1;
                    if self.owner(group) == group {
                        self.pools[group].insert(into, name);
                    }
                }
                LoadOutcome::Damaged => self.tiers.discard(from, group, name.hash),
                LoadOutcome::Skipped => {}
            }
        }
        for ((pool, id), arrived) in arrivals {
            if arrived < self.groups.ids().filter(|group| self.owner(*group) == pool).count() {
                self.pools[pool].mark_all_missing(id);
            }
        }
        LoadedPrefix { held, bytes }
    }

    /// Lets go of a prefix, whose last blocks are evicted first.
    pub fn release_prefix(&mut self, HeldPrefix(mut blocks): HeldPrefix) {
        blocks.sort_by_key(|(place, ..)| *place);
        for (_, group, id) in blocks.into_iter().rev() {
            self.pools[group].release(id, Eviction::LeastRecentlyUsed);
        }
    }

    /// Counts so many tokens that a tier had, and that are computed since that is faster.
    pub fn note_declined(&mut self, tier: Tier, tokens: usize) {
        self.tiers.usage_mut(tier).declined_tokens += tokens as u64;
    }
}
