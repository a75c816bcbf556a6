//! The table of nodes, what they have cached, the choice of nodes for a request, and how often it
//! may try again.
//!
//! Internal to Tandem. It knows no I/O, clock or runtime. Times are seconds.

mod choice;
mod entry;
mod failover;
mod fleet;
mod fleet_latency;
mod index;
mod table;
#[cfg(test)]
mod tests;

pub use choice::{Disaggregate, Job, Route, RoutingPolicy};
pub use entry::{NodeInfo, Report};
pub use failover::{AttemptFailure, Attempts};
pub use fleet::Serving;
pub use table::{Place, RouteError, Table};
