//! The real scheduler and routing table, under a simulated clock, network and cost of steps.
//!
//! Internal to Tandem. It knows no I/O, clock, runtime or model, and the same input gives the same
//! output. Times are seconds from the start.

mod cluster;
mod device;
mod executor;
mod front;
mod node;
mod profile;
mod roofline;
mod shard;
#[cfg(test)]
mod tests;

use std::ops::ControlFlow;

pub use cluster::{simulate, simulate_with};
pub use device::{Device, Efficiency};
pub use front::{Control, Rule};
pub use profile::{Costs, Profile, Profiles, Ranks, Recurrent, Windows};
pub use roofline::Roofline;
pub use shard::{Buffers, Exchange, Exchanges, Matrices, Shard};
use tandem_domain::{RequestError, RequestStats};
pub use tandem_routing::{Disaggregate, RoutingPolicy};

/// A run of a prompt's tokens. Runs with one id begin with the same tokens, and others share none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Names the tokens.
    pub id: u64,
    /// How many there are.
    pub len: u32,
}

/// One request of a conversation. Its prompt is all the earlier turns and answers, then `input`.
#[derive(Clone, Debug)]
pub struct Turn {
    /// What is new in the prompt.
    pub input: Vec<Segment>,
    /// Tokens in the answer.
    pub output: u32,
}

/// Requests that follow each other.
#[derive(Clone, Debug)]
pub struct Session {
    /// When the first is due.
    pub at: f64,
    /// At least one.
    pub turns: Vec<Turn>,
}

/// What is asked of the cluster.
#[derive(Clone, Copy, Debug)]
pub struct Load<'a> {
    /// In the order of their times.
    pub sessions: &'a [Session],
    /// Divides those times.
    pub speed: f64,
    /// If set, the times do not count, and this many sessions run at once.
    pub concurrency: Option<usize>,
    /// From an answer to the next turn.
    pub think: f64,
}

/// A cluster of nodes that each have devices of their own.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Setup {
    /// With none, the decode nodes compute prompts.
    pub prefill_nodes: usize,
    /// At least one.
    pub decode_nodes: usize,
    /// With none, there is no draft.
    pub draft_tokens: usize,
    /// Whether the nodes choose the draft's length themselves, in place of `draft_tokens`.
    pub is_adaptive: bool,
    /// As the flag.
    pub draft_time_share: f64,
    /// As the flag.
    pub max_step_tokens: usize,
    /// The chance that a drafted token is accepted, if those before it were.
    pub acceptance: f64,
    /// What each rank can send or receive in a handoff.
    pub link_bytes_per_second: f64,
}

/// Is told what clients would see. Requests are numbered from 0 as they become due.
pub trait Observer {
    /// A turn of a session is due.
    fn due(&mut self, now: f64, session: usize, turn: usize, prompt_tokens: usize);
    /// More of its answer has come.
    fn tokens(&mut self, now: f64, request: usize, count: usize);
    /// It was turned away, and does not end otherwise.
    fn refused(&mut self, _now: f64, _request: usize) {}
    /// It has ended. A break ends the simulation.
    fn ended(
        &mut self,
        now: f64,
        request: usize,
        outcome: Result<RequestStats, RequestError>,
    ) -> ControlFlow<()>;
}

/// How the nodes spent their time.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Usage {
    /// The part of the run in which a prefill node was in a step.
    pub prefill_busy: f64,
    /// The part of the run in which a decode node was in a step.
    pub decode_busy: f64,
    /// The part of the run in which a prefill node's link was sending.
    pub link_busy: f64,
    /// The draft's part of the decode nodes' steps.
    pub draft_share: f64,
    /// Times that an answer lost its blocks.
    pub preemptions: u64,
}
