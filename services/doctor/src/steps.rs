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
use crate::check::{Figure, Record, Skipped, Target};
use crate::inputs::{batch, blocks, fill};
use crate::random_model::RandomModel;
use crate::subject::{Precision, StepShape, kv_name, packed_bytes};
use crate::timings::Timings;

/// More layers only take a CPU longer.
const CPU_LAYERS: usize = 2;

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
        if let ([one, eight, ..], Precision::Bf16) = (&figures[..], precision) {
            let target = |target| self.subject.is_large().then_some(target);
            let share = one.share_of_bandwidth.expect("a step of one row has it");
            record(Figure::ratio("decoding / bandwidth", share, target(Target::AtLeast(0.8))));
            // A CPU is bound by arithmetic well before eight rows.
            let on_gpu = self.backend.device_time().and(target(Target::AtMost(1.1)));
            record(Figure::ratio("8 rows / 1 row", eight.value / one.value, on_gpu));
        }
        timed
    }

    pub(super) fn time_long_steps(&self, kv: KvDtype, record: Record<'_>) -> anyhow::Result<()> {
        let model = self.model(Precision::Bf16)?;
        self.time_each(
            &model,
            kv,
            &format!("bf16, {}", kv_name(kv)),
            &self.subject.long_steps,
            record,
        )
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
        let mut too_large = Vec::new();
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
            record(Figure {
                share_of_bandwidth: Some(share),
                tokens_per_second: Some(shape.rows() as f64 / seconds),
                ..Figure::time(format!("step, {name}, {shape}"), seconds)
            });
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
