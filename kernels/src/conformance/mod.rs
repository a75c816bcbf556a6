//! Holds a backend to the [`Reference`], and to row invariance, on seeded inputs.
//!
//! KV pools start full of NaN, so that a read of a masked slot shows.

mod cases;
mod compare;
mod expert_shapes;
mod experts;
mod inputs;
mod latent;
mod logprobs;
mod pages;
mod quantized;
mod ranks;
mod recurrent;
mod recurrent_steps;
mod shapes;
mod states;
mod suite;
mod trees;
mod variants;

use self::cases::{
    Case, cases, expert_cases, five_bit_cases, logprobs_cases, quantized_cases,
    quantized_expert_cases, run,
};
pub use self::compare::{Mismatch, Oracle};
#[cfg(test)]
pub(crate) use self::experts::routers;
pub use self::inputs::{SEED, noise, noise_weight};
pub(crate) use self::inputs::{random_weight, repeated, values};
pub use self::quantized::{random_rows, schemes};
pub use self::suite::latent_checks;
pub use self::suite::{
    Check, Failure, attention_checks, check_ranks, checks, head_checks, quantized_checks,
    recurrent_check, shape_checks,
};
use crate::{DeviceError, KvDtype, Ops, Shapes};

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

/// All outputs of the small cases for mixtures of experts and their families.
pub fn expert_outputs<B: Ops>(backend: &B) -> Result<Vec<f32>, DeviceError> {
    let int8_kv = &backend.fork()?.with_kv_dtype(KvDtype::Int8);
    let quantized = outputs_of(int8_kv, quantized_expert_cases(B::ROTATES))?;
    Ok([outputs_of(backend, expert_cases())?, quantized].concat())
}

/// All outputs of the small cases for five-bit weights.
pub fn five_bit_outputs<B: Ops>(backend: &B) -> Result<Vec<f32>, DeviceError> {
    outputs_of(backend, five_bit_cases(B::ROTATES))
}

/// All outputs of the small cases for processed log-probabilities and ranks.
pub fn logprobs_outputs<B: Ops>(backend: &B) -> Result<Vec<f32>, DeviceError> {
    outputs_of(backend, logprobs_cases())
}

/// All outputs of the small cases for the gated delta rule.
pub fn recurrent_outputs<B: Ops>(backend: &B) -> Result<Vec<f32>, DeviceError> {
    let outputs = recurrent::heads().into_iter().map(|heads| recurrent::outputs(backend, heads));
    let outputs = outputs.collect::<Result<Vec<_>, _>>()?;
    Ok(outputs.into_iter().flatten().flat_map(|output| output.values).collect())
}

/// All outputs of latent attention at its small shapes, with both kinds of KV.
pub fn latent_outputs<B: Ops>(backend: &B) -> Result<Vec<f32>, DeviceError> {
    let mut all = Vec::new();
    for dtype in [KvDtype::Bf16, KvDtype::Int8] {
        for shape in latent::shapes() {
            all.extend(latent::outputs(&backend.fork()?.with_kv_dtype(dtype), shape)?);
        }
    }
    Ok(all)
}

fn outputs_of<B: Ops>(backend: &B, cases: Vec<Case>) -> Result<Vec<f32>, DeviceError> {
    let outputs: Result<Vec<_>, _> = cases.into_iter().map(|case| run(backend, case)).collect();
    Ok(outputs?.into_iter().flatten().flat_map(|output| output.values).collect())
}
