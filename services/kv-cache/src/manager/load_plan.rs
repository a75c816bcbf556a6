//! Finds how far the pools and the tiers together take a prompt, and which blocks that needs.

use std::ops::Range;

use tandem_domain::{Blocks, Digest, GroupId, KeyId, Location, Tier, TokenId};

use super::{KvCacheManager, SequenceBlocks};
use crate::block_table::{BlockName, BlockTable};
use crate::prefix_load::{LoadPlan, WantedBlock};
use crate::snapshots::snapshot_hits;
use crate::window::window_hits;
use crate::{HandoffRole, Retention};

/// The pools cannot take a prompt now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoRoom;

/// The cached prefix of a prompt, in blocks.
pub(super) struct Reach {
    /// In the groups that keep all tokens.
    pub whole: usize,
    /// The window or the snapshots, in a model that has such a group.
    last: Range<usize>,
}

impl KvCacheManager {
    /// The leading tokens of a prompt that need no computing, given the pools and all tiers.
    pub fn cached_prefix(&self, tokens: &[TokenId], salt: Digest) -> usize {
        let mut blocks = self.empty_blocks(salt, KeyId::default());
        let reusable = self.hash_required(&mut blocks, tokens, usize::MAX);
        Blocks(self.reach(&blocks, tokens.len(), reusable, Location::Tier(Tier::Disk)).whole)
            .tokens()
    }

    /// For each tier that takes a prompt further than the faster ones do, the load that goes as far as it can. The groups
    /// that are not required are loaded only if `loads_all`. The other arguments are those of [`Self::allocate`].
    pub fn plan_loads(
        &self,
        blocks: &mut SequenceBlocks,
        tokens: &[TokenId],
        max_cached: usize,
        watermark: Blocks,
        loads_all: bool,
    ) -> Result<Vec<LoadPlan>, NoRoom> {
        let primary = &self.pools[GroupId::PRIMARY];
        let hits = primary.find_prefix(&mut blocks.tables[GroupId::PRIMARY], tokens, max_cached);
        if !primary.fits(&hits, Blocks::covering(tokens.len()) - Blocks(hits.len()), watermark) {
            return Err(NoRoom);
        }
        let reusable = self.hash_required(blocks, tokens, max_cached);
        let mut faster = self.reach(blocks, tokens.len(), reusable, Location::Pool);
        let first_saved = Blocks(faster.whole).tokens();
        let mut plans = Vec::new();
        for slowest in self.tiers.present().map(Location::Tier) {
            let reach = self.reach(blocks, tokens.len(), reusable, slowest);
            if reach.whole <= faster.whole {
                continue;
            }
            let mut plan = LoadPlan {
                saved: first_saved..Blocks(reach.whole).tokens(),
                ..LoadPlan::default()
            };
            for group in self.required() {
                let is_whole = matches!(self.groups[group].retention, Retention::Required(_));
                let places = if is_whole { 0..reach.whole } else { reach.last.clone() };
                if !self.add_places(&mut plan, group, &blocks.tables[group], places) {
                    return Err(NoRoom);
                }
            }
            if loads_all {
                self.add_optional_groups(&mut plan, blocks, tokens, slowest);
            }
            plans.push(plan);
            faster = reach;
        }
        Ok(plans)
    }

    /// Returns how many blocks a cache could give.
    pub(super) fn hash_required(
        &self,
        blocks: &mut SequenceBlocks,
        tokens: &[TokenId],
        max_cached: usize,
    ) -> usize {
        let hash =
            |group| self.pools[group].hash_reusable(&mut blocks.tables[group], tokens, max_cached);
        self.required().map(hash).min().unwrap_or(0)
    }

    /// Whether a group's block is in the pool, or in a tier that is no slower than `slowest`.
    fn has(&self, group: GroupId, table: &BlockTable, at: usize, slowest: Location) -> bool {
        let in_tier = || {
            self.tiers
                .find(group, table.hash(at))
                .is_some_and(|tier| Location::Tier(tier) <= slowest)
        };
        self.pools[group].find(table.hash(at)).is_some() || in_tier()
    }

    /// What [`Self::allocate`] would find for a prompt of `len` tokens if the pools had all that is no slower than `slowest`.
    pub(super) fn reach(
        &self,
        blocks: &SequenceBlocks,
        len: usize,
        reusable: usize,
        slowest: Location,
    ) -> Reach {
        let mut reach = Reach { whole: reusable, last: 0..0 };
        for group in self.required() {
            let has = |at| self.has(group, &blocks.tables[group], at, slowest);
            match self.groups[group].retention {
                Retention::Window(_, window) => {
                    reach.last = window_hits(window, len, reach.whole, has);
                    reach.whole = reach.last.end;
                }
                // An import brings the state, and so has a use for all the KV that is cached.
                Retention::Snapshots(_) if blocks.role == Some(HandoffRole::Import) => {}
                Retention::Snapshots(_) => {
                    reach.last = snapshot_hits(len, reach.whole, blocks.role, has);
                    reach.whole = reach.last.end;
                }
                _ => reach.whole = (0..reach.whole).take_while(|at| has(*at)).count(),
            }
        }
        reach
    }

    /// Adds some places of a group, each of which the pool or a tier has, unless the pool has no room for them.
    fn add_places(
        &self,
        plan: &mut LoadPlan,
        group: GroupId,
        table: &BlockTable,
        places: Range<usize>,
    ) -> bool {
        let pool = &self.pools[group];
        let mut hits = Vec::new();
        let mut missing = Vec::new();
        for at in places {
            match pool.find(table.hash(at)) {
                Some(id) => hits.push(id),
                None => missing.push(table.name(at)),
            }
        }
        if !pool.fits(&hits, Blocks(missing.len()), Blocks(0)) {
            return false;
        }
        plan.hits.extend(hits.into_iter().map(|id| (group, id)));
        missing
            .into_iter()
            .for_each(|name| self.add_block(plan, group, name, Location::Tier(Tier::Disk)));
        true
    }

    fn add_block(&self, plan: &mut LoadPlan, group: GroupId, name: BlockName, slowest: Location) {
        if let Some(from) =
            self.tiers.find(group, name.hash).filter(|tier| Location::Tier(*tier) <= slowest)
        {
            plan.bytes[from] += self.tiers.block_bytes(from, group);
            plan.wanted.push(WantedBlock { group, name, from });
        }
    }

    /// Adds as much as there is of the groups that are not required, within the plan's prefix.
    fn add_optional_groups(
        &self,
        plan: &mut LoadPlan,
        blocks: &mut SequenceBlocks,
        tokens: &[TokenId],
        slowest: Location,
    ) {
        for (group, spec) in self.groups.iter().skip(self.required) {
            if let Retention::Alongside(owner) = spec.retention {
                let of_owner = plan.wanted.iter().filter(|wanted| wanted.group == owner);
                let names = Vec::from_iter(of_owner.map(|wanted| wanted.name));
                names.into_iter().for_each(|name| self.add_block(plan, group, name, slowest));
                continue;
            }
            let table = &mut blocks.tables[group];
            let reusable =
                self.pools[group].hash_reusable(table, tokens, plan.saved.end + spec.shift());
            let cached =
                (0..reusable).take_while(|at| self.has(group, table, *at, slowest)).count();
            self.add_places(plan, group, table, 0..cached);
        }
    }
}
