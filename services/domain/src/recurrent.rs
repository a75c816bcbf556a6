//! How a step changes a sequence's recurrent state.
//!
//! That state is a snapshot at a block boundary, and the tokens since then as entries of a replay log.

use crate::{BLOCK_TOKENS, BlockId, Blocks};

/// The entries in one sequence's replay log. Those that the tokens since its snapshot leave are for draft tokens.
pub const LOG_ENTRIES: usize = 2 * BLOCK_TOKENS;

/// The sizes of a node's pools of recurrent state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrentPools {
    /// The snapshots of running sequences and of the prefix cache.
    pub snapshots: Blocks,
    /// The replay logs. Each running sequence takes one, whatever its length.
    pub logs: usize,
}

impl RecurrentPools {
    /// A running sequence holds those of its answer and of its prompt. The third is for the prefix cache.
    pub const SNAPSHOTS_FOR_EACH_LOG: usize = 3;

    /// Even the smallest pool runs so many sequences. Their snapshots cover the most that one prompt holds.
    pub const FEWEST_LOGS: usize = 4;

    /// With room for so many sequences.
    pub fn of(logs: usize) -> Self {
        Self { snapshots: Blocks(Self::SNAPSHOTS_FOR_EACH_LOG * logs), logs }
    }

    /// Those that go with so many `blocks` of KV.
    pub fn beside(blocks: Blocks, blocks_for_each_log: usize) -> Self {
        Self::of(Self::FEWEST_LOGS + blocks.0 / blocks_for_each_log)
    }
}

/// One step's work on a sequence's recurrent state. Its tokens are the `replayed` ones, and then the step's rows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StateUpdate {
    /// The snapshot that it starts from. Without one, all state is zero.
    pub initial: Option<BlockId>,
    /// The entries of the tokens between that snapshot and the first row, in order.
    pub replayed: Vec<usize>,
    /// Set if the state after so many of its tokens is stored. The block may be the initial one.
    pub stored: Option<(usize, BlockId)>,
    /// The entries for those of the sequence's own rows that no snapshot takes in.
    pub logged: Vec<usize>,
    /// The entries for draft tokens, node by node. There may be fewer nodes.
    pub for_drafts: Vec<usize>,
}
