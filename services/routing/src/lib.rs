//! The table of nodes, what they have cached, the choice of nodes for a request, and how often it
//! may try again.
//!
//! Internal to Tandem. It knows no I/O, clock or runtime. Times are seconds.

mod choice;
mod entry;
mod failover;
mod fleet;
mod index;
mod table;
#[cfg(test)]
mod tests;
mod usual;

pub use choice::{Disaggregate, Job, Route, Steering};
pub use entry::{NodeInfo, Report};
pub use failover::{Attempts, Setback};
pub use fleet::Serving;
pub use table::{Place, RouteError, Table};
