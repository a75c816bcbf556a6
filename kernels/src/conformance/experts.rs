//! Routing, grouped GEMMs and the sum of experts' outputs, at small and awkward shapes.

use fastrand::Rng;
use tandem_domain::{BlockId, Sampler, TokenId};

use super::compare::{Precision, Recorder};
use super::inputs::{Outputs, random_weight, staged, stored, values};
use super::schemes;
use crate::cpu::own_scheme;
use crate::quant::{Code, Scheme};
use crate::{Activation, Batch, DeviceError, Dtype, Epilogue, ExpertGroups, Feed, Format};
use crate::{HostMatrix, MAX_ACTIVE_EXPERTS, MAX_EXPERTS, Ops, Router, RowSet, Scoring, Weight};

/// Its limit is low enough for small random sums to pass it on both sides.
pub const CLAMPED: Activation = Activation::ClampedSwiGlu { alpha: 1.702, limit: 0.3 };

/// How rows spread over the experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    Random,
    /// Every row chooses the last experts, so the others stay empty.
    Skewed,
}

/// Both grouped GEMMs of a layer.
#[derive(Clone, Copy, Debug)]
pub struct ExpertsCase {
    format: Format,
    has_act_order: bool,
    /// With biases and the clamped activation.
    has_biases: bool,
    router: Router,
    load: Load,
    rows: usize,
    inputs: usize,
    outputs: usize,
}

impl std::fmt::Display for ExpertsCase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { format, has_act_order, router, load, rows, inputs, outputs, .. } = *self;
        let weight = Weight { has_act_order, ..Weight::new(format, inputs, outputs) };
        let load = format!("{load:?}").to_lowercase();
        let biases = if self.has_biases { ", biases" } else { "" };
        write!(f, "grouped GEMMs of {rows} {load} rows, {router}, {weight}{biases}")
    }
}

const SMALL: ExpertsCase = ExpertsCase {
    format: Format::BF16,
    has_act_order: false,
    has_biases: true,
    router: Router::top_k(3, 2),
    load: Load::Random,
    rows: 5,
    inputs: 165,
    outputs: 17,
};

/// Every row goes to one expert, in more than one band or tile on any backend.
const ONE_EXPERT: ExpertsCase =
    ExpertsCase { router: Router::top_k(3, 1), load: Load::Skewed, rows: 150, inputs: 40, ..SMALL };

pub fn plain_cases() -> Vec<ExpertsCase> {
    let most_empty = ExpertsCase { router: Router::top_k(40, 3), has_biases: false, ..SMALL };
    vec![
        ExpertsCase { rows: 1, inputs: 1, outputs: 1, ..SMALL },
        ExpertsCase { rows: 2, inputs: 600, outputs: 33, ..most_empty },
        ExpertsCase { format: Format::Plain(Dtype::F16), load: Load::Skewed, ..most_empty },
        ExpertsCase { format: Format::Plain(Dtype::F32), rows: 20, inputs: 70, ..SMALL },
        ExpertsCase { rows: 30, outputs: 70, ..SMALL },
        ONE_EXPERT,
    ]
}

pub fn small_case(format: Format) -> ExpertsCase {
    ExpertsCase { format, ..SMALL }
}

pub fn quantized_cases(rotates: bool) -> Vec<ExpertsCase> {
    let rotated = rotates.then(|| own_scheme(Code::U8, true));
    let all = schemes().into_iter().chain([Scheme::MXFP4]).chain(rotated);
    let mut cases = Vec::from_iter(all.map(|scheme| small_case(Format::Quantized(scheme))));
    // So many rows take a GPU's other tiling.
    let taller =
        |case: &ExpertsCase| ExpertsCase { rows: 9, inputs: 40, has_biases: false, ..*case };
    cases.extend(Vec::from_iter(cases.iter().map(taller)));
    cases.push(ExpertsCase { has_act_order: true, inputs: 128, ..cases[1] });
    cases.push(ExpertsCase { format: cases[0].format, ..ONE_EXPERT });
    cases
}

/// Between them they have every rule, and the limits.
pub fn routers() -> [Router; 7] {
    let sigmoid = Router { scoring: Scoring::Sigmoid, scale: 2.5, ..Router::top_k(40, 5) };
    [
        Router::top_k(8, 2),
        Router::top_k(3, 3),
        Router { renormalizes: false, ..Router::top_k(60, 4) },
        Router::top_k(MAX_EXPERTS, MAX_ACTIVE_EXPERTS),
        sigmoid,
        Router { groups: Some(ExpertGroups { count: 4, kept: 2 }), renormalizes: false, ..sigmoid },
        Router::GATE,
    ]
}

/// A step with `rows` rows in each [`RowSet`]. With [`RowSet::Sampled`] it has more tokens than that.
pub fn step_of<B: Ops>(backend: &B, rows: usize, row_set: RowSet) -> Result<B::Step, DeviceError> {
    let sampler = Sampler::GREEDY;
    let mut batch = Batch::default();
    for slot in 0..rows {
        let tokens = if row_set == RowSet::Sampled { 2 } else { 1 };
        batch.push(0, vec![Feed::Token(TokenId(0)); tokens], &[BlockId(0)]);
        if row_set == RowSet::Sampled {
            batch.sample(sampler, slot..slot + 1);
        }
    }
    staged(backend, &batch)
}

/// Coarse logits, so that there are ties at every cut.
pub fn logits(rng: &mut Rng, rows: usize, experts: usize, load: Load) -> Vec<f32> {
    let logit = |index: usize| match load {
        Load::Random => rng.i32(-6..6) as f32 / 4.0 * if rng.bool() { 1.0 } else { -1.0 },
        Load::Skewed => (index % experts) as f32 / 4.0,
    };
    (0..rows * experts).map(logit).collect()
}

/// Each expert's one weight is its index, so a grouped GEMM of ones shows the choices.
pub fn routing<B: Ops>(backend: &B, rng: &mut Rng, router: Router) -> Outputs {
    const ROWS: usize = 7;
    const WIDTH: usize = 37;
    let Router { experts: count, active, .. } = router;
    let format = Format::Plain(Dtype::F16);
    let mut experts = backend.experts(count, Weight::new(format, 1, 1))?;
    for index in 0..count {
        let bytes = stored(Dtype::F16, &[index as f32]);
        backend.pack_expert(&mut experts, index, &[HostMatrix::new(format, 1, &bytes)])?;
    }
    let mut routing = backend.routing(ROWS, router)?;
    let mut chosen = backend.rows(ROWS * active, 1)?;
    let bias = backend.upload(&logits(rng, 1, count, Load::Random), count)?;
    let bias = (router.scoring == Scoring::Sigmoid).then_some(&bias);
    let mut recorder = Recorder::new(backend);
    let mut all = Vec::new();
    // The second time, fewer rows meet what the first left behind.
    for (rows, row_set) in [(ROWS, RowSet::All), (2, RowSet::Sampled)] {
        let step = step_of(backend, rows, row_set)?;
        let logits = backend.upload(&logits(rng, rows, count, Load::Random), count)?;
        backend.route(&logits, bias, &step, row_set, &mut routing);
        let ones = backend.upload(&vec![1.0; rows * active], 1)?;
        let epilogue = Epilogue { bias: None, activation: Activation::SwiGlu };
        backend.grouped_gemm(&ones, &experts, &epilogue, &routing, &mut chosen);
        all.push(recorder.rows("choice of experts", Precision::Exact, &chosen)?);
        let outputs = backend.upload(&values(rng, rows * active * WIDTH), WIDTH)?;
        let mut residual = backend.upload(&values(rng, rows * WIDTH), WIDTH)?;
        backend.combine(&outputs, &routing, &mut residual);
        all.push(recorder.rows("sum of experts", Precision::Fp32, &residual)?);
    }
    Ok(all)
}

pub fn grouped_gemms<B: Ops>(backend: &B, rng: &mut Rng, case: ExpertsCase) -> Outputs {
    let ExpertsCase { format, has_act_order, has_biases, router, load, rows, inputs, outputs } =
        case;
    let count = router.experts;
    let assignments = rows * router.active;
    let step = step_of(backend, rows, RowSet::All)?;
    let mut routing = backend.routing(rows, router)?;
    let logits = backend.upload(&logits(rng, rows, count, load), count)?;
    let mut recorder = Recorder::new(backend);
    backend.route(&logits, None, &step, RowSet::All, &mut routing);
    let mut all = Vec::new();
    for (name, is_gated) in [("gated grouped GEMM", true), ("grouped GEMM", false)] {
        let parts = 1 + usize::from(is_gated);
        let weight = Weight { is_gated, has_act_order, ..Weight::new(format, inputs, outputs) };
        let mut experts = backend.experts(count, weight)?;
        for index in 0..count {
            let mut order = Vec::from_iter(0..inputs as u32);
            order.sort_by_cached_key(|_| rng.u32(..));
            // The first expert has its inputs in order, as a quantizer may leave some.
            let order = (has_act_order && index > 0).then_some(&order[..]);
            let bytes =
                Vec::from_iter((0..parts).map(|_| random_weight(rng, format, outputs, inputs)));
            let parts = bytes
                .iter()
                .map(|bytes| HostMatrix { order, ..HostMatrix::new(format, inputs, bytes) });
            backend.pack_expert(&mut experts, index, &Vec::from_iter(parts))?;
        }
        let bias = backend.upload(&values(rng, count * parts * outputs), parts * outputs)?;
        let activation = if has_biases { CLAMPED } else { Activation::SwiGlu };
        let epilogue = Epilogue { bias: has_biases.then_some(&bias), activation };
        let x = values(rng, if is_gated { rows } else { assignments } * inputs);
        let mut out = backend.rows(assignments, outputs)?;
        backend.grouped_gemm(&backend.upload(&x, inputs)?, &experts, &epilogue, &routing, &mut out);
        all.push(recorder.rows(name, Precision::Rounded.with(format), &out)?);
    }
    Ok(all)
}
