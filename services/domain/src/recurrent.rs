//! How a step changes a sequence's recurrent state.
//!
//! That state is a snapshot at a block boundary, and the tokens since then as entries of a replay log.

use crate::{BLOCK_TOKENS, BlockId};

/// The entries in one sequence's replay log. Those that the tokens since its snapshot leave are for draft tokens.
pub const LOG_ENTRIES: usize = 2 * BLOCK_TOKENS;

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
