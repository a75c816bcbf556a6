//! Registered buffers for a pool that the card cannot reach.

use std::cell::UnsafeCell;
use std::sync::Arc;

use parking_lot::Mutex;
use sideway::ibverbs::memory_region::MemoryRegion;
use sideway::ibverbs::protection_domain::ProtectionDomain;
use tandem_kernels::MAX_RANKS;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::registration::register;
use crate::TransferError;
use crate::link::PATIENCE;
use crate::piece::LARGE_PIECE_BYTES;
use crate::pipeline::STAGED_IN_FLIGHT;

/// Transfers that may be staged at once. Others wait.
const TRANSFERS: usize = 8;
/// Buffers in a slot: one for each piece in flight.
const BUFFERS: usize = STAGED_IN_FLIGHT;

/// The memory of one slot.
struct Buffers {
    /// First, so that it is deregistered before the memory is freed.
    region: Arc<MemoryRegion>,
    memory: Box<[UnsafeCell<u8>]>,
}

// SAFETY: the memory is reached only through the one slot that has it.
unsafe impl Sync for Buffers {}

impl Buffers {
    fn new(domain: &Arc<ProtectionDomain>, buffer_bytes: usize) -> Result<Self, TransferError> {
        let zeros = vec![0u8; BUFFERS * buffer_bytes].into_boxed_slice();
        // SAFETY: a cell has the layout of its content.
        let memory = unsafe { Box::from_raw(Box::into_raw(zeros) as *mut [UnsafeCell<u8>]) };
        // SAFETY: the memory is dropped after the region.
        let region =
            unsafe { register(domain, memory.as_ptr().expose_provenance(), memory.len()) }?;
        Ok(Self { region, memory })
    }
}

/// Each route of a transfer takes a slot. A transfer waits only at its first route, so none waits while it
/// holds a slot that another needs.
pub struct Staging {
    domain: Arc<ProtectionDomain>,
    buffer_bytes: usize,
    /// It starts with one for each transfer, and grows if transfers have several routes.
    free: Mutex<Vec<Arc<Buffers>>>,
    first_routes: Arc<Semaphore>,
    other_routes: Arc<Semaphore>,
}

impl Staging {
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        largest_page: usize,
    ) -> Result<Arc<Self>, TransferError> {
        let buffer_bytes = LARGE_PIECE_BYTES.max(largest_page);
        let free = (0..TRANSFERS).map(|_| Buffers::new(domain, buffer_bytes).map(Arc::new));
        Ok(Arc::new(Self {
            domain: Arc::clone(domain),
            buffer_bytes,
            free: Mutex::new(free.collect::<Result<_, _>>()?),
            first_routes: Arc::new(Semaphore::new(TRANSFERS)),
            other_routes: Arc::new(Semaphore::new(TRANSFERS * MAX_RANKS)),
        }))
    }

    /// For the route with this index. It gives up soon, since one stopped peer may hold them all.
    pub async fn slot(self: &Arc<Self>, route: usize) -> Result<Slot, TransferError> {
        let permits = if route == 0 { &self.first_routes } else { &self.other_routes };
        let permit = tokio::time::timeout(PATIENCE / 3, Arc::clone(permits).acquire_owned());
        let permit = permit.await?.expect("it is never closed");
        let free = self.free.lock().pop();
        let buffers = match free {
            Some(buffers) => buffers,
            None => Arc::new(Buffers::new(&self.domain, self.buffer_bytes)?),
        };
        Ok(Slot { staging: Arc::clone(self), buffers, _permit: permit })
    }
}

/// One route's buffers. It has to outlive the queue pair that uses them.
pub struct Slot {
    staging: Arc<Staging>,
    buffers: Arc<Buffers>,
    _permit: OwnedSemaphorePermit,
}

impl Slot {
    pub fn region(&self) -> &MemoryRegion {
        &self.buffers.region
    }

    pub fn buffer_bytes(&self) -> usize {
        self.staging.buffer_bytes
    }

    /// The first `len` bytes of a buffer.
    pub fn buffer(&self, number: usize, len: usize) -> *mut [u8] {
        let start = number % BUFFERS * self.buffer_bytes();
        let cells = &self.buffers.memory[start..][..self.buffer_bytes()][..len];
        std::ptr::slice_from_raw_parts_mut(UnsafeCell::raw_get(cells.as_ptr()), len)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.staging.free.lock().push(Arc::clone(&self.buffers));
    }
}
