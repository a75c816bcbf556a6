//! Finds and reads checkpoints: the Hub, safetensors, GGUF and quantized formats. Each family's config
//! becomes a [`ModelSpec`].
//!
//! Internal to Tandem. It knows no forward pass, and nothing of requests or scheduling.

mod checkpoint;
mod config;
mod contents;
mod defaults;
mod error;
mod expert_tensors;
mod families;
mod files;
mod gguf;
mod hub;
pub mod layout;
mod mtp;
mod mtp_tensors;
mod origin;
mod outline;
mod overrides;
mod pairing;
mod pickle;
mod progress;
mod published;
mod recurrent_state;
mod rope;
mod sharding;
mod source;
mod spec;
mod speculator;
mod tensors;
mod tiling;
pub mod tiny;
mod tokenizer_file;

pub use checkpoint::Checkpoint;
pub use error::{ModelError, alternatives};
pub use hub::WEIGHTS;
pub use mtp::MTP;
pub use origin::{COPIES_EMBEDDINGS, ORIGIN_KEY, Origin};
pub use outline::{Outline, Parameters};
pub use overrides::Overrides;
pub use progress::{Progress, quiet};
pub use recurrent_state::RecurrentBytes;
pub use rope::Rope;
pub use sharding::{Rank, Sharding};
pub use source::CONFIG;
pub use spec::{
    AttentionSpec, BlockSpec, DeltaSpec, DenseSpec, EagleSpec, ExpertsSpec, Ffn, LayerSpec, Mixer,
    SpeculatorKind, SpeculatorSpec,
};
pub use spec::{LatentSpec, ModelSpec, MtpSpec, Multipliers};
pub use tensors::{Converter, Loaded, Purpose, Quantize, Runs, Wanted};
