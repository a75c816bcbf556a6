//! Times each kernel alone, on random values.

use std::collections::BTreeMap;

use tandem_domain::{Blocks, Sampling};
use tandem_kernels::conformance::{noise, noise_weight};
use tandem_kernels::{DeviceError, Dtype, Format, HostMatrix, KvDtype, KvShape, LaunchLog};
use tandem_kernels::{Softmax, TiledOperation, Weight};

use crate::baseline::{Baseline, seconds};
use crate::check::{Alternative, Figure, Record, Target};
use crate::inputs::{batch, blocks, fill, random_rows};
use crate::subject::{Precision, StepShape, kv_name, packed_bytes, parameters};
use crate::timings::Timings;

/// Calls in a row of a kernel that takes microseconds.
pub(super) const CALLS: usize = 8;

/// The name of a figure that is taken at so many rows.
pub(super) fn with_rows(name: &str, rows: usize) -> String {
    format!("{name}, {rows} row{}", if rows == 1 { "" } else { "s" })
}

/// The figure for one of `calls` calls of `queue`, with the kernels that it launches.
pub(super) fn time<B: Baseline>(
    backend: &B,
    name: &str,
    calls: usize,
    queue: impl FnMut(usize),
) -> Result<Figure, DeviceError> {
    let mut launches = LaunchLog::start(backend);
    let figure = Figure::time(name, seconds(backend, calls, queue)?);
    Ok(Figure { kernels: launches.take(backend), ..figure })
}

/// Calls `seconds` with each variant of the operation forced, the fastest first in the result. With the
/// `rows` that share a weight, hopeless variants are left out.
pub(super) fn time_variants<B: Baseline>(
    backend: &B,
    operation: TiledOperation,
    rows: Option<usize>,
    mut seconds: impl FnMut() -> Result<f64, DeviceError>,
) -> Result<Vec<Alternative>, DeviceError> {
    let mut timed = Vec::new();
    for variant in backend.tilings(operation) {
        if rows.is_some_and(|rows| variant.is_hopeless(rows)) {
            continue;
        }
        backend.force_tiling(Some(&variant.name));
        timed.push(Alternative { microseconds: 1e6 * seconds()?, name: variant.name });
    }
    backend.force_tiling(None);
    timed.sort_by(|a, b| a.microseconds.total_cmp(&b.microseconds));
    Ok(timed)
}

impl<B: Baseline> Timings<'_, B> {
    pub(super) fn wants(&self, figure: &str) -> bool {
        self.only_figure.as_ref().is_none_or(|only| only == figure)
    }

    pub(super) fn with_bandwidth(
        &self,
        figure: Figure,
        bytes: usize,
    ) -> Result<Figure, DeviceError> {
        let share = self.share_of_bandwidth(bytes, figure.value / 1e6)?;
        Ok(Figure { share_of_bandwidth: Some(share), ..figure })
    }

    pub(super) fn time_gemms(
        &self,
        precision: Precision,
        record: Record<'_>,
    ) -> Result<(), DeviceError> {
        self.tune(self.subject.dense_shapes::<B>(precision), KvDtype::Bf16);
        // For each row count of prefill, the microseconds of a layer's GEMMs and of the rival's.
        let mut layer = BTreeMap::<usize, (f64, f64)>::new();
        let mut outcome = Ok(());
        for (name, weight) in self.subject.weights::<B>(precision) {
            // Only the rows that sample get logits.
            let most_rows =
                if name == "logits" { self.subject.prefill_rows - 1 } else { usize::MAX };
            let name = format!("{name}, {precision}");
            let timed = self.time_gemm(&name, weight, most_rows, &mut |rows, figure| {
                if let Some(alternative) = &figure.baseline {
                    let (ours, rival) = layer.entry(rows).or_default();
                    *ours += figure.value;
                    *rival += alternative.microseconds;
                }
                record(figure);
            });
            outcome = outcome.and(timed);
        }
        outcome?;
        let target = Target::AtLeast(self.backend.prefill_target());
        for (rows, (ours, rival)) in layer {
            let name = with_rows(&format!("prefill / {}", B::RIVAL), rows);
            record(Figure::ratio(name, rival / ours, self.subject.is_large().then_some(target)));
        }
        Ok(())
    }

    fn time_gemm(
        &self,
        name: &str,
        weight: Weight,
        most_rows: usize,
        record: &mut dyn FnMut(usize, Figure),
    ) -> Result<(), DeviceError> {
        let label = |rows: usize| with_rows(name, rows);
        let mut row_counts = self.subject.gemm_rows.clone();
        row_counts.retain(|rows| *rows <= most_rows && self.wants(&label(*rows)));
        if row_counts.is_empty() {
            return Ok(());
        }
        // A queue of its own, which takes its graphs and their memory with it.
        let backend = &self.backend.fork()?;
        let Weight { format, inputs, outputs, is_gated, .. } = weight;
        let values = noise_weight(format, outputs, inputs);
        let part = HostMatrix::new(format, inputs, &values);
        let parts = vec![part; 1 + usize::from(is_gated)];
        let pack =
            |_| if is_gated { backend.gated_matrix(part, part) } else { backend.matrix(&parts) };
        // Copies take turns, so that none is read from a cache.
        let copies = 0..self.subject.uncached_bytes.div_ceil(packed_bytes(weight));
        let copies = copies.map(pack).collect::<Result<Vec<_>, _>>()?;
        let norm = random_rows(backend, 1, inputs)?;
        let dtype = format.operands();
        for rows in row_counts {
            let mut x = backend.operands(rows, inputs, dtype)?;
            let mut out =
                backend.operands(rows, outputs, if is_gated { dtype } else { Dtype::F32 })?;
            backend.rms_norm(&random_rows(backend, rows, inputs)?, &norm, 1e-5, &mut x);
            let mut queue = |copy: usize| backend.gemm(&x, &copies[copy], &mut out);
            let mut figure = time(backend, &label(rows), copies.len(), &mut queue)?;
            let gemm = TiledOperation::Gemm(format);
            let forced = || seconds(backend, copies.len(), &mut queue);
            figure.variants = time_variants(backend, gemm, Some(rows), forced)?;
            if rows < self.subject.prefill_rows {
                record(rows, self.with_bandwidth(figure, packed_bytes(weight))?);
                continue;
            }
            figure.tflops = Some((2 * rows * parameters(weight)) as f64 / figure.value / 1e6);
            if format == Format::BF16 {
                let result = (!is_gated).then(|| backend.download(&out)).transpose()?;
                let best = backend.best_gemm(&x, rows, &parts, result.as_deref())?;
                figure.baseline = best.map(|seconds| Alternative {
                    name: B::RIVAL.into(),
                    microseconds: seconds * 1e6,
                });
            }
            record(rows, figure);
        }
        Ok(())
    }

    pub(super) fn time_attention(
        &self,
        dtype: KvDtype,
        record: Record<'_>,
    ) -> Result<(), DeviceError> {
        self.tune(self.subject.attention_shapes(), dtype);
        let heads = self.subject.spec.heads();
        let queries = heads.query * heads.dim;
        for &shape in &self.subject.attention {
            let backend = &self.backend.fork()?.with_kv_dtype(dtype);
            let layer_bytes = blocks(shape).0 * backend.page_bytes(heads);
            // Layers take turns, so that none is read from a cache.
            let layers = self.subject.uncached_bytes.div_ceil(layer_bytes);
            let pool = KvShape { layers, heads, blocks: blocks(shape) };
            let kv = backend.kv(pool)?;
            fill(&kv)?;
            let mut step = backend.step(shape.rows(), shape.context, pool)?;
            let mut qkv = random_rows(backend, shape.rows(), heads.qkv_width())?;
            let mut out = backend.operands(shape.rows(), queries, Dtype::Bf16)?;
            let batch = batch(shape, Sampling::GREEDY);
            backend.stage(&batch, &mut step);

            let name = format!("attention, {}, {shape}", kv_name(dtype));
            if self.wants(&name) {
                let softmax = Softmax::plain(heads);
                let calls = if shape.rows_each == 1 { layers } else { 1 };
                let mut attend = |step: &B::Step, layer| {
                    backend.attend(&qkv, step, &kv, layer, &softmax, &mut out);
                };
                let mut figure = time(backend, &name, calls, |layer| attend(&step, layer))?;
                figure.variants = time_variants(backend, TiledOperation::Attention, None, || {
                    // Keys are split when a step is staged.
                    backend.stage(&batch, &mut step);
                    seconds(backend, calls, |layer| attend(&step, layer))
                })?;
                if shape.rows_each == 1 {
                    figure = self.with_bandwidth(figure, layer_bytes)?;
                } else {
                    let pairs = shape.rows() * (shape.context - shape.rows_each / 2);
                    figure.tflops = Some((4 * pairs * queries) as f64 / figure.value / 1e6);
                }
                record(figure);
            }
            let name = format!("RoPE and KV write, {}, {} rows", kv_name(dtype), shape.rows());
            if self.wants(&name) && shape.rows_each > 1 {
                let angles = random_rows(backend, shape.context, heads.dim)?;
                let store = |_| backend.rope_and_store(&mut qkv, Some(&angles), &step, &kv, 0);
                record(time(backend, &name, CALLS, store)?);
            }
        }
        Ok(())
    }

    /// The kernels that take one row each, at one row, where they are all latency.
    pub(super) fn time_rowwise(&self, record: Record<'_>) -> Result<(), DeviceError> {
        let backend = &self.backend.fork()?;
        let hidden_size = self.subject.spec.hidden_size;
        let heads = self.subject.spec.heads();
        let embeddings = self.subject.spec.vocab_size;
        let mut step = backend.step(1, 16, KvShape { layers: 1, heads, blocks: Blocks(1) })?;
        let mut sampled = backend.sampled_tokens(1)?;
        let table = backend.matrix(&[HostMatrix::new(
            Format::BF16,
            hidden_size,
            &noise(2 * hidden_size),
        )])?;
        let x = random_rows(backend, 1, hidden_size)?;
        let logits = random_rows(backend, 1, embeddings)?;
        let mut out = backend.rows(1, hidden_size)?;
        let mut measure = |name: &str, queue: &mut dyn FnMut(usize)| {
            if self.wants(name) {
                record(time(backend, name, CALLS, queue)?);
            }
            Ok::<_, DeviceError>(())
        };

        let one_row = StepShape::new(1, 1, 1);
        backend.stage(&batch(one_row, Sampling::GREEDY), &mut step);
        measure("embedding, 1 row", &mut |_| backend.embed(&table, &step, &sampled, &mut out))?;
        measure("norm, 1 row", &mut |_| backend.rms_norm(&x, &x, 1e-5, &mut out))?;
        measure("gather, 1 row", &mut |_| backend.gather(&x, &step, &mut out))?;
        let cut = Sampling { temperature: 0.8, top_k: 50, top_p: 0.9, min_p: 0.0 };
        for (name, sampling) in
            [("sampling, greedy", Sampling::GREEDY), ("sampling, top-k and top-p", cut)]
        {
            backend.stage(&batch(one_row, sampling), &mut step);
            measure(name, &mut |_| backend.sample(&logits, embeddings, &step, &mut sampled))?;
        }
        Ok(())
    }
}
