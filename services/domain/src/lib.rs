//! The words that Tandem's other crates share: ids, requests, step plans, costs, events and hashes.
//!
//! Internal to Tandem. It knows no I/O, clock, runtime or device.

mod events;
mod forecast;
mod hash;
mod ids;
mod latency_model;
mod request;
mod step;

pub use events::{FinishReason, RequestStats, Sampled};
pub use forecast::{Forecast, Handling, Pace, Targets, USUAL_ANSWER, Work};
pub use hash::{BlockHash, Digest, Mark, NoiseKey, marked_tokens};
pub use ids::{BLOCK_TOKENS, BlockId, Blocks, ModelKind, NodeId, PerModel, Role, SeqId, TokenId};
pub use latency_model::{KNOTS, LatencyModel, TERMS};
pub use request::{Defaults, Limits, MAX_TOP_LOGPROBS, Penalties, Request, RequestError, Sampling};
pub use step::DEFAULT_DRAFT_SHARE;
pub use step::{
    Chunk, Constraint, DraftWork, Pass, Proposal, Sampler, Scoring, States, StepTimes, TargetWork,
};
