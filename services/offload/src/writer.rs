//! Writes and removes the disk tier's files, in the order given.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use crossbeam_channel::Receiver;
use tandem_kv_cache::tiers::{CopyId, StoredBlock, TierEvent};

use crate::arena::Buffer;
use crate::disk::BlockFiles;
use crate::report::Reporter;

/// The bytes of records that may still wait for the disk. A slow disk loses blocks, and holds up nothing.
#[derive(Clone)]
pub struct Backlog(Arc<AtomicUsize>);

/// A part of the backlog, until it is dropped.
pub struct Permit {
    backlog: Backlog,
    bytes: usize,
}

impl Backlog {
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(AtomicUsize::new(bytes)))
    }

    /// Only one thread may call it.
    pub fn admit(&self, bytes: usize) -> Option<Permit> {
        (self.0.load(Ordering::Acquire) >= bytes).then(|| {
            self.0.fetch_sub(bytes, Ordering::AcqRel);
            Permit { backlog: self.clone(), bytes }
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.backlog.0.fetch_add(self.bytes, Ordering::AcqRel);
    }
}

/// A record on its way to the disk.
pub enum Pending<'a> {
    /// Within the backlog.
    Held { record: Arc<Buffer<'a>>, _permit: Permit },
    /// Beyond the backlog, so it is written only if the host tier still has it by then.
    InHostTier(Weak<Buffer<'a>>),
    /// There was no room for it, or it could not be read.
    Lost,
}

pub enum DiskJob<'a> {
    Store(CopyId, Vec<(StoredBlock, Pending<'a>)>),
    Evict(Vec<StoredBlock>),
}

pub fn run(jobs: Receiver<DiskJob<'_>>, disk: &BlockFiles, reporter: &Reporter) {
    for job in jobs {
        match job {
            DiskJob::Store(id, blocks) => {
                let store = |(block, pending)| write(disk, &block, pending, reporter);
                let is_stored = blocks.into_iter().map(store).collect();
                reporter.event(TierEvent::Stored { id, is_stored });
            }
            DiskJob::Evict(blocks) => {
                blocks.iter().for_each(|block| disk.files.remove(&disk.name(block)));
            }
        }
    }
}

fn write(
    disk: &BlockFiles,
    block: &StoredBlock,
    pending: Pending<'_>,
    reporter: &Reporter,
) -> bool {
    let record = match &pending {
        Pending::Held { record, .. } => Some(Arc::clone(record)),
        Pending::InHostTier(record) => record.upgrade(),
        Pending::Lost => None,
    };
    let Some(record) = record else { return false };
    let written = disk.files.write(&disk.name(block), &mut record.io_slices());
    if let Err(error) = &written {
        reporter.warn(format_args!("the disk tier cannot store blocks: {error}; serving on"));
    }
    written.is_ok()
}
