//! A model's weights on a device, and one forward pass that is generic over the backend.
//!
//! Internal to Tandem. It knows nothing of file formats, requests, scheduling or which device it runs on.

mod attention;
mod block_draft;
mod decoder;
mod delta;
mod digest;
mod eagle;
mod ffn;
mod kv_pools;
mod latent;
mod layers;
mod model;
mod parallel;
mod pass;
mod random;
mod speculator;
mod timing;
mod transformer;
mod weights;

pub use kv_pools::{KvBlocks, KvLayer, PoolKind};
pub use model::Model;
pub use timing::add_usual_recurrence;
pub use transformer::{Capacity, Link, Submission, Transformer};
pub use weights::Weights;
