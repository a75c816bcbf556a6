//! A node's two state machines. [`EngineCore`] runs the scheduler's steps on an [`Executor`]. [`NodeCore`]
//! admits requests, and takes each through its handoff until its blocks are freed.
//!
//! Internal to Tandem. It knows no I/O, thread, clock or device: `tandem-node` drives it with tokio, and
//! the simulators with a clock of their own.

mod engine_core;
mod executor;
mod export;
mod health;
mod import;
mod kv_events;
mod node_core;
mod offer;
mod protocol;
mod pull;
mod pull_estimator;

pub use engine_core::{Command, EngineCore, Overlap, StoredLayer};
pub use executor::{Executor, LayerHook};
pub use health::{Handover, Health, Unavailable};
pub use kv_events::{CacheChanges, Caller, KvEventPublisher, NodeUpdate};
pub use node_core::NodeCore;
pub use protocol::{Effect, ExportAction, ImportAction, Input, PullAsk, Refusal};
pub use pull_estimator::{PullEstimator, PullTotals};
