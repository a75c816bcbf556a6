//! One rank's queue, pools and buffers.

use std::sync::Arc;
use std::time::Duration;

use tandem_domain::{Blocks, Sampled};
use tandem_kernels::{Batch, CommunicatorOf, DeviceError, KvStore, Ops};
use tandem_kv_cache::{Retention, null_block};
use tandem_model::{Capacity, KvBlocks, Link, Model, PoolKind, Submission, Transformer};

use crate::LoadedModels;

/// What a rank starts with one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PassPart {
    /// The target's decoder layers. Its sampling [follows](RankRunner::start_sampling).
    TargetLayers(Submission),
    /// A whole pass of the draft.
    Draft,
}

/// The draft on one rank. It has a queue and slots of its own, so it can run beside a pass of the target.
pub struct DraftRunner<B: Ops> {
    /// Absent in a group of ranks, whose collectives all have to be on one queue.
    own_queue: Option<B>,
    sampled: B::SampledTokens,
    pub model: Transformer<B>,
}

pub struct RankRunner<B: Ops> {
    /// This runner's own queue on the rank's device.
    pub backend: B,
    sampled: B::SampledTokens,
    pub target: Transformer<B>,
    pub draft: Option<DraftRunner<B>>,
    /// Absent in a group of one rank.
    pub communicator: Option<CommunicatorOf<B>>,
    /// The device time of a draft's queue that has been dropped.
    dropped_time: Duration,
}

impl<B: Ops> RankRunner<B> {
    /// All ranks of a group do this at once. The draft's pool has `draft_blocks`.
    pub fn new(
        loaded: &LoadedModels<B>,
        backend: B,
        communicator: Option<CommunicatorOf<B>>,
        capacity: Capacity,
        draft_blocks: Blocks,
    ) -> Result<Self, DeviceError> {
        let rank = communicator.as_ref().map_or(0, |communicator| communicator.rank());
        let vocab = loaded.target.checkpoint.vocab;
        let mut sampled = backend.sampled_tokens(capacity.rows)?;
        let transformer =
            |queue: &B, model: &Model<B>, link, capacity, sampled: &mut B::SampledTokens| {
                let weights = Arc::clone(&model.weights[rank]);
                Transformer::of_rank(
                    queue,
                    communicator.as_ref(),
                    weights,
                    vocab,
                    link,
                    capacity,
                    sampled,
                )
            };
        let link = Link::Keeps(&loaded.aux_hidden_layers);
        let target = transformer(&backend, &loaded.target, link, capacity, &mut sampled)?;
        if let Some(pool) = target.window_kv() {
            pool.clear(null_block(pool.shape().blocks - Blocks(1)))?;
        }
        let draft = loaded.draft.model().map(|model| {
            let link = match target.states().filter(|_| model.checkpoint.spec.speculator.is_some())
            {
                Some(states) => Link::Reads(Arc::clone(states)),
                None => Link::None,
            };
            let capacity = Capacity { blocks: KvBlocks::whole(draft_blocks), ..capacity };
            let own_queue = communicator.is_none().then(|| backend.fork_urgent()).transpose()?;
            let queue = own_queue.as_ref().unwrap_or(&backend);
            let mut sampled = queue.sampled_tokens(capacity.rows)?;
            let model = transformer(queue, model, link, capacity, &mut sampled)?;
            Ok::<_, DeviceError>(DraftRunner { own_queue, sampled, model })
        });
        let draft = draft.transpose()?;
        Ok(Self { backend, sampled, target, draft, communicator, dropped_time: Duration::ZERO })
    }

    fn own_draft_queue(&self) -> Option<&B> {
        self.draft.as_ref()?.own_queue.as_ref()
    }

    fn draft_queue(&self) -> &B {
        self.own_draft_queue().unwrap_or(&self.backend)
    }

    /// Whether a round of the draft would have to wait for a pass of the target.
    pub fn draft_shares_queue(&self) -> bool {
        self.draft.is_some() && self.own_draft_queue().is_none()
    }

    /// Starts a pass, as far as `part` says. See [`Transformer::start_layers`] for the result and for `stored`,
    /// which also gets the rank's queue.
    pub fn forward(
        &mut self,
        part: PassPart,
        batch: &Batch,
        mut stored: impl FnMut(&B, usize) -> Result<(), DeviceError>,
    ) -> Result<usize, DeviceError> {
        let Self { backend, sampled, target, draft, .. } = self;
        let backend = &*backend;
        match part {
            PassPart::TargetLayers(submission) => {
                target.start_layers(backend, batch, sampled, submission, |layer| {
                    stored(backend, layer)
                })
            }
            PassPart::Draft => {
                let DraftRunner { own_queue, sampled, model } =
                    draft.as_mut().expect("only a runner with a draft drafts");
                let queue = own_queue.as_ref().unwrap_or(backend);
                model.forward(queue, batch, sampled, |layer| stored(queue, layer))
            }
        }
    }

    /// Starts the sampling of the target's latest pass, and the read of its first `count` slots.
    pub fn start_sampling(&mut self, batch: &Batch, count: usize) -> Result<(), DeviceError> {
        let Self { backend, sampled, target, .. } = self;
        if !batch.words().is_empty() {
            target.stage_logits_edits(backend, batch);
        }
        target.start_sampling(backend, batch, sampled)?;
        backend.start_read(sampled, count);
        Ok(())
    }

    /// Waits for the target's pass that was sampled last, and for no later one.
    pub fn finish_sampling(&self, count: usize) -> Result<Vec<Sampled>, DeviceError> {
        self.backend.finish_read(&self.sampled, count)
    }

    /// Waits for the draft, and returns its first `count` slots.
    pub fn read_drafted(&self, count: usize) -> Result<Vec<Sampled>, DeviceError> {
        let draft = self.draft.as_ref().expect("only a runner with a draft drafts");
        self.draft_queue().read_sampled(&draft.sampled, count)
    }

    /// The draft's logits in its latest pass that sampled. They are empty if there is no draft.
    pub fn draft_logits(&self) -> Result<Vec<f32>, DeviceError> {
        let rows = self.draft.as_ref().map(|draft| draft.model.logits());
        rows.map_or(Ok(Vec::new()), |rows| self.draft_queue().download(rows))
    }

    /// See [`Transformer::confidence`]. It is empty if the draft estimates none.
    pub fn confidence(&self) -> Result<Vec<f32>, DeviceError> {
        let rows = self.draft.as_ref().and_then(|draft| draft.model.confidence());
        rows.map_or(Ok(Vec::new()), |rows| self.draft_queue().download(rows))
    }

    /// Makes each batch's moves or snapshots in the pool of the cache group with that retention, and waits for them.
    pub fn write_cache(&mut self, batches: &[(Retention, Batch)]) -> Result<(), DeviceError> {
        let Self { backend, target, draft, .. } = self;
        let backend = &*backend;
        for (retention, batch) in batches {
            match retention {
                Retention::Required(_) => target.move_slots(backend, PoolKind::Whole, batch),
                Retention::Window(..) => target.move_slots(backend, PoolKind::Windows, batch),
                Retention::Snapshots(_) => target.store_snapshots(backend, batch),
                Retention::Alongside(_) => target.move_slots(backend, PoolKind::States, batch),
                Retention::BestEffort(_) => {
                    let DraftRunner { own_queue, model, .. } =
                        draft.as_mut().expect("only a draft has such a group");
                    model.move_slots(own_queue.as_ref().unwrap_or(backend), PoolKind::Whole, batch);
                }
            }
        }
        self.wait()
    }

    /// Waits for all of the rank's work.
    pub fn wait(&self) -> Result<(), DeviceError> {
        self.own_draft_queue()
            .into_iter()
            .chain([&self.backend])
            .try_for_each(|queue| queue.wait(0))
    }

    /// See [`Queue::device_time`](tandem_kernels::Queue::device_time).
    pub fn device_time(&self) -> Option<Duration> {
        Some(self.backend.device_time()? + self.own_draft_time() + self.dropped_time)
    }

    fn own_draft_time(&self) -> Duration {
        self.own_draft_queue().and_then(B::device_time).unwrap_or_default()
    }

    /// Frees the draft's buffers, which the graphs of its queue hold too.
    pub fn drop_draft(&mut self) -> Result<(), DeviceError> {
        let shared_queue = self.draft_shares_queue();
        self.dropped_time += self.own_draft_time();
        self.draft = None;
        if !shared_queue {
            return Ok(());
        }
        self.backend.drop_graphs()?;
        self.target.build_graphs(&self.backend, &mut self.sampled)
    }
}
