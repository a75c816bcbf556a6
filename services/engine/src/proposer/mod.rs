//! The proposers that run on the device. A new kind of draft is a file here and an arm of [`new`].

mod autoregressive;
mod draft_model;
mod eagle;
mod interface;

use tandem_kernels::{DeviceError, Ops};

use self::draft_model::DraftModelProposer;
use self::eagle::EagleProposer;
pub use self::interface::{Proposer, Setup};
use crate::step_context::StepContext;

/// The proposer for a draft's checkpoint.
pub fn new<B: Ops>(
    context: &mut StepContext<B>,
    setup: &Setup<'_, B>,
) -> Result<Box<dyn Proposer<B>>, DeviceError> {
    Ok(match setup.model.checkpoint.spec.eagle {
        Some(_) => Box::new(EagleProposer::new(context, setup)?),
        None => Box::new(DraftModelProposer::new(context, setup)?),
    })
}
