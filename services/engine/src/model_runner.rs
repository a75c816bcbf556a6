//! The model runner: the draft's rounds and the target's verification pass of one step.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tandem_domain::{
    BlockId, Blocks, DraftWork, ModelKind, NoiseKey, PerModel, Proposal, Sampled, Sampler,
    Sampling, SeqId, TargetWork, TokenId,
};
use tandem_kernels::{Batch, DeviceError, Feed, KvStore, LogitsEdits, Ops, SlotList};
use tandem_model::{Link, Model, Transformer};

use crate::device_arbiter::DeviceLease;
use crate::states;
use crate::{LoadedModels, LogitsProcessor};

/// Called with each model and layer as soon as what is [handed over](ModelRunner::handed) for the step's
/// chunks can be read there.
pub type LayerHook<'a> = &'a mut dyn FnMut(ModelKind, usize);

/// One node's KV pools and buffers on a device.
pub struct ModelRunner<B: Ops> {
    /// This engine's own queue on the models' device.
    backend: B,
    lease: DeviceLease,
    models: PerModel<Option<Transformer<B>>>,
    /// What the target keeps, under the ids of its blocks.
    states: Option<Arc<B::Kv>>,
    sampled: B::SampledTokens,
    batch: Batch,
    /// For the sequences whose logits are changed.
    processors: HashMap<SeqId, LogitsProcessor>,
}

impl<B: Ops> ModelRunner<B> {
    /// Prepares for steps of up to `rows` rows, with a pool of `blocks` for each model.
    pub fn new(loaded: &LoadedModels<B>, rows: usize, blocks: Blocks) -> Result<Self, DeviceError> {
        let backend = loaded.backend.fork()?;
        let mut sampled = backend.sampled_tokens(rows)?;
        let vocab = loaded.target.checkpoint.vocab;
        let mut transformer = |model: &Model<B>, link| {
            let weights = Arc::clone(&model.weights);
            Transformer::linked(&backend, weights, vocab, link, rows, blocks, &mut sampled)
        };
        let target = transformer(&loaded.target, Link::Keeps(&loaded.aux_hidden_layers))?;
        let states = target.states().cloned();
        let link = states.clone().map_or(Link::None, Link::Reads);
        let draft = loaded.draft.model().map(|model| transformer(model, link)).transpose()?;
        Ok(Self {
            models: PerModel { target: Some(target), draft },
            states,
            lease: DeviceLease::new(Arc::clone(&loaded.arbiter), B::TURN),
            sampled,
            backend,
            batch: Batch::default(),
            processors: HashMap::new(),
        })
    }

    /// A model's KV pool, if there is such a model.
    pub fn kv(&self, model: ModelKind) -> Option<Arc<dyn KvStore>> {
        self.models[model].as_ref().map(|transformer| Arc::clone(transformer.kv()) as _)
    }

    /// The pool of the target's hidden states, if any are kept.
    pub fn states(&self) -> Option<Arc<dyn KvStore>> {
        self.states.clone().map(|states| states as _)
    }

    /// What a handoff moves for a model: its KV, or the states that it reads.
    pub fn handed(&self, model: ModelKind) -> Option<Arc<dyn KvStore>> {
        self.states().filter(|_| model == ModelKind::Draft).or_else(|| self.kv(model))
    }

    /// For each auxiliary layer, the states of a sequence's first `len` positions, which have
    /// `hidden_size` values each.
    pub fn read_states(
        &self,
        blocks: &[BlockId],
        len: usize,
        hidden_size: usize,
    ) -> Result<Vec<Vec<f32>>, DeviceError> {
        let read =
            |pool: &Arc<B::Kv>| states::read(&self.backend, &**pool, blocks, len, hidden_size);
        self.states.as_ref().map_or(Ok(Vec::new()), read)
    }

    /// The draft model's logits in its latest pass that drafted, a row for each draft token.
    pub fn draft_logits(&self) -> Result<Vec<f32>, DeviceError> {
        let download = |transformer: &Transformer<B>| self.backend.download(transformer.logits());
        self.models.draft.as_ref().map_or(Ok(Vec::new()), download)
    }

    /// How long this engine has had the device in all, by the device's own clock if it has one.
    pub fn device_time(&self) -> Duration {
        self.backend.device_time().unwrap_or_else(|| self.lease.used())
    }

    /// Fails if the device has had a fault.
    pub fn check(&self) -> Result<(), DeviceError> {
        self.backend.wait(0)
    }

    /// Leaves the device to other engines. Call it before waiting for anything.
    pub fn rest(&mut self) {
        self.lease.release();
    }

    /// Has `processor` change a sequence's logits, until [`Self::forget`].
    pub fn shape(&mut self, seq: SeqId, processor: LogitsProcessor) {
        self.processors.insert(seq, processor);
    }

    /// Tells the engine all of a sequence's tokens, before a step that it takes part in.
    pub fn follow(&mut self, seq: SeqId, tokens: &[TokenId]) {
        if let Some(processor) = self.processors.get_mut(&seq) {
            processor.follow(tokens);
        }
    }

    /// Drops what is kept for a sequence. If its grammar failed, returns why.
    pub fn forget(&mut self, seq: SeqId) -> Option<String> {
        self.processors.remove(&seq)?.failure().map(String::from)
    }

    /// How many leading draft tokens for a sequence its grammar allows.
    pub fn viable(&mut self, seq: SeqId, draft_tokens: &[TokenId]) -> usize {
        self.processors
            .get_mut(&seq)
            .map_or(draft_tokens.len(), |processor| processor.viable(draft_tokens))
    }

    /// Lets go of the draft model's weights and buffers.
    pub fn drop_draft(&mut self) -> Result<(), DeviceError> {
        let (Some(_), Some(target)) = (self.models.draft.take(), &mut self.models.target) else {
            return Ok(());
        };
        self.backend.drop_graphs()?;
        target.build_graphs(&self.backend, &mut self.sampled)
    }

    /// Runs a round of the draft model, and returns each sequence's proposals.
    ///
    /// Each pass is fed the tokens that the one before sampled. That needs no return to the host,
    /// unless a grammar has to see them. Penalties do without, at the cost of a few wrong draft tokens.
    pub fn draft(
        &mut self,
        work: &[DraftWork<'_>],
        stored: LayerHook<'_>,
    ) -> Result<Vec<Vec<Proposal>>, DeviceError> {
        let counts = work.iter().map(|work| work.propose);
        let guided = work
            .iter()
            .filter(|w| self.processors.get(&w.chunk.seq).is_some_and(LogitsProcessor::is_guided));
        let guided_passes = guided.map(|work| work.propose).fold(0, usize::max);
        let mut unreported = 0..0;
        let mut draft_tokens = vec![Vec::new(); work.len()];
        for pass in 0..counts.clone().fold(1, usize::max) {
            if (1..guided_passes).contains(&pass) {
                let known =
                    |sampled: Vec<Sampled>| sampled.iter().take(pass).map(|p| p.token).collect();
                draft_tokens = self.read_sampled(counts.clone())?.into_iter().map(known).collect();
            }
            self.batch_draft(work, pass, &draft_tokens);
            if pass == 0 && self.states.is_none() {
                unreported = self.forward(ModelKind::Draft, stored)?;
            } else {
                self.forward(ModelKind::Draft, &mut |_, _| {})?;
            }
        }
        let propose =
            |sample: Sampled| Proposal { token: sample.token, confidence: sample.logprob.exp() };
        let sampled = self.read_sampled(counts)?;
        unreported.for_each(|layer| stored(ModelKind::Draft, layer));
        Ok(sampled.into_iter().map(|sampled| sampled.into_iter().map(propose).collect()).collect())
    }

    /// Makes the batch of one pass of the draft, given those of the round's draft tokens that the
    /// host has seen.
    fn batch_draft(&mut self, work: &[DraftWork<'_>], pass: usize, seen: &[Vec<TokenId>]) {
        let Self { batch, processors, models, .. } = self;
        let vocab = models.draft.as_ref().expect("only a draft model has rounds").vocab();
        // A draft that reads states has no row for a sequence's first token.
        let lead = usize::from(self.states.is_some());
        let mut first_slot = 0;
        batch.clear();
        for (work, seen) in work.iter().zip(seen) {
            let DraftWork { chunk, draft_tokens, propose, sampler, .. } = work;
            let slot = first_slot + pass;
            first_slot += propose;
            if pass == 0 && !chunk.tokens.is_empty() {
                let feeds = chunk.tokens.iter().copied().map(Feed::Token);
                batch.push(chunk.start - lead, feeds, chunk.blocks);
            } else if pass < *propose {
                let position = chunk.start + chunk.tokens.len() + pass - 1;
                batch.push(position - lead, [Feed::Sampled(slot - 1)], chunk.blocks);
            }
            if lead > 0 {
                states::locate_for_draft(batch, work, pass);
            }
            if pass < *propose {
                let logits_edits =
                    processors.get_mut(&chunk.seq).map_or(LogitsEdits::NONE, |processor| {
                        let shared = processor.share(batch);
                        processor.shape(
                            batch,
                            shared,
                            &[*draft_tokens, seen].concat(),
                            draft_tokens.len() + pass,
                            vocab,
                        )
                    });
                let sampler = Sampler { top_logprobs: 0, ..*sampler };
                let draw = &mut batch.sample(sampler, slot..slot + 1)[0];
                draw.logits_edits = logits_edits;
                draw.position += lead;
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
        let mut sampled = self.read_sampled(work.iter().map(draws))?;
        unreported.for_each(|layer| stored(ModelKind::Target, layer));
        let aux_hidden_layers = self.states.as_ref().map_or(0, |states| states.shape().layers);
        (0..aux_hidden_layers).for_each(|aux_layer| stored(ModelKind::Draft, aux_layer));
        for (work, sampled) in work.iter().zip(&mut sampled) {
            if self
                .processors
                .get(&work.chunk.seq)
                .is_some_and(|processor| processor.failure().is_some())
            {
                sampled.iter_mut().for_each(|sample| sample.logprob = f32::NAN);
            }
        }
        Ok(sampled)
    }

    fn batch_target(&mut self, work: &TargetWork<'_>, slots: Range<usize>) {
        let Self { batch, processors, states, .. } = self;
        let draft_tokens = work.verify;
        let TargetWork { chunk, sampler, scoring, .. } = *work;
        batch.push(
            chunk.start,
            chunk.tokens.iter().chain(draft_tokens).copied().map(Feed::Token),
            chunk.blocks,
        );
        if states.is_some() {
            let positions = chunk.start..chunk.start + chunk.tokens.len() + draft_tokens.len();
            batch.add_slots(SlotList::Kept, states::state_slots(chunk.blocks, positions));
        }
        let mut logits_edit_lists = Vec::new();
        if let Some(processor) = processors.get_mut(&chunk.seq).filter(|_| sampler.is_some()) {
            let shared = processor.share(batch);
            let shape =
                |ahead| processor.shape(batch, shared, &draft_tokens[..ahead], ahead, usize::MAX);
            logits_edit_lists.extend((0..=draft_tokens.len()).map(shape));
        }
        let scorer = Sampler {
            sampling: Sampling::GREEDY,
            key: NoiseKey(0),
            top_logprobs: scoring.top_logprobs,
        };
        let draws = batch.sample(sampler.unwrap_or(scorer), slots);
        let (scored, sampled) = draws.split_at_mut(scoring.next.len());
        scored.iter_mut().zip(scoring.next).for_each(|(draw, token)| draw.given = Some(*token));
        sampled
            .iter_mut()
            .zip(logits_edit_lists)
            .for_each(|(draw, logits_edits)| draw.logits_edits = logits_edits);
    }

    /// Starts a pass, and returns the layers to report once the device has finished it.
    fn forward(
        &mut self,
        model: ModelKind,
        stored: LayerHook<'_>,
    ) -> Result<Range<usize>, DeviceError> {
        let Self { backend, lease, models, sampled, batch, .. } = self;
        let Some(transformer) = models[model].as_mut().filter(|_| !batch.feeds().is_empty()) else {
            return Ok(0..0);
        };
        lease.acquire();
        let reported = transformer.forward(backend, batch, sampled, |layer| {
            stored(model, layer);
            lease.acquire();
        })?;
        Ok(reported..transformer.kv().shape().layers)
    }

    /// Waits for the device, and divides the slots into runs of these lengths.
    fn read_sampled(
        &self,
        counts: impl Iterator<Item = usize> + Clone,
    ) -> Result<Vec<Vec<Sampled>>, DeviceError> {
        let mut sampled =
            self.backend.read_sampled(&self.sampled, counts.clone().sum())?.into_iter();
        Ok(counts.map(|count| sampled.by_ref().take(count).collect()).collect())
    }
}

fn draws(work: &TargetWork<'_>) -> usize {
    work.scoring.next.len() + work.sampler.map_or(0, |_| 1 + work.verify.len())
}
