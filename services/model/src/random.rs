//! Random weights of a model's shape, for timing.

use std::collections::HashMap;

use tandem_checkpoint::layout::{ExpertLinears, Group, Groups};
use tandem_checkpoint::{ModelSpec, Purpose};
use tandem_kernels::{DeviceError, Dtype, Format, HostMatrix, Ops, Weight};

use crate::weights::{TensorSource, Weights};

/// Makes a weight in a format, with so many outputs and inputs.
type MakeWeight = fn(Format, usize, usize) -> Vec<u8>;

impl<B: Ops> Weights<B> {
    /// Weights that `make` fills. The output layer has the format `of_logits`, and the other matrices
    /// `format`. Each is bfloat16 or quantized.
    pub fn random(
        backend: &B,
        spec: &ModelSpec,
        format: Format,
        of_logits: Format,
        make: MakeWeight,
    ) -> Result<Self, DeviceError> {
        let groups = Groups::new(spec, !spec.is_tied);
        let mut noise = Noise { format, of_logits, make, rows: HashMap::new() };
        Self::pack(backend, spec, &groups, &[], None, &mut noise)
    }
}

/// Small random values, repeated as often as a tensor needs.
struct Noise {
    format: Format,
    of_logits: Format,
    make: MakeWeight,
    /// For each format and length of row, as many rows as any tensor has needed.
    rows: HashMap<(Format, usize), Vec<u8>>,
}

impl TensorSource for Noise {
    type Error = DeviceError;

    fn operands(&self) -> Dtype {
        Dtype::Bf16
    }

    fn experts_weight(&self, linears: &ExpertLinears) -> Result<Weight, DeviceError> {
        let first = &linears.weights[0];
        let weight = Weight::new(self.format, first[0].inputs(), first[0].rows());
        Ok(Weight { is_gated: first.len() == 2, ..weight })
    }

    fn lend<T>(
        &mut self,
        group: &Group,
        pack: impl FnOnce(&[HostMatrix<'_>]) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        let format = match &group[0] {
            vector if vector.shape.len() != 2 => Format::BF16,
            matrix if matches!(matrix.purpose, Purpose::Router | Purpose::Absorbed) => Format::BF16,
            matrix if matrix.purpose == Purpose::Logits => self.of_logits,
            _ => self.format,
        };
        for wanted in group {
            let rows = self.rows.entry((format, wanted.inputs())).or_default();
            if rows.len() < wanted.rows() * format.row_bytes(wanted.inputs()) {
                *rows = (self.make)(format, wanted.rows(), wanted.inputs());
            }
        }
        let parts = group.iter().map(|wanted| {
            let bytes = wanted.rows() * format.row_bytes(wanted.inputs());
            HostMatrix::new(
                format,
                wanted.inputs(),
                &self.rows[&(format, wanted.inputs())][..bytes],
            )
        });
        pack(&Vec::from_iter(parts))
    }
}
