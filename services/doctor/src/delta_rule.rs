//! Times the kernels of a gated delta-rule layer, on random values.

use tandem_domain::{BlockId, Blocks, Sampling};
use tandem_kernels::{Batch, DeviceError, Dtype, KvShape, Recurrence, RecurrentState};

use crate::baseline::Baseline;
use crate::check::Record;
use crate::inputs::{batch, blocks, fill, random_rows};
use crate::kernels::{CALLS, time, with_rows};
use crate::subject::StepShape;
use crate::timings::Timings;

/// The entries that a decoding step replays on average, with a snapshot every 16 tokens.
const REPLAYED: usize = 8;

/// A step in which each sequence starts from a snapshot of its own. A prefill stores its last state, and other
/// steps log their rows.
fn recurrent_batch(shape: StepShape) -> Batch {
    let mut batch = batch(shape, Sampling::GREEDY);
    for sequence in 0..shape.sequences {
        let block = BlockId(sequence as u32);
        let entries = sequence * entries_each(shape)..(sequence + 1) * entries_each(shape);
        batch.push_recurrence(Recurrence {
            rows: sequence * shape.rows_each..(sequence + 1) * shape.rows_each,
            initial: Some(block),
            replayed: entries.clone().take(REPLAYED).collect(),
            stored: shape.is_prefill().then_some((REPLAYED + shape.rows_each, block)),
            logged: entries.skip(REPLAYED).collect(),
        });
    }
    batch
}

fn entries_each(shape: StepShape) -> usize {
    REPLAYED + if shape.is_prefill() { 0 } else { shape.rows_each }
}

impl<B: Baseline> Timings<'_, B> {
    pub(super) fn time_delta_rule(&self, record: Record<'_>) -> Result<(), DeviceError> {
        for &shape in &self.subject.hybrid.steps {
            self.time_recurrences(shape, record)?;
        }
        [1, self.subject.prefill_rows]
            .into_iter()
            .try_for_each(|rows| self.time_gates(rows, record))
    }

    /// The delta rule's share of the bandwidth counts only the snapshots that it reads.
    fn time_recurrences(&self, shape: StepShape, record: Record<'_>) -> Result<(), DeviceError> {
        let conv_name = format!("causal convolution, {shape}");
        let rule_name = format!("gated delta rule, {shape}");
        if !self.wants(&conv_name) && !self.wants(&rule_name) {
            return Ok(());
        }
        let backend = &self.backend.fork()?;
        let heads = self.subject.hybrid.delta_heads;
        let layer_bytes = shape.sequences * heads.snapshot_bytes();
        // Layers take turns, so that no snapshot is read from a cache. That is nothing to a prefill.
        let layers =
            if shape.is_prefill() { 1 } else { self.subject.uncached_bytes.div_ceil(layer_bytes) };
        let snapshots = &backend.states(heads.snapshot_pool(layers, Blocks(shape.sequences)))?;
        fill(snapshots)?;
        let pool = KvShape {
            layers: 1,
            heads: self.subject.hybrid.attention_heads,
            blocks: blocks(shape),
        };
        let mut step = backend.step(shape.rows(), shape.context, pool)?;
        backend.stage(&recurrent_batch(shape), &mut step);
        let mut log =
            random_rows(backend, shape.sequences * entries_each(shape), heads.log_width())?;
        let projected = random_rows(backend, shape.rows(), heads.projected_width())?;
        let weight = random_rows(backend, heads.conv_size, heads.channels())?;
        let rates = backend.upload(&vec![0.1; 2 * heads.value], heads.value)?;
        let mut qkv = random_rows(backend, shape.rows(), heads.channels())?;
        let mut out = backend.rows(shape.rows(), heads.value_width())?;

        if self.wants(&conv_name) {
            record(time(backend, &conv_name, layers, |layer| {
                let state = &mut RecurrentState { heads, snapshots, layer, log: &mut log };
                backend.causal_conv(&projected, &weight, &step, state, &mut qkv);
            })?);
        }
        if self.wants(&rule_name) {
            let figure = time(backend, &rule_name, layers, |layer| {
                let state = &mut RecurrentState { heads, snapshots, layer, log: &mut log };
                backend.gated_delta_rule(&mut qkv, &projected, &rates, &step, state, &mut out);
            })?;
            record(if shape.is_prefill() {
                figure
            } else {
                self.with_bandwidth(figure, layer_bytes)?
            });
        }
        Ok(())
    }

    fn time_gates(&self, rows: usize, record: Record<'_>) -> Result<(), DeviceError> {
        let backend = &self.backend.fork()?;
        let heads = self.subject.hybrid.delta_heads;
        let x = random_rows(backend, rows, heads.value_width())?;
        let projected = random_rows(backend, rows, heads.projected_width())?;
        let weight = random_rows(backend, 1, heads.value_dim)?;
        let mut out = backend.operands(rows, heads.value_width(), Dtype::Bf16)?;
        let name = with_rows("gated norm", rows);
        if self.wants(&name) {
            let norm = |_| backend.gated_norm(&x, &projected, heads, &weight, 1e-6, &mut out);
            record(time(backend, &name, CALLS, norm)?);
        }
        let name = with_rows("sigmoid gate", rows);
        if self.wants(&name) {
            record(time(backend, &name, CALLS, |_| backend.sigmoid_gate(&x, &x, &mut out))?);
        }
        Ok(())
    }
}
