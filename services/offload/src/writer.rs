//! Writes and removes the disk tier's files, in the order given.

use std::io::ErrorKind;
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
                let mut outcomes = Vec::new();
                for (block, record) in blocks {
                    let record = record.ok_or(ErrorKind::NotFound);
                    outcomes.push(record.and_then(|record| self.write(&block, &record)));
                }
                let is_stored = outcomes.iter().map(Result::is_ok).collect();
                let lacks_room = [Err(ErrorKind::StorageFull), Err(ErrorKind::QuotaExceeded)];
                let is_full = outcomes.iter().any(|outcome| lacks_room.contains(outcome));
                self.reporter.event(TierEvent::Stored { id, is_stored, is_full });
            }
            DiskJob::Evict(blocks) => {
                blocks.iter().for_each(|block| self.disk.files.remove(&self.disk.name(block)));
            }
        }
    }

    fn write(&self, block: &StoredBlock, record: &Buffer<'_>) -> Result<(), ErrorKind> {
        let written = self.disk.files.write(&self.disk.name(block), &mut record.io_slices());
        if let Err(error) = &written {
            self.reporter
                .warn(format_args!("the disk tier cannot store blocks: {error}; serving on"));
        }
        written.map_err(|error| error.kind())
    }
}
