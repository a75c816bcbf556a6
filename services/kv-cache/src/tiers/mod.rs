//! The tiers below the pools: which blocks each has, and the actions that keep its data in step with that.
//!
//! Tiers are write-through. A block is offered to each of them when it enters a prefix cache, and again whenever a
//! sequence releases it, which stores it if it is missing and otherwise makes it the most recently used.

mod index;
mod naming;
mod protocol;
mod set;

pub use protocol::*;
pub(crate) use set::Tiers;
