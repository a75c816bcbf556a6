//! Where the rows of a batch keep and find hidden states.

use std::ops::Range;

use tandem_domain::{BLOCK_TOKENS, BlockId, Blocks, DraftWork, TokenId};
use tandem_kernels::{Batch, DeviceError, Feed, KvShape, KvStore, Ops, Slot, SlotList};

/// Those of some positions of a sequence.
pub fn state_slots(
    blocks: &[BlockId],
    positions: Range<usize>,
) -> impl Iterator<Item = Option<Slot>> {
    positions.map(|position| Some(Slot::new(blocks[position / BLOCK_TOKENS], position)))
}

/// Adds the slots of a sequence's rows in one pass of a round.
pub fn locate_for_draft(batch: &mut Batch, work: &DraftWork<'_>, pass: usize) {
    let DraftWork { chunk, states, .. } = work;
    let own = Some(Slot::nth(work.states.state_slot));
    let known = if pass == 0 { states.blocks } else { &[] };
    let draws = pass < work.propose;
    let drafted = if pass == 0 { chunk.tokens.len() - known.len() } else { draws.into() };
    assert!(drafted == 0 || drafted + known.len() == 1, "a draft token needs a pass of its own");
    let before = known.iter().zip(chunk.start - 1..);
    let before = before.map(|(block, position)| block.map(|block| Slot::new(block, position)));
    batch.add_slots(SlotList::Target, before.chain(vec![None; drafted]));
    batch.add_slots(SlotList::Own, known.iter().map(|_| None).chain(vec![own; drafted]));
    batch.add_slots(SlotList::Kept, draws.then_some(own));
}

/// See [`ModelRunner::read_states`](crate::ModelRunner::read_states).
pub fn read<B: Ops>(
    backend: &B,
    pool: &B::Kv,
    blocks: &[BlockId],
    len: usize,
    hidden_size: usize,
) -> Result<Vec<Vec<f32>>, DeviceError> {
    let shape = pool.shape();
    let mut batch = Batch::default();
    // The rows have no position, since only their slots count.
    (0..len).for_each(|_| batch.push(0, [Feed::Token(TokenId(0))], &[BlockId(0)]));
    batch.add_slots(SlotList::Target, state_slots(blocks, 0..len));
    let mut step = backend.step(len, 1, KvShape { blocks: Blocks(1), ..shape })?;
    let mut rows = backend.rows(len, hidden_size)?;
    backend.stage(&batch, &mut step);
    let read = |aux_layer| {
        backend.gather_states(pool, aux_layer, &step, SlotList::Target, &mut rows);
        backend.download(&rows)
    };
    (0..shape.layers).map(read).collect()
}
