//! The model runner, which executes a scheduled step on a node's ranks, with its proposers and logits processors.
//!
//! Internal to Tandem. It keeps no sequences and makes no plans, and knows nothing of the network.

mod device_arbiter;
mod followers;
mod grammar_masks;
mod hidden_states;
mod loaded_models;
mod logits_processor;
mod model_runner;
mod proposer;
mod rank_group;
mod rank_pools;
mod rank_runner;
mod step_context;
mod target_groups;
mod target_pass;

pub use loaded_models::{Draft, LoadedModels};
pub use logits_processor::LogitsProcessor;
pub use model_runner::ModelRunner;
