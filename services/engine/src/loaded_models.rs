//! The target and draft models that the nodes on the same devices share.

use std::sync::Arc;

use tandem_checkpoint::{Checkpoint, ModelError, Progress};
use tandem_kernels::Ops;
use tandem_model::Model;

use crate::device_arbiter::DeviceArbiter;

/// Where draft tokens come from. `M` is the draft model at some stage of loading.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Draft<M> {
    /// Nowhere: no speculation.
    None,
    /// From earlier places in the same text.
    Ngram,
    /// From a small model, and from n-grams.
    Model(M),
}

impl<M> Draft<M> {
    /// The draft model, if there is one.
    pub fn model(&self) -> Option<&M> {
        match self {
            Self::Model(model) => Some(model),
            Self::None | Self::Ngram => None,
        }
    }

    /// Takes the draft model, if there is one, to its next stage.
    pub fn try_map<N, E>(self, next: impl FnOnce(M) -> Result<N, E>) -> Result<Draft<N>, E> {
        Ok(match self {
            Self::None => Draft::None,
            Self::Ngram => Draft::Ngram,
            Self::Model(model) => Draft::Model(next(model)?),
        })
    }
}

/// The devices of some ranks, with a target and its draft loaded.
pub struct LoadedModels<B: Ops> {
    /// Each rank's device.
    pub backends: Vec<B>,
    /// The model whose tokens are served.
    pub target: Arc<Model<B>>,
    /// What proposes draft tokens.
    pub draft: Draft<Arc<Model<B>>>,
    /// The target's layers whose states are kept: those that the draft reads, unless changed.
    pub aux_hidden_layers: Vec<usize>,
    pub(crate) arbiter: Arc<DeviceArbiter>,
}

impl<B: Ops> LoadedModels<B> {
    /// Loads both models on `backend`.
    pub fn load(
        backend: B,
        target: Checkpoint,
        draft: Draft<Checkpoint>,
        progress: &Progress,
    ) -> Result<Arc<Self>, ModelError> {
        Self::load_on_ranks(vec![backend], target, draft, progress)
    }

    /// Divides both models among the `backends`.
    pub fn load_on_ranks(
        backends: Vec<B>,
        target: Checkpoint,
        draft: Draft<Checkpoint>,
        progress: &Progress,
    ) -> Result<Arc<Self>, ModelError> {
        // Before the long wait for the target.
        let draft = draft.try_map(|draft| draft.paired_with(&target))?;
        draft.model().map(|draft| draft.draft_sharding(backends.len())).transpose()?;
        let target = Model::load_on_ranks(&backends, target, progress)?;
        let draft = draft.try_map(|draft| target.load_draft(&backends, draft, progress))?;
        Ok(Arc::new(Self::new(backends, target, draft)))
    }

    /// From models that are loaded on the `backends`.
    pub fn new(backends: Vec<B>, target: Arc<Model<B>>, draft: Draft<Arc<Model<B>>>) -> Self {
        let speculator = draft.model().and_then(|draft| draft.checkpoint.spec.speculator.as_ref());
        let aux_hidden_layers =
            speculator.map(|speculator| speculator.aux_hidden_layers.clone()).unwrap_or_default();
        Self { backends, target, draft, aux_hidden_layers, arbiter: Arc::default() }
    }

    /// Describes the devices to people.
    pub fn describe(&self) -> String {
        let mut devices = Vec::from_iter(self.backends.iter().map(B::describe));
        let width = devices.len();
        devices.dedup();
        let devices = devices.join(", ");
        if width == 1 { devices } else { format!("{width} ranks: {devices}") }
    }

    /// The bytes of both models' weights on a rank.
    pub fn weight_bytes(&self, rank: usize) -> u64 {
        let models = [&self.target].into_iter().chain(self.draft.model());
        models.map(|model| model.weight_bytes[rank]).sum()
    }
}
