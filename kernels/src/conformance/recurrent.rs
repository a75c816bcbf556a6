//! The gated delta rule: one prefill against the reference, and the same tokens in other steps against that prefill.

use fastrand::Rng;
use tandem_domain::{BlockId, Blocks};

use super::compare::{Error, Output, Precision, Recorder};
use super::inputs::{Outputs, SEED, values};
use super::recurrent_steps::{Advance, LOG_ENTRIES, SCRIPTS, Sequence, TOKENS};
use crate::{Batch, DeltaHeads, DeviceError, Dtype, Heads, KvShape, KvStore, Ops};
use crate::{RecurrentState, Reference};

const LAYER: usize = 1;

/// Awkward sizes, each that a GPU has a kernel for, and the published ones.
pub fn heads() -> [DeltaHeads; 5] {
    let sizes = [
        (1, 1, 2, 3, 2),
        (2, 6, 12, 24, 8),
        (2, 2, 50, 70, 3),
        (1, 2, 128, 128, 4),
        (1, 1, 256, 9, 5),
    ];
    sizes.map(|(key, value, key_dim, value_dim, conv_size)| DeltaHeads {
        key,
        value,
        key_dim,
        value_dim,
        conv_size,
    })
}

/// A layer's weights, and the projections of one text.
struct Inputs {
    heads: DeltaHeads,
    projected: Vec<f32>,
    conv_weight: Vec<f32>,
    rates: Vec<f32>,
}

impl Inputs {
    fn new(heads: DeltaHeads) -> Self {
        let rng = &mut Rng::with_seed(SEED);
        let mut projected = values(rng, TOKENS * heads.projected_width());
        projected.iter_mut().for_each(|x| *x *= 3.0);
        // One token's decay is next to none. Another's is zero, so it comes early or it would hide what went before.
        projected[heads.projected_width() + heads.time_step_at(heads.value - 1)] = 3000.0;
        projected[9 * heads.projected_width() + heads.time_step_at(0)] = -30.0;
        let conv_weight = values(rng, heads.conv_size * heads.channels());
        let mut rates = Vec::from_iter((0..heads.value).map(|_| rng.u32(20..100) as f32 / 1000.0));
        rates.extend(values(rng, heads.value));
        Self { heads, projected, conv_weight, rates }
    }

    /// The part of the rank that has only the last key head.
    fn of_last_key_head(&self) -> Self {
        let heads = self.heads;
        let first = heads.value - heads.group();
        let channels = heads.channels_of(heads.key - 1);
        let others = [
            heads.channels() + first * heads.value_dim..heads.strength_at(0),
            heads.strength_at(first)..heads.time_step_at(0),
            heads.time_step_at(first)..heads.projected_width(),
        ];
        let projected = channels.iter().chain(&others).cloned().flatten();
        Self {
            heads: DeltaHeads { key: 1, value: heads.group(), ..heads },
            projected: columns(&self.projected, heads.projected_width(), projected),
            conv_weight: columns(
                &self.conv_weight,
                heads.channels(),
                channels.into_iter().flatten(),
            ),
            rates: columns(&self.rates, heads.value, first..heads.value),
        }
    }
}

/// Some columns of each row of `width` values.
fn columns(rows: &[f32], width: usize, columns: impl Iterator<Item = usize> + Clone) -> Vec<f32> {
    rows.chunks(width).flat_map(|row| columns.clone().map(|column| row[column])).collect()
}

/// One layer on a backend. Its log starts full of NaN.
struct Layer<'a, B: Ops> {
    backend: &'a B,
    inputs: &'a Inputs,
    recorder: Recorder<'a, B>,
    conv_weight: B::Rows,
    rates: B::Rows,
    snapshots: B::Kv,
    log: B::Rows,
    step: B::Step,
    free_entries: Vec<usize>,
}

impl<'a, B: Ops> Layer<'a, B> {
    fn new(backend: &'a B, inputs: &'a Inputs, sequences: usize) -> Result<Self, DeviceError> {
        let heads = inputs.heads;
        let attention = Heads { query: 1, kv: 1, dim: 16 };
        let kv = KvShape { layers: 1, heads: attention, blocks: Blocks(1) };
        let entries = sequences * LOG_ENTRIES;
        let mut free_entries = Vec::from_iter(0..entries);
        Rng::with_seed(SEED).shuffle(&mut free_entries);
        Ok(Self {
            backend,
            inputs,
            recorder: Recorder::new(backend),
            conv_weight: backend.upload(&inputs.conv_weight, heads.channels())?,
            rates: backend.upload(&inputs.rates, heads.value)?,
            snapshots: backend.states(heads.snapshot_pool(LAYER + 1, Blocks(2 * sequences)))?,
            log: backend.upload(&vec![f32::NAN; entries * heads.log_width()], heads.log_width())?,
            step: backend.step(sequences * TOKENS, 2 * TOKENS, kv)?,
            free_entries,
        })
    }

    /// Runs a batch whose rows are the text's tokens at `positions`, or else NaN. Returns the convolution's output and
    /// the delta rule's.
    fn run(
        &mut self,
        batch: &Batch,
        positions: &[Option<usize>],
    ) -> Result<[Output; 2], DeviceError> {
        let backend = self.backend;
        let heads = self.inputs.heads;
        let width = heads.projected_width();
        let poison = vec![f32::NAN; width];
        let row = |position: &Option<usize>| {
            position.map_or(&*poison, |at| &self.inputs.projected[at * width..][..width])
        };
        let projected =
            backend.upload(&Vec::from_iter(positions.iter().flat_map(row).copied()), width)?;
        let mut qkv = backend.rows(positions.len(), heads.channels())?;
        let mut out = backend.rows(positions.len(), heads.value_width())?;
        backend.stage(batch, &mut self.step);
        let state = &mut RecurrentState {
            heads,
            snapshots: &self.snapshots,
            layer: LAYER,
            log: &mut self.log,
        };
        backend.causal_conv(&projected, &self.conv_weight, &self.step, state, &mut qkv);
        let conv = self.recorder.rows("the convolution", Precision::Fp32, &qkv)?;
        backend.gated_delta_rule(&mut qkv, &projected, &self.rates, &self.step, state, &mut out);
        Ok([conv, self.recorder.rows("the delta rule", Precision::Fp32, &out)?])
    }

    /// Runs a batch that has no rows.
    fn store_snapshots(&mut self, batch: &Batch) -> Result<(), DeviceError> {
        self.backend.stage(batch, &mut self.step);
        let heads = self.inputs.heads;
        let state = &mut RecurrentState {
            heads,
            snapshots: &self.snapshots,
            layer: LAYER,
            log: &mut self.log,
        };
        self.backend.store_snapshots(&self.step, state);
        self.backend.wait(0)
    }

    /// The page of a sequence's snapshot, as fp32 values.
    fn snapshot(&mut self, sequence: &Sequence) -> Result<Output, DeviceError> {
        let block = sequence.snapshot.expect("it has stored one");
        let mut page = vec![0.0; self.snapshots.page_bytes() / size_of::<f32>()];
        self.snapshots.read(LAYER, &[block], bytemuck::cast_slice_mut(&mut page))?;
        Ok(self.recorder.values("a snapshot", Precision::Exact, page))
    }
}

/// What the whole text gives in one step.
struct Prefill {
    /// Of the convolution, and of the delta rule.
    outputs: [Output; 2],
    snapshot: Output,
}

/// Its snapshot overwrites zeros, where those of the scripts overwrite NaN.
fn prefill<B: Ops>(backend: &B, inputs: &Inputs) -> Result<Prefill, DeviceError> {
    let mut layer = Layer::new(backend, inputs, 1)?;
    let mut sequence = Sequence::new(0);
    sequence.blocks.iter().try_for_each(|block| layer.snapshots.clear(*block))?;
    let mut batch = Batch::default();
    let positions =
        sequence.push(Advance::chain(TOKENS).storing(TOKENS), &mut batch, &mut layer.free_entries);
    let outputs = layer.run(&batch, &positions)?;
    Ok(Prefill { outputs, snapshot: layer.snapshot(&sequence)? })
}

/// Checks the rows that are tokens of the text against those of the prefill.
fn check_rows(mut got: Output, positions: &[Option<usize>], prefill: &Output) -> Result<(), Error> {
    let width = prefill.values.len() / TOKENS;
    // Rows that are missing become NaN, and fail.
    got.values.resize(positions.len() * width, f32::NAN);
    let mut wanted = got.values.clone();
    for (row, position) in wanted.chunks_mut(width).zip(positions) {
        position.inspect(|at| row.copy_from_slice(&prefill.values[at * width..][..width]));
    }
    got.check_repeats(&wanted)
}

/// Runs the [`SCRIPTS`] side by side. The second sequence follows the first one's, but all its rows are NaN.
fn check_scripts<B: Ops>(backend: &B, inputs: &Inputs, prefill: &Prefill) -> Result<(), Error> {
    const POISONED: usize = 1;
    let mut scripts = SCRIPTS.to_vec();
    scripts.insert(POISONED, SCRIPTS[0]);
    let mut layer = Layer::new(backend, inputs, scripts.len())?;
    let mut sequences = Vec::from_iter((0..scripts.len()).map(Sequence::new));
    let mut blocks = sequences.iter().flat_map(|sequence| sequence.blocks);
    blocks.try_for_each(|block: BlockId| layer.snapshots.poison(block, 0))?;
    for step in 0..SCRIPTS[0].len() {
        let mut batch = Batch::default();
        let mut positions = Vec::new();
        for (index, (sequence, script)) in sequences.iter_mut().zip(&scripts).enumerate() {
            let own = sequence.push(script[step], &mut batch, &mut layer.free_entries);
            positions
                .extend(own.into_iter().map(|position| position.filter(|_| index != POISONED)));
        }
        if positions.is_empty() {
            layer.store_snapshots(&batch)?;
            continue;
        }
        for (got, wanted) in layer.run(&batch, &positions)?.into_iter().zip(&prefill.outputs) {
            check_rows(got, &positions, wanted)?;
        }
    }
    sequences.remove(POISONED);
    sequences
        .iter()
        .try_for_each(|sequence| layer.snapshot(sequence)?.check_same_bits(&prefill.snapshot))
}

/// A rank that has only the last key head gets the same outputs, and the same bytes in its snapshot.
fn check_last_key_head<B: Ops>(backend: &B, inputs: &Inputs, whole: &Prefill) -> Result<(), Error> {
    let heads = inputs.heads;
    let own_inputs = inputs.of_last_key_head();
    let Prefill { outputs: [_, out], snapshot } = prefill(backend, &own_inputs)?;
    let own = heads.value_width() - own_inputs.heads.value_width()..heads.value_width();
    out.check_repeats(&columns(&whole.outputs[1].values, heads.value_width(), own))?;
    snapshot.check_repeats(&whole.snapshot.values[(heads.key - 1) * heads.snapshot_head_pitch()..])
}

/// The gated norm and the sigmoid gate, into fp32 rows and into operands.
fn gates<B: Ops>(backend: &B, heads: DeltaHeads) -> Outputs {
    const ROWS: usize = 3;
    let rng = &mut Rng::with_seed(SEED);
    let mut random = |rows: usize, width: usize| {
        backend.upload(&Vec::from_iter(values(rng, rows * width).iter().map(|x| 4.0 * x)), width)
    };
    let width = heads.value_width();
    let x = random(ROWS, width)?;
    let gate = random(ROWS, width)?;
    let projected = random(ROWS, heads.projected_width())?;
    let weight = random(1, heads.value_dim)?;
    let mut recorder = Recorder::new(backend);
    let mut all = Vec::new();
    for (dtype, precision) in [(Dtype::F32, Precision::Fp32), (Dtype::Bf16, Precision::Rounded)] {
        let mut out = backend.operands(ROWS, width, dtype)?;
        backend.gated_norm(&x, &projected, heads, &weight, 1e-2, &mut out);
        all.push(recorder.rows("the gated norm", precision, &out)?);
        backend.sigmoid_gate(&x, &gate, &mut out);
        all.push(recorder.rows("the sigmoid gate", precision, &out)?);
    }
    Ok(all)
}

/// What a prefill and the gates give.
pub fn outputs<B: Ops>(backend: &B, heads: DeltaHeads) -> Outputs {
    let Prefill { outputs, .. } = prefill(backend, &Inputs::new(heads))?;
    Ok(outputs.into_iter().chain(gates(backend, heads)?).collect())
}

pub fn check<B: Ops>(backend: &B, heads: DeltaHeads, tolerance: f32) -> Result<(), Error> {
    let inputs = &Inputs::new(heads);
    let whole = prefill(backend, inputs)?;
    let gates = gates(backend, heads)?;
    for (got, want) in
        whole.outputs.iter().chain(&gates).zip(outputs(&Reference::default(), heads)?)
    {
        got.check_against_reference(&want.values, tolerance)?;
    }
    check_scripts(backend, inputs, &whole)?;
    if heads.key > 1 {
        check_last_key_head(backend, inputs, &whole)?;
    }
    Ok(())
}
