//! What a cache group keeps, and for how long.

use tandem_domain::{Blocks, Digest, GroupId};

/// Layers that keep the same kind of data for each token of a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheGroup {
    /// What a slot holds.
    pub layout: CacheLayout,
    /// When a sequence has blocks for it.
    pub retention: Retention,
    /// Groups of one revision hold the same bits for the same tokens. It roots the block hashes, and
    /// both ends of a handoff must agree on it.
    pub revision: Digest,
}

/// What one slot of a cache group holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheLayout {
    /// The keys and values of its token.
    Kv,
    /// Keys and values that also depend on the next token, so a sequence's slots trail its tokens by one.
    ShiftedKv,
    /// The hidden states of its token.
    HiddenStates,
}

/// When a sequence has blocks in a cache group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    /// For all its tokens, from a pool of this size. Without them it waits or is preempted.
    Required(Blocks),
    /// While a pool of this size has room. Without them it runs on, and it preempts nobody for them.
    BestEffort(Blocks),
    /// Under the block ids of a required group, and for as long as it has those.
    Alongside(GroupId),
}

impl CacheGroup {
    /// The KV that a sequence cannot run without.
    pub fn required_kv(revision: Digest, blocks: Blocks) -> Self {
        Self { layout: CacheLayout::Kv, retention: Retention::Required(blocks), revision }
    }

    /// Whether a sequence cannot run without it.
    pub fn is_required(&self) -> bool {
        matches!(self.retention, Retention::Required(_))
    }

    /// Whether a handoff may move it. Shifted KV is computed again from the hidden states that move.
    pub fn is_transferable(&self) -> bool {
        self.layout != CacheLayout::ShiftedKv
    }

    /// How many later tokens a slot depends on.
    pub fn shift(&self) -> usize {
        usize::from(self.layout == CacheLayout::ShiftedKv)
    }
}
