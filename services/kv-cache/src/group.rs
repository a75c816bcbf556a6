//! What a cache group keeps, and for how long.

use tandem_domain::{BLOCK_TOKENS, BlockId, Blocks, Digest, GroupId, RecurrentPools};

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
    /// It has no slots. A block is a snapshot of the recurrent state after all the tokens so far.
    RecurrentState,
}

/// When a sequence has blocks in a cache group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    /// For all its tokens, from a pool of this size. Without them it waits or is preempted.
    Required(Blocks),
    /// As `Required`, but only for its latest tokens. The pool has one more block, the [null block](null_block).
    Window(Blocks, SlidingWindow),
    /// As `Required`, but only a few snapshots and one replay log, whatever its length.
    Snapshots(RecurrentPools),
    /// While a pool of this size has room. Without them it runs on, and it preempts nobody for them.
    BestEffort(Blocks),
    /// Under the block ids of a required group, and for as long as it has those.
    Alongside(GroupId),
}

/// What a table has in place of a block that it does not hold, in a pool of this `size`. It stays zero.
pub fn null_block(size: Blocks) -> BlockId {
    BlockId(size.0 as u32)
}

/// How far back the layers of a group attend. Blocks are counted by their place in a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlidingWindow {
    /// The keys that a row sees, its own included.
    pub tokens: usize,
    /// The most rows that a sequence has in one step.
    pub step_tokens: usize,
}

impl SlidingWindow {
    /// The first block that the row at `position` reads.
    pub(crate) fn first_read(self, position: usize) -> usize {
        (position + 1).saturating_sub(self.tokens) / BLOCK_TOKENS
    }

    /// The first block that a sequence holds once it has `computed` so many tokens. That is enough for a
    /// later prompt to hit at its last whole block, or at the one before, where chat templates often fork.
    pub(crate) fn first_kept(self, computed: usize) -> usize {
        self.first_read(Blocks::filled_by(computed).tokens()).saturating_sub(1)
    }

    /// The first block that a prompt of `len` tokens needs from a cache to hit at `end`.
    pub(crate) fn first_needed(self, end: Blocks, len: usize) -> usize {
        self.first_read(end.tokens()).min(self.first_kept(len - 1))
    }

    /// The most blocks that are kept before the one that is being filled.
    pub fn span(self) -> Blocks {
        Blocks::covering(self.tokens - 1) + Blocks(1)
    }

    /// The blocks in which a sequence can compute a prompt of any length, a step at a time.
    pub(crate) fn working_blocks(self) -> Blocks {
        self.span() + Blocks::covering(BLOCK_TOKENS - 1 + self.step_tokens)
    }

    /// The most blocks that one sequence holds: a cached window, working blocks, and its prompt's last window.
    pub fn most_blocks(self) -> Blocks {
        self.span() + self.working_blocks() + self.span() + Blocks(1)
    }
}

impl CacheGroup {
    /// The KV that a sequence cannot run without.
    pub fn required_kv(revision: Digest, blocks: Blocks) -> Self {
        Self { layout: CacheLayout::Kv, retention: Retention::Required(blocks), revision }
    }

    /// The recurrent state that goes with the KV of this revision.
    pub fn snapshots(kv_revision: Digest, pools: RecurrentPools) -> Self {
        Self {
            layout: CacheLayout::RecurrentState,
            retention: Retention::Snapshots(pools),
            revision: Digest::of("snapshots", [kv_revision.0]),
        }
    }

    /// Whether a sequence cannot run without it.
    pub fn is_required(&self) -> bool {
        matches!(
            self.retention,
            Retention::Required(_) | Retention::Window(..) | Retention::Snapshots(_)
        )
    }

    /// Whether a handoff may move it. Shifted KV is computed again from the hidden states that move.
    pub fn is_transferable(&self) -> bool {
        self.layout != CacheLayout::ShiftedKv
    }

    /// The group whose pool numbers the blocks of this one, which has the id `own`.
    pub(crate) fn pool(&self, own: GroupId) -> GroupId {
        match self.retention {
            Retention::Alongside(owner) => owner,
            _ => own,
        }
    }

    /// How many later tokens a slot depends on.
    pub fn shift(&self) -> usize {
        usize::from(self.layout == CacheLayout::ShiftedKv)
    }
}
