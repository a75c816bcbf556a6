//! Where the rows of a batch keep and find hidden states.

use std::ops::Range;

use tandem_domain::{BLOCK_TOKENS, BlockId, Blocks, DraftWork, TokenId};
use tandem_kernels::{Backend, Batch, Cell, Cells, DeviceError, Feed, KvShape, KvStore};

/// Those of some positions of a sequence.
pub fn cells(blocks: &[BlockId], positions: Range<usize>) -> impl Iterator<Item = Option<Cell>> {
    positions.map(|position| Some(Cell::new(blocks[position / BLOCK_TOKENS], position)))
}

/// Adds the cells of a sequence's rows in one pass of a round.
pub fn locate_for_draft(batch: &mut Batch, work: &DraftWork<'_>, pass: usize) {
    let (DraftWork { chunk, states, .. }, own) = (work, Some(Cell::nth(work.states.seat)));
    let (known, draws) = (if pass == 0 { states.blocks } else { &[] }, pass < work.propose);
    let guessed = if pass == 0 { chunk.tokens.len() - known.len() } else { draws.into() };
    assert!(guessed == 0 || guessed + known.len() == 1, "a guess needs a pass of its own");
    let before = known.iter().zip(chunk.start - 1..);
    let before = before.map(|(block, position)| block.map(|block| Cell::new(block, position)));
    batch.add_cells(Cells::Target, before.chain(vec![None; guessed]));
    batch.add_cells(Cells::Own, known.iter().map(|_| None).chain(vec![own; guessed]));
    batch.add_cells(Cells::Kept, draws.then_some(own));
}

/// See [`Engine::read_states`](crate::Engine::read_states).
pub fn read<B: Backend>(
    backend: &B,
    pool: &B::Kv,
    (blocks, len): (&[BlockId], usize),
    width: usize,
) -> Result<Vec<Vec<f32>>, DeviceError> {
    let (shape, mut batch) = (pool.shape(), Batch::default());
    // The rows stand nowhere, since only their cells count.
    (0..len).for_each(|_| batch.push(0, [Feed::Token(TokenId(0))], &[BlockId(0)]));
    batch.add_cells(Cells::Target, cells(blocks, 0..len));
    let mut step = backend.step(len, 1, KvShape { blocks: Blocks(1), ..shape })?;
    let mut rows = backend.rows(len, width)?;
    backend.stage(&batch, &mut step);
    let read = |tap| {
        backend.recall(pool, tap, &step, Cells::Target, &mut rows);
        backend.download(&rows)
    };
    (0..shape.layers).map(read).collect()
}
