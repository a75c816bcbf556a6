//! A card with a node's memory registered, once.

use std::sync::Arc;

use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::memory_region::MemoryRegion;
use sideway::ibverbs::protection_domain::ProtectionDomain;
use tandem_domain::{GroupId, PerGroup};
use tandem_kernels::KvStore;

use super::failed;
use super::pair::Pair;
use super::port::{self, Port};
use super::staging::Staging;
use crate::{TransferError, Transports};

/// What the card reads and writes.
#[derive(Clone)]
pub enum Memory {
    /// The pools themselves.
    Pools(PerGroup<Arc<MemoryRegion>>),
    /// Buffers in the host's memory, where the system does not let the card reach a GPU's.
    Staged(Arc<Staging>),
}

#[derive(Clone)]
pub struct Card {
    pub(super) port: Arc<Port>,
    pub(super) domain: Arc<ProtectionDomain>,
    pub(super) memory: Memory,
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
fn locked_memory_limit() -> Option<u64> {
    let limits = std::fs::read_to_string("/proc/self/limits").ok()?;
    limits.split_once("Max locked memory")?.1.split_whitespace().next()?.parse().ok()
}

impl Card {
    /// The pools have to outlive the card and all its pairs.
    pub fn open(
        transports: &Transports,
        pools: &PerGroup<&dyn KvStore>,
    ) -> Result<Self, TransferError> {
        let region = pools[GroupId::PRIMARY].region();
        let gpu = region.as_ref().and_then(|region| region.gpu.as_ref());
        let port = port::choose(transports, gpu.map(|gpu| &*gpu.pci_address))?;
        let domain = port.context.alloc_pd().map_err(failed("making a protection domain"))?;
        let register_pool = |store: &&dyn KvStore| {
            let region = store.region()?;
            let bytes = store.shape().layers * store.shape().blocks.0 * store.page_bytes();
            // SAFETY: a transfer engine keeps its pools until its card is gone, and whatever holds a pair
            // holds the transfer engine.
            let registered = unsafe { register(&domain, region.address, bytes) };
            Some(registered)
        };
        let direct: Option<Result<_, _>> = pools.0.iter().map(register_pool).collect();
        let memory = match direct {
            Some(Ok(regions)) => Memory::Pools(regions),
            Some(Err(error)) if gpu.is_none() => return Err(error),
            _ => {
                let largest = pools.0.iter().map(|store| store.page_bytes()).fold(0, usize::max);
                Memory::Staged(Staging::new(&domain, largest)?)
            }
        };
        let card = Self { port: Arc::new(port), domain, memory };
        // A pair takes locked memory too, and its lack should show now.
        card.pair()?;
        Ok(card)
    }

    /// A new queue pair, not yet connected.
    pub fn pair(&self) -> Result<Pair, TransferError> {
        Pair::new(self)
    }
}

impl std::fmt::Display for Card {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Port { card, number, gid, .. } = &*self.port;
        write!(f, "{card} (port {number}, GID {})", gid.gid_index())?;
        match self.memory {
            Memory::Pools(_) => write!(f, ", straight from pool to pool"),
            Memory::Staged(_) => {
                write!(f, ", through the host's memory for want of nvidia-peermem")
            }
        }
    }
}
