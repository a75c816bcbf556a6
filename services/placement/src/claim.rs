//! What a node holds of its device.

use std::fmt;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use tandem_domain::NodeId;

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

/// One node's part of a device, or the same part of each of its ranks' devices.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    /// The same for all nodes on the device, and for no others.
    pub device: String,
    /// The devices of the ranks after the first, if they have their own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_devices: Vec<String>,
    /// All the bytes that the smallest of the devices has.
    pub capacity: u64,
    /// What clients call the node's model.
    pub names: Vec<String>,
    /// What the node may use of each device.
    pub memory: Memory,
    /// The most that its draft takes of its busy time.
    pub draft_time_share: f64,
}

impl Claim {
    /// All its devices.
    pub fn devices(&self) -> impl Iterator<Item = &String> {
        [&self.device].into_iter().chain(&self.other_devices)
    }

    pub(crate) fn is_on(&self, device: &str) -> bool {
        self.devices().any(|own| own == device)
    }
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
