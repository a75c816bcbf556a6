//! What goes into a node core and what comes out. Each input and effect is about one sequence.

use std::time::Duration;

use tandem_domain::{BlockId, GroupId, PerGroup, TokenId};
use tandem_kv_cache::Handoff;
use tandem_scheduler::{Busy, Output};

use crate::{Command, Unavailable};

/// Why a request is not admitted.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    /// The node takes no work.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    /// The node has no room.
    #[error(transparent)]
    Busy(#[from] Busy),
}

/// Something that happened to a sequence.
#[derive(Debug)]
pub enum Input {
    /// The engine core has an output for it.
    Engine(Output),
    /// The router's call has ended, for whatever reason. An export reads no block from now on.
    Closed,
    /// No more KV will come: the sender's connection or a pull's call has ended, or the router says so.
    HandoffEnded,
    /// The call of an [`Effect::Pull`] has failed, or has outlasted its patience.
    PullFailed,
    /// What the prefill node said in its [`ExportAction::Finish`].
    SenderCached(usize),
    /// The answer to [`ImportAction::Revoke`]. Nothing more is written.
    ImportRevoked {
        /// For each cache group, the leading tokens that are complete.
        tokens: PerGroup<usize>,
        /// The bytes that arrived.
        bytes: u64,
    },
    /// The answer to [`ExportAction::Connect`]: the decode node's [`Handoff::held`].
    Granted(PerGroup<Option<usize>>),
    /// An export's blocks have all been sent, in so much time on the link.
    Sent(Duration),
}

/// Something for the driver to do for a sequence, in the order given.
pub enum Effect<P> {
    /// Apply this to the engine core, between two steps.
    Engine(Command<P>),
    /// Pass an answer's tokens, scores or failure on to its router.
    Reply(Output),
    /// End the router's call with this cause. [`Input::Closed`] has to follow.
    Abort(Unavailable),
    /// Ask the peer that the router named for a prefix. [`Input::HandoffEnded`] or [`Input::PullFailed`] has to follow.
    Pull(PullAsk),
    /// On a node that receives KV.
    Import(ImportAction),
    /// On a node that sends KV.
    Export(ExportAction),
}

/// What a peer is asked for.
#[derive(Debug)]
pub struct PullAsk {
    /// The longest prefix of these that it has.
    pub prompt: Vec<TokenId>,
    /// A prefix of no more than so many tokens is of no use.
    pub cached: usize,
    /// After so long the call is to be given up.
    pub patience: Duration,
}

/// What to do with the connection of a node that sends KV.
#[derive(Debug)]
pub enum ImportAction {
    /// Let it write to these blocks.
    Grant(Handoff),
    /// Close it, before it has had a grant.
    Refuse,
    /// Stop its writes.
    Revoke,
}

/// What to do with the connection to a node that receives KV.
#[derive(Debug)]
pub enum ExportAction {
    /// Open it, and wait until that node has reserved blocks.
    Connect {
        /// The leading tokens that the handoff covers.
        tokens: usize,
    },
    /// Send one layer of some blocks.
    Send {
        /// The cache group.
        group: GroupId,
        /// The layer within that group.
        layer: usize,
        /// The place of the first block in the sequence's block table.
        first: usize,
        /// The blocks.
        blocks: Vec<BlockId>,
    },
    /// Say that all is sent, if it is open, and end the call that asked for the KV.
    Finish {
        /// The leading tokens that were not computed for this request.
        cached: usize,
    },
}
