//! The engine core: runs a scheduler's plans on a model runner. It has no threads and no I/O.

use std::time::Duration;

use tandem_domain::{Blocks, Chunk, ModelKind, Request, SeqId};
use tandem_engine::{Draft, LoadedModels, LogitsProcessor, ModelRunner};
use tandem_kernels::{DeviceError, Ops};
use tandem_scheduler::{Config, DraftLength, DraftModel, Drafter, Plan, Scheduler};

/// How a node works. None of it bears on any token.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Blocks in the target's pool, and in the draft's.
    pub blocks: Blocks,
    /// The most rows in one pass.
    pub max_step_tokens: usize,
    /// The most requests that wait for their first token before more are turned away.
    pub max_queue: usize,
    /// Tokens to draft for a sequence in a step.
    pub draft_length: DraftLength,
    /// The most that the draft takes of the busy time. In a cluster, the node's terms say.
    pub draft_share: f64,
    /// How long the engine may have work and do none before the node gives that work up.
    pub stall_timeout: Option<Duration>,
    /// Before each step, fills every free or rejected KV slot with NaN, so that a read of one
    /// fails its request. It costs time in proportion to the pool, and is meant for tests.
    pub poison_kv: bool,
}

impl Settings {
    /// With a draft of a fixed length and no bound, so that no measured time bears on any plan.
    pub const fn untimed(blocks: Blocks, max_step_tokens: usize, draft_tokens: usize) -> Self {
        let draft_length = DraftLength::Fixed(draft_tokens);
        Self {
            blocks,
            max_step_tokens,
            draft_length,
            draft_share: 1.0,
            max_queue: usize::MAX,
            stall_timeout: None,
            poison_kv: false,
        }
    }
}

/// A scheduler and the engine that it plans for.
pub struct EngineCore<B: Ops> {
    /// Takes inputs and makes plans.
    pub scheduler: Scheduler,
    /// Holds the KV.
    pub runner: ModelRunner<B>,
    poison_kv: bool,
}

impl<B: Ops> EngineCore<B> {
    /// Allocates pools and buffers on the models' device.
    pub fn new(loaded: &LoadedModels<B>, settings: Settings) -> Result<Self, DeviceError> {
        let Settings { blocks, max_step_tokens, draft_length, draft_share, poison_kv, .. } =
            settings;
        let runner = ModelRunner::new(loaded, max_step_tokens, blocks)?;
        let model = loaded.draft.model().map(|model| {
            let revision = model.revision;
            let context = model.checkpoint.spec.context;
            let reads_states = !loaded.aux_hidden_layers.is_empty();
            DraftModel { revision, blocks, context, is_stepwise: B::LEAD == 0, reads_states }
        });
        let drafter = Drafter { model, uses_ngram: !matches!(loaded.draft, Draft::None) };
        let revision = loaded.target.revision;
        let end_tokens = loaded.target.checkpoint.end_tokens.clone();
        let config = Config {
            revision,
            blocks,
            max_step_tokens,
            drafter,
            draft_length,
            draft_share,
            end_tokens,
        };
        Ok(Self { scheduler: Scheduler::new(config), runner, poison_kv })
    }

    /// Takes a request with its logits processor. See [`Scheduler::generate`].
    pub fn generate(
        &mut self,
        seq: SeqId,
        request: Request,
        processor: Option<LogitsProcessor>,
        expects_kv: bool,
    ) {
        assert_eq!(processor.is_some(), request.shapes_logits());
        processor.into_iter().for_each(|processor| self.runner.shape(seq, processor));
        self.scheduler.generate(seq, request, expects_kv);
    }

    /// Runs and commits a plan. As each layer's KV is stored, `stored` is called for each sequence
    /// with the model, the layer and the number of leading tokens that the layer now holds.
    pub fn run(
        &mut self,
        mut plan: Plan,
        mut stored: impl FnMut(SeqId, ModelKind, usize, usize),
    ) -> Result<(), DeviceError> {
        if self.poison_kv {
            self.poison()?;
        }
        let Self { scheduler, runner, .. } = self;
        let mut report = |chunk: &Chunk, model, layer| {
            if !chunk.tokens.is_empty() {
                stored(chunk.seq, model, layer, chunk.start + chunk.tokens.len());
            }
        };
        plan.sequences().for_each(|seq| runner.follow(seq, scheduler.tokens(seq)));
        let had_model = scheduler.has_draft_model();
        while scheduler
            .next_round(&mut plan, &mut |seq, draft_tokens| runner.viable(seq, draft_tokens))
        {
            let work = scheduler.draft_work(&plan);
            let start = runner.device_time();
            let proposals = runner.draft(&work, &mut |model, layer| {
                work.iter().for_each(|work| report(&work.chunk, model, layer));
            });
            if let Err(error) = &proposals {
                // A fault of the device is the target's too.
                runner.check()?;
                tracing::warn!("the draft model failed: {error}");
            }
            scheduler.end_round(&mut plan, proposals.ok(), runner.device_time() - start);
        }
        if had_model && !scheduler.has_draft_model() {
            tracing::warn!(
                "the draft model gives no usable draft tokens, and is switched off; serving on"
            );
            runner.drop_draft()?;
        }

        let work = scheduler.target_work(&plan);
        let start = runner.device_time();
        let samples = runner.verify(&work, &mut |model, layer| {
            work.iter().for_each(|work| report(&work.chunk, model, layer));
        })?;
        scheduler.commit(plan, samples, runner.device_time() - start);
        Ok(())
    }

    /// Goes on without the draft model, and frees its weights unless another node has them too.
    pub fn drop_draft(&mut self) -> Result<(), DeviceError> {
        self.scheduler.drop_draft_model();
        self.runner.drop_draft()
    }

    fn poison(&self) -> Result<(), DeviceError> {
        let pools = ModelKind::ALL.map(|model| (model, self.runner.kv(model)));
        for (model, pool) in pools.into_iter().chain([(ModelKind::Target, self.runner.states())]) {
            if let Some(kv) = pool {
                self.scheduler
                    .dead_slots(model)
                    .try_for_each(|(block, slot)| kv.poison(block, slot))?;
            }
        }
        Ok(())
    }
}
