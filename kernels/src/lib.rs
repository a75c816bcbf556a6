//! The arithmetic of a forward pass: the [`Device`], [`Ops`] and [`Collective`] traits, which each backend implements,
//! a plain [`Reference`], the tuned [`cpu`] and [`cuda`] backends, and the [`conformance`] suite that holds them to the reference.
//!
//! Internal to Tandem. It knows nothing of checkpoints, requests or scheduling.
//!
//! Every backend is row-invariant: a row's result does not depend on the other rows of its step,
//! on the thread count, on the ranks or on the instruction set. [`Reference`] states the order of every sum on
//! a CPU. A GPU has an order of its own, and agrees within a tolerance.

#![allow(unsafe_code, reason = "vector instructions, shared buffers and the CUDA driver")]

pub mod allocator;
mod batch;
mod collective;
mod communicator;
pub mod conformance;
pub mod cpu;
pub mod cuda;
mod delta_heads;
mod device;
mod error;
pub mod exit;
mod experts;
mod heads;
mod host;
mod host_collective;
mod kv;
mod latent;
mod latent_heads;
mod logits_edits;
mod mailboxes;
pub mod math;
mod model_shapes;
pub mod noise;
mod ops;
mod partition;
pub mod quant;
mod queue;
mod recurrence;
mod recurrence_plan;
mod recurrent;
mod reference;
mod states;
mod threads;
mod weight;

pub use batch::{Batch, Feed, Path, SampleRequest, Span};
pub use collective::{Collective, CommunicatorOf, Shard, ShardShape};
pub use collective::{FEW_SUMMED_ROWS, LEAF_UNIT, LEAVES, leaf_unit_of};
pub use communicator::{Communicator, MAX_RANKS, Traffic, Transport, spin_until};
pub use delta_heads::{DeltaHeads, MAX_CONV_SIZE, MAX_DELTA_DIM};
pub use device::Device;
pub use error::DeviceError;
pub use experts::{Activation, Epilogue, ExpertGroups, Router, RowSet, Scoring};
pub use experts::{MAX_ACTIVE_EXPERTS, MAX_EXPERTS};
pub use heads::{Heads, Softmax};
pub use host_collective::HostDevice;
pub use kv::{GpuIdentity, KvDtype, KvShape, KvShard, KvStore, Pages, Region};
pub use latent::{LatentCache, LatentOps};
pub use latent_heads::LatentHeads;
pub use logits_edits::{Edit, LogitsEdits, Words};
pub use model_shapes::{ExpertsShape, LatentShape, Shapes, Weight};
pub use ops::Ops;
pub use partition::Partition;
pub use queue::{KernelVariant, LaunchLog, Queue, TiledOperation};
pub use recurrence::{MAX_REPLAYED, Recurrence};
pub use recurrent::{RecurrentOps, RecurrentState};
pub use reference::Reference;
pub use states::{Slot, SlotList, UNLIKELY};
pub use threads::side_by_side;
pub use weight::{Dtype, Format, HostMatrix, Portion};

const _: () = assert!(cfg!(target_endian = "little"), "weights and KV pages are little-endian");

/// Part of every revision. Raise it with any change that alters a bit of any result.
pub const ARITHMETIC_VERSION: u32 = 2;

/// On a CPU, attention splits a row's keys at multiples of this position.
pub const ATTENTION_SPLIT: usize = 128;

/// The widest attention head that backends take.
pub const MAX_HEAD_DIM: usize = 256;
