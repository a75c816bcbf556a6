//! Weights packed for the product.
//!
//! A panel holds 32 outputs, one to a lane, and is stored input by input, so that a product reads
//! it front to back. bfloat16 inputs are interleaved in pairs, as the dot product wants them.

use super::pool::Pool;
use crate::host::Buffer;
use crate::math::{LANES, flush};
use crate::{DeviceError, Dtype, HostMatrix};

/// Outputs in a panel.
pub const PANEL: usize = 2 * LANES;

/// Inputs are padded with zeros to a multiple of this.
pub const GROUP: usize = 32;

/// A packed weight.
pub struct Matrix {
    pub(super) dtype: Dtype,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    /// Whether each panel holds 16 gate outputs, then the 16 outputs that they gate.
    pub(super) is_gated: bool,
    pub(super) bytes: Buffer<u8>,
}

impl Matrix {
    pub(super) fn stack(pool: &Pool, parts: &[HostMatrix<'_>]) -> Result<Self, DeviceError> {
        let rows: Vec<&[u8]> = parts.iter().flat_map(HostMatrix::rows).collect();
        Self::pack(pool, parts, rows.len(), false, |column| rows.get(column).copied())
    }

    pub(super) fn gated(pool: &Pool, parts: [HostMatrix<'_>; 2]) -> Result<Self, DeviceError> {
        let outputs = parts[0].rows().len();
        assert_eq!(outputs, parts[1].rows().len());
        Self::pack(pool, &parts, outputs, true, |column| {
            parts[column / LANES % 2].rows().nth(column / PANEL * LANES + column % LANES)
        })
    }

    fn pack<'a>(
        pool: &Pool,
        parts: &[HostMatrix<'_>],
        outputs: usize,
        is_gated: bool,
        row_of_column: impl Fn(usize) -> Option<&'a [u8]> + Sync,
    ) -> Result<Self, DeviceError> {
        let HostMatrix { dtype, inputs, .. } = parts[0];
        assert!(parts.iter().all(|part| (part.dtype, part.inputs) == (dtype, inputs)));
        let panel_bytes = inputs.next_multiple_of(GROUP) * PANEL * dtype.bytes();
        let panels = outputs.div_ceil(if is_gated { LANES } else { PANEL });
        let mut bytes = Buffer::huge(panels * panel_bytes)?;
        pool.for_chunks(&mut bytes, panel_bytes, |index, panel| {
            for lane in 0..PANEL {
                let row = row_of_column(index * PANEL + lane).unwrap_or_default();
                match dtype {
                    Dtype::Bf16 => scatter_pairs(row, lane, panel),
                    Dtype::F16 => scatter::<2>(row, lane, panel),
                    Dtype::F32 => scatter::<4>(row, lane, panel),
                }
            }
        });
        Ok(Self { dtype, inputs, outputs, is_gated, bytes })
    }

    /// Groups of inputs in a panel.
    pub(super) fn groups(&self) -> usize {
        self.inputs.div_ceil(GROUP)
    }

    pub(super) fn group_bytes(&self) -> usize {
        GROUP * PANEL * self.dtype.bytes()
    }

    pub(super) fn panel_bytes(&self) -> usize {
        self.groups() * self.group_bytes()
    }

    /// Unpacks the weights of one output, so that tied embeddings need no second copy.
    pub(super) fn unpack_row(&self, output: usize, into: &mut [f32]) {
        assert!(!self.is_gated && output < self.outputs && into.len() == self.inputs);
        let panel = &self.bytes[output / PANEL * self.panel_bytes()..];
        let lane = output % PANEL;
        for (k, value) in into.iter_mut().enumerate() {
            let index = match self.dtype {
                Dtype::Bf16 => (k / 2 * PANEL + lane) * 2 + k % 2,
                Dtype::F16 | Dtype::F32 => k * PANEL + lane,
            };
            *value = self.dtype.weight(&panel[index * self.dtype.bytes()..]);
        }
    }
}

fn scatter<const BYTES: usize>(row: &[u8], lane: usize, panel: &mut [u8]) {
    let lines = panel.as_chunks_mut::<BYTES>().0.as_chunks_mut::<PANEL>().0;
    for (line, value) in lines.iter_mut().zip(row.as_chunks::<BYTES>().0) {
        line[lane] = *value;
    }
}

fn scatter_pairs(row: &[u8], lane: usize, panel: &mut [u8]) {
    let lines: &mut [[[u16; 2]; PANEL]] = bytemuck::cast_slice_mut(panel);
    let (pairs, last) = row.as_chunks::<2>().0.as_chunks::<2>();
    let read = |bytes: [u8; 2]| flush(u16::from_le_bytes(bytes));
    for (line, pair) in lines.iter_mut().zip(pairs) {
        line[lane] = pair.map(read);
    }
    if let [last] = last {
        lines[pairs.len()][lane][0] = read(*last);
    }
}
