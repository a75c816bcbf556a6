//! Runs a planned step on a device: draft, verify, sample.
//!
//! Internal to Tandem. It keeps no tokens and makes no plans, and knows nothing of the network.

mod engine;
mod shaper;
mod stack;
mod states;
mod turns;

pub use engine::{Engine, LayerHook};
pub use shaper::Shaper;
pub use stack::{Draft, Stack};
