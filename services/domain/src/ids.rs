//! Ids and units.

use std::fmt;
use std::ops::{Add, Index, IndexMut, Sub};

use serde::{Deserialize, Serialize};

/// Tokens in one KV block.
pub const BLOCK_TOKENS: usize = 16;

/// An entry of the vocabulary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TokenId(pub u32);

/// A block of one cache group's pool on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId(pub u32);

impl BlockId {
    /// The block's place in its pool.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A sequence on one node. A node never uses the same id twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SeqId(pub u64);

/// Stands for an API key on nodes, which share their time and their caches fairly between keys. The key cannot be
/// worked out from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyId(pub u64);

/// One incarnation of a node: a node that restarts has a new id.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub String);

impl NodeId {
    /// From random bits.
    pub fn new(role: Role, bits: u64) -> Self {
        Self(format!("{role}-{:012x}", bits >> 16))
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A number of KV blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Blocks(pub usize);

impl Blocks {
    /// The blocks that `tokens` tokens touch.
    pub fn covering(tokens: usize) -> Self {
        Self(tokens.div_ceil(BLOCK_TOKENS))
    }

    /// The blocks that `tokens` tokens fill completely.
    pub fn filled_by(tokens: usize) -> Self {
        Self(tokens / BLOCK_TOKENS)
    }

    /// The tokens that these blocks can hold.
    pub fn tokens(self) -> usize {
        self.0 * BLOCK_TOKENS
    }
}

impl Add for Blocks {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl Sub for Blocks {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0)
    }
}

/// What a node does in the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Computes prompts and streams their KV away.
    Prefill,
    /// Drafts, verifies and samples.
    Decode,
    /// Can do both, and is sent the work of whichever the cluster needs.
    Auto,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Auto => "auto",
        })
    }
}

/// A cache group of one node: layers that keep the same kind of data for a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(pub usize);

impl GroupId {
    /// Every node has this group and every sequence needs it. Routers follow its prefix cache.
    pub const PRIMARY: Self = Self(0);
}

/// A value for each cache group, in the order of their ids.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PerGroup<T>(pub Vec<T>);

impl<T> PerGroup<T> {
    /// The groups that have a value.
    pub fn ids(&self) -> impl Iterator<Item = GroupId> + Clone + use<T> {
        (0..self.0.len()).map(GroupId)
    }

    /// Each group with its value.
    pub fn iter(&self) -> impl Iterator<Item = (GroupId, &T)> {
        self.ids().zip(&self.0)
    }

    /// The value of a group that may be absent.
    pub fn get(&self, group: GroupId) -> Option<&T> {
        self.0.get(group.0)
    }

    /// Makes another value for each group.
    pub fn map<U>(&self, mut make: impl FnMut(GroupId, &T) -> U) -> PerGroup<U> {
        self.iter().map(|(group, value)| make(group, value)).collect()
    }
}

impl<T> FromIterator<T> for PerGroup<T> {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

impl<T> Index<GroupId> for PerGroup<T> {
    type Output = T;
    fn index(&self, group: GroupId) -> &T {
        &self.0[group.0]
    }
}

impl<T> IndexMut<GroupId> for PerGroup<T> {
    fn index_mut(&mut self, group: GroupId) -> &mut T {
        &mut self.0[group.0]
    }
}
