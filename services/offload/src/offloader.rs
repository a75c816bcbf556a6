//! Starts the tiers' threads, and hands each action to those that carry it out.
//!
//! ```text
//! engine ─▶ dispatcher ┬▶ storer ─▶ writer
//!                      ├▶ host loaders
//!                      └▶ disk loaders
//! ```

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::thread::Scope;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use tandem_domain::{GroupId, PerGroup, PerTier, Tier};
use tandem_kv_cache::tiers::{
    CopyId, DISK_BYTES_IN_FLIGHT, StoredBlock, TierAction, TierLoad, TierSize,
};

use crate::arena::{self, Arena};
use crate::disk::BlockFiles;
use crate::loader::{Batch, Load, Loader};
use crate::pools::{Pool, Pools, batches};
use crate::report::Reporter;
use crate::storer::{HostTier, StoreJob, Storer};
use crate::writer::Writer;
use crate::{Disk, GroupPool, OffloadError, Report};

/// Copies and checksums are bound by memory, which a few cores fill.
const MAX_HOST_LOADERS: usize = 4;
/// These mostly wait, and a disk is fastest with several reads at once.
const DISK_LOADERS: usize = 8;
/// Keeps a deadline within what an `Instant` can hold.
const MAX_PATIENCE: Duration = Duration::from_secs(3600);

/// The tiers that a node is to have. By default it has none.
#[derive(Default)]
pub struct Tiers {
    /// The size of its host tier, or 0 for none.
    pub host_bytes: u64,
    /// Its disk tier.
    pub disk: Option<Disk>,
}

/// A tier as the KV cache manager has to know it.
pub struct TierContents {
    /// Which it is.
    pub tier: Tier,
    /// How much it may hold.
    pub size: TierSize,
    /// What it has from an earlier run, oldest first.
    pub found: Vec<StoredBlock>,
}

/// Carries out a node's tier actions. No call waits for a copy or a disk, and nor does dropping it.
pub struct Offloader {
    actions: Sender<TierAction>,
    pools: Arc<Pools>,
}

impl Offloader {
    /// Starts the threads of at least one tier, which call `report`.
    pub fn start(
        tiers: Tiers,
        pools: PerGroup<GroupPool>,
        report: impl Fn(Report) + Send + Sync + 'static,
    ) -> Result<(Self, Vec<TierContents>), OffloadError> {
        let pools = Arc::new(Pools::from_iter(pools.0.into_iter().map(Pool::new)));
        let layouts = pools.map(|_, pool| pool.layout);
        let mut contents = Vec::new();
        if tiers.host_bytes > 0 {
            let block_bytes = layouts.map(|_, layout| layout.memory_bytes() as u64);
            let size = TierSize { bytes: tiers.host_bytes, block_bytes };
            check_size("--kv-host", tiers.host_bytes, &size)?;
            contents.push(TierContents { tier: Tier::Host, size, found: Vec::new() });
        }
        let mut files = None;
        if let Some(disk) = tiers.disk {
            let size = disk.size(&layouts);
            check_size("--kv-disk-size", disk.bytes, &size)?;
            let (adopted, found) = disk.adopt(&layouts);
            files = Some(adopted);
            contents.push(TierContents { tier: Tier::Disk, size, found });
        }

        let threads = Threads {
            pools: Arc::clone(&pools),
            has_host_tier: tiers.host_bytes > 0,
            files,
            reporter: Reporter::new(report),
        };
        let host_bytes = tiers.host_bytes as usize;
        let bytes = host_bytes.saturating_add(threads.disk_buffer_bytes());
        let too_large = |cause| OffloadError::Memory { bytes: ByteSize(bytes as u64), cause };
        // In a virtual machine, fresh memory may cost twenty times what its copy does. Only beside a GPU do
        // cores have time for that while the node serves.
        let resident = if pools[GroupId::PRIMARY].is_on_gpu { 0 } else { host_bytes };
        let mut memory = arena::map(bytes, resident).map_err(too_large)?;
        let (actions, inbox) = unbounded();
        let (started, outcome) = bounded(1);
        let run = move || threads.run(Arena::new(&mut memory), inbox, started);
        thread("tandem-tiers").spawn(run).map_err(OffloadError::Thread)?;
        outcome.recv().expect("it reports its start").map_err(OffloadError::Thread)?;
        Ok((Self { actions, pools }, contents))
    }

    /// Starts an action.
    pub fn submit(&self, action: TierAction) {
        let _ = self.actions.send(action);
    }

    /// Lets go of the pool of a draft that was dropped. Its blocks are no longer stored or loaded.
    pub fn release_pool(&self, group: GroupId) {
        self.pools[group].release();
    }
}

/// A thread that hangs in a read must not keep the device open.
impl Drop for Offloader {
    fn drop(&mut self) {
        self.pools.0.iter().for_each(Pool::release);
    }
}

/// Refuses a tier of a `given` size that has no room for a block of the primary group.
fn check_size(flag: &'static str, given: u64, size: &TierSize) -> Result<(), OffloadError> {
    let block = size.block_bytes[GroupId::PRIMARY];
    if size.bytes >= block {
        return Ok(());
    }
    Err(OffloadError::TooSmall { flag, given: ByteSize(given), block: ByteSize(block) })
}

fn thread(name: &str) -> std::thread::Builder {
    std::thread::Builder::new().name(name.into())
}

/// What all the threads share.
struct Threads {
    pools: Arc<Pools>,
    has_host_tier: bool,
    files: Option<BlockFiles>,
    reporter: Reporter,
}

impl Threads {
    /// The memory beside the host tier: for the records that wait for the disk, and a batch for each disk loader.
    fn disk_buffer_bytes(&self) -> usize {
        let of_group = |pool: &Pool| {
            let waiting = DISK_BYTES_IN_FLIGHT as usize / pool.layout.bytes();
            waiting * pool.layout.memory_bytes()
        };
        let waiting = self.pools.0.iter().map(of_group).fold(0, usize::max);
        let batch = self.pools.0.iter().map(Pool::batch_bytes).fold(0, usize::max);
        // The stores may pass their bound by a block, and the division above has rounded one off.
        if self.files.is_some() { waiting + (2 + DISK_LOADERS) * batch } else { 0 }
    }

    /// Returns once the offloader has been dropped and all threads have ended.
    fn run(self, arena: Arena<'_>, actions: Receiver<TierAction>, started: Sender<io::Result<()>>) {
        let host = HostTier::default();
        std::thread::scope(|scope| match self.spawn(scope, &host, &arena) {
            Ok(dispatcher) => {
                let _ = started.send(Ok(()));
                dispatcher.run(actions);
            }
            Err(error) => _ = started.send(Err(error)),
        });
    }

    fn spawn<'s, 'a: 's>(
        &'s self,
        scope: &'s Scope<'s, '_>,
        host: &'s HostTier<'a>,
        arena: &Arena<'a>,
    ) -> io::Result<Dispatcher<'s, 'a>> {
        let pools = &*self.pools;
        let reporter = &self.reporter;
        let (writer, disk_jobs) = unbounded();
        if let Some(disk) = &self.files {
            let run =
                move || disk_jobs.iter().for_each(|job| Writer { disk, reporter }.handle(job));
            thread("tandem-kv-write").spawn_scoped(scope, run)?;
        }

        let (stores, store_jobs) = unbounded();
        let mut storer =
            Storer { pools, host, reporter, arena: arena.clone(), writer, staging: Vec::new() };
        let run = move || store_jobs.iter().for_each(|job| storer.handle(job));
        thread("tandem-kv-store").spawn_scoped(scope, run)?;

        let spawn_loaders = |count: usize, disk: Option<&'s BlockFiles>| {
            let (sender, batches) = unbounded();
            for batches in std::iter::repeat_n(batches, count) {
                let loader = Loader { pools, reporter, arena: arena.clone(), disk };
                thread("tandem-kv-load").spawn_scoped(scope, move || loader.run(batches))?;
            }
            io::Result::Ok(sender)
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let host_loaders = if self.has_host_tier { cores.min(MAX_HOST_LOADERS) } else { 0 };
        let disk_loaders = if self.files.is_some() { DISK_LOADERS } else { 0 };
        let loaders = PerTier([
            spawn_loaders(host_loaders, None)?,
            spawn_loaders(disk_loaders, self.files.as_ref())?,
        ]);
        Ok(Dispatcher { pools, host, reporter, stores, loaders, loads: BTreeMap::new() })
    }
}

/// Passes actions on, and ends the loads whose patience has run out.
struct Dispatcher<'s, 'a> {
    pools: &'s Pools,
    host: &'s HostTier<'a>,
    reporter: &'s Reporter,
    stores: Sender<StoreJob>,
    loaders: PerTier<Sender<Batch<'a>>>,
    /// By their deadlines.
    loads: BTreeMap<(Instant, CopyId), Arc<Load>>,
}

impl Dispatcher<'_, '_> {
    fn run(mut self, actions: Receiver<TierAction>) {
        loop {
            let now = Instant::now();
            while let Some(due) = self.loads.first_entry().filter(|first| first.key().0 <= now) {
                due.remove().end(self.reporter);
            }
            let next = self.loads.keys().next().map_or(now + MAX_PATIENCE, |key| key.0);
            match actions.recv_deadline(next) {
                Ok(TierAction::Store(store)) => _ = self.stores.send(StoreJob::Store(store)),
                Ok(TierAction::Evict(tier, blocks)) => {
                    let _ = self.stores.send(StoreJob::Evict(tier, blocks));
                }
                Ok(TierAction::Load(load)) => self.start_load(load),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn start_load(&mut self, TierLoad { id, blocks, patience }: TierLoad) {
        let patience = if blocks.is_empty() { Duration::ZERO } else { patience.min(MAX_PATIENCE) };
        let load = Arc::new(Load::new(id, blocks));
        for tier in Tier::ALL {
            let of_tier = load.blocks.iter().enumerate().filter(|(_, it)| it.from == tier);
            let groups = of_tier.map(|(index, it)| (index, it.block.group));
            for (group, indices) in batches(self.pools, groups) {
                // Now, since a later eviction may overtake the load.
                let held = indices.iter().map(|index| self.host.get(&load.blocks[*index].block));
                let records = if tier == Tier::Host { held.collect() } else { Vec::new() };
                let batch = Batch { load: Arc::downgrade(&load), group, indices, records };
                let _ = self.loaders[tier].send(batch);
            }
        }
        self.loads.retain(|_, load| load.is_open());
        self.loads.insert((Instant::now() + patience, id), load);
    }
}
