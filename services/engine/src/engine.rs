//! The two halves of a step.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tandem_domain::{
    BlockId, Blocks, DraftWork, ModelKind, NoiseKey, PerModel, Proposal, Sampled, Sampler,
    Sampling, SeqId, TargetWork, TokenId,
};
use tandem_kernels::{Backend, Batch, Cells, DeviceError, Feed, KvStore, Shaping};
use tandem_model::{Link, Model, Runner};

use crate::states;
use crate::turns::Seat;
use crate::{Shaper, Stack};

/// Called with each model and layer as soon as what is [handed over](Engine::handed) for the step's
/// chunks can be read there.
pub type LayerHook<'a> = &'a mut dyn FnMut(ModelKind, usize);

/// One node's KV pools and buffers on a device.
pub struct Engine<B: Backend> {
    /// This engine's own queue on the stack's device.
    backend: B,
    seat: Seat,
    runners: PerModel<Option<Runner<B>>>,
    /// What the target keeps, under the ids of its blocks.
    states: Option<Arc<B::Kv>>,
    picks: B::Picks,
    batch: Batch,
    /// For the sequences whose logits are changed.
    shapers: HashMap<SeqId, Shaper>,
}

impl<B: Backend> Engine<B> {
    /// Prepares for steps of up to `rows` rows, with a pool of `blocks` for each model.
    pub fn new(stack: &Stack<B>, rows: usize, blocks: Blocks) -> Result<Self, DeviceError> {
        let backend = stack.backend.fork()?;
        let (mut picks, vocab) = (backend.picks(rows)?, stack.target.checkpoint.vocab);
        let mut runner = |model: &Model<B>, link| {
            let weights = (Arc::clone(&model.weights), vocab);
            Runner::linked(&backend, weights, link, rows, blocks, &mut picks)
        };
        let target = runner(&stack.target, Link::Keeps(&stack.taps))?;
        let states = target.states().cloned();
        let link = states.clone().map_or(Link::None, Link::Reads);
        let draft = stack.draft.model().map(|model| runner(model, link)).transpose()?;
        Ok(Self {
            runners: PerModel { target: Some(target), draft },
            states,
            seat: Seat::new(Arc::clone(&stack.turns), B::TURN),
            picks,
            backend,
            batch: Batch::default(),
            shapers: HashMap::new(),
        })
    }

    /// A model's KV pool, if there is such a model.
    pub fn kv(&self, model: ModelKind) -> Option<Arc<dyn KvStore>> {
        self.runners[model].as_ref().map(|runner| Arc::clone(runner.kv()) as _)
    }

    /// The pool of the target's hidden states, if any are kept.
    pub fn states(&self) -> Option<Arc<dyn KvStore>> {
        self.states.clone().map(|states| states as _)
    }

    /// What a handoff moves for a model: its KV, or the states that it reads.
    pub fn handed(&self, model: ModelKind) -> Option<Arc<dyn KvStore>> {
        self.states().filter(|_| model == ModelKind::Draft).or_else(|| self.kv(model))
    }

    /// For each tap, the states of a sequence's first `len` positions, which have `width` values each.
    pub fn read_states(
        &self,
        (blocks, len): (&[BlockId], usize),
        width: usize,
    ) -> Result<Vec<Vec<f32>>, DeviceError> {
        let read = |pool: &Arc<B::Kv>| states::read(&self.backend, &**pool, (blocks, len), width);
        self.states.as_ref().map_or(Ok(Vec::new()), read)
    }

    /// The draft model's logits in its latest pass that guessed, a row for each guess.
    pub fn draft_logits(&self) -> Result<Vec<f32>, DeviceError> {
        let download = |runner: &Runner<B>| self.backend.download(runner.logits());
        self.runners.draft.as_ref().map_or(Ok(Vec::new()), download)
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

    /// Has `shaper` change a sequence's logits, until [`Self::forget`].
    pub fn shape(&mut self, seq: SeqId, shaper: Shaper) {
        self.shapers.insert(seq, shaper);
    }

    /// Tells the engine all of a sequence's tokens, before a step that it takes part in.
    pub fn follow(&mut self, seq: SeqId, tokens: &[TokenId]) {
        if let Some(shaper) = self.shapers.get_mut(&seq) {
            shaper.follow(tokens);
        }
    }

    /// Drops what is kept for a sequence. If its grammar failed, returns why.
    pub fn forget(&mut self, seq: SeqId) -> Option<String> {
        self.shapers.remove(&seq)?.failure().map(String::from)
    }

    /// How many leading guesses for a sequence its grammar allows.
    pub fn viable(&mut self, seq: SeqId, guesses: &[TokenId]) -> usize {
        self.shapers.get_mut(&seq).map_or(guesses.len(), |shaper| shaper.viable(guesses))
    }

    /// Lets go of the draft model's weights and buffers.
    pub fn drop_draft(&mut self) -> Result<(), DeviceError> {
        let (Some(_), Some(target)) = (self.runners.draft.take(), &mut self.runners.target) else {
            return Ok(());
        };
        self.backend.forget_rehearsed()?;
        target.rehearse(&self.backend, &mut self.picks)
    }

    /// Runs a round of the draft model, and returns each sequence's proposals.
    ///
    /// Each pass is fed the tokens that the one before sampled. That needs no return to the host,
    /// unless a grammar has to see them. Penalties do without, at the cost of a few wrong guesses.
    pub fn draft(
        &mut self,
        work: &[DraftWork<'_>],
        stored: LayerHook<'_>,
    ) -> Result<Vec<Vec<Proposal>>, DeviceError> {
        let counts = work.iter().map(|work| work.propose);
        let guided =
            work.iter().filter(|w| self.shapers.get(&w.chunk.seq).is_some_and(Shaper::is_guided));
        let guided_passes = guided.map(|work| work.propose).fold(0, usize::max);
        let (mut unreported, mut guesses) = (0..0, vec![Vec::new(); work.len()]);
        for pass in 0..counts.clone().fold(1, usize::max) {
            if (1..guided_passes).contains(&pass) {
                let known =
                    |picks: Vec<Sampled>| picks.iter().take(pass).map(|p| p.token).collect();
                guesses = self.read_picks(counts.clone())?.into_iter().map(known).collect();
            }
            self.batch_draft(work, pass, &guesses);
            if pass == 0 && self.states.is_none() {
                unreported = self.forward(ModelKind::Draft, stored)?;
            } else {
                self.forward(ModelKind::Draft, &mut |_, _| {})?;
            }
        }
        let propose =
            |pick: Sampled| Proposal { token: pick.token, confidence: pick.logprob.exp() };
        let picks = self.read_picks(counts)?;
        unreported.for_each(|layer| stored(ModelKind::Draft, layer));
        Ok(picks.into_iter().map(|picks| picks.into_iter().map(propose).collect()).collect())
    }

    /// Makes the batch of one pass of the draft, given those of the round's guesses that the host has seen.
    fn batch_draft(&mut self, work: &[DraftWork<'_>], pass: usize, seen: &[Vec<TokenId>]) {
        let Self { batch, shapers, runners, .. } = self;
        let vocab = runners.draft.as_ref().expect("only a draft model has rounds").vocab();
        // A draft that reads states has no row for a sequence's first token.
        let (lead, mut first_slot) = (usize::from(self.states.is_some()), 0);
        batch.clear();
        for (work, seen) in work.iter().zip(seen) {
            let DraftWork { chunk, guesses, propose, sampler, .. } = work;
            let slot = first_slot + pass;
            first_slot += propose;
            if pass == 0 && !chunk.tokens.is_empty() {
                let feeds = chunk.tokens.iter().copied().map(Feed::Token);
                batch.push(chunk.start - lead, feeds, chunk.blocks);
            } else if pass < *propose {
                let position = chunk.start + chunk.tokens.len() + pass - 1;
                batch.push(position - lead, [Feed::Pick(slot - 1)], chunk.blocks);
            }
            if lead > 0 {
                states::locate_for_draft(batch, work, pass);
            }
            if pass < *propose {
                let shaping = shapers.get_mut(&chunk.seq).map_or(Shaping::NONE, |shaper| {
                    let shared = shaper.share(batch);
                    shaper.shape(
                        batch,
                        shared,
                        (&[*guesses, seen].concat(), guesses.len() + pass),
                        vocab,
                    )
                });
                let sampler = Sampler { top_logprobs: 0, ..*sampler };
                let draw = &mut batch.draw(sampler, slot..slot + 1)[0];
                (draw.shaping, draw.position) = (shaping, draw.position + lead);
            }
        }
    }

    /// Runs the target. For each sequence it returns the prompt's tokens that were scored, and if
    /// there is a sampler, the token sampled after its chunk and after each drafted token.
    pub fn verify(
        &mut self,
        work: &[TargetWork<'_>],
        stored: LayerHook<'_>,
    ) -> Result<Vec<Vec<Sampled>>, DeviceError> {
        self.batch.clear();
        let mut slots = 0..0;
        for work in work.iter().filter(|work| !work.chunk.tokens.is_empty()) {
            slots = slots.end..slots.end + draws(work);
            self.batch_target(work, slots.clone());
        }
        let unreported = self.forward(ModelKind::Target, stored)?;
        let mut picks = self.read_picks(work.iter().map(draws))?;
        unreported.for_each(|layer| stored(ModelKind::Target, layer));
        let taps = self.states.as_ref().map_or(0, |states| states.shape().layers);
        (0..taps).for_each(|tap| stored(ModelKind::Draft, tap));
        for (work, picks) in work.iter().zip(&mut picks) {
            if self.shapers.get(&work.chunk.seq).is_some_and(|shaper| shaper.failure().is_some()) {
                picks.iter_mut().for_each(|pick| pick.logprob = f32::NAN);
            }
        }
        Ok(picks)
    }

    fn batch_target(&mut self, work: &TargetWork<'_>, slots: Range<usize>) {
        let (Self { batch, shapers, states, .. }, guesses) = (self, work.verify);
        let TargetWork { chunk, sampler, scoring, .. } = *work;
        batch.push(
            chunk.start,
            chunk.tokens.iter().chain(guesses).copied().map(Feed::Token),
            chunk.blocks,
        );
        if states.is_some() {
            let positions = chunk.start..chunk.start + chunk.tokens.len() + guesses.len();
            batch.add_cells(Cells::Kept, states::cells(chunk.blocks, positions));
        }
        let mut shapings = Vec::new();
        if let Some(shaper) = shapers.get_mut(&chunk.seq).filter(|_| sampler.is_some()) {
            let shared = shaper.share(batch);
            let shape = |ahead| shaper.shape(batch, shared, (&guesses[..ahead], ahead), usize::MAX);
            shapings.extend((0..=guesses.len()).map(shape));
        }
        let scorer = Sampler {
            sampling: Sampling::GREEDY,
            key: NoiseKey(0),
            top_logprobs: scoring.top_logprobs,
        };
        let draws = batch.draw(sampler.unwrap_or(scorer), slots);
        let (scored, sampled) = draws.split_at_mut(scoring.next.len());
        scored.iter_mut().zip(scoring.next).for_each(|(draw, token)| draw.given = Some(*token));
        sampled.iter_mut().zip(shapings).for_each(|(draw, shaping)| draw.shaping = shaping);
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

fn draws(work: &TargetWork<'_>) -> usize {
    work.scoring.next.len() + work.sampler.map_or(0, |_| 1 + work.verify.len())
}
