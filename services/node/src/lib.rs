//! A prefill or decode node: a thread that runs the scheduler and the engine, with gRPC and KV
//! transfers around it.
//!
//! Internal to Tandem. It knows tokens, and text only through grammars. It knows of other nodes only what a router tells it.

mod engine_core;
mod export;
mod grammar_compiler;
mod health;
mod import;
pub mod invariance_check;
mod kv_events;
mod listen;
mod memory;
mod metrics;
mod node;
mod service;
mod shared;
mod timelines;
mod wire;
mod worker;

pub use engine_core::{EngineCore, Settings};
pub use grammar_compiler::GrammarCompiler;
pub use health::Health;
pub use memory::{Available, MemoryError, MemoryNeeds};
pub use node::{Node, NodeError};
pub use tandem_scheduler::{DraftLength, Output};
