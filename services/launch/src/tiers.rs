//! Sizes the host and disk tiers, and divides them among a process's nodes.

use anyhow::ensure;
use bytesize::ByteSize;
use rustix::process::Signal;
use tandem_domain::DEFAULT_HOST_POOLS;
use tandem_node::{Disk, Tiers};
use tandem_placement::{Claim, ClaimLease};
use tokio::signal::unix::{SignalKind, signal};

use crate::claim::{HostMemory, host_memory};
use crate::flags::KvTiers;

/// What a process needs beside its tiers once it serves: for requests, drafts' history and the disk's buffers.
const RESERVE_BYTES: u64 = 1 << 30;
/// Unless told otherwise, the host tiers take this part of the process's share of the memory.
const DEFAULT_HOST_DIVISOR: u64 = 2;
/// A default that leaves less is not worth its threads, and may not hold a block.
const LEAST_DEFAULT_HOST_BYTES: u64 = 64 << 20;

/// The tiers of all of a process's nodes.
pub struct TierPlan {
    nodes: u64,
    /// For all nodes together, unless it is left to the default.
    host_bytes: Option<u64>,
    disks: Vec<Disk>,
}

impl TierPlan {
    /// No tier at all.
    pub const NONE: Self = Self { nodes: 1, host_bytes: Some(0), disks: Vec::new() };

    /// Takes the disk's folder. Call it early, so that a wrong one is refused before anything slow.
    pub fn open(args: &KvTiers, nodes: usize) -> anyhow::Result<Self> {
        let mut disks = Vec::new();
        if let Some(path) = &args.kv_disk {
            // A limit on the size of files then fails a write, and does not end the process.
            let _ = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
            disks = Disk::open(path, args.kv_disk_size.map(|size| size.0), nodes)?;
            // Decode nodes start last. They get the first folders, and so keep them whatever --prefill is.
            disks.reverse();
        }
        let host_bytes = args.kv_host.map(|size| size.0);
        let plan = Self { nodes: nodes as u64, host_bytes, disks };
        plan.check_host(0).map(|()| plan)
    }

    /// Refuses a `--kv-host` that does not fit beside the host memory that the nodes have `claimed`.
    pub(crate) fn check_host(&self, claimed: u64) -> anyhow::Result<()> {
        let Some(given) = self.host_bytes.filter(|bytes| *bytes > 0) else { return Ok(()) };
        let spare = host_memory().saturating_sub(claimed);
        let beside = if claimed > 0 { " beside the weights and --kv-memory" } else { "" };
        ensure!(
            given <= spare,
            "--kv-host {} does not fit in the {} of memory that is available{beside}; lower it",
            ByteSize(given),
            ByteSize(spare)
        );
        Ok(())
    }

    /// The tiers of the node that has each of these claims, once the models are loaded on so many `gpus`.
    pub(crate) fn divide(self, gpus: u64, claim_leases: &[ClaimLease]) -> Vec<Tiers> {
        let spare = || spare_memory(HostMemory::read(), GpuCounts::read(gpus));
        let spare = if self.host_bytes.is_none() && gpus > 0 { spare() } else { 0 };
        let claims =
            Vec::from_iter(claim_leases.iter().map(|lease| lease.terms().borrow().claim.clone()));
        let part_of_gpus = claims.iter().map(gpus_claimed).sum::<f64>() / gpus.max(1) as f64;
        let mut disks = self.disks.into_iter();
        let of_node = |claim| Tiers {
            host_bytes: match self.host_bytes {
                Some(given) => given.div_ceil(self.nodes),
                None => default_host_bytes(spare / self.nodes, part_of_gpus, pool_bytes(claim)),
            },
            disk: disks.next(),
        };
        claims.iter().map(of_node).collect()
    }
}

/// Other GPUs' processes size their tiers at the same time, and touch the memory only later.
#[derive(Clone, Copy)]
struct GpuCounts {
    own: u64,
    in_container: u64,
    in_machine: u64,
}

impl GpuCounts {
    fn read(own: u64) -> Self {
        let count = |folder, is_gpu: fn(&str) -> bool| {
            let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
            own.max(entries.filter(|it| is_gpu(&it.file_name().to_string_lossy())).count() as u64)
        };
        let is_device =
            |name: &str| name.strip_prefix("nvidia").is_some_and(|n| n.parse::<u32>().is_ok());
        Self {
            own,
            in_container: count("/dev", is_device),
            // A container sees all of the machine's PCI addresses.
            in_machine: count("/sys/bus/pci/drivers/nvidia", |name| name.contains(':')),
        }
    }
}

/// What the process's host tiers may take by default.
fn spare_memory(memory: HostMemory, gpus: GpuCounts) -> u64 {
    let of_machine = memory.in_machine / gpus.in_machine;
    let of_container = memory.in_cgroup / gpus.in_container;
    (of_machine.min(of_container) * gpus.own).saturating_sub(RESERVE_BYTES) / DEFAULT_HOST_DIVISOR
}

/// A node's pools on all its devices.
fn pool_bytes(claim: &Claim) -> u64 {
    (claim.memory.target_kv + claim.memory.draft_kv) * claim.devices().count() as u64
}

/// How many GPUs' worth of memory a node has.
fn gpus_claimed(claim: &Claim) -> f64 {
    claim.memory.total() as f64 / claim.capacity.max(1) as f64 * claim.devices().count() as f64
}

/// Other processes may have the rest of the same GPUs, so one that has only a part of them takes that part of `spare`.
fn default_host_bytes(spare: u64, part_of_gpus: f64, pool: u64) -> u64 {
    if spare < LEAST_DEFAULT_HOST_BYTES {
        return 0;
    }
    let own = (spare as f64 * part_of_gpus) as u64;
    own.min(pool * DEFAULT_HOST_POOLS).clamp(LEAST_DEFAULT_HOST_BYTES, spare)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn the_default_host_tier_leaves_room_for_the_other_gpus_and_fits_the_container() {
        let machine = HostMemory { in_machine: 808 * GIB, in_cgroup: u64::MAX };
        let one_of_eight = GpuCounts { own: 1, in_container: 8, in_machine: 8 };
        assert_eq!(spare_memory(machine, one_of_eight), 50 * GIB);
        assert_eq!(spare_memory(machine, GpuCounts { own: 8, ..one_of_eight }), 807 * GIB / 2);
        let pod = HostMemory { in_cgroup: 33 * GIB, ..machine };
        let alone = GpuCounts { in_container: 1, ..one_of_eight };
        assert_eq!(spare_memory(pod, alone), 16 * GIB);
        assert_eq!(spare_memory(pod, GpuCounts { in_container: 3, ..alone }), 5 * GIB);
        assert_eq!(spare_memory(HostMemory { in_cgroup: GIB, ..machine }, alone), 0);

        assert_eq!(default_host_bytes(50 * GIB, 1.0, 60 * GIB), 50 * GIB);
        assert_eq!(default_host_bytes(50 * GIB, 1.0, 2 * GIB), 8 * GIB);
        assert_eq!(default_host_bytes(32 * GIB, 0.25, 20 * GIB), 8 * GIB, "four share a GPU");
        assert_eq!(default_host_bytes(1 << 20, 1.0, 2 * GIB), 0);
    }
}
