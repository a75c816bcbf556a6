//! Sizes the nodes' memory on their ranks' devices, and claims it before anything is loaded.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tandem_domain::{Blocks, NodeId, Role};
use tandem_kernels::{DeviceError, Ops};
use tandem_node::{Available, MemoryError, MemoryNeeds};
use tandem_placement::{Claim, ClaimLease, Placement, PlacementError};

use crate::flags::Models;

/// What the nodes on one group of devices have been granted.
pub struct Grant {
    /// In each pool.
    pub blocks: Blocks,
    /// One for each node.
    pub claim_leases: Vec<ClaimLease>,
}

/// Claims for nodes of these roles that serve a model of these names.
pub async fn claim<B: Ops>(
    placement: &Placement,
    backends: &[B],
    args: &Models,
    needs: &MemoryNeeds,
    roles: &[Role],
    names: &[String],
) -> anyhow::Result<Grant> {
    let identities = identities(backends);
    let capacity = least_capacity(backends);
    let mut devices =
        identities.into_iter().map(|(device, _)| args.device_id.clone().unwrap_or(device));
    let device = devices.next().expect("a node has a rank");
    let whole = Claim {
        device,
        other_devices: devices.collect(),
        capacity,
        names: names.into(),
        ..Claim::default()
    };
    let free = available(backends)?;
    let kv_memory = args.kv_memory.map(|size| size.0);
    let most = largest_pool(backends, args, needs, free)?;
    let mut room = placement.room(&whole).await?;
    'sizing: loop {
        // Others may not have touched all that they claimed. If the rest is too little, the refusal names them.
        let blocks = needs.pool(free.at_most(room), kv_memory).unwrap_or(most).min(most);
        let mut claim_leases = Vec::new();
        for role in roles {
            let id = NodeId::new(*role, fastrand::u64(..));
            let memory = needs.claim(blocks, claim_leases.is_empty());
            let claim = Claim { memory, ..whole.clone() };
            match placement.claim(id, claim, args.draft_time_share).await {
                Ok(claim_lease) => claim_leases.push(claim_lease),
                Err(error) => {
                    Grant { blocks, claim_leases }.give_back().await;
                    let before = std::mem::replace(&mut room, placement.room(&whole).await?);
                    // Another node came first, and a smaller pool may still fit.
                    if room < before && kv_memory.is_none() {
                        continue 'sizing;
                    }
                    return Err(error.into());
                }
            }
        }
        return Ok(Grant { blocks, claim_leases });
    }
}

/// The blocks in each pool if no other node has claimed any of what is `free`.
pub(crate) fn largest_pool<B: Ops>(
    backends: &[B],
    args: &Models,
    needs: &MemoryNeeds,
    free: Available,
) -> Result<Blocks, MemoryError> {
    let kv_memory = args.kv_memory.map(|size| size.0);
    let most = needs.pool(free, kv_memory)?;
    let (None, Some(share)) = (kv_memory, args.gpu_memory_utilization) else { return Ok(most) };
    let limit = least_capacity(backends) as f64 * share;
    Ok(most.min(needs.pool_within(limit as u64)?))
}

/// The name and the capacity of each device.
fn identities<B: Ops>(backends: &[B]) -> Vec<(String, u64)> {
    let mut identities =
        Vec::from_iter(backends.iter().map(|backend| backend.identity().unwrap_or_else(host)));
    // The ranks on a CPU share it.
    identities.dedup();
    identities
}

fn least_capacity<B: Ops>(backends: &[B]) -> u64 {
    identities(backends).iter().map(|(_, capacity)| *capacity).fold(u64::MAX, u64::min)
}

impl Grant {
    /// What all the claims take of each device.
    pub fn bytes(&self) -> u64 {
        self.claim_leases.iter().map(|lease| lease.terms().borrow().claim.memory.total()).sum()
    }

    /// Withdraws all the claims.
    pub async fn give_back(self) {
        for claim_lease in self.claim_leases {
            claim_lease.leave().await;
        }
    }
}

/// Whether a claim failed for want of memory.
pub fn lacks_room(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(PlacementError::Oversubscribed(_)))
        || matches!(
            error.downcast_ref(),
            Some(MemoryError::TooLittle { .. } | MemoryError::OverLimit { .. })
        )
}

/// The host as a device: its name, and all its memory.
fn host() -> (String, u64) {
    let mut system = System::new();
    system.refresh_memory();
    (format!("{}/cpu", System::host_name().unwrap_or_default()), system.total_memory())
}

/// The least free memory of some devices, or the host's if they have none of their own.
pub fn available<B: Ops>(backends: &[B]) -> Result<Available, DeviceError> {
    let free = backends.iter().map(B::free_memory).collect::<Result<Vec<_>, _>>()?;
    Ok(free
        .into_iter()
        .flatten()
        .min()
        .map_or_else(|| Available::Host(host_memory()), Available::Device))
}

/// What the machine can spare, or what this process's cgroup still allows if that is less.
pub fn host_memory() -> u64 {
    let memory = HostMemory::read();
    memory.in_machine.min(memory.in_cgroup)
}

/// The bytes of the host's memory that are still to be had.
#[derive(Clone, Copy)]
pub(crate) struct HostMemory {
    pub in_machine: u64,
    pub in_cgroup: u64,
}

impl HostMemory {
    pub fn read() -> Self {
        let mut system = System::new();
        system.refresh_memory();
        let limits = sysinfo::get_current_pid().ok().and_then(|pid| {
            let only_this = ProcessesToUpdate::Some(&[pid]);
            system.refresh_processes_specifics(only_this, false, ProcessRefreshKind::nothing());
            system.process(pid)?.cgroup_limits()
        });
        // Inside a container, its cgroup may be mounted as the root.
        let limits = limits.or_else(|| system.cgroup_limits());
        // A cgroup's cached files can be reclaimed, so only its anonymous memory counts as taken.
        let in_cgroup =
            limits.map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
        Self { in_machine: system.available_memory(), in_cgroup }
    }
}
