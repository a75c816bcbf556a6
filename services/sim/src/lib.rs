//! The real scheduler and routing table, under a simulated clock, network and cost of steps.
//!
//! Internal to Tandem. It knows no I/O, clock, runtime or model, and the same input gives the same
//! output. Times are seconds from the start.

mod cluster;
mod device;
mod executor;
mod front;
mod load;
mod node;
mod profile;
mod roles;
#[cfg(test)]
mod roles_tests;
mod roofline;
mod shard;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tier_tests;
mod tiers;

use std::ops::ControlFlow;

pub use cluster::{Usage, simulate, simulate_with};
pub use device::{Device, Efficiency};
pub use front::{Control, Rule};
pub use load::{Load, Segment, Session, Turn};
pub use profile::{Costs, Profile, Profiles, Ranks, Recurrent, Windows};
pub use roofline::Roofline;
pub use shard::{Buffers, Exchange, Exchanges, Matrices, Shard};
use tandem_domain::{RequestError, RequestStats};
pub use tandem_routing::{Disaggregate, RoutingPolicy};
pub use tiers::Tiers;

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
    /// What each node has below its pool.
    pub tiers: Tiers,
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
