//! Runs a planned step on a device: draft, verify, sample.
//!
//! Internal to Tandem. It keeps no tokens and makes no plans, and knows nothing of the network.

mod device_arbiter;
mod loaded_models;
mod logits_processor;
mod model_runner;
mod states;

pub use loaded_models::{Draft, LoadedModels};
pub use logits_processor::LogitsProcessor;
pub use model_runner::{LayerHook, ModelRunner};
