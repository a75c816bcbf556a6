//! Holds a backend to the [`Reference`], and to row invariance, on seeded inputs.
//!
//! KV pools start full of NaN, so that a read of a masked slot shows.

mod cases;
mod quantized;
mod shapes;
mod states;

use fastrand::Rng;

use self::cases::{Case, cases, quantized_cases, run};
pub use self::quantized::{random_rows, schemes};
pub use self::shapes::{Shapes, Weight, check_shapes};
use crate::math::{from_bf16, to_bf16};
use crate::{Backend, DeviceError, Dtype, Format, Heads, KvDtype, Reference};

/// Why a backend failed the suite.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Failure {
    #[error("{case}: value {index} is {got}, but the reference gives {want}")]
    Mismatch { case: String, index: usize, got: f32, want: f32 },
    #[error("{case}: value {index} is {got}, but the same row gave {earlier} in another step")]
    Variant { case: String, index: usize, got: f32, earlier: f32 },
    #[error(transparent)]
    Device(#[from] DeviceError),
}

/// How far an output may stray on a device that has an order and roundings of its own.
#[derive(Clone, Copy)]
enum Precision {
    Exact,
    /// A few fp32 operations in another order.
    Fp32,
    /// A long sum, perhaps of factors that were rounded to f16.
    Sum,
    /// A result that was rounded to 16 bits, or a product of two sums.
    Rounded,
    Attention,
    /// A product whose inputs a CPU narrows to eight bits and a GPU does not.
    Quantized,
}

impl Precision {
    /// The same for a product with weights of this format.
    fn with(self, format: Format) -> Self {
        if let Format::Quantized(_) = format { Self::Quantized } else { self }
    }

    /// Its part of a backend's tolerance.
    fn share(self) -> f32 {
        match self {
            Self::Exact => 0.0,
            Self::Fp32 => 0.0005,
            Self::Sum => 0.05,
            Self::Rounded => 0.5,
            Self::Attention => 1.0,
            Self::Quantized => 2.0,
        }
    }
}

/// What one operation gave.
struct Output {
    name: &'static str,
    precision: Precision,
    values: Vec<f32>,
}

impl Output {
    fn new(name: &'static str, precision: Precision, values: Vec<f32>) -> Self {
        Self { name, precision, values }
    }

    /// Checks `got` against this output of the reference.
    fn compare(&self, case: &str, got: &[f32], tolerance: f32) -> Result<(), Failure> {
        // Values that the CPU's denormal rule makes zero are smaller than this.
        const NEGLIGIBLE: f32 = 1e-9;
        let squares: f64 = self.values.iter().map(|want| f64::from(*want).powi(2)).sum();
        let typical = (squares / self.values.len() as f64).sqrt() as f32 + NEGLIGIBLE;
        let allowed = tolerance * self.precision.share();
        for index in 0..got.len().max(self.values.len()) {
            let [got, want] = [got, &self.values].map(|all| *all.get(index).unwrap_or(&f32::NAN));
            let is_close = (got - want).abs() < allowed * (typical + want.abs());
            if want.is_nan() || (got.to_bits() != want.to_bits() && !is_close) {
                let case = format!("{} of {case}", self.name);
                return Err(Failure::Mismatch { case, index, got, want });
            }
        }
        Ok(())
    }
}

fn check_case<B: Backend>(backend: &B, case: Case, tolerance: f32) -> Result<(), Failure> {
    let mut pairs = run(backend, case)?.into_iter().zip(run(&Reference(backend.kv_dtype()), case)?);
    pairs.try_for_each(|(got, want)| want.compare(&format!("{case:?}"), &got.values, tolerance))
}

/// Runs the whole suite. With a `tolerance` of zero the bits must be the reference's. Otherwise
/// attention may differ by that much, relative to a value's size plus the typical size; other
/// operations by less; and sampled tokens not at all.
pub fn check<B: Backend>(backend: &B, tolerance: f32) -> Result<(), Failure> {
    // The cases of states only move values, so they are not among the pinned ones.
    let mut all = cases().into_iter().chain([5, 300].map(Case::States));
    all.try_for_each(|case| check_case(backend, case, tolerance))?;
    // Rows long enough for a GPU to split their sums, and a vocabulary that fills its largest block.
    let weights = [
        (Dtype::Bf16, 8192, 19, false),
        (Dtype::F16, 4200, 34, false),
        (Dtype::F32, 2050, 18, false),
        (Dtype::Bf16, 330, 263, true),
    ]
    .map(|(dtype, inputs, outputs, is_gated)| Weight {
        format: Format::Plain(dtype),
        inputs,
        outputs,
        is_gated,
    });
    let heads = Heads { query: 6, kv: 2, dim: 128 };
    let shapes = Shapes { weights: weights.into(), heads, logits: 17_000, vocab: 16_901, rows: 70 };
    check_shapes(backend, &shapes, tolerance)
}

/// The same for quantized weights and eight-bit KV.
pub fn check_quantized<B: Backend>(backend: &B, tolerance: f32) -> Result<(), Failure> {
    let backend = &backend.fork()?.with_kv_dtype(KvDtype::Int8);
    quantized_cases(B::ROTATES)
        .into_iter()
        .try_for_each(|case| check_case(backend, case, tolerance))?;
    let weight = |format, inputs, is_gated| Weight {
        format: Format::Quantized(format),
        inputs,
        outputs: 35,
        is_gated,
    };
    let weights = vec![weight(schemes()[0], 1200, false), weight(schemes()[5], 330, true)];
    let heads = Heads { query: 2, kv: 1, dim: 128 };
    check_shapes(backend, &Shapes { weights, heads, logits: 40, vocab: 40, rows: 70 }, tolerance)
}

/// All outputs of the small cases, for pinning the arithmetic.
pub fn outputs<B: Backend>(backend: &B) -> Result<Vec<f32>, DeviceError> {
    outputs_of(backend, cases())
}

/// The same for those of [`check_quantized`].
pub fn quantized_outputs<B: Backend>(backend: &B) -> Result<Vec<f32>, DeviceError> {
    outputs_of(&backend.fork()?.with_kv_dtype(KvDtype::Int8), quantized_cases(B::ROTATES))
}

fn outputs_of<B: Backend>(backend: &B, cases: Vec<Case>) -> Result<Vec<f32>, DeviceError> {
    let outputs: Result<Vec<_>, _> = cases.into_iter().map(|case| run(backend, case)).collect();
    Ok(outputs?.into_iter().flatten().flat_map(|output| output.values).collect())
}

/// Values from −1 to 1, among them zeros, denormals, and ones whose products would be denormal.
fn values(rng: &mut Rng, count: usize) -> Vec<f32> {
    let scales = [0.0, 1e-39, 1e-20, 1e-15];
    let mut value = || {
        let scale = scales.get(rng.u32(0..40) as usize).unwrap_or(&1.0);
        rng.i32(-1_000_000..1_000_000) as f32 / 1e6 * scale
    };
    (0..count).map(|_| value()).collect()
}

/// So many bytes of small random bfloat16 values, made quickly. For timing: zeros take less power
/// than real weights, and can be faster.
pub fn noise(bytes: usize) -> Vec<u8> {
    let values = values(&mut Rng::with_seed(7), 65_521).into_iter().map(|value| value / 32.0);
    let period = stored(Dtype::Bf16, &Vec::from_iter(values));
    let mut all = period.repeat(bytes.div_ceil(period.len()));
    all.truncate(bytes);
    all
}

/// Values that bfloat16 holds exactly. A GPU rounds queries so. Rounding them for every backend
/// keeps that error, which grows with the scores, out of the tolerance.
fn rounded(values: &[f32]) -> Vec<f32> {
    values.iter().map(|value| from_bf16(to_bf16(*value))).collect()
}

/// Values as a checkpoint stores them.
fn stored(dtype: Dtype, values: &[f32]) -> Vec<u8> {
    match dtype {
        Dtype::Bf16 => values.iter().flat_map(|x| to_bf16(*x).to_le_bytes()).collect(),
        Dtype::F16 => values.iter().flat_map(|x| half::f16::from_f32(*x).to_le_bytes()).collect(),
        Dtype::F32 => values.iter().flat_map(|x| x.to_le_bytes()).collect(),
    }
}
