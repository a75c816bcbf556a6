//! What the nodes on one device share.

use std::sync::Arc;

use tandem_domain::ModelKind;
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
}

/// A device with a target and its draft loaded.
pub struct Stack<B: Backend> {
    /// The device.
    pub backend: B,
    /// The model whose tokens are served.
    pub target: Arc<Model<B>>,
    /// What guesses them.
    pub draft: Draft<Arc<Model<B>>>,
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
        draft.model().map_or(Ok(()), |draft| draft.check_as_draft_of(&target))?;
        let target = Model::load(&backend, target, progress)?;
        let draft = match draft {
            Draft::None => Draft::None,
            Draft::Lookup => Draft::Lookup,
            Draft::Model(draft) => Draft::Model(Model::load(&backend, draft, progress)?),
        };
        Ok(Arc::new(Self::new(backend, target, draft)))
    }

    /// From models that are loaded on `backend`.
    pub fn new(backend: B, target: Arc<Model<B>>, draft: Draft<Arc<Model<B>>>) -> Self {
        Self { backend, target, draft, turns: Arc::default() }
    }

    /// The target, or the draft model if there is one.
    pub fn model(&self, kind: ModelKind) -> Option<&Arc<Model<B>>> {
        match kind {
            ModelKind::Target => Some(&self.target),
            ModelKind::Draft => self.draft.model(),
        }
    }
}
