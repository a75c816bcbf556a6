//! Runs a scheduler's plans on an engine. It has no threads and no I/O.

use std::time::Duration;

use tandem_domain::{Blocks, Chunk, ModelKind, Request, SeqId};
use tandem_engine::{Draft, Engine, Shaper, Stack};
use tandem_kernels::{Backend, DeviceError};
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
pub struct Stepper<B: Backend> {
    /// Takes inputs and makes plans.
    pub scheduler: Scheduler,
    /// Holds the KV.
    pub engine: Engine<B>,
    poison_kv: bool,
}

impl<B: Backend> Stepper<B> {
    /// Allocates pools and buffers on the stack's device.
    pub fn new(stack: &Stack<B>, settings: Settings) -> Result<Self, DeviceError> {
        let Settings { blocks, max_step_tokens, draft_length, draft_share, poison_kv, .. } =
            settings;
        let engine = Engine::new(stack, max_step_tokens, blocks)?;
        let model = stack.draft.model().map(|model| {
            let (revision, context) = (model.revision, model.checkpoint.config.context);
            let reads_states = !stack.taps.is_empty();
            DraftModel { revision, blocks, context, is_stepwise: B::LEAD == 0, reads_states }
        });
        let drafter = Drafter { model, looks_up: !matches!(stack.draft, Draft::None) };
        let (revision, end_tokens) =
            (stack.target.revision, stack.target.checkpoint.end_tokens.clone());
        let config = Config {
            revision,
            blocks,
            max_step_tokens,
            drafter,
            draft_length,
            draft_share,
            end_tokens,
        };
        Ok(Self { scheduler: Scheduler::new(config), engine, poison_kv })
    }

    /// Takes a request with its shaper. See [`Scheduler::generate`].
    pub fn generate(
        &mut self,
        seq: SeqId,
        (request, shaper): (Request, Option<Shaper>),
        expects_kv: bool,
    ) {
        assert_eq!(shaper.is_some(), request.shapes_logits());
        shaper.into_iter().for_each(|shaper| self.engine.shape(seq, shaper));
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
        let Self { scheduler, engine, .. } = self;
        let mut report = |chunk: &Chunk, model, layer| {
            if !chunk.tokens.is_empty() {
                stored(chunk.seq, model, layer, chunk.start + chunk.tokens.len());
            }
        };
        plan.sequences().for_each(|seq| engine.follow(seq, scheduler.tokens(seq)));
        let had_model = scheduler.has_draft_model();
        while scheduler.next_round(&mut plan, &mut |seq, guesses| engine.viable(seq, guesses)) {
            let (work, start) = (scheduler.draft_work(&plan), engine.device_time());
            let proposals = engine.draft(&work, &mut |model, layer| {
                work.iter().for_each(|work| report(&work.chunk, model, layer));
            });
            if let Err(error) = &proposals {
                // A fault of the device is the target's too.
                engine.check()?;
                tracing::warn!("the draft model failed: {error}");
            }
            scheduler.end_round(&mut plan, proposals.ok(), engine.device_time() - start);
        }
        if had_model && !scheduler.has_draft_model() {
            tracing::warn!(
                "the draft model gives no usable guesses, and is switched off; serving on"
            );
            engine.drop_draft()?;
        }

        let (work, start) = (scheduler.target_work(&plan), engine.device_time());
        let samples = engine.verify(&work, &mut |model, layer| {
            work.iter().for_each(|work| report(&work.chunk, model, layer));
        })?;
        scheduler.commit(plan, samples, engine.device_time() - start);
        Ok(())
    }

    /// Goes on without the draft model, and frees its weights unless another node has them too.
    pub fn drop_draft(&mut self) -> Result<(), DeviceError> {
        self.scheduler.drop_draft_model();
        self.engine.drop_draft()
    }

    fn poison(&self) -> Result<(), DeviceError> {
        let pools = ModelKind::ALL.map(|model| (model, self.engine.kv(model)));
        for (model, pool) in pools.into_iter().chain([(ModelKind::Target, self.engine.states())]) {
            if let Some(kv) = pool {
                self.scheduler
                    .dead_slots(model)
                    .try_for_each(|(block, slot)| kv.poison(block, slot))?;
            }
        }
        Ok(())
    }
}
