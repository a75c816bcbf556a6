//! The parts that layers are made of.

use tandem_checkpoint::ModelSpec;
use tandem_kernels::{DeviceError, Ops};

use crate::parallel::{Allocator, OwnColumns};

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

/// A block's last projection, which writes to the residual stream.
pub enum Projection<B: Ops> {
    /// This rank's outputs.
    Outputs(Linear<B>),
    /// This rank's leaves in a tree of partial sums, and the whole bias.
    Leaves(Vec<B::Matrix>, Option<B::Rows>),
}

/// The buffers with which a block adds to the residual stream.
pub struct Residual<B: Ops> {
    pub columns: OwnColumns<B>,
    pub add: ResidualAdd<B>,
}

pub struct ResidualAdd<B: Ops> {
    /// The model's multiplier, if it has one, with room for the rows that it multiplies.
    scaled: Option<(f32, B::Rows)>,
    partials: Option<B::PartialSums>,
}

impl<B: Ops> Residual<B> {
    pub fn new(allocator: &Allocator<'_, B>, spec: &ModelSpec) -> Result<Self, DeviceError> {
        let Allocator { backend, communicator, rank, rows } = *allocator;
        if rank.sharding.sums_partials() {
            let partials = Some(backend.partial_sums(communicator, rows, spec.hidden_size)?);
            return Ok(Self {
                columns: OwnColumns::ALL,
                add: ResidualAdd { scaled: None, partials },
            });
        }
        let scaled = match spec.multipliers {
            Some(multipliers) => {
                Some((multipliers.residual, allocator.rows(rank.columns(spec.hidden_size).len())?))
            }
            None => None,
        };
        let columns = allocator.output_columns(spec.hidden_size)?;
        Ok(Self { columns, add: ResidualAdd { scaled, partials: None } })
    }
}

impl<B: Ops> ResidualAdd<B> {
    /// Adds the projection of `x` to this rank's [columns](Residual::columns) of the residual stream.
    pub fn apply(
        &mut self,
        backend: &B,
        projection: &Projection<B>,
        x: &B::Rows,
        residual: &mut B::Rows,
    ) {
        match (projection, &mut self.scaled) {
            (Projection::Outputs(linear), Some((multiplier, branch))) => {
                linear.forward(backend, x, branch);
                backend.add_scaled(branch, *multiplier, residual);
            }
            (Projection::Outputs(linear), None) => {
                backend.add_gemm(x, &linear.matrix, residual);
                linear.add_bias(backend, residual);
            }
            (Projection::Leaves(leaves, bias), _) => {
                let partials =
                    self.partials.as_ref().expect("a model with leaves has their buffers");
                backend.add_partial_sums(x, leaves, partials, residual);
                bias.iter().for_each(|bias| backend.add_bias(bias, residual));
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
