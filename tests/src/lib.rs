//! What the whole-cluster tests and the benchmark share.
//!
//! Internal to Tandem.

pub mod client;
pub mod cluster;
pub mod fixtures;
pub mod process;
pub mod tiny;

/// The smallest real model that Tandem is tested on.
pub const REAL_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
