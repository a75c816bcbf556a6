//! EAGLE-3 and MTP: reads each token with the hidden state before it. That is the target's for a token of the
//! sequence, and its own for a draft token. A sequence's first token therefore has no row.

use tandem_core::LayerHook;
use tandem_domain::{DraftWork, Proposal};
use tandem_kernels::{Batch, DeviceError, Ops, Slot, SlotList};
use tandem_kv_cache::{CacheGroup, CacheLayout};
use tandem_scheduler::ProposerSpec;

use super::autoregressive::{Autoregressive, Rows};
use super::interface::{Proposer, Setup};
use crate::hidden_states;
use crate::step_context::StepContext;

pub struct EagleProposer {
    spec: ProposerSpec,
    cache_group: CacheGroup,
    drafter: Autoregressive,
}

impl EagleProposer {
    pub fn new<B: Ops>(setup: &Setup<'_, B>) -> Self {
        let cache_group = setup.cache_group(CacheLayout::ShiftedKv);
        let drafter = Autoregressive {
            vocab: setup.vocab,
            shift: cache_group.shift(),
            add_inputs: add_state_slots,
        };
        Self { spec: setup.spec(Some(setup.states_group)), cache_group, drafter }
    }
}

impl<B: Ops> Proposer<B> for EagleProposer {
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
        _: LayerHook<'_>,
    ) -> Result<Vec<Proposal>, DeviceError> {
        // No handoff moves its KV.
        self.drafter.propose(context, work, |_| {})
    }
}

/// Adds the slots of a sequence's rows in one pass of a round.
fn add_state_slots(batch: &mut Batch, work: &DraftWork<'_>, rows: &Rows<'_>) {
    let own =
        |node: Option<usize>| Some(Slot::nth(work.states.slots[node.map_or(0, |node| node + 1)]));
    let before = hidden_states::slots_before(work).take(rows.chunk);
    batch.add_slots(SlotList::Target, before.chain(rows.nodes.clone().map(|_| None)));
    let parents = rows.parents[rows.nodes.clone()].iter().copied().map(own);
    batch.add_slots(SlotList::Own, std::iter::repeat_n(None, rows.chunk).chain(parents));
    batch.add_slots(
        SlotList::Kept,
        rows.expansions.clone().map(|expansion| own(work.node(expansion))),
    );
}
