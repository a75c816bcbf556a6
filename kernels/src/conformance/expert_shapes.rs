//! The grouped GEMM at a model's full size, in steps of every size and under every tiling.
//!
//! As for a dense weight, outputs and rows repeat a few random ones, which the reference multiplies.

use fastrand::Rng;

use super::compare::{Error, Output, Precision, Recorder};
use super::experts::{CLAMPED, Load, logits, step_of};
use super::inputs::{SEED, random_weight, repeated, values};
use super::shapes::{FORCED_ROWS, Mode, OUTPUT_PERIOD, ROW_PERIOD};
use crate::{DeviceError, Dtype, Epilogue, ExpertsShape, HostMatrix, Ops, Reference, Router};
use crate::{RowSet, TiledOperation, Weight};

/// Experts beyond those that a row uses. More would take time and memory, and try nothing new.
const SPARE_EXPERTS: usize = 3;

/// Some experts, and what goes into them.
struct GroupedGemm<B: Ops> {
    router: Router,
    weight: Weight,
    experts: B::Experts,
    bias: B::Rows,
    norm: B::Rows,
    logits: Vec<f32>,
    x: Vec<f32>,
}

impl<B: Ops> GroupedGemm<B> {
    fn new(backend: &B, router: Router, weight: Weight) -> Result<Self, DeviceError> {
        let Weight { format, inputs, outputs, is_gated, has_act_order, .. } = weight;
        let parts = 1 + usize::from(is_gated);
        let rng = &mut Rng::with_seed(SEED);
        let mut experts = backend.experts(router.experts, weight)?;
        let mut bias = Vec::new();
        for index in 0..router.experts {
            let mut order = Vec::from_iter(0..inputs as u32);
            order.sort_by_cached_key(|_| rng.u32(..));
            let order = has_act_order.then_some(&order[..]);
            let mut stored = Vec::new();
            for _ in 0..parts {
                let period = random_weight(rng, format, OUTPUT_PERIOD, inputs);
                stored.push(repeated(&period, format.row_bytes(inputs), outputs));
                bias.extend(repeated(&values(rng, OUTPUT_PERIOD), 1, outputs));
            }
            let parts = stored
                .iter()
                .map(|bytes| HostMatrix { order, ..HostMatrix::new(format, inputs, bytes) });
            backend.pack_expert(&mut experts, index, &Vec::from_iter(parts))?;
        }
        Ok(Self {
            router,
            weight,
            experts,
            bias: backend.upload(&bias, parts * outputs)?,
            norm: backend.upload(&values(rng, inputs), inputs)?,
            logits: logits(rng, ROW_PERIOD, router.experts, Load::Random),
            x: values(rng, ROW_PERIOD * if is_gated { 1 } else { router.active } * inputs),
        })
    }

    fn run(&self, backend: &B, name: &str, rows: usize, mode: Mode) -> Result<Output, DeviceError> {
        let Weight { format, inputs, outputs, is_gated, has_act_order, .. } = self.weight;
        let Router { experts, active, .. } = self.router;
        let dtype = format.operands();
        let x_rows = if is_gated { rows } else { rows * active };
        let x = backend.upload(&repeated(&self.x, inputs, x_rows), inputs)?;
        let is_fp32 = has_act_order || mode == Mode::FromFp32;
        let mut normed =
            backend.operands(x_rows, inputs, if is_fp32 { Dtype::F32 } else { dtype })?;
        let out_dtype = if is_gated { dtype } else { Dtype::F32 };
        let mut out = backend.operands(rows * active, outputs, out_dtype)?;
        let logits = backend.upload(&repeated(&self.logits, experts, rows), experts)?;
        let step = step_of(backend, rows, RowSet::All)?;
        let mut routing = backend.routing(rows, self.router)?;
        let epilogue = Epilogue { bias: Some(&self.bias), activation: CLAMPED };
        let mut recorder = Recorder::new(backend);
        let mut queue = || {
            backend.rms_norm(&x, &self.norm, 1e-5, &mut normed);
            backend.route(&logits, None, &step, RowSet::All, &mut routing);
            backend.grouped_gemm(&normed, &self.experts, &epilogue, &routing, &mut out);
        };
        if mode == Mode::Replayed {
            queue();
            backend.build_graph()?;
        }
        queue();
        recorder.rows(name, Precision::Rounded.with(format), &out)
    }
}

pub fn check_experts<B: Ops>(
    backend: &B,
    ExpertsShape { router, weight }: ExpertsShape,
    most_rows: usize,
    tolerance: f32,
) -> Result<(), Error> {
    let router = Router::top_k(router.experts.min(router.active + SPARE_EXPERTS), router.active);
    let plain = &Reference::default();
    let reference = GroupedGemm::new(plain, router, Weight { outputs: OUTPUT_PERIOD, ..weight })?;
    let want = reference.run(plain, "grouped GEMM", ROW_PERIOD, Mode::Plain)?.values;
    let want = want.chunks(OUTPUT_PERIOD).flat_map(|row| repeated(row, 1, weight.outputs));
    let gemm = GroupedGemm::new(backend, router, weight)?;
    let first = gemm.run(backend, "grouped GEMM", ROW_PERIOD, Mode::Plain)?;
    first.check_against_reference(&Vec::from_iter(want), tolerance)?;

    let replayed = backend.graph_rows().iter().filter(|rows| **rows < most_rows);
    let others = [(1, Mode::Plain), (ROW_PERIOD, Mode::FromFp32), (most_rows, Mode::Plain)];
    for (rows, mode) in replayed.map(|rows| (*rows, Mode::Replayed)).chain(others) {
        let name = format!("grouped GEMM of {rows} rows");
        gemm.run(backend, &name, rows, mode)?.check_same_bits(&first)?;
    }
    for tiling in backend.tilings(TiledOperation::GroupedGemm) {
        backend.force_tiling(Some(&tiling.name));
        let name = format!("grouped GEMM of {FORCED_ROWS} rows by {tiling}");
        gemm.run(backend, &name, FORCED_ROWS, Mode::Plain)?.check_same_bits(&first)?;
    }
    Ok(())
}
