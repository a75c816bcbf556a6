//! The pool of the target's hidden states.

use std::ops::Range;

use tandem_domain::{BLOCK_TOKENS, BlockId, Blocks, DraftWork, TokenId};
use tandem_kernels::{Batch, DeviceError, Feed, KvShape, KvStore, Ops, Slot, SlotList};

/// The slots of some positions of a sequence.
pub fn state_slots(
    blocks: &[BlockId],
    positions: Range<usize>,
) -> impl Iterator<Item = Option<Slot>> {
    positions.map(|position| Some(Slot::new(blocks[position / BLOCK_TOKENS], position)))
}

/// For each token of a draft's chunk, the slot of the target's state before it.
pub fn slots_before(work: &DraftWork<'_>) -> impl Iterator<Item = Option<Slot>> {
    let before = work.states.blocks.iter().zip(work.chunk.start - 1..);
    before.map(|(block, position)| block.map(|block| Slot::new(block, position)))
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
