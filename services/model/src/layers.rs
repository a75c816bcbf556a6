//! The parts that layers are made of.

use tandem_checkpoint::ModelSpec;
use tandem_kernels::{DeviceError, Ops};

pub struct Linear<B: Ops> {
    pub matrix: B::Matrix,
    pub bias: Option<B::Rows>,
}

impl<B: Ops> Linear<B> {
    pub fn forward(&self, backend: &B, x: &B::Rows, out: &mut B::Rows) {
        backend.gemm(x, &self.matrix, out);
        self.add_bias(backend, out);
    }

    fn add_bias(&self, backend: &B, out: &mut B::Rows) {
        if let Some(bias) = &self.bias {
            backend.add_bias(bias, out);
        }
    }
}

/// Adds a block's last projection to the residual stream.
pub struct ResidualAdd<B: Ops> {
    /// The model's multiplier, if it has one, with room for the rows that it multiplies.
    scaled: Option<(f32, B::Rows)>,
}

impl<B: Ops> ResidualAdd<B> {
    pub fn new(backend: &B, spec: &ModelSpec, rows: usize) -> Result<Self, DeviceError> {
        let Some(multipliers) = spec.multipliers else { return Ok(Self { scaled: None }) };
        Ok(Self { scaled: Some((multipliers.residual, backend.rows(rows, spec.hidden_size)?)) })
    }

    pub fn apply(&mut self, backend: &B, linear: &Linear<B>, x: &B::Rows, residual: &mut B::Rows) {
        match &mut self.scaled {
            Some((multiplier, branch)) => {
                linear.forward(backend, x, branch);
                backend.add_scaled(branch, *multiplier, residual);
            }
            None => {
                backend.add_gemm(x, &linear.matrix, residual);
                linear.add_bias(backend, residual);
            }
        }
    }
}

pub struct RmsNorm<B: Ops> {
    pub weight: B::Rows,
    pub eps: f32,
}

impl<B: Ops> RmsNorm<B> {
    /// Writes the normalised `x` to `out`, and returns that.
    pub fn forward<'a>(&self, backend: &B, x: &B::Rows, out: &'a mut B::Rows) -> &'a B::Rows {
        backend.rms_norm(x, &self.weight, self.eps, out);
        out
    }
}
