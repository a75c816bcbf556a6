//! One sequence's part in a step of the [gated delta rule](crate::RecurrentOps).

use std::ops::Range;

use tandem_domain::{BlockId, LOG_ENTRIES};

/// The most entries of the log that one [`Recurrence`] replays.
pub const MAX_REPLAYED: usize = LOG_ENTRIES;

/// How a step changes one sequence's recurrent state. Its tokens are the `replayed` ones, and then its rows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recurrence {
    /// Its rows, which are those of a [span](crate::Span), or none.
    pub rows: Range<usize>,
    /// The snapshot that it starts from. Without one, all state is zero.
    pub initial: Option<BlockId>,
    /// The log's entries of the tokens between that snapshot and the first row, in order.
    pub replayed: Vec<usize>,
    /// Set if the state after so many of its tokens is stored. None of those is a draft token. The block may be
    /// the initial one, and no other sequence of the step reads or writes it.
    pub stored: Option<(usize, BlockId)>,
    /// The entries that its last rows are written to: all rows that the stored snapshot leaves out, or all rows if
    /// none is stored. None is among the `replayed`.
    pub logged: Vec<usize>,
}
