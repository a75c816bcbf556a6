//! The table of nodes, and the choice of nodes for a request.
//!
//! Internal to Tandem. It knows no I/O, clock or runtime.

mod table;

pub use table::{NodeInfo, Report, Route, RouteError, Serving, Table};
