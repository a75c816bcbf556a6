//! Where a node keeps cached blocks.

use std::fmt;
use std::ops::{Index, IndexMut};

use crate::PrefixHash;

/// By default a host tier holds at most so many times its node's pools.
pub const DEFAULT_HOST_POOLS: u64 = 4;

/// A store of KV blocks below a node's pool. Faster ones sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tier {
    /// The host's memory.
    Host,
    /// Files, which outlast the node.
    Disk,
}

impl Tier {
    /// The fastest first.
    pub const ALL: [Self; 2] = [Self::Host, Self::Disk];
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Host => "host",
            Self::Disk => "disk",
        })
    }
}

/// A value for each tier, in the order of [`Tier::ALL`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerTier<T>(pub [T; 2]);

impl<T> Index<Tier> for PerTier<T> {
    type Output = T;
    fn index(&self, tier: Tier) -> &T {
        &self.0[tier as usize]
    }
}

impl<T> IndexMut<Tier> for PerTier<T> {
    fn index_mut(&mut self, tier: Tier) -> &mut T {
        &mut self.0[tier as usize]
    }
}

/// A place where a node has a copy of a block. Faster ones sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Location {
    /// The pool that steps use.
    Pool,
    /// A tier, from which the block has to be loaded first.
    Tier(Tier),
}

impl Location {
    /// The fastest first.
    pub const ALL: [Self; 3] = [Self::Pool, Self::Tier(Tier::Host), Self::Tier(Tier::Disk)];

    /// Its place in [`Self::ALL`].
    pub fn index(self) -> usize {
        match self {
            Self::Pool => 0,
            Self::Tier(tier) => 1 + tier as usize,
        }
    }
}

/// A block that routers follow has entered a location or left it. It may be in several at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvEvent {
    /// The block.
    pub prefix_hash: PrefixHash,
    /// Where the change is.
    pub location: Location,
    /// Whether the block is there now.
    pub is_cached: bool,
}
