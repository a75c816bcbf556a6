//! Grants or refuses a claim, given a view of the cluster.

use bytesize::ByteSize;
use tandem_domain::NodeId;

use crate::claim::{Claim, Holders};
use crate::{Scope, View};

/// A claim that was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the device {device} has no room for {wanted}: of its {limit}, {holders}; lower --kv-memory, stop \
     another node, or raise the device's memory with `tandem policy`"
)]
pub struct Oversubscribed {
    device: String,
    wanted: ByteSize,
    limit: ByteSize,
    holders: Holders,
}

impl View {
    pub(crate) fn holders(&self, device: &str) -> Holders {
        let claims = self.claims.iter().filter(|(_, claim)| claim.is_on(device));
        Holders(claims.map(|(id, claim)| (id.clone(), claim.memory)).collect())
    }

    /// What nodes may claim in all of a device that has `capacity` bytes.
    fn limit(&self, device: &str, capacity: u64) -> u64 {
        self.policy.rule(&Scope::Device(device.into())).memory.unwrap_or(u64::MAX).min(capacity)
    }

    /// What is left of that.
    pub fn room(&self, device: &str, capacity: u64) -> u64 {
        self.limit(device, capacity).saturating_sub(self.holders(device).total())
    }

    /// Checks that `claim` fits on all its devices, in place of any that the node has.
    pub(crate) fn admit(&self, id: &NodeId, claim: &Claim) -> Result<(), Oversubscribed> {
        claim.devices().try_for_each(|device| self.admit_on(device, id, claim))
    }

    fn admit_on(&self, device: &str, id: &NodeId, claim: &Claim) -> Result<(), Oversubscribed> {
        let mut holders = self.holders(device);
        let wanted = claim.memory.total();
        let held = holders
            .0
            .extract_if(.., |(holder, _)| holder == id)
            .map(|(_, own)| own.total())
            .sum::<u64>();
        let limit = self.limit(device, claim.capacity);
        if wanted <= held.max(limit.saturating_sub(holders.total())) {
            return Ok(());
        }
        let device = device.into();
        Err(Oversubscribed { device, wanted: ByteSize(wanted), limit: ByteSize(limit), holders })
    }
}
