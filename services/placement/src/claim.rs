//! What a node holds of its device.

use std::fmt;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use tandem_domain::NodeId;

use crate::{Scope, View};

/// Bytes. A model's are its weights and the buffers of its steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Memory {
    pub target: u64,
    pub target_kv: u64,
    pub draft: u64,
    pub draft_kv: u64,
}

impl Memory {
    /// All four together.
    pub fn total(self) -> u64 {
        [self.target_kv, self.draft, self.draft_kv]
            .into_iter()
            .fold(self.target, u64::saturating_add)
    }
}

/// One node's part of a device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    /// The same for all nodes on the device, and for no others.
    pub device: String,
    /// All the bytes that the device has.
    pub capacity: u64,
    /// What clients call the node's model.
    pub names: Vec<String>,
    /// What the node may use.
    pub memory: Memory,
    /// The most that its draft takes of its busy time.
    pub draft_time_share: f64,
}

/// The nodes on a device, with their bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holders(pub Vec<(NodeId, Memory)>);

impl Holders {
    pub fn total(&self) -> u64 {
        self.0.iter().map(|(_, memory)| memory.total()).fold(0, u64::saturating_add)
    }
}

impl fmt::Display for Holders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let holder = |(id, memory): &(NodeId, Memory)| {
            let sizes = [
                memory.total(),
                memory.target,
                memory.target_kv,
                memory.draft.saturating_add(memory.draft_kv),
            ];
            let [total, target, kv, draft] = sizes.map(ByteSize);
            format!("{id} holds {total} (target {target}, KV {kv}, draft {draft})")
        };
        match self.0.is_empty() {
            true => f.write_str("no other node holds any"),
            false => f.write_str(&Vec::from_iter(self.0.iter().map(holder)).join(", ")),
        }
    }
}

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
        let claims = self.claims.iter().filter(|(_, claim)| claim.device == device);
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

    /// Checks that `claim` fits in place of any that the node has.
    pub(crate) fn admit(&self, id: &NodeId, claim: &Claim) -> Result<(), Oversubscribed> {
        let mut holders = self.holders(&claim.device);
        let wanted = claim.memory.total();
        let held = holders
            .0
            .extract_if(.., |(holder, _)| holder == id)
            .map(|(_, own)| own.total())
            .sum::<u64>();
        let limit = self.limit(&claim.device, claim.capacity);
        if wanted <= held.max(limit.saturating_sub(holders.total())) {
            return Ok(());
        }
        let device = claim.device.clone();
        Err(Oversubscribed { device, wanted: ByteSize(wanted), limit: ByteSize(limit), holders })
    }
}
