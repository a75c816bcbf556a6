//! The proposers that run on the device. A new kind of draft is a file here and an arm of [`new`].

mod autoregressive;
mod block;
mod candidates;
mod draft_model;
mod eagle;
mod interface;

use tandem_checkpoint::SpeculatorKind;
use tandem_kernels::Ops;

use self::block::BlockProposer;
use self::draft_model::DraftModelProposer;
use self::eagle::EagleProposer;
pub use self::interface::{Proposer, Setup};

/// The proposer for a draft's checkpoint.
pub fn new<B: Ops>(setup: &Setup<'_, B>) -> Box<dyn Proposer<B>> {
    match setup.model.checkpoint.spec.speculator.as_ref().map(|speculator| speculator.kind) {
        Some(SpeculatorKind::Eagle(_) | SpeculatorKind::Mtp(_)) => {
            Box::new(EagleProposer::new(setup))
        }
        Some(SpeculatorKind::Block(block)) => Box::new(BlockProposer::new(setup, block)),
        None => Box::new(DraftModelProposer::new(setup)),
    }
}
