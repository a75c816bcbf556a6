//! What every proposer offers the model runner.

use tandem_core::LayerHook;
use tandem_domain::{Blocks, DraftWork, GroupId, Proposal};
use tandem_kernels::{DeviceError, Ops};
use tandem_kv_cache::{CacheGroup, CacheLayout, Retention};
use tandem_model::Model;
use tandem_scheduler::ProposerSpec;

use crate::step_context::StepContext;

/// Makes draft tokens for the target to verify.
pub trait Proposer<B: Ops>: Send {
    /// What the scheduler has to know of it.
    fn spec(&self) -> ProposerSpec;
    /// The cache group that it owns.
    fn cache_group(&self) -> CacheGroup;
    /// Runs a round, and returns a proposal for each entry of the `work`.
    fn propose(
        &mut self,
        context: &mut StepContext<B>,
        work: &[DraftWork<'_>],
        on_layer: LayerHook<'_>,
    ) -> Result<Vec<Proposal>, DeviceError>;
}

/// What a proposer is made from.
pub struct Setup<'a, B: Ops> {
    pub model: &'a Model<B>,
    /// It samples among the ids below this.
    pub vocab: usize,
    /// The id of its cache group, and the blocks in it.
    pub group: GroupId,
    pub blocks: Blocks,
    /// The group of the target's hidden states, if it keeps any.
    pub states_group: GroupId,
}

impl<B: Ops> Setup<'_, B> {
    pub fn spec(&self, input_group: Option<GroupId>) -> ProposerSpec {
        let context = self.model.checkpoint.spec.context;
        ProposerSpec {
            group: self.group,
            input_group,
            context,
            block: 1,
            is_stepwise: B::LEAD == 0,
        }
    }

    pub fn cache_group(&self, layout: CacheLayout) -> CacheGroup {
        CacheGroup {
            layout,
            retention: Retention::BestEffort(self.blocks),
            revision: self.model.revision,
        }
    }
}
