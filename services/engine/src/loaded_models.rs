//! The target and draft models that the nodes on one device share.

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

/// A device with a target and its draft loaded.
pub struct LoadedModels<B: Ops> {
    /// The device.
    pub backend: B,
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
        // Before the long wait for the target.
        let draft = draft.try_map(|draft| draft.paired_with(&target))?;
        let target = Model::load(&backend, target, progress)?;
        let draft = draft.try_map(|draft| target.load_draft(&backend, draft, progress))?;
        Ok(Arc::new(Self::new(backend, target, draft)))
    }

    /// From models that are loaded on `backend`.
    pub fn new(backend: B, target: Arc<Model<B>>, draft: Draft<Arc<Model<B>>>) -> Self {
        let eagle = draft.model().and_then(|draft| draft.checkpoint.spec.eagle.as_ref());
        let aux_hidden_layers =
            eagle.map(|eagle| eagle.aux_hidden_layers.clone()).unwrap_or_default();
        Self { backend, target, draft, aux_hidden_layers, arbiter: Arc::default() }
    }
}
