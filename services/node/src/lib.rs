//! A prefill or decode node: a thread that runs the scheduler and the engine, with gRPC and KV
//! transfers around it.
//!
//! Internal to Tandem. It knows tokens, and text only through grammars. It knows of other nodes only what a router tells it.

mod export;
mod guides;
mod health;
mod import;
mod listen;
mod memory;
mod metrics;
mod node;
pub mod promise;
mod reception;
mod service;
mod shared;
mod stepper;
mod timelines;
mod wire;
mod worker;

pub use guides::Guides;
pub use health::Health;
pub use memory::{Available, MemoryError, MemoryNeeds};
pub use node::{Node, NodeError};
pub use stepper::{Settings, Stepper};
pub use tandem_scheduler::{DraftLength, Output};
