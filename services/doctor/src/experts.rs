//! Times the kernels of a layer of experts, on random values.

use std::collections::HashSet;

use tandem_domain::{Blocks, Sampling};
use tandem_kernels::conformance::noise_weight;
use tandem_kernels::{Activation, DeviceError, Epilogue, ExpertsShape, HostMatrix, KvShape, Ops};
use tandem_kernels::{KvDtype, Router, RowSet, Shapes, TiledOperation, Weight};

use crate::baseline::{Baseline, seconds};
use crate::check::{Figure, Record};
use crate::inputs::{batch, random_rows};
use crate::kernels::{CALLS, time, time_variants, with_rows};
use crate::subject::{MoeShape, Precision, StepShape, packed_bytes, parameters};
use crate::timings::Timings;

/// Router logits by which each row chooses its experts at random, and how many experts they wake.
fn random_logits(rng: &mut fastrand::Rng, router: Router, rows: usize) -> (Vec<f32>, usize) {
    let mut logits = vec![0.0; rows * router.experts];
    let mut woken = HashSet::new();
    for row in logits.chunks_mut(router.experts) {
        for expert in rng.choose_multiple(0..router.experts, router.active) {
            row[expert] = 1.0;
            woken.insert(expert);
        }
    }
    (logits, woken.len())
}

fn random_experts<B: Ops>(backend: &B, shape: ExpertsShape) -> Result<B::Experts, DeviceError> {
    let Weight { format, inputs, outputs, is_gated, .. } = shape.weight;
    let values = noise_weight(format, outputs, inputs);
    let parts = vec![HostMatrix::new(format, inputs, &values); 1 + usize::from(is_gated)];
    let mut experts = backend.experts(shape.router.experts, shape.weight)?;
    for index in 0..shape.router.experts {
        backend.pack_expert(&mut experts, index, &parts)?;
    }
    Ok(experts)
}

/// Several routings of as many rows. They take turns, so that no expert is read from a cache.
struct Routings<B: Ops> {
    step: B::Step,
    /// Those of the last.
    logits: B::Rows,
    all: Vec<B::Routing>,
    mean_woken: f64,
}

impl<B: Baseline> Timings<'_, B> {
    fn routings(&self, backend: &B, rows: usize) -> Result<Routings<B>, DeviceError> {
        let router = self.subject.moe.router;
        let heads = self.subject.spec.heads();
        let pool = KvShape { layers: 1, heads, blocks: Blocks::covering(rows) };
        let mut step = backend.step(rows, rows, pool)?;
        backend.stage(&batch(StepShape::new(1, rows, rows), Sampling::GREEDY), &mut step);
        let rng = &mut fastrand::Rng::with_seed(0);
        let mut logits = backend.rows(rows, router.experts)?;
        let mut all = Vec::new();
        let mut woken = 0;
        for _ in 0..router.experts.div_ceil(rows * router.active) {
            let (values, count) = random_logits(rng, router, rows);
            let mut routing = backend.routing(rows, router)?;
            logits = backend.upload(&values, router.experts)?;
            backend.route(&logits, None, &step, RowSet::All, &mut routing);
            backend.wait(0)?;
            all.push(routing);
            woken += count;
        }
        Ok(Routings { step, logits, mean_woken: woken as f64 / all.len() as f64, all })
    }

    /// Each grouped GEMM. Its share of the bandwidth counts only the experts that are woken.
    pub(super) fn time_grouped_gemms(
        &self,
        precision: Precision,
        record: Record<'_>,
    ) -> Result<(), DeviceError> {
        let projections = self.subject.moe.projections(precision.format::<B>());
        self.tune(
            Shapes { experts: projections.into(), ..self.subject.attention_shapes() },
            KvDtype::Bf16,
        );
        for (name, shape) in ["gate and up", "down"].into_iter().zip(projections) {
            let name = format!("experts' {name}, {precision}");
            let mut row_counts = self.subject.gemm_rows.clone();
            row_counts.retain(|rows| self.wants(&with_rows(&name, *rows)));
            if row_counts.is_empty() {
                continue;
            }
            let backend = &self.backend.fork()?;
            let experts = random_experts(backend, shape)?;
            for rows in row_counts {
                record(self.time_grouped_gemm(backend, &name, &experts, shape, rows)?);
            }
        }
        Ok(())
    }

    fn time_grouped_gemm(
        &self,
        backend: &B,
        name: &str,
        experts: &B::Experts,
        ExpertsShape { router, weight }: ExpertsShape,
        rows: usize,
    ) -> Result<Figure, DeviceError> {
        let Weight { format, inputs, outputs, is_gated, .. } = weight;
        let routings = self.routings(backend, rows)?;
        let assignments = rows * router.active;
        let x_rows = if is_gated { rows } else { assignments };
        let mut x = backend.operands(x_rows, inputs, format.operands())?;
        let norm = random_rows(backend, 1, inputs)?;
        backend.rms_norm(&random_rows(backend, x_rows, inputs)?, &norm, 1e-5, &mut x);
        let mut out = match is_gated {
            true => backend.operands(assignments, outputs, format.operands())?,
            false => backend.rows(assignments, outputs)?,
        };
        let epilogue = Epilogue { bias: None, activation: Activation::SwiGlu };
        let mut multiply = |routings: &Routings<B>, turn: usize| {
            backend.grouped_gemm(&x, experts, &epilogue, &routings.all[turn], &mut out);
        };
        let calls = routings.all.len();
        let name = with_rows(name, rows);
        let mut figure = time(backend, &name, calls, |turn| multiply(&routings, turn))?;
        // A routing is planned for one variant, so each variant needs its own.
        let forced = || {
            let routings = self.routings(backend, rows)?;
            seconds(backend, calls, |turn| multiply(&routings, turn))
        };
        let expert_rows = Some(assignments.div_ceil(router.experts));
        figure.variants = time_variants(backend, TiledOperation::GroupedGemm, expert_rows, forced)?;
        if rows >= self.subject.prefill_rows {
            let operations = 2 * assignments * parameters(weight);
            figure.tflops = Some(operations as f64 / figure.value / 1e6);
        }
        self.with_bandwidth(figure, (routings.mean_woken * packed_bytes(weight) as f64) as usize)
    }

    /// What comes before the grouped GEMMs, and after.
    pub(super) fn time_routing(&self, record: Record<'_>) -> Result<(), DeviceError> {
        let MoeShape { router, hidden_size, .. } = self.subject.moe;
        for &rows in &self.subject.gemm_rows {
            let backend = &self.backend.fork()?;
            let Routings { step, logits, mut all, .. } = self.routings(backend, rows)?;
            let name = with_rows("routing", rows);
            if self.wants(&name) {
                let route = |_| backend.route(&logits, None, &step, RowSet::All, &mut all[0]);
                record(time(backend, &name, CALLS, route)?);
            }
            let name = with_rows("combining experts", rows);
            if self.wants(&name) {
                let x = random_rows(backend, rows * router.active, hidden_size)?;
                let mut out = random_rows(backend, rows, hidden_size)?;
                record(time(backend, &name, CALLS, |_| backend.combine(&x, &all[0], &mut out))?);
            }
        }
        Ok(())
    }
}
