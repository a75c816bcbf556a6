//! Registered buffers for a pool that the card cannot reach.

use std::cell::UnsafeCell;
use std::sync::Arc;

use parking_lot::Mutex;
use sideway::ibverbs::memory_region::MemoryRegion;
use sideway::ibverbs::protection_domain::ProtectionDomain;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::registration::register;
use crate::TransferError;
use crate::link::PATIENCE;
use crate::piece::LARGE_PIECE_BYTES;

/// Transfers that may be staged at once. Others wait.
const SLOTS: usize = 8;
/// Buffers in a slot: one is written while the other is emptied.
pub const BUFFERS: usize = 2;

pub struct Staging {
    /// First, so that it is deregistered before the memory is freed.
    pub region: Arc<MemoryRegion>,
    memory: Box<[UnsafeCell<u8>]>,
    free: Mutex<Vec<usize>>,
    waiting: Arc<Semaphore>,
}

// SAFETY: each part of the memory is reached only through the one slot that owns it.
unsafe impl Sync for Staging {}

impl Staging {
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        largest_page: usize,
    ) -> Result<Arc<Self>, TransferError> {
        let zeros =
            vec![0u8; SLOTS * BUFFERS * LARGE_PIECE_BYTES.max(largest_page)].into_boxed_slice();
        // SAFETY: a cell has the layout of its content.
        let memory = unsafe { Box::from_raw(Box::into_raw(zeros) as *mut [UnsafeCell<u8>]) };
        // SAFETY: the memory is dropped after the region.
        let region =
            unsafe { register(domain, memory.as_ptr().expose_provenance(), memory.len()) }?;
        let free = Mutex::new((0..SLOTS).collect());
        let waiting = Arc::new(Semaphore::new(SLOTS));
        Ok(Arc::new(Self { region, memory, free, waiting }))
    }

    /// It gives up soon, since one stopped peer may hold them all.
    pub async fn slot(self: &Arc<Self>) -> Result<Slot, TransferError> {
        let permit = tokio::time::timeout(PATIENCE / 3, Arc::clone(&self.waiting).acquire_owned());
        let permit = permit.await?.expect("it is never closed");
        let index = self.free.lock().pop().expect("a permit stands for a slot");
        Ok(Slot { staging: Arc::clone(self), index, _permit: permit })
    }
}

/// One transfer's buffers. It has to outlive the queue pair that uses them.
pub struct Slot {
    pub staging: Arc<Staging>,
    index: usize,
    _permit: OwnedSemaphorePermit,
}

impl Slot {
    pub fn buffer_bytes(&self) -> usize {
        self.staging.memory.len() / SLOTS / BUFFERS
    }

    /// The first `len` bytes of a buffer.
    pub fn buffer(&self, number: usize, len: usize) -> *mut [u8] {
        let start = (self.index * BUFFERS + number % BUFFERS) * self.buffer_bytes();
        let cells = &self.staging.memory[start..][..self.buffer_bytes()][..len];
        std::ptr::slice_from_raw_parts_mut(UnsafeCell::raw_get(cells.as_ptr()), len)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.staging.free.lock().push(self.index);
    }
}
