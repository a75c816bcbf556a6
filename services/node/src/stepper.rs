//! Runs a scheduler's plans on an engine. It has no threads and no I/O.

use std::sync::Arc;

use tandem_domain::{Blocks, Chunk, ModelKind, Request, SeqId, StepTimes};
use tandem_engine::{Draft, Engine, Shaper, Stack};
use tandem_kernels::{Backend, DeviceError};
use tandem_scheduler::{Config, Drafter, Plan, Scheduler};

/// How a node works. None of it bears on any token.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Blocks in the target's pool, and in the draft's.
    pub blocks: Blocks,
    /// The most rows in one pass.
    pub max_step_tokens: usize,
    /// Tokens to draft for a sequence in a step.
    pub draft_tokens: usize,
    /// Before each step, fills every free or rejected KV slot with NaN, so that a read of one
    /// fails its request. It costs time in proportion to the pool, and is meant for tests.
    pub poison_kv: bool,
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
    pub fn new(stack: &Arc<Stack<B>>, settings: Settings) -> Result<Self, DeviceError> {
        let Settings { blocks, max_step_tokens, draft_tokens, poison_kv } = settings;
        let engine = Engine::new(Arc::clone(stack), max_step_tokens, blocks)?;
        let drafter = match &stack.draft {
            Draft::None => Drafter::None,
            Draft::Lookup => Drafter::Lookup,
            Draft::Model(model) => {
                let context = model.checkpoint.config.context;
                Drafter::Model { revision: model.revision, blocks, context }
            }
        };
        let (revision, end_tokens) =
            (stack.target.revision, stack.target.checkpoint.end_tokens.clone());
        let config =
            Config { revision, blocks, max_step_tokens, drafter, draft_tokens, end_tokens };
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
        plan: Plan,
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
        let work = scheduler.draft_work(&plan);
        work.iter()
            .for_each(|work| engine.follow(work.chunk.seq, scheduler.tokens(work.chunk.seq)));
        let start = engine.device_time();
        let proposals = engine.draft(&work, &mut |model, layer| {
            work.iter().for_each(|work| report(&work.chunk, model, layer));
        })?;
        let has_drafted = work.iter().any(|work| !work.chunk.tokens.is_empty());
        let middle = if has_drafted { engine.device_time() } else { start };

        let work = scheduler.target_work(&plan, &proposals);
        let samples = engine.verify(&work, &mut |model, layer| {
            work.iter().for_each(|work| report(&work.chunk, model, layer));
        })?;
        let times = StepTimes { draft: middle - start, target: engine.device_time() - middle };
        scheduler.commit(plan, &proposals, samples, times);
        Ok(())
    }

    fn poison(&self) -> Result<(), DeviceError> {
        for model in ModelKind::ALL {
            if let Some(kv) = self.engine.kv(model) {
                self.scheduler
                    .dead_slots(model)
                    .try_for_each(|(block, slot)| kv.poison(block, slot))?;
            }
        }
        Ok(())
    }
}
