//! What a model gives at one tensor-parallel width, to be compared with another.

use std::sync::Arc;

use tandem_checkpoint::{Checkpoint, quiet};
use tandem_domain::{Digest, Request, SeqId, TokenId};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::Ops;
use tandem_node::Settings;
use tandem_node::invariance_check::{Bits, Evidence, serve};

/// Divides a target and its draft among the `backends`.
pub fn load<B: Ops>(
    backends: Vec<B>,
    target: &Checkpoint,
    draft: Option<&Checkpoint>,
) -> Arc<LoadedModels<B>> {
    let draft = draft.cloned().map_or(Draft::None, Draft::Model);
    LoadedModels::load_on_ranks(backends, target.clone(), draft, &quiet()).unwrap()
}

/// All that may not depend on the width.
#[derive(PartialEq)]
pub struct Outcome {
    /// The target's, and the draft's if there is one.
    pub revisions: Vec<Digest>,
    /// For each request.
    pub answers: Vec<Bits>,
    /// No answer would show a wrong draft, so its logits are compared too.
    pub draft_logits: Vec<u32>,
}

impl Outcome {
    /// Serves the requests, which arrive one a step.
    pub fn of<B: Ops>(
        loaded: &Arc<LoadedModels<B>>,
        settings: Settings,
        requests: &[Request],
    ) -> Self {
        let arrivals = Vec::from_iter(0..requests.len());
        let models = [&loaded.target].into_iter().chain(loaded.draft.model());
        Self {
            revisions: models.map(|model| model.revision).collect(),
            answers: serve(loaded, settings, requests, &arrivals, &mut Evidence::default())
                .unwrap(),
            draft_logits: loaded
                .draft
                .model()
                .map_or(Vec::new(), |_| draft_logits(loaded, settings)),
        }
    }
}

/// Those of the draft's last pass in each step of a short answer.
fn draft_logits<B: Ops>(loaded: &LoadedModels<B>, settings: Settings) -> Vec<u32> {
    let mut engine = settings.engine(loaded).unwrap();
    let request = Request { ignore_eos: true, ..Request::new((5..12).map(TokenId).collect(), 5) };
    engine.generate(SeqId(0), request, None, false);
    let mut bits = Vec::new();
    while let Some(plan) = engine.scheduler.schedule() {
        engine.run(plan).unwrap();
        bits.extend(engine.executor.draft_logits().unwrap().into_iter().map(f32::to_bits));
    }
    assert!(!bits.is_empty(), "the draft never ran");
    bits
}
