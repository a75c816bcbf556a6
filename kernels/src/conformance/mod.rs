//! Holds a backend to the [`Reference`], and to row invariance, on seeded inputs.
//!
//! KV pools start full of NaN, so that a read of a masked slot shows.

mod cases;
mod compare;
mod pages;
mod quantized;
mod shapes;
mod states;
mod suite;

use fastrand::Rng;

use self::cases::{Case, cases, quantized_cases, run};
pub use self::compare::{Mismatch, Oracle};
pub use self::quantized::{random_rows, schemes};
pub use self::suite::{Check, Failure, checks, quantized_checks, shape_checks};
use crate::math::{from_bf16, to_bf16};
use crate::{DeviceError, Dtype, Format, KvDtype, Ops, Shapes};

/// The seed of every check's inputs.
pub const SEED: u64 = 7;

fn run_all<B: Ops>(backend: &B, checks: &[Check], tolerance: f32) -> Result<(), Failure> {
    checks.iter().try_for_each(|check| check.run(backend, tolerance))
}

/// Runs the [`checks`] of plain weights and bf16 KV, up to the first that fails.
pub fn check<B: Ops>(backend: &B, tolerance: f32) -> Result<(), Failure> {
    run_all(backend, &checks(), tolerance)
}

/// Runs the [`quantized_checks`], up to the first that fails.
pub fn check_quantized<B: Ops>(backend: &B, tolerance: f32) -> Result<(), Failure> {
    run_all(backend, &quantized_checks(B::ROTATES), tolerance)
}

/// Runs a model's [`shape_checks`], up to the first that fails. A GPU node does so before it joins.
pub fn check_shapes<B: Ops>(backend: &B, shapes: &Shapes, tolerance: f32) -> Result<(), Failure> {
    run_all(backend, &shape_checks(shapes, backend.kv_dtype()), tolerance)
}

/// All outputs of the small cases, for pinning the arithmetic.
pub fn outputs<B: Ops>(backend: &B) -> Result<Vec<f32>, DeviceError> {
    outputs_of(backend, cases())
}

/// All outputs of the small cases of [`check_quantized`].
pub fn quantized_outputs<B: Ops>(backend: &B) -> Result<Vec<f32>, DeviceError> {
    outputs_of(&backend.fork()?.with_kv_dtype(KvDtype::Int8), quantized_cases(B::ROTATES))
}

fn outputs_of<B: Ops>(backend: &B, cases: Vec<Case>) -> Result<Vec<f32>, DeviceError> {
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
    let values = values(&mut Rng::with_seed(SEED), 65_521).into_iter().map(|value| value / 32.0);
    repeated(&stored(Dtype::Bf16, &Vec::from_iter(values)), 1, bytes)
}

/// A weight of small random values in bfloat16 or a quantized format, made quickly, for timing.
pub fn noise_weight(format: Format, outputs: usize, inputs: usize) -> Vec<u8> {
    let row_bytes = format.row_bytes(inputs);
    let Format::Quantized(scheme) = format else {
        assert_eq!(format, Format::BF16);
        return noise(outputs * row_bytes);
    };
    let period = random_rows(&mut Rng::with_seed(SEED), scheme, [61, inputs], 1.0 / 32.0);
    repeated(&period, row_bytes, outputs)
}

/// `count` rows of `width` values that repeat `rows`.
fn repeated<T: Copy>(rows: &[T], width: usize, count: usize) -> Vec<T> {
    let mut all = rows.repeat((count * width).div_ceil(rows.len()));
    all.truncate(count * width);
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
