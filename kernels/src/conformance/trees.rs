//! Speculative decoding: attention in a tree and in a block, moving the accepted path, and a draft's candidates.

use std::ops::Range;

use fastrand::Rng;
use tandem_domain::{BlockId, Blocks, DraftTree, NoiseKey, Sampler, Sampling, TokenId};

use super::compare::{Error, Precision, Recorder};
use super::inputs::{Outputs, SEED, logits_edits, poisoned_pool, rounded, staged, stored, values};
use crate::{Batch, DeviceError, Dtype, Feed, Format, Heads, HostMatrix, KvShape};
use crate::{LogitsEdits, Ops, Reference, Slot, SlotList, Softmax, TiledOperation};

/// The tree crosses the edge of a block, and of a split on every backend.
const TREE_START: usize = 253;
/// It has a branch that stays in place, a late child of an early node, and a path that is displaced from its start.
const PARENTS: [Option<usize>; 10] =
    [None, Some(0), Some(1), Some(0), None, Some(4), Some(3), Some(5), Some(7), Some(8)];
/// The nodes from here on come in a pass of their own, as a draft's do.
const SECOND_PASS: usize = 6;
const CONTEXT: usize = TREE_START + PARENTS.len() + 1;
/// Each layer's window. That of 3 ends among displaced keys.
const WINDOWS: [Option<usize>; 2] = [None, Some(3)];

/// One sequence's projections by place, and a pool of two layers for them.
struct Sequence<'a, B: Ops> {
    backend: &'a B,
    heads: Heads,
    qkv: Vec<f32>,
    table: Vec<BlockId>,
    angles: B::Rows,
    kv: B::Kv,
    step: B::Step,
}

impl<'a, B: Ops> Sequence<'a, B> {
    /// With the KV before the tree stored.
    fn new(backend: &'a B, heads: Heads) -> Result<Self, DeviceError> {
        let rng = &mut Rng::with_seed(SEED);
        let shape = KvShape { layers: 2, heads, blocks: Blocks::covering(CONTEXT) };
        let (kv, table) = poisoned_pool(backend, rng, shape)?;
        let qkv = values(rng, CONTEXT * heads.qkv_width()).into_iter().map(|x| 3.0 * x).collect();
        let angles = backend.upload(&values(rng, CONTEXT * heads.dim), heads.dim)?;
        let step = backend.step(TREE_START, CONTEXT, shape)?;
        let mut sequence = Self { backend, heads, qkv, table, angles, kv, step };
        let batch = sequence.batch(0..TREE_START);
        sequence.store(&batch, 0..TREE_START)?;
        Ok(sequence)
    }

    fn batch(&self, places: Range<usize>) -> Batch {
        let mut batch = Batch::default();
        batch.push(places.start, places.map(|_| Feed::Token(TokenId(0))), &self.table);
        batch
    }

    /// Gives the batch's rows the projections of these places, and returns them rotated.
    fn store(
        &mut self,
        batch: &Batch,
        places: impl IntoIterator<Item = usize>,
    ) -> Result<B::Rows, DeviceError> {
        let backend = self.backend;
        let width = self.heads.qkv_width();
        let rows = places.into_iter().flat_map(|place| &self.qkv[place * width..][..width]);
        let rows = Vec::from_iter(rows.copied());
        let mut layers = [backend.upload(&rows, width)?, backend.upload(&rows, width)?];
        backend.stage(batch, &mut self.step);
        for (layer, qkv) in layers.iter_mut().enumerate() {
            backend.rope_and_store(qkv, Some(&self.angles), &self.step, &self.kv, layer);
        }
        backend.upload(&rounded(&backend.download(&layers[1])?), width)
    }

    /// For each row, its attention through each of the windows.
    fn attend(
        &mut self,
        batch: &Batch,
        places: impl IntoIterator<Item = usize>,
        is_bidirectional: bool,
    ) -> Result<Vec<Vec<f32>>, DeviceError> {
        let qkv = self.store(batch, places)?;
        let width = self.heads.query * self.heads.dim;
        let mut rows = vec![Vec::new(); batch.feeds().len()];
        let mut out = self.backend.rows(rows.len(), width)?;
        for (layer, window) in WINDOWS.into_iter().enumerate() {
            let softmax = Softmax { window, is_bidirectional, ..Softmax::plain(self.heads) };
            self.backend.attend(&qkv, &self.step, &self.kv, layer, &softmax, &mut out);
            let values = self.backend.download(&out)?;
            rows.iter_mut().zip(values.chunks(width)).for_each(|(row, values)| row.extend(values));
        }
        Ok(rows)
    }

    /// The nodes as the last rows of chains, and then one more row after the longest chain.
    fn as_chains(&mut self) -> Result<Vec<f32>, DeviceError> {
        let mut rows = vec![Vec::new(); PARENTS.len() + 1];
        for leaf in (0..PARENTS.len()).filter(|node| !PARENTS.contains(&Some(*node))) {
            let mut path = path_to(leaf);
            path.extend((leaf + 1 == PARENTS.len()).then_some(PARENTS.len()));
            let batch = self.batch(TREE_START..TREE_START + path.len());
            let outputs = self.attend(&batch, path.iter().map(|node| TREE_START + node), false)?;
            path.iter().zip(outputs).for_each(|(node, output)| rows[*node] = output);
        }
        Ok(rows.concat())
    }

    /// The nodes as a tree, and then one more row after the longest path has moved into place.
    fn as_tree(&mut self) -> Result<Vec<f32>, DeviceError> {
        let mut rows = Vec::new();
        for nodes in [0..SECOND_PASS, SECOND_PASS..PARENTS.len()] {
            let places = TREE_START + nodes.start..TREE_START + nodes.end;
            let mut batch = self.batch(places.clone());
            batch.set_tree(&PARENTS[..nodes.end]);
            rows.extend(self.attend(&batch, places, false)?);
        }
        let path = path_to(PARENTS.len() - 1);
        let table = self.batch(0..CONTEXT);
        let slot = |node: usize| -> Option<Slot> {
            Some(table.slot(&table.spans()[0], TREE_START + node))
        };
        let mut moves = Batch::default();
        moves.add_slots(SlotList::MovedFrom, path.iter().copied().map(slot));
        moves.add_slots(SlotList::MovedTo, (0..path.len()).map(slot));
        self.backend.stage(&moves, &mut self.step);
        self.backend.move_slots(&self.step, &self.kv);
        self.backend.wait(0)?;
        let next = TREE_START + path.len();
        rows.extend(self.attend(&self.batch(next..next + 1), [CONTEXT - 1], false)?);
        Ok(rows.concat())
    }

    /// A block's rows, causal and then bidirectional.
    fn as_block(&mut self) -> Result<Vec<f32>, DeviceError> {
        let places = TREE_START..TREE_START + 5;
        let mut batch = self.batch(places.clone());
        batch.set_block();
        let causal = self.attend(&batch, places.clone(), false)?;
        Ok([causal, self.attend(&batch, places, true)?].concat().concat())
    }
}

fn path_to(node: usize) -> Vec<usize> {
    let mut tree = DraftTree::default();
    PARENTS.iter().for_each(|parent| _ = tree.push(*parent, TokenId(0), 1.0));
    tree.path(Some(node))
}

/// A row of a tree has to have the bits that it has in a chain, under every tiling.
pub fn check<B: Ops>(backend: &B, heads: Heads, tolerance: f32) -> Result<(), Error> {
    let plain = &Reference(backend.kv_dtype());
    let mut reference = Sequence::new(plain, heads)?;
    let mut sequence = Sequence::new(backend, heads)?;
    let mut recorder = Recorder::new(backend);
    let chains = recorder.values("chains", Precision::Attention, sequence.as_chains()?);
    chains.check_against_reference(&reference.as_tree()?, tolerance)?;
    let block = recorder.values("a block", Precision::Attention, sequence.as_block()?);
    block.check_against_reference(&reference.as_block()?, tolerance)?;
    let tilings = backend.tilings(TiledOperation::Attention);
    for index in 0..tilings.len().max(1) {
        backend.force_tiling(tilings.get(index).map(|tiling| &*tiling.name));
        recorder
            .values("a tree", Precision::Exact, sequence.as_tree()?)
            .check_same_bits(&chains)?;
        recorder
            .values("a block", Precision::Exact, sequence.as_block()?)
            .check_same_bits(&block)?;
    }
    Ok(())
}

/// Candidates under each kind of cut, and a pass that is fed them.
pub fn candidates<B: Ops>(backend: &B, rng: &mut Rng, vocab: usize) -> Outputs {
    const REQUESTS: usize = 16;
    let mut batch = Batch::default();
    for slot in 0..REQUESTS {
        let sampling = Sampling {
            temperature: [0.0, 0.8, 1e-30, 5.0][slot % 4],
            top_k: [0, 3, 0][slot % 3],
            top_p: [1.0, 0.5, 0.95, 1.0, 1e-9][slot % 5],
            min_p: if slot % 7 == 3 { 0.7 } else { 0.0 },
        };
        let sampler = Sampler { sampling, key: NoiseKey(rng.u64(..)), ..Sampler::GREEDY };
        batch.push(slot, [Feed::Token(TokenId(0))], &[BlockId(0)]);
        let edits = if slot < 8 { LogitsEdits::NONE } else { logits_edits(rng, &mut batch, vocab) };
        let request = batch.sample_row(slot, sampler, slot);
        request.logits_edits = edits;
        request.candidates = if slot == 5 { 1 } else { 4 };
    }
    let logits = Vec::from_iter((0..REQUESTS * vocab).map(|_| rng.i32(-24..8) as f32 / 4.0));
    let mut sampled = backend.sampled_tokens(REQUESTS)?;
    let mut recorder = Recorder::new(backend);
    backend.sample(
        &backend.upload(&logits, vocab)?,
        vocab,
        &staged(backend, &batch)?,
        &mut sampled,
    );
    let listed =
        backend.read_sampled(&sampled, REQUESTS)?.into_iter().flat_map(|sampled| sampled.top);
    let (tokens, logprobs) = listed.map(|(token, logprob)| (token.0 as f32, logprob)).unzip();
    let tokens = recorder.values("candidates", Precision::Exact, tokens);
    let logprobs = recorder.values("log-probabilities", Precision::Fp32, logprobs);

    let mut fed = Batch::default();
    fed.push(
        0,
        (0..REQUESTS).map(|slot| Feed::Sampled { slot, rank: (slot + 1) % 4 }),
        &[BlockId(0)],
    );
    let bytes = &stored(Dtype::Bf16, &values(rng, vocab * 2));
    let table = backend.matrix(&[HostMatrix::new(Format::BF16, 2, bytes)])?;
    let mut embedded = backend.rows(REQUESTS, 2)?;
    backend.embed(&table, &staged(backend, &fed)?, &sampled, &mut embedded);
    Ok(vec![
        tokens,
        logprobs,
        recorder.rows("embedding of candidates", Precision::Fp32, &embedded)?,
    ])
}
