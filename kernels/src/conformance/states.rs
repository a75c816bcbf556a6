//! The operations that a draft needs to read its target's hidden states.

use fastrand::Rng;
use tandem_domain::{BlockId, Blocks, TokenId};

use super::compare::{Precision, Recorder};
use super::inputs::{Outputs, staged, values};
use crate::{Batch, Feed, KvShape, KvStore, Ops, Slot, SlotList};

const ROWS: usize = 13;

pub fn run<B: Ops>(backend: &B, rng: &mut Rng, width: usize) -> Outputs {
    let mut recorder = Recorder::new(backend);
    let shape = KvShape::of_states(2, width, Blocks(3));
    let states = backend.states(shape)?;
    let blocks = [0, 1, 2].map(BlockId);
    blocks.iter().try_for_each(|block| states.poison(*block, 0))?;
    let state_slot = |row: usize| (row % 5 != 3).then(|| Slot::nth(row / 2 * 7 + row % 2));
    let mut batch = Batch::default();
    batch.push(0, [Feed::Token(TokenId(0)); ROWS], &blocks);
    batch.add_slots(SlotList::Kept, (0..ROWS).map(state_slot));
    batch.add_slots(SlotList::Target, (0..ROWS).rev().map(state_slot));
    batch.add_slots(SlotList::Own, (1..5).map(state_slot));
    let step = staged(backend, &batch)?;
    // Devices differ in how they round denormals.
    let x = Vec::from_iter(values(rng, ROWS * width).iter().map(|x| x + 0.001));
    backend.scatter_states(&backend.upload(&x, width)?, &step, &states, 1);
    backend.wait(0)?;

    // They are read from a copy, made as a transfer makes it. The slot after the last kept one dies.
    let copy = backend.states(shape)?;
    copy.copy(1, &blocks, (&states, &blocks))?;
    copy.poison(blocks[2], 11)?;
    let mut recalled = backend.rows(ROWS, width)?;
    let mut pair = backend.rows(ROWS, 2 * width)?;
    for (list, column) in [(SlotList::Own, width), (SlotList::Target, 0)] {
        backend.gather_states(&copy, 1, &step, list, &mut recalled);
        backend.copy_columns(&recalled, column, &mut pair);
    }
    let states = recorder.rows("states", Precision::Exact, &pair)?;
    let columns = Vec::from_iter((0..700).map(|_| rng.i32(-9..2 * width as i32).max(-1) as f32));
    let mut expand_vocab = backend.rows(ROWS, columns.len())?;
    backend.expand_vocab(&pair, &backend.upload(&columns, columns.len())?, &mut expand_vocab);
    Ok(vec![states, recorder.rows("spread logits", Precision::Exact, &expand_vocab)?])
}
