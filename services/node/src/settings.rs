//! How a node works, and the engine core that follows from that.

use std::time::Duration;

use tandem_core::{EngineCore, Overlap};
use tandem_domain::Blocks;
use tandem_engine::{Draft, LoadedModels, ModelRunner};
use tandem_kernels::{DeviceError, Ops};
use tandem_scheduler::{Config, DraftLength, LoadPolicy};

/// The engine core of a real device.
pub type Engine<B> = EngineCore<ModelRunner<B>>;

/// How a node works. None of it bears on any token.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Blocks in the pool of each cache group. Layers that keep only a window give some of theirs to the others.
    pub blocks: Blocks,
    /// The most rows in one pass.
    pub max_step_tokens: usize,
    /// The most requests that wait for their first token before more are turned away.
    pub max_queue: usize,
    /// Tokens to draft for a sequence in a step.
    pub draft_length: DraftLength,
    /// See [`Config::draft_branches`].
    pub draft_branches: usize,
    /// See [`Config::draft_history`].
    pub draft_history: usize,
    /// The most that the draft takes of the busy time. In a cluster, the node's terms say.
    pub draft_share: f64,
    /// Whether the host plans a step while the device runs the step before.
    pub overlap: Overlap,
    /// When a prefix that a tier has is loaded.
    pub load_policy: LoadPolicy,
    /// How long the engine may have work and do none before the node gives that work up.
    pub stall_timeout: Option<Duration>,
    /// Before each step, fills every free or rejected KV slot with NaN, so that a read of one
    /// fails its request. It costs time in proportion to the pool, and is meant for tests.
    pub poison_kv: bool,
    /// See [`Config::keeps_finished`].
    pub keeps_finished: bool,
}

impl Settings {
    /// With a chain of a fixed length and no bound, so that no measured time bears on any plan.
    pub const fn untimed(blocks: Blocks, max_step_tokens: usize, draft_tokens: usize) -> Self {
        let draft_length = DraftLength::Fixed(draft_tokens);
        Self {
            blocks,
            max_step_tokens,
            draft_length,
            draft_branches: 1,
            draft_history: 0,
            draft_share: 1.0,
            max_queue: usize::MAX,
            overlap: Overlap::Auto,
            load_policy: LoadPolicy::Always,
            stall_timeout: None,
            poison_kv: false,
            keeps_finished: false,
        }
    }

    /// Allocates pools and buffers on the models' device.
    pub fn engine<B: Ops>(self, loaded: &LoadedModels<B>) -> Result<Engine<B>, DeviceError> {
        let runner = ModelRunner::new(loaded, self.max_step_tokens, self.blocks)?;
        let config = Config {
            groups: runner.groups().clone(),
            max_step_tokens: self.max_step_tokens,
            experts: loaded.target.checkpoint.spec.expert_load(),
            proposer: runner.proposer_spec(),
            uses_ngram: !matches!(loaded.draft, Draft::None),
            draft_length: self.draft_length,
            draft_branches: self.draft_branches,
            draft_history: self.draft_history,
            draft_share: self.draft_share,
            end_tokens: loaded.target.checkpoint.end_tokens.clone(),
            keeps_finished: self.keeps_finished,
        };
        let mut engine = EngineCore::new(config, runner);
        engine.poisons_kv = self.poison_kv;
        engine.overlap = self.overlap;
        engine.scheduler.set_load_policy(self.load_policy);
        Ok(engine)
    }
}
