//! Writes and removes the disk tier's files, in the order given.

use std::sync::Arc;

use tandem_kv_cache::tiers::{CopyId, StoredBlock, TierEvent};

use crate::arena::Buffer;
use crate::disk::BlockFiles;
use crate::report::Reporter;

pub enum DiskJob<'a> {
    /// With the record of each block, unless it could not be read.
    Store(CopyId, Vec<(StoredBlock, Option<Arc<Buffer<'a>>>)>),
    Evict(Vec<StoredBlock>),
}

pub struct Writer<'s> {
    pub disk: &'s BlockFiles,
    pub reporter: &'s Reporter,
}

impl Writer<'_> {
    pub fn handle(&self, job: DiskJob<'_>) {
        match job {
            DiskJob::Store(id, blocks) => {
                let mut is_stored = Vec::new();
                for (block, record) in blocks {
                    is_stored.push(record.is_some_and(|record| self.write(&block, &record)));
                }
                self.reporter.event(TierEvent::Stored { id, is_stored });
            }
            DiskJob::Evict(blocks) => {
                blocks.iter().for_each(|block| self.disk.files.remove(&self.disk.name(block)));
            }
        }
    }

    fn write(&self, block: &StoredBlock, record: &Buffer<'_>) -> bool {
        let written = self.disk.files.write(&self.disk.name(block), &mut record.io_slices());
        if let Err(error) = &written {
            self.reporter
                .warn(format_args!("the disk tier cannot store blocks: {error}; serving on"));
        }
        written.is_ok()
    }
}
