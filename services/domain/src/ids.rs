//! Ids and units.

use std::fmt;
use std::ops::{Add, Index, IndexMut, Sub};

use serde::{Deserialize, Serialize};

/// Tokens in one KV block.
pub const BLOCK_TOKENS: usize = 16;

/// An entry of the vocabulary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TokenId(pub u32);

/// A block of one model's KV pool on one node.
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
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        })
    }
}

/// One of a node's two models.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ModelKind {
    /// The model whose tokens are served.
    Target,
    /// The small model that drafts them.
    Draft,
}

impl ModelKind {
    /// Both models.
    pub const ALL: [Self; 2] = [Self::Target, Self::Draft];
}

/// A value for the target and one for the draft.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerModel<T> {
    /// The target's value.
    pub target: T,
    /// The draft's value.
    pub draft: T,
}

impl<T> PerModel<T> {
    /// Makes each model's value.
    pub fn from_fn(mut make: impl FnMut(ModelKind) -> T) -> Self {
        Self { target: make(ModelKind::Target), draft: make(ModelKind::Draft) }
    }
}

impl<T> Index<ModelKind> for PerModel<T> {
    type Output = T;
    fn index(&self, model: ModelKind) -> &T {
        match model {
            ModelKind::Target => &self.target,
            ModelKind::Draft => &self.draft,
        }
    }
}

impl<T> IndexMut<ModelKind> for PerModel<T> {
    fn index_mut(&mut self, model: ModelKind) -> &mut T {
        match model {
            ModelKind::Target => &mut self.target,
            ModelKind::Draft => &mut self.draft,
        }
    }
}
