//! The parts that layers are made of.

use tandem_kernels::Ops;

pub struct Linear<B: Ops> {
    pub matrix: B::Matrix,
    pub bias: Option<B::Rows>,
}

impl<B: Ops> Linear<B> {
    pub fn forward(&self, backend: &B, x: &B::Rows, out: &mut B::Rows) {
        backend.gemm(x, &self.matrix, out);
        self.add_bias(backend, out);
    }

    /// Adds the result to `residual`.
    pub fn forward_add(&self, backend: &B, x: &B::Rows, residual: &mut B::Rows) {
        backend.add_gemm(x, &self.matrix, residual);
        self.add_bias(backend, residual);
    }

    fn add_bias(&self, backend: &B, out: &mut B::Rows) {
        if let Some(bias) = &self.bias {
            backend.add_bias(bias, out);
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
