//! The two halves of a step.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tandem_domain::{
    Blocks, DraftWork, ModelKind, PerModel, Proposal, Sampled, Sampler, TargetWork,
};
use tandem_kernels::{Backend, Batch, DeviceError, Feed, KvStore};
use tandem_model::Runner;

use crate::turns::Seat;
use crate::{Draft, Stack, lookup};

/// Called with each model and layer as soon as the KV of the step's chunks can be read there.
pub type LayerHook<'a> = &'a mut dyn FnMut(ModelKind, usize);

/// One node's KV pools and buffers on a device.
pub struct Engine<B: Backend> {
    /// This engine's own queue on the stack's device.
    backend: B,
    stack: Arc<Stack<B>>,
    seat: Seat,
    runners: PerModel<Option<Runner<B>>>,
    picks: B::Picks,
    batch: Batch,
}

impl<B: Backend> Engine<B> {
    /// Prepares for steps of up to `rows` rows, with a pool of `blocks` for each model.
    pub fn new(stack: Arc<Stack<B>>, rows: usize, blocks: Blocks) -> Result<Self, DeviceError> {
        let backend = stack.backend.fork()?;
        let (mut picks, vocab) = (backend.picks(rows)?, stack.target.checkpoint.vocab);
        let mut runner = |kind| {
            let weights = stack.model(kind).map(|model| (Arc::clone(&model.weights), vocab));
            weights
                .map(|weights| Runner::new(&backend, weights, rows, blocks, &mut picks))
                .transpose()
        };
        Ok(Self {
            runners: PerModel {
                target: runner(ModelKind::Target)?,
                draft: runner(ModelKind::Draft)?,
            },
            seat: Seat::new(Arc::clone(&stack.turns), B::TURN),
            picks,
            backend,
            batch: Batch::default(),
            stack,
        })
    }

    /// A model's KV pool, if there is such a model.
    pub fn kv(&self, model: ModelKind) -> Option<Arc<dyn KvStore>> {
        self.runners[model].as_ref().map(|runner| Arc::clone(runner.kv()) as _)
    }

    /// How long this engine has had the device in all, by the device's own clock if it has one.
    pub fn device_time(&self) -> Duration {
        self.backend.device_time().unwrap_or_else(|| self.seat.used())
    }

    /// Fails if the device has had a fault.
    pub fn check(&self) -> Result<(), DeviceError> {
        self.backend.wait(0)
    }

    /// Leaves the device to other engines. Call it before waiting for anything.
    pub fn rest(&mut self) {
        self.seat.leave();
    }

    /// Catches the draft up, and returns each sequence's proposals.
    pub fn draft(
        &mut self,
        work: &[DraftWork<'_>],
        stored: LayerHook<'_>,
    ) -> Result<Vec<Vec<Proposal>>, DeviceError> {
        match self.stack.draft {
            Draft::None => Ok(vec![Vec::new(); work.len()]),
            Draft::Lookup => {
                self.seat.take_turn();
                Ok(work.iter().map(|w| lookup::propose(w.chunk.tokens, w.propose)).collect())
            }
            Draft::Model(_) => self.draft_with_model(work, stored),
        }
    }

    /// Each pass is fed the tokens that the one before sampled, without a return to the host.
    fn draft_with_model(
        &mut self,
        work: &[DraftWork<'_>],
        stored: LayerHook<'_>,
    ) -> Result<Vec<Vec<Proposal>>, DeviceError> {
        let passes = work.iter().map(|work| work.propose).fold(1, usize::max);
        let mut unreported = 0..0;
        for pass in 0..passes {
            self.batch.clear();
            let mut first_slot = 0;
            for DraftWork { chunk, propose, sampler } in work {
                let slot = first_slot + pass;
                first_slot += propose;
                if pass == 0 && !chunk.tokens.is_empty() {
                    self.batch.push(
                        chunk.start,
                        chunk.tokens.iter().copied().map(Feed::Token),
                        chunk.blocks,
                    );
                } else if pass < *propose {
                    let position = chunk.start + chunk.tokens.len() + pass - 1;
                    self.batch.push(position, [Feed::Pick(slot - 1)], chunk.blocks);
                }
                if pass < *propose {
                    self.batch.draw(Sampler { top_logprobs: 0, ..*sampler }, slot..slot + 1);
                }
            }
            if pass == 0 {
                unreported = self.forward(ModelKind::Draft, stored)?;
            } else {
                self.forward(ModelKind::Draft, &mut |_, _| {})?;
            }
        }
        let propose =
            |pick: Sampled| Proposal { token: pick.token, confidence: pick.logprob.exp().max(0.0) };
        let picks = self.read_picks(work.iter().map(|work| work.propose))?;
        unreported.for_each(|layer| stored(ModelKind::Draft, layer));
        Ok(picks.into_iter().map(|picks| picks.into_iter().map(propose).collect()).collect())
    }

    /// Runs the target. For each sequence that has a sampler, returns the token sampled after its
    /// chunk and after each drafted token.
    pub fn verify(
        &mut self,
        work: &[TargetWork<'_>],
        stored: LayerHook<'_>,
    ) -> Result<Vec<Vec<Sampled>>, DeviceError> {
        let draws = |work: &TargetWork| work.sampler.map_or(0, |_| 1 + work.verify.len());
        self.batch.clear();
        let mut slots = 0..0;
        for work in work.iter().filter(|work| !work.chunk.tokens.is_empty()) {
            let drafted = work.verify.iter().map(|proposal| proposal.token);
            let feeds = work.chunk.tokens.iter().copied().chain(drafted).map(Feed::Token);
            self.batch.push(work.chunk.start, feeds, work.chunk.blocks);
            if let Some(sampler) = work.sampler {
                slots = slots.end..slots.end + draws(work);
                self.batch.draw(sampler, slots.clone());
            }
        }
        let unreported = self.forward(ModelKind::Target, stored)?;
        let picks = self.read_picks(work.iter().map(draws))?;
        unreported.for_each(|layer| stored(ModelKind::Target, layer));
        Ok(picks)
    }

    /// Starts a pass, and returns the layers to report once the device has finished it.
    fn forward(
        &mut self,
        model: ModelKind,
        stored: LayerHook<'_>,
    ) -> Result<Range<usize>, DeviceError> {
        let Self { backend, seat, runners, picks, batch, .. } = self;
        let Some(runner) = runners[model].as_mut().filter(|_| !batch.feeds().is_empty()) else {
            return Ok(0..0);
        };
        seat.take_turn();
        let reported = runner.forward(backend, batch, picks, |layer| {
            stored(model, layer);
            seat.take_turn();
        })?;
        Ok(reported..runner.kv().shape().layers)
    }

    /// Waits for the device, and divides the slots into runs of these lengths.
    fn read_picks(
        &self,
        counts: impl Iterator<Item = usize> + Clone,
    ) -> Result<Vec<Vec<Sampled>>, DeviceError> {
        let mut picks = self.backend.read_picks(&self.picks, counts.clone().sum())?.into_iter();
        Ok(counts.map(|count| picks.by_ref().take(count).collect()).collect())
    }
}
