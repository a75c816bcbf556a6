//! Registers memory with a card.

use std::sync::Arc;

use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::memory_region::MemoryRegion;
use sideway::ibverbs::protection_domain::ProtectionDomain;

use super::failed;
use crate::TransferError;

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
    let region = unsafe {
        domain.reg_mr(address, bytes, AccessFlags::LocalWrite | AccessFlags::RemoteWrite)
    };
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
