//! Hidden states in a pool, which a draft that reads them gets from its target.
//!
//! A pool of states is a KV pool in bfloat16, so that it is moved, checked and poisoned as one. A
//! slot's keys and values together hold one row, in an order that is the backend's own.

use tandem_domain::{BLOCK_TOKENS, BlockId, Blocks};

use crate::{Heads, KvShape};

/// The size of a head in such a pool.
pub(crate) const STATE_DIM: usize = 64;

/// What [`expand_vocab`](crate::Ops::expand_vocab) gives the ids that have no logit. It is finite, so that
/// a mask which leaves only such ids still leaves a token.
pub const UNLIKELY: f32 = -1e9;

impl KvShape {
    /// The values of a row that one head of such a pool holds.
    pub const STATE_HEAD_VALUES: usize = 2 * STATE_DIM;

    /// For `layers` rows of `width` values in each slot.
    pub fn of_states(layers: usize, width: usize, blocks: Blocks) -> Self {
        let heads = width.div_ceil(Self::STATE_HEAD_VALUES);
        Self { layers, heads: Heads { query: heads, kv: heads, dim: STATE_DIM }, blocks }
    }

    /// Bytes in a page of such a pool, on any backend.
    pub fn state_page_bytes(width: usize) -> usize {
        BLOCK_TOKENS * width.next_multiple_of(Self::STATE_HEAD_VALUES) * size_of::<u16>()
    }
}

/// One token's place in a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub(crate) u32);

impl Slot {
    /// That of `position`, which lies in `block`.
    pub fn new(block: BlockId, position: usize) -> Self {
        Self(block.0 * BLOCK_TOKENS as u32 + (position % BLOCK_TOKENS) as u32)
    }

    /// The `index`th of a pool.
    pub fn nth(index: usize) -> Self {
        Self(index as u32)
    }

    pub(crate) fn place(self) -> (BlockId, usize) {
        (BlockId(self.0 / BLOCK_TOKENS as u32), self.0 as usize % BLOCK_TOKENS)
    }
}

/// The lists of slots that a batch has. Each goes row by row, and may end early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotList {
    /// Where rows are kept.
    Kept,
    /// Where the target's states are recalled from.
    Target,
    /// Where a draft's own are.
    Own,
    /// What [`move_slots`](crate::Ops::move_slots) reads. It needs no rows, and has no gaps.
    MovedFrom,
    /// What it writes, likewise.
    MovedTo,
}

impl SlotList {
    pub(crate) const ALL: [Self; 5] =
        [Self::Kept, Self::Target, Self::Own, Self::MovedFrom, Self::MovedTo];
}
