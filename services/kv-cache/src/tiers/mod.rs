//! The tiers below the pools.

mod protocol;

pub use protocol::*;
