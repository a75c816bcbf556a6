//! Registers memory with a card.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::memory_region::MemoryRegion;
use sideway::ibverbs::protection_domain::ProtectionDomain;
use tandem_domain::PerGroup;
use tandem_kernels::KvStore;
use tandem_kernels::cuda::DmaBuf;

use super::{deepest_cause, failed};
use crate::TransferError;

/// The registered pools of one rank.
pub type Regions = PerGroup<Arc<MemoryRegion>>;

fn access() -> AccessFlags {
    AccessFlags::LocalWrite | AccessFlags::RemoteWrite
}

/// A pool whose memory a card could be given.
pub struct PoolMemory<'a> {
    store: &'a dyn KvStore,
    address: usize,
    bytes: usize,
}

impl<'a> PoolMemory<'a> {
    pub fn of(store: &'a dyn KvStore) -> Option<Self> {
        let bytes = store.shape().layers * store.shape().blocks.0 * store.page_bytes();
        Some(Self { store, address: store.region()?.address, bytes })
    }

    /// Registers a pool in the host's memory.
    ///
    /// # Safety
    /// The pool has to outlive the result.
    pub unsafe fn register_on_host(
        &self,
        domain: &Arc<ProtectionDomain>,
    ) -> Result<Arc<MemoryRegion>, TransferError> {
        // SAFETY: the caller vouches for the memory.
        unsafe { register(domain, self.address, self.bytes) }
    }

    /// Registers a GPU's pool as a DMA-BUF, under its own addresses. The peer reaches the pool alone, and
    /// not the rest of its first and last host page.
    ///
    /// # Safety
    /// The pool has to outlive the result.
    pub unsafe fn register_by_dma_buf(
        &self,
        domain: &Arc<ProtectionDomain>,
    ) -> Result<Arc<MemoryRegion>, String> {
        let DmaBuf { fd, offset } =
            DmaBuf::export(self.store).map_err(|error| error.to_string())?;
        let address = self.address as u64;
        // A libibverbs without this call gives EOPNOTSUPP, as does a card without it.
        // SAFETY: the caller vouches for the memory, and the kernel takes its own reference to the DMA-BUF.
        let region = unsafe {
            domain.reg_dmabuf_mr(offset as u64, self.bytes, address, fd.as_raw_fd(), access())
        };
        region.map_err(|error| {
            format!("libibverbs or the card takes no DMA-BUF: {}", deepest_cause(&error))
        })
    }

    /// Registers a GPU's pool by its addresses, which the kernel knows only through nvidia-peermem.
    ///
    /// # Safety
    /// The pool has to outlive the result.
    pub unsafe fn register_by_peermem(
        &self,
        domain: &Arc<ProtectionDomain>,
    ) -> Result<Arc<MemoryRegion>, String> {
        // SAFETY: the caller vouches for the memory.
        let region = unsafe { domain.reg_mr(self.address, self.bytes, access()) };
        region.map_err(|error| {
            format!("nvidia-peermem is not loaded, or refused: {}", deepest_cause(&error))
        })
    }
}

/// Registers host memory, which locks it.
///
/// # Safety
/// The memory has to outlive the result.
pub unsafe fn register(
    domain: &Arc<ProtectionDomain>,
    address: usize,
    bytes: usize,
) -> Result<Arc<MemoryRegion>, TransferError> {
    // SAFETY: the caller vouches for the memory.
    let region = unsafe { domain.reg_mr(address, bytes, access()) };
    region.map_err(|error| match locked_memory_limit() {
        Some(limit) => TransferError::Rdma(format!(
            "it has to lock {bytes} more bytes of memory, and the limit is {limit}; raise it with \
             `ulimit -l unlimited`, LimitMEMLOCK=infinity or the capability IPC_LOCK, or lower \
             --kv-memory"
        )),
        None => failed("registering memory")(error),
    })
}

/// Nothing if there is no limit.
pub(crate) fn locked_memory_limit() -> Option<u64> {
    let limits = std::fs::read_to_string("/proc/self/limits").ok()?;
    limits.split_once("Max locked memory")?.1.split_whitespace().next()?.parse().ok()
}
