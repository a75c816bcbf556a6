//! The table of nodes, the choice of nodes for a request, and how often it may lose one.
//!
//! Internal to Tandem. It knows no I/O, clock or runtime.

mod failover;
mod table;

pub use failover::{Attempts, Setback};
pub use table::{NodeInfo, Report, Route, RouteError, Serving, Table};
