//! From a command's flags to running nodes: opens devices, sizes and claims their memory, loads models and
//! binds ports. It also has the logs, progress bars, signals and output files that all commands share.
//!
//! Internal to Tandem. It knows no particular command, and nothing of requests.

pub mod claim;
pub mod devices;
pub mod flags;
pub mod listen;
pub mod load;
pub mod logs;
pub mod models;
pub mod output;
pub mod progress;
pub mod signals;
pub mod tiers;
pub mod tuning;
pub mod width;
