//! Takes stores and evictions in their order, and copies blocks out of the pools. It never waits for a disk.
//!
//! Its thread has the usual priority. At a lower one, busy cores would keep blocks pinned, and the engine
//! could wait for a GPU's staging buffer that this thread holds.

use std::collections::HashMap;
use std::sync::Arc;

use crossbeam_channel::Sender;
use parking_lot::Mutex;
use tandem_domain::{BlockHash, BlockId, GroupId, Tier};
use tandem_kv_cache::tiers::{Source, StoredBlock, TierEvent, TierStore};

use crate::arena::{Arena, Buffer};
use crate::pools::{CopyError, Pools, batches};
use crate::report::Reporter;
use crate::writer::DiskJob;

/// The records of the host tier.
#[derive(Default)]
pub struct HostTier<'a>(Mutex<HashMap<BlockHash, Arc<Buffer<'a>>>>);

impl<'a> HostTier<'a> {
    pub fn get(&self, block: &StoredBlock) -> Option<Arc<Buffer<'a>>> {
        self.0.lock().get(&block.hash).cloned()
    }

    fn insert(&self, block: &StoredBlock, record: Arc<Buffer<'a>>) {
        self.0.lock().insert(block.hash, record);
    }

    fn remove(&self, block: &StoredBlock) {
        self.0.lock().remove(&block.hash);
    }
}

pub enum StoreJob {
    Store(TierStore),
    Evict(Tier, Vec<StoredBlock>),
}

pub struct Storer<'s, 'a> {
    pub pools: &'s Pools,
    pub host: &'s HostTier<'a>,
    pub reporter: &'s Reporter,
    pub arena: Arena<'a>,
    pub writer: Sender<DiskJob<'a>>,
    pub staging: Vec<u8>,
}

impl<'a> Storer<'_, 'a> {
    pub fn handle(&mut self, job: StoreJob) {
        match job {
            StoreJob::Store(store) if store.tier == Tier::Host => self.store_in_host(&store),
            StoreJob::Store(store) => self.store_on_disk(&store),
            StoreJob::Evict(Tier::Host, blocks) => {
                blocks.iter().for_each(|block| self.host.remove(block));
            }
            StoreJob::Evict(Tier::Disk, blocks) => _ = self.writer.send(DiskJob::Evict(blocks)),
        }
    }

    fn store_in_host(&mut self, store: &TierStore) {
        let records = self.records(store);
        let is_stored = records.iter().map(Option::is_some).collect();
        for ((block, _), record) in store.blocks.iter().zip(records) {
            if let Some(record) = record {
                self.host.insert(block, record);
            }
        }
        self.reporter.event(TierEvent::Stored { id: store.id, is_stored, is_full: false });
    }

    fn store_on_disk(&mut self, store: &TierStore) {
        let blocks =
            store.blocks.iter().map(|(block, _)| *block).zip(self.records(store)).collect();
        let _ = self.writer.send(DiskJob::Store(store.id, blocks));
    }

    /// The record of each block of a store, if it could be had.
    fn records(&mut self, store: &TierStore) -> Vec<Option<Arc<Buffer<'a>>>> {
        let mut records = vec![None; store.blocks.len()];
        let mut copies = Vec::new();
        for (index, (block, source)) in store.blocks.iter().enumerate() {
            match source {
                Source::Host => records[index] = self.host.get(block),
                Source::Pool(id) => copies.push((index, *id)),
            }
        }
        let groups = copies.iter().map(|(index, _)| store.blocks[*index].0.group);
        for (group, batch) in batches(self.pools, groups.enumerate()) {
            let (indices, ids): (Vec<_>, Vec<_>) = batch.iter().map(|copy| copies[*copy]).unzip();
            for (index, mut record) in indices.into_iter().zip(self.copy(group, &ids)) {
                self.pools[group].layout.seal(store.blocks[index].0.hash, &mut record);
                records[index] = Some(Arc::new(record));
            }
        }
        self.reporter.event(TierEvent::Read(store.id));
        records
    }

    /// Copies as many of the leading `blocks` as there is room for.
    fn copy(&mut self, group: GroupId, blocks: &[BlockId]) -> Vec<Buffer<'a>> {
        let pool = &self.pools[group];
        let allocate = |_| self.arena.allocate(pool.layout.bytes());
        let mut records = Vec::from_iter(blocks.iter().map_while(allocate));
        match pool.read(&blocks[..records.len()], &mut records, &mut self.staging) {
            Ok(()) => return records,
            Err(CopyError::Device(error)) => self.reporter.device_failed(&error),
            Err(CopyError::Released) => {}
        }
        Vec::new()
    }
}
