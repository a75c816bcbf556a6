//! Single passes of a model runner, with no scheduler.

use tandem_core::{Executor, LayerHook};
use tandem_domain::{DraftTree, DraftWork, Sampled, TargetWork};
use tandem_engine::ModelRunner;
use tandem_kernels::{DeviceError, Ops};

/// Runs the target on one sequence, and returns what it sampled.
pub fn verify<B: Ops>(runner: &mut ModelRunner<B>, work: &[TargetWork<'_>; 1]) -> Vec<Sampled> {
    try_verify(runner, work, &mut |_, _| {}).unwrap()
}

/// Runs the target on one sequence, and calls `on_layer` with each layer that it has stored.
pub fn try_verify<B: Ops>(
    runner: &mut ModelRunner<B>,
    work: &[TargetWork<'_>; 1],
    on_layer: LayerHook<'_>,
) -> Result<Vec<Sampled>, DeviceError> {
    runner.submit(work, on_layer)?;
    Ok(runner.collect(on_layer)?.remove(0).unwrap())
}

/// Runs a round of the proposer on one sequence.
pub fn propose<B: Ops>(runner: &mut ModelRunner<B>, work: &[DraftWork<'_>; 1]) -> DraftTree {
    runner.propose(work, &mut |_, _| {}).unwrap().remove(0).unwrap()
}
