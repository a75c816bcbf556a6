//! Loads: several threads for each tier check records and copy them into the pools, a batch at a time.

use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use parking_lot::{Mutex, RwLock};
use tandem_domain::{GroupId, PerTier, Tier};
use tandem_kv_cache::tiers::{BlockLoad, CopyId, LoadOutcome, TierEvent};

use crate::arena::{Arena, Buffer};
use crate::disk::BlockFiles;
use crate::pools::{CopyError, Pools};
use crate::report::Reporter;

/// A load that is under way.
pub struct Load {
    id: CopyId,
    pub blocks: Vec<BlockLoad>,
    given: Instant,
    /// The right to write its blocks. Pools are written only under this lock, and no disk is read under it.
    is_open: RwLock<bool>,
    progress: Mutex<Progress>,
}

struct Progress {
    outcomes: Vec<LoadOutcome>,
    /// The blocks whose batches have not ended.
    unfinished: PerTier<usize>,
    started: PerTier<Option<Instant>>,
    times: PerTier<Duration>,
}

impl Load {
    pub fn new(id: CopyId, blocks: Vec<BlockLoad>) -> Self {
        let mut unfinished = PerTier::default();
        blocks.iter().for_each(|block| unfinished[block.from] += 1);
        let progress = Progress {
            outcomes: vec![LoadOutcome::Skipped; blocks.len()],
            unfinished,
            started: PerTier::default(),
            times: PerTier::default(),
        };
        let is_open = RwLock::new(true);
        Self { id, blocks, given: Instant::now(), is_open, progress: Mutex::new(progress) }
    }

    pub fn is_open(&self) -> bool {
        *self.is_open.read()
    }

    /// Revokes its writes and reports what has arrived, unless it has ended already.
    pub fn end(&self, reporter: &Reporter) {
        if !std::mem::take(&mut *self.is_open.write()) {
            return;
        }
        let progress = self.progress.lock();
        let mut times = progress.times;
        for tier in Tier::ALL.into_iter().filter(|tier| progress.unfinished[*tier] > 0) {
            // If all of a tier's threads hang, only the wait can show the manager how slow the tier is.
            times[tier] = progress.started[tier].unwrap_or(self.given).elapsed();
        }
        let outcomes = progress.outcomes.clone();
        reporter.event(TierEvent::Loaded { id: self.id, outcomes, times });
    }
}

/// Some blocks of a load, from one tier and of one group.
pub struct Batch<'a> {
    /// Weak, so that a queue behind a disk that hangs keeps no load in memory.
    pub load: Weak<Load>,
    pub group: GroupId,
    /// Their places in the load.
    pub indices: Vec<usize>,
    /// From the host tier, what it had for each when the load was given.
    pub records: Vec<Option<Arc<Buffer<'a>>>>,
}

pub struct Loader<'s, 'a> {
    pub pools: &'s Pools,
    pub reporter: &'s Reporter,
    pub arena: Arena<'a>,
    /// Without one, it loads from the host tier.
    pub disk: Option<&'s BlockFiles>,
}

impl<'a> Loader<'_, 'a> {
    pub fn run(&self, batches: Receiver<Batch<'a>>) {
        let tier = if self.disk.is_some() { Tier::Disk } else { Tier::Host };
        let mut staging = Vec::new();
        for batch in batches {
            let Some(load) = batch.load.upgrade() else { continue };
            let started = *load.progress.lock().started[tier].get_or_insert_with(Instant::now);
            let count = batch.indices.len();
            self.copy(&load, batch, &mut staging);
            let mut progress = load.progress.lock();
            progress.times[tier] = started.elapsed();
            progress.unfinished[tier] -= count;
            let is_complete = progress.unfinished == PerTier::default();
            drop(progress);
            if is_complete {
                load.end(self.reporter);
            }
        }
    }

    fn copy(&self, load: &Load, batch: Batch<'a>, staging: &mut Vec<u8>) {
        let pool = &self.pools[batch.group];
        let mut from_host = batch.records.into_iter();
        let mut indices = Vec::new();
        let mut records = Vec::new();
        for index in batch.indices {
            if !load.is_open() {
                return;
            }
            let BlockLoad { block, from, .. } = &load.blocks[index];
            let record = match self.disk {
                None => from_host.next().flatten().ok_or(io::ErrorKind::NotFound.into()),
                Some(disk) => {
                    let Some(mut record) = self.arena.allocate(pool.layout.bytes()) else { break };
                    let read = disk.files.read(&disk.name(block), &mut record.io_slices_mut());
                    read.map(|()| Arc::new(record))
                }
            };
            match record {
                Ok(record) if pool.layout.verify(block.hash, &record) => {
                    indices.push(index);
                    records.push(record);
                }
                failed => {
                    let cause = failed.err().map_or("it fails its check".into(), |e| e.to_string());
                    self.reporter.warn(format_args!(
                        "a block of the {from} tier is damaged, and is computed again: {cause}"
                    ));
                    load.progress.lock().outcomes[index] = LoadOutcome::Damaged;
                }
            }
        }

        let is_open = load.is_open.read();
        if !*is_open {
            return;
        }
        let blocks = Vec::from_iter(indices.iter().map(|index| load.blocks[*index].into));
        match pool.write(&blocks, &records, staging) {
            Ok(()) => {
                let outcomes = &mut load.progress.lock().outcomes;
                indices.iter().for_each(|index| outcomes[*index] = LoadOutcome::Arrived);
            }
            Err(CopyError::Device(error)) => self.reporter.device_failed(&error),
            Err(CopyError::Released) => {}
        }
    }
}
