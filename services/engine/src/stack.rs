//! What the nodes on one device share.

use std::sync::Arc;

use tandem_domain::{Digest, ModelKind};
use tandem_kernels::Backend;
use tandem_model::{Checkpoint, Model, ModelError, Progress};

use crate::turns::Turns;

/// Where guesses come from. `M` is the draft model at some stage of loading.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Draft<M> {
    /// Nowhere: no speculation.
    None,
    /// From earlier places in the same text.
    Lookup,
    /// From a small model, and from lookup.
    Model(M),
}

impl<M> Draft<M> {
    /// The draft model, if there is one.
    pub fn model(&self) -> Option<&M> {
        match self {
            Self::Model(model) => Some(model),
            Self::None | Self::Lookup => None,
        }
    }

    /// Takes the draft model, if there is one, to its next stage.
    pub fn try_map<N, E>(self, next: impl FnOnce(M) -> Result<N, E>) -> Result<Draft<N>, E> {
        Ok(match self {
            Self::None => Draft::None,
            Self::Lookup => Draft::Lookup,
            Self::Model(model) => Draft::Model(next(model)?),
        })
    }
}

/// A device with a target and its draft loaded.
pub struct Stack<B: Backend> {
    /// The device.
    pub backend: B,
    /// The model whose tokens are served.
    pub target: Arc<Model<B>>,
    /// What guesses them.
    pub draft: Draft<Arc<Model<B>>>,
    /// The target's layers whose states are kept: those that the draft reads, unless changed.
    pub taps: Vec<usize>,
    pub(crate) turns: Arc<Turns>,
}

impl<B: Backend> Stack<B> {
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
        let eagle = draft.model().and_then(|draft| draft.checkpoint.config.switches.eagle.as_ref());
        let taps = eagle.map(|eagle| eagle.taps.clone()).unwrap_or_default();
        Self { backend, target, draft, taps, turns: Arc::default() }
    }

    /// Names what a [handoff moves](crate::Engine::handed) for a model. States are the target's own, so
    /// drafts that read the same layers share them.
    pub fn handed_revision(&self, kind: ModelKind) -> Option<Digest> {
        if kind == ModelKind::Target || self.taps.is_empty() {
            return self.model(kind).map(|model| model.revision);
        }
        Some(Digest::of(&format!("states of {:?}", self.taps), [self.target.revision.0]))
    }

    /// The target, or the draft model if there is one.
    pub fn model(&self, kind: ModelKind) -> Option<&Arc<Model<B>>> {
        match kind {
            ModelKind::Target => Some(&self.target),
            ModelKind::Draft => self.draft.model(),
        }
    }
}
