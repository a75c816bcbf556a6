//! Single passes of a model runner, with no scheduler.

use tandem_core::{Executor, LayerHook};
use tandem_domain::{Chunk, DraftTree, DraftWork, LaterRow, Sampled, Sampler, States, TargetWork};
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
    runner.sample()?;
    Ok(runner.collect(on_layer)?.remove(0).unwrap())
}

/// Runs a round of the proposer on one sequence, and returns the tree of each expansion.
pub fn propose<B: Ops>(runner: &mut ModelRunner<B>, work: &[DraftWork<'_>; 1]) -> Vec<DraftTree> {
    runner.propose(work, &mut |_, _| {}).unwrap().remove(0).unwrap()
}

/// The later rows of a round that drafts a chain of this `depth`.
pub fn chain_rows(depth: usize) -> Vec<LaterRow> {
    (1..depth).map(|pass| LaterRow { parent: pass - 1, rank: 0, pass }).collect()
}

/// Has a draft model read a chunk and propose a chain after it, in one round.
pub fn propose_chain<B: Ops>(
    runner: &mut ModelRunner<B>,
    chunk: Chunk<'_>,
    sampler: Sampler,
    depth: usize,
) -> DraftTree {
    let work = DraftWork {
        chunk,
        read: DraftTree::empty(),
        first_unread: 0,
        expand: &[None],
        later: &chain_rows(depth),
        branches: 1,
        sampler,
        states: States::default(),
    };
    let mut chain = DraftTree::default();
    for tree in propose(runner, &[work]) {
        chain.push(chain.len().checked_sub(1), tree.tokens()[0], tree.probability(0));
    }
    chain
}
