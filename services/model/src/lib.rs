//! Checkpoints, and one forward pass that is generic over the backend.
//!
//! Internal to Tandem. It knows nothing of requests, scheduling or which device it runs on.

mod checkpoint;
mod config;
mod defaults;
mod eagle;
mod error;
mod files;
mod forward;
mod gguf;
mod hub;
mod layout;
mod model;
mod pairing;
mod pickle;
mod published;
mod rope;
mod source;
mod tensors;
pub mod tiny;
mod weights;

pub use checkpoint::{Checkpoint, Overrides};
pub use config::{Config, Sliding, Switches};
pub use eagle::Eagle;
pub use error::ModelError;
pub use forward::{Link, Transformer};
pub use hub::WEIGHTS;
pub use model::Model;
pub use pairing::{COPIES_EMBEDDINGS, ORIGIN_KEY, Origin};
pub use rope::Rope;
pub use source::CONFIG;
pub use tensors::Quantize;
pub use weights::Weights;

/// Told how far a long job has come: its name, the bytes done, and the bytes in all.
pub type Progress = std::sync::Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

/// Reports no progress.
pub fn quiet() -> Progress {
    std::sync::Arc::new(|_, _, _| {})
}
