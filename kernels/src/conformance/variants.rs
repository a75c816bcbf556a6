//! What some families change around attention: sinks, the scale, partial RoPE or none, and multipliers.

use fastrand::Rng;
use tandem_domain::{BlockId, Blocks, TokenId};

use super::compare::{Precision, Recorder};
use super::inputs::{Outputs, rounded, values};
use crate::{Batch, Feed, Heads, KvShape, KvStore, Ops, Softmax};

const ROWS: usize = 19;

pub fn run<B: Ops>(backend: &B, rng: &mut Rng, heads: Heads) -> Outputs {
    let shape = KvShape { layers: 1, heads, blocks: Blocks(2) };
    let table = [BlockId(1), BlockId(0)];
    let mut batch = Batch::default();
    batch.push(0, [Feed::Token(TokenId(0)); ROWS], &table);
    let mut step = backend.step(ROWS, ROWS, shape)?;
    backend.stage(&batch, &mut step);
    let kv = backend.kv(shape)?;
    let width = heads.qkv_width();
    let rotated = heads.dim.div_ceil(4) * 2;
    let partial = backend.upload(&values(rng, ROWS * rotated), rotated)?;
    let sinks = Vec::from_iter(values(rng, heads.query).into_iter().map(|sink| 1.0 + 2.0 * sink));
    let sinks = backend.upload(&sinks, heads.query)?;
    let mut out = backend.rows(ROWS, heads.query * heads.dim)?;
    let mut recorder = Recorder::new(backend);
    let mut all = Vec::new();
    for (angles, window) in [(Some(&partial), None), (None, Some(5))] {
        table.iter().try_for_each(|block| kv.poison(*block, 0))?;
        let mut qkv = backend.upload(&values(rng, ROWS * width), width)?;
        backend.rope_and_store(&mut qkv, angles, &step, &kv, 0);
        let turned = recorder.rows("partial rotation", Precision::Exact, &qkv)?;
        let qkv = backend.upload(&rounded(&turned.values), width)?;
        let softmax = Softmax {
            scale: 3.0 * heads.scale(),
            window,
            sinks: Some(&sinks),
            is_bidirectional: false,
        };
        backend.attend(&qkv, &step, &kv, 0, &softmax, &mut out);
        all.extend([turned, recorder.rows("attention with sinks", Precision::Attention, &out)?]);
    }

    let mut x = backend.upload(&values(rng, ROWS * width), width)?;
    backend.scale(12.0, &mut x);
    all.push(recorder.rows("scaling", Precision::Exact, &x)?);
    backend.add_scaled(&backend.upload(&values(rng, ROWS * width), width)?, 0.22, &mut x);
    all.push(recorder.rows("scaled sum", Precision::Exact, &x)?);
    Ok(all)
}
