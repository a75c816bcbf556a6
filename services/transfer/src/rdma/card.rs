//! A card with a rank's memory registered, once.

use std::sync::Arc;

use sideway::ibverbs::protection_domain::ProtectionDomain;
use tandem_domain::{GroupId, PerGroup};
use tandem_kernels::KvStore;

use super::failed;
use super::port::{self, Port};
use super::registration::{PoolMemory, Regions};
use super::staging::Staging;
use crate::{TransferError, Transports};

/// What the card reads and writes.
#[derive(Clone)]
pub enum Memory {
    /// The pools themselves.
    Pools(Regions),
    /// Buffers in the host's memory, where the system does not let the card reach a GPU's.
    Staged(Arc<Staging>),
}

#[derive(Clone)]
pub struct Card {
    pub(super) port: Arc<Port>,
    pub(super) domain: Arc<ProtectionDomain>,
    pub(super) memory: Memory,
    pub(super) traffic_class: u8,
    /// How the memory was registered, and why in no better way.
    registration: Arc<str>,
}

impl Card {
    /// The pools have to outlive the card and all its pairs.
    pub fn open(
        transports: &Transports,
        pools: &PerGroup<Arc<dyn KvStore>>,
    ) -> Result<Self, TransferError> {
        let gpu = pools[GroupId::PRIMARY].region().and_then(|region| region.gpu);
        let pci_address = gpu.as_ref().map(|gpu| &*gpu.pci_address);
        let port = port::choose(transports.card.as_deref(), transports.gid, pci_address)?;
        let domain = port.context.alloc_pd().map_err(failed("making a protection domain"))?;
        // SAFETY: a transfer engine keeps its pools until its card is gone, and whatever holds a pair
        // holds the pools too.
        let (memory, registration) = unsafe { register_pools(&domain, pools, gpu.is_some()) }?;
        let card = Self {
            port: Arc::new(port),
            domain,
            memory,
            traffic_class: transports.traffic_class,
            registration: registration.into(),
        };
        // A pair takes locked memory too, and its lack should show now.
        card.pair()?;
        Ok(card)
    }
}

/// Takes the first way that works for all pools, and describes it. For a GPU's those are DMA-BUF,
/// nvidia-peermem and staging buffers.
///
/// # Safety
/// The pools have to outlive the result.
unsafe fn register_pools(
    domain: &Arc<ProtectionDomain>,
    stores: &PerGroup<Arc<dyn KvStore>>,
    is_on_gpu: bool,
) -> Result<(Memory, String), TransferError> {
    let staged = |why: &str| {
        let largest = stores.0.iter().map(|store| store.page_bytes()).fold(0, usize::max);
        let staging = Staging::new(domain, largest)?;
        Ok((Memory::Staged(staging), format!("through the host's memory ({why})")))
    };
    let pools: Option<Vec<_>> = stores.0.iter().map(|store| PoolMemory::of(&**store)).collect();
    let Some(pools) = pools else { return staged("the pools have no address") };
    if !is_on_gpu {
        // SAFETY: the caller vouches for the pools.
        let regions = pools.iter().map(|pool| unsafe { pool.register_on_host(domain) });
        let regions = regions.collect::<Result<_, _>>()?;
        return Ok((Memory::Pools(regions), "straight from pool to pool".into()));
    }
    // SAFETY: the caller vouches for the pools.
    let no_dma_buf =
        match pools.iter().map(|pool| unsafe { pool.register_by_dma_buf(domain) }).collect() {
            Ok(regions) => return Ok((Memory::Pools(regions), "with GPUDirect by DMA-BUF".into())),
            Err(why) => why,
        };
    // SAFETY: the caller vouches for the pools.
    match pools.iter().map(|pool| unsafe { pool.register_by_peermem(domain) }).collect() {
        Ok(regions) => {
            Ok((Memory::Pools(regions), format!("with GPUDirect by nvidia-peermem ({no_dma_buf})")))
        }
        Err(no_peermem) => staged(&format!("{no_dma_buf}; {no_peermem}")),
    }
}

impl std::fmt::Display for Card {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { traffic_class, registration, .. } = self;
        let Port { card, number, gid, .. } = &*self.port;
        let gid = gid.gid_index();
        write!(
            f,
            "{card} (port {number}, GID {gid}, traffic class {traffic_class}), {registration}"
        )
    }
}
