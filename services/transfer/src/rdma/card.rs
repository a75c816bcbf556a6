//! A card with a rank's memory registered, once.

use std::sync::Arc;

use sideway::ibverbs::memory_region::MemoryRegion;
use sideway::ibverbs::protection_domain::ProtectionDomain;
use tandem_domain::{GroupId, PerGroup};
use tandem_kernels::KvStore;

use super::failed;
use super::port::{self, Port};
use super::registration::register;
use super::staging::Staging;
use crate::TransferError;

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

impl Card {
    /// The pools have to outlive the card and all its pairs.
    pub fn open(
        name: Option<&str>,
        gid: Option<u8>,
        pools: &PerGroup<Arc<dyn KvStore>>,
    ) -> Result<Self, TransferError> {
        let region = pools[GroupId::PRIMARY].region();
        let gpu = region.as_ref().and_then(|region| region.gpu.as_ref());
        let port = port::choose(name, gid, gpu.map(|gpu| &*gpu.pci_address))?;
        let domain = port.context.alloc_pd().map_err(failed("making a protection domain"))?;
        let register_pool = |store: &Arc<dyn KvStore>| {
            let region = store.region()?;
            let bytes = store.shape().layers * store.shape().blocks.0 * store.page_bytes();
            // SAFETY: a transfer engine keeps its pools until its card is gone, and whatever holds a pair
            // holds the pools too.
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
