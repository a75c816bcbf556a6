//! One rank's queue, pools and buffers.

use std::sync::Arc;

use tandem_domain::Blocks;
use tandem_kernels::{Batch, CommunicatorOf, DeviceError, KvStore, Ops};
use tandem_kv_cache::{Retention, null_block};
use tandem_model::{Capacity, KvBlocks, Link, PoolKind, Transformer};

use crate::LoadedModels;

/// The models that a rank runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelKind {
    Target,
    Draft,
}

pub struct RankRunner<B: Ops> {
    /// This runner's own queue on the rank's device.
    pub backend: B,
    pub sampled: B::SampledTokens,
    pub target: Transformer<B>,
    pub draft: Option<Transformer<B>>,
    /// Absent in a group of one rank.
    pub communicator: Option<CommunicatorOf<B>>,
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
        let mut transformer = |weights, link, capacity| {
            Transformer::of_rank(
                &backend,
                communicator.as_ref(),
                weights,
                vocab,
                link,
                capacity,
                &mut sampled,
            )
        };
        let link = Link::Keeps(&loaded.aux_hidden_layers);
        let target = transformer(Arc::clone(&loaded.target.weights[rank]), link, capacity)?;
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
            transformer(Arc::clone(&model.weights[rank]), link, capacity)
        });
        let draft = draft.transpose()?;
        Ok(Self { backend, sampled, target, draft, communicator })
    }

    pub fn model(&self, kind: ModelKind) -> Option<&Transformer<B>> {
        match kind {
            ModelKind::Target => Some(&self.target),
            ModelKind::Draft => self.draft.as_ref(),
        }
    }

    /// As [`Transformer::forward`]. `stored` also gets the rank's queue.
    pub fn forward(
        &mut self,
        kind: ModelKind,
        batch: &Batch,
        mut stored: impl FnMut(&B, usize) -> Result<(), DeviceError>,
    ) -> Result<usize, DeviceError> {
        let Self { backend, sampled, target, draft, .. } = self;
        let model = match kind {
            ModelKind::Target => target,
            ModelKind::Draft => draft.as_mut().expect("only a runner with a draft drafts"),
        };
        model.forward(backend, batch, sampled, |layer| stored(backend, layer))
    }

    /// See [`Transformer::confidence`]. It is empty if the draft estimates none.
    pub fn confidence(&self) -> Result<Vec<f32>, DeviceError> {
        let rows = self.draft.as_ref().and_then(Transformer::confidence);
        rows.map_or(Ok(Vec::new()), |rows| self.backend.download(rows))
    }

    /// Makes each batch's moves in the pool of the cache group with that retention, and waits for them.
    pub fn move_slots(&mut self, batches: &[(Retention, Batch)]) -> Result<(), DeviceError> {
        for (retention, batch) in batches {
            let (model, pool) = match retention {
                Retention::Required(_) => (&mut self.target, PoolKind::Whole),
                Retention::Window(..) => (&mut self.target, PoolKind::Windows),
                Retention::Alongside(_) => (&mut self.target, PoolKind::States),
                Retention::BestEffort(_) => {
                    (self.draft.as_mut().expect("only a draft has such a group"), PoolKind::Whole)
                }
            };
            model.move_slots(&self.backend, pool, batch);
        }
        self.backend.wait(0)
    }

    /// Frees the draft's buffers, which the queue's graphs hold too.
    pub fn drop_draft(&mut self) -> Result<(), DeviceError> {
        self.draft = None;
        self.backend.drop_graphs()?;
        self.target.build_graphs(&self.backend, &mut self.sampled)
    }
}
