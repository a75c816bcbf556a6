//! The host and disk tiers of a node, which hold no data and take the time that their speeds say.

/// The sizes of a node's tiers.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Tiers {
    /// As `--kv-host`.
    pub host_bytes: u64,
    /// As `--kv-disk-size`.
    pub disk_bytes: u64,
}

impl Tiers {
    /// A pool alone.
    pub const NONE: Self = Self { host_bytes: 0, disk_bytes: 0 };
}
