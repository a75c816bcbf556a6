//! Times whole steps by the host's clock, and holds the device to its targets.

use std::sync::Arc;
use std::time::Instant;

use anyhow::ensure;
use tandem_checkpoint::Rank;
use tandem_domain::Sampling;
use tandem_kernels::conformance::noise_weight;
use tandem_kernels::{DeviceError, KvDtype, Ops};
use tandem_model::{Transformer, Weights};

use crate::baseline::{Baseline, median};
use crate::check::{Alternative, Figure, Record, Skipped, Target};
use crate::inputs::{batch, blocks, fill};
use crate::random_model::RandomModel;
use crate::subject::{Precision, StepShape, kv_name, packed_bytes};
use crate::timings::Timings;

/// More layers only take a CPU longer.
const CPU_LAYERS: usize = 2;

/// Up to so many rows, no step with quantized weights or KV should take a GPU longer than in bf16.
const COMPARED_ROWS: usize = 128;

impl<B: Baseline> Timings<'_, B> {
    /// The bytes of one layer's matrices, and of the output layer.
    fn weight_bytes(&self, precision: Precision) -> (usize, usize) {
        let [layer @ .., table] =
            self.subject.weights::<B>(precision).map(|(_, weight)| packed_bytes(weight));
        (layer.iter().sum(), table)
    }

    /// How many of the subject's layers the free memory has room for, beside KV and a step's buffers.
    pub fn fitting_layers(&self, precision: Precision) -> Result<usize, DeviceError> {
        let (layer_bytes, table_bytes) = self.weight_bytes(precision);
        let fitting =
            |free: u64| (free as usize * 4 / 5).saturating_sub(2 * table_bytes) / layer_bytes;
        let layers = self.backend.free_memory()?.map_or(CPU_LAYERS, fitting);
        Ok(layers.clamp(1, self.subject.spec.layers.len()))
    }

    pub(super) fn model(&self, precision: Precision) -> Result<RandomModel<B>, DeviceError> {
        if let Some(kept) = self.model.borrow().as_ref().filter(|kept| kept.precision == precision)
        {
            return Ok(kept.clone());
        }
        self.drop_model();
        self.tune(self.subject.dense_shapes::<B>(precision), KvDtype::Bf16);
        let layers = self.fitting_layers(precision)?;
        let mut spec = self.subject.spec.clone();
        spec.layers.truncate(layers);
        let format = precision.format::<B>();
        let of_logits = precision.logits_format::<B>();
        let weights =
            Arc::new(Weights::random(self.backend, &spec, format, of_logits, noise_weight)?);
        let (layer_bytes, table_bytes) = self.weight_bytes(precision);
        let step_bytes = layers * layer_bytes + table_bytes;
        let model = RandomModel { precision, spec, weights, step_bytes };
        self.model.replace(Some(model.clone()));
        Ok(model)
    }

    pub(super) fn time_steps(
        &self,
        precision: Precision,
        record: Record<'_>,
    ) -> anyhow::Result<()> {
        if precision != Precision::Bf16 {
            self.time_missing_bf16_steps(&self.subject.steps)?;
        }
        let model = self.model(precision)?;
        let layers = self.subject.spec.layers.len();
        let unit = format!("of the {layers} of {}", self.subject.name);
        record(Figure::new(
            format!("layers in a step, {precision}"),
            model.spec.layers.len() as f64,
            &unit,
        ));
        self.measure_bandwidth()?;
        let mut figures = Vec::new();
        let name = precision.to_string();
        let timed =
            self.time_each(&model, KvDtype::Bf16, &name, &self.subject.steps, &mut |figure| {
                figures.push(figure.clone());
                record(figure);
            });
        if let [one, eight, ..] = &figures[..] {
            let of_bandwidth = match (precision, self.is_on_gpu()) {
                (Precision::Bf16, true) => Some(0.85),
                (Precision::Bf16, false) => Some(0.8),
                (Precision::Int4, true) => Some(0.75),
                _ => None,
            };
            let target = of_bandwidth.filter(|_| self.subject.is_large()).map(Target::AtLeast);
            let share = one.share_of_bandwidth.expect("a step of one row has it");
            record(Figure::ratio(format!("decoding / bandwidth, {name}"), share, target));
            // A CPU is bound by arithmetic well before eight rows.
            let target = self.gpu_target(Target::AtMost(1.1));
            record(Figure::ratio(
                format!("8 rows / 1 row, {name}"),
                eight.value / one.value,
                target,
            ));
        }
        timed
    }

    pub(super) fn time_long_steps(&self, kv: KvDtype, record: Record<'_>) -> anyhow::Result<()> {
        self.tune(self.subject.attention_shapes(), kv);
        let mut shapes = self.subject.long_steps.clone();
        if kv != KvDtype::Bf16 && self.is_on_gpu() {
            shapes.extend(self.subject.steps.iter().filter(|step| step.rows() <= COMPARED_ROWS));
            self.time_missing_bf16_steps(&shapes)?;
        }
        let model = self.model(Precision::Bf16)?;
        self.time_each(&model, kv, &format!("bf16, {}", kv_name(kv)), &shapes, record)
    }

    fn is_on_gpu(&self) -> bool {
        self.backend.device_time().is_some()
    }

    fn gpu_target(&self, target: Target) -> Option<Target> {
        (self.is_on_gpu() && self.subject.is_large()).then_some(target)
    }

    /// The checks that time them may have been left out, or have run in another process.
    fn time_missing_bf16_steps(&self, shapes: &[StepShape]) -> anyhow::Result<()> {
        let mut missing = shapes.to_vec();
        missing.retain(|shape| !self.bf16_seconds.borrow().keys().any(|key| key.1 == *shape));
        missing.retain(|shape| shape.rows() <= COMPARED_ROWS);
        if missing.is_empty() {
            return Ok(());
        }
        let model = self.model(Precision::Bf16)?;
        match self.time_each(&model, KvDtype::Bf16, "bf16", &missing, &mut drop) {
            Err(why) if why.is::<Skipped>() => Ok(()),
            timed => timed,
        }
    }

    /// Times those of `shapes` for which there is memory.
    fn time_each(
        &self,
        model: &RandomModel<B>,
        kv: KvDtype,
        name: &str,
        shapes: &[StepShape],
        record: Record<'_>,
    ) -> anyhow::Result<()> {
        let is_bf16 = model.precision == Precision::Bf16 && kv == KvDtype::Bf16;
        let mut too_large = Vec::new();
        let mut ratios = Vec::new();
        for &shape in shapes {
            let backend = &self.backend.fork()?.with_kv_dtype(kv);
            let seconds = match time_step(backend, model, shape) {
                Err(DeviceError::OutOfMemory { .. }) => {
                    too_large.push(shape.to_string());
                    continue;
                }
                timed => timed?,
            };
            let kv_bytes = blocks(shape).0 * Rank::ONLY.block_bytes(&model.spec, backend) as usize;
            let share = self.share_of_bandwidth(model.step_bytes + kv_bytes, seconds)?;
            let key = (model.spec.layers.len(), shape);
            let in_bf16 = self.bf16_seconds.borrow().get(&key).copied().filter(|_| !is_bf16);
            if is_bf16 {
                self.bf16_seconds.borrow_mut().insert(key, seconds);
            }
            if shape.rows() <= COMPARED_ROWS {
                ratios.extend(in_bf16.map(|in_bf16| seconds / in_bf16));
            }
            let baseline =
                |seconds| Alternative { name: "bf16".into(), microseconds: 1e6 * seconds };
            record(Figure {
                baseline: in_bf16.map(baseline),
                share_of_bandwidth: Some(share),
                tokens_per_second: Some(shape.rows() as f64 / seconds),
                ..Figure::time(format!("step, {name}, {shape}"), seconds)
            });
        }
        if let Some(worst) = ratios.into_iter().reduce(f64::max) {
            let quantized = if kv == KvDtype::Bf16 { name.into() } else { kv_name(kv) };
            let name = format!("{quantized} / bf16, worst up to {COMPARED_ROWS} rows");
            record(Figure::ratio(name, worst, self.gpu_target(Target::AtMost(1.0))));
        }
        let why = || Skipped(format!("too little memory is free for {}", too_large.join(", ")));
        ensure!(too_large.is_empty(), why());
        Ok(())
    }
}

fn time_step<B: Ops>(
    backend: &B,
    model: &RandomModel<B>,
    shape: StepShape,
) -> Result<f64, DeviceError> {
    let mut sampled = backend.sampled_tokens(shape.rows())?;
    let weights = Arc::clone(&model.weights);
    let vocab = model.spec.vocab_size;
    // A GPU that runs out of memory within a step counts as failed, so this is asked before.
    let needed = Transformer::bytes(backend, &model.spec, Rank::ONLY, shape.rows())
        + blocks(shape).0 as u64 * Rank::ONLY.block_bytes(&model.spec, backend);
    if backend.free_memory()?.is_some_and(|free| free < needed) {
        return Err(DeviceError::OutOfMemory {
            device: backend.describe(),
            bytes: needed as usize,
        });
    }
    let mut runner =
        Transformer::new(backend, weights, vocab, shape.rows(), blocks(shape), &mut sampled)?;
    fill(&**runner.kv())?;
    let batch = batch(shape, Sampling::GREEDY);
    median(|| {
        let start = Instant::now();
        runner.forward(backend, &batch, &mut sampled, |_| Ok(()))?;
        backend.read_sampled(&sampled, batch.sample_requests().len())?;
        Ok(start.elapsed().as_secs_f64())
    })
}
