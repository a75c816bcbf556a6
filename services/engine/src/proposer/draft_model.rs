//! A small language model with the target's vocabulary.

use tandem_core::LayerHook;
use tandem_domain::{DraftWork, Proposal};
use tandem_kernels::{DeviceError, Ops};
use tandem_kv_cache::{CacheGroup, CacheLayout};
use tandem_scheduler::ProposerSpec;

use super::autoregressive::Autoregressive;
use super::interface::{Proposer, Setup};
use crate::step_context::StepContext;

pub struct DraftModelProposer {
    spec: ProposerSpec,
    cache_group: CacheGroup,
    drafter: Autoregressive,
}

impl DraftModelProposer {
    pub fn new<B: Ops>(setup: &Setup<'_, B>) -> Self {
        let drafter = Autoregressive { vocab: setup.vocab, shift: 0, add_inputs: |_, _, _| {} };
        Self { spec: setup.spec(None), cache_group: setup.cache_group(CacheLayout::Kv), drafter }
    }
}

impl<B: Ops> Proposer<B> for DraftModelProposer {
    fn spec(&self) -> ProposerSpec {
        self.spec
    }

    fn cache_group(&self) -> CacheGroup {
        self.cache_group
    }

    fn propose(
        &mut self,
        context: &mut StepContext<B>,
        work: &[DraftWork<'_>],
        on_layer: LayerHook<'_>,
    ) -> Result<Vec<Proposal>, DeviceError> {
        self.drafter.propose(context, work, |layer| on_layer(self.spec.group, layer))
    }
}
