//! Sizes a cluster: workloads, a client that measures any server, reports, and a planner that
//! simulates.
//!
//! Internal to Tandem. It knows a server only through its API. Times are in seconds.

pub mod client;
pub mod figures;
pub mod plan;
pub mod record;
pub mod report;
mod reuse;
pub mod run;
pub mod stored;
pub mod sweep;
pub mod units;
pub mod workload;

/// Why a test or a plan cannot begin. Each message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

/// A result with that error.
pub type Result<T> = std::result::Result<T, Error>;
