//! A small language model with the target's vocabulary.

use tandem_core::LayerHook;
use tandem_domain::{DraftWork, Proposal};
use tandem_kernels::{DeviceError, Ops};
use tandem_kv_cache::{CacheGroup, CacheLayout};
use tandem_model::{Link, Transformer};
use tandem_scheduler::ProposerSpec;

use super::autoregressive::Autoregressive;
use super::interface::{Proposer, Setup};
use crate::step_context::StepContext;

pub struct DraftModelProposer<B: Ops> {
    spec: ProposerSpec,
    cache_group: CacheGroup,
    drafter: Autoregressive<B>,
}

impl<B: Ops> DraftModelProposer<B> {
    pub fn new(context: &mut StepContext<B>, setup: &Setup<'_, B>) -> Result<Self, DeviceError> {
        let model = setup.transformer(context, Link::None)?;
        let drafter = Autoregressive { model, shift: 0, add_inputs: |_, _, _| {} };
        Ok(Self {
            spec: setup.spec(None),
            cache_group: setup.cache_group(CacheLayout::Kv),
            drafter,
        })
    }
}

impl<B: Ops> Proposer<B> for DraftModelProposer<B> {
    fn spec(&self) -> ProposerSpec {
        self.spec
    }

    fn cache_group(&self) -> CacheGroup {
        self.cache_group
    }

    fn model(&self) -> &Transformer<B> {
        &self.drafter.model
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
