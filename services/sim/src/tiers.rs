//! The host and disk tiers of a node, which hold no data and take the time that their speeds say.

use std::collections::BTreeMap;
use std::time::Duration;

use tandem_domain::{BLOCK_TOKENS, DEFAULT_HOST_POOLS, PerGroup, PerTier, Tier};
use tandem_kv_cache::tiers::{
    LoadOutcome, Source, TierAction, TierEvent, TierLoad, TierSize, TierStore,
};
use tandem_scheduler::Scheduler;

use crate::{Device, Profile};

/// What a node takes by default for each GPU of a DGX H100: half of an eighth of its 2 TiB.
const USUAL_HOST_BYTES_PER_GPU: u64 = 128 << 30;
/// A disk writes at this part of the speed at which it reads.
const DISK_WRITE_SHARE: f64 = 0.5;

/// The sizes and speeds of each node's tiers.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Tiers {
    /// As `--kv-host`, which has a default if it is not given.
    pub host_bytes: Option<u64>,
    /// As `--kv-disk-size`, or 0 with no disk.
    pub disk_bytes: u64,
    /// What each rank copies from the host's memory, and meanwhile to it.
    pub host_bytes_per_second: f64,
    /// What each node reads from its disk.
    pub disk_bytes_per_second: f64,
}

impl Tiers {
    /// A pool alone, with the speeds of an H100's link and of one NVMe disk on PCIe 4.
    pub const NONE: Self = Self {
        host_bytes: Some(0),
        disk_bytes: 0,
        host_bytes_per_second: Device::H100.host_copy_rate(),
        disk_bytes_per_second: 5e9,
    };

    /// The bytes in each tier of a node with this profile.
    pub fn sizes(&self, profile: &Profile) -> PerTier<u64> {
        let gpus = if profile.is_cpu() { 0 } else { profile.ranks.count as u64 };
        let usual = profile.kv_memory[0].saturating_mul(DEFAULT_HOST_POOLS);
        let usual = usual.min(gpus * USUAL_HOST_BYTES_PER_GPU);
        PerTier([self.host_bytes.unwrap_or(usual), self.disk_bytes])
    }
}

/// Carries out one node's tier actions. Copies to the host, writes to the disk and loads each take turns.
pub struct TierDriver {
    block_bytes: PerGroup<u64>,
    /// Bytes a second from each tier into the pools.
    load_rates: PerTier<f64>,
    disk_write_rate: f64,
    /// When each kind of copy that has been asked for will have ended.
    reads_end: f64,
    writes_end: f64,
    loads_end: f64,
    /// By the bits of their times, which are in the same order, and then as they were made.
    events: BTreeMap<(u64, u64), TierEvent>,
    event_count: u64,
}

impl TierDriver {
    /// Gives a `scheduler` its tiers.
    pub fn new(scheduler: &mut Scheduler, profile: &Profile, tiers: Tiers) -> Self {
        let token_bytes = profile.kv_bytes_by_group().take(scheduler.groups().0.len());
        let block_bytes = PerGroup(token_bytes.map(|bytes| bytes * BLOCK_TOKENS as u64).collect());
        let sizes = tiers.sizes(profile);
        for tier in Tier::ALL.into_iter().filter(|tier| sizes[*tier] > 0) {
            let size = TierSize { bytes: sizes[tier], block_bytes: block_bytes.clone() };
            scheduler.add_tier(tier, size, Vec::new());
        }
        // Ranks that share a KV head each need it.
        let links = profile.ranks.count as f64 / profile.ranks.kv_copies as f64;
        let host_rate = links * tiers.host_bytes_per_second;
        Self {
            block_bytes,
            load_rates: PerTier([host_rate, host_rate.min(tiers.disk_bytes_per_second)]),
            disk_write_rate: DISK_WRITE_SHARE * tiers.disk_bytes_per_second,
            reads_end: 0.0,
            writes_end: 0.0,
            loads_end: 0.0,
            events: BTreeMap::new(),
            event_count: 0,
        }
    }

    /// Starts what the scheduler asks for.
    pub fn start_actions(&mut self, now: f64, scheduler: &mut Scheduler) {
        while let Some(action) = scheduler.poll_tiers() {
            match action {
                TierAction::Store(store) => self.store(now, store),
                TierAction::Load(load) => self.load(now, load),
                TierAction::Evict(..) => {}
            }
        }
    }

    /// Tells the scheduler what has ended.
    pub fn deliver_events(&mut self, now: f64, scheduler: &mut Scheduler) {
        while self.next_event().is_some_and(|time| time <= now)
            && let Some((_, event)) = self.events.pop_first()
        {
            scheduler.handle_tier_event(event);
        }
    }

    /// When the next copy ends.
    pub fn next_event(&self) -> Option<f64> {
        self.events.first_key_value().map(|((time, _), _)| f64::from_bits(*time))
    }

    fn at(&mut self, time: f64, event: TierEvent) {
        self.event_count += 1;
        self.events.insert((time.to_bits(), self.event_count), event);
    }

    fn store(&mut self, now: f64, TierStore { id, tier, blocks }: TierStore) {
        let mut bytes = 0;
        let mut pool_bytes = 0;
        for (block, source) in &blocks {
            bytes += self.block_bytes[block.group];
            pool_bytes += if *source == Source::Host { 0 } else { self.block_bytes[block.group] };
        }
        self.reads_end = self.reads_end.max(now) + pool_bytes as f64 / self.load_rates[Tier::Host];
        let mut end = self.reads_end;
        self.at(end, TierEvent::Read(id));
        if tier == Tier::Disk {
            end = self.writes_end.max(end) + bytes as f64 / self.disk_write_rate;
            self.writes_end = end;
        }
        self.at(end, TierEvent::Stored { id, is_stored: vec![true; blocks.len()], is_full: false });
    }

    fn load(&mut self, now: f64, TierLoad { id, blocks, patience }: TierLoad) {
        let deadline = now + patience.as_secs_f64();
        let mut end = self.loads_end.max(now);
        let mut seconds = PerTier::<f64>::default();
        let mut outcomes = Vec::with_capacity(blocks.len());
        for load in blocks {
            let needed = self.block_bytes[load.block.group] as f64 / self.load_rates[load.from];
            let left = (deadline - end).max(0.0);
            outcomes.push(if needed < left { LoadOutcome::Arrived } else { LoadOutcome::Skipped });
            seconds[load.from] += needed.min(left);
            end += needed.min(left);
        }
        self.loads_end = end;
        let times = PerTier(seconds.0.map(Duration::from_secs_f64));
        self.at(end.min(deadline), TierEvent::Loaded { id, outcomes, times });
    }
}
