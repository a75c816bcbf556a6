//! Weights packed for the product.
//!
//! A panel holds 32 outputs, one to a lane, and is read pair of inputs by pair of inputs. The
//! pairs are dealt out to four planes in turn, each of which runs through all panels, because a
//! core draws more from memory along several streams than along one. In bfloat16 the two inputs
//! of a pair are interleaved, as the dot product wants them.

use std::ops::Range;

use super::pool::{Disjoint, Pool};
use crate::host::Buffer;
use crate::math::{LANES, flush};
use crate::{DeviceError, Dtype, HostMatrix};

/// Outputs in a panel.
pub const PANEL: usize = 2 * LANES;

/// Inputs are padded with zeros to a multiple of this.
pub const GROUP: usize = 32;

/// Streams that a product reads side by side.
pub const PLANES: usize = 4;

/// Bytes that a panel has for one pair of inputs.
pub const fn pair_bytes(dtype: Dtype) -> usize {
    2 * PANEL * dtype.bytes()
}

/// Bytes that a panel has for one group of inputs in one plane.
pub const fn group_bytes(dtype: Dtype) -> usize {
    GROUP / 2 / PLANES * pair_bytes(dtype)
}

/// A packed weight.
pub struct Matrix {
    pub(super) dtype: Dtype,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    /// Whether each panel holds 16 gate outputs, then the 16 outputs that they gate.
    pub(super) is_gated: bool,
    pub(super) panels: usize,
    /// From the start of one plane to the next.
    plane_bytes: usize,
    bytes: Buffer<u8>,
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
        let share = inputs.div_ceil(GROUP) * group_bytes(dtype);
        let panels = outputs.div_ceil(if is_gated { LANES } else { PANEL });
        // The planes start a quarter of a page apart, so that they do not compete for cache sets.
        let plane_bytes = (panels * share).next_multiple_of(4096) + 4096 / PLANES;
        let mut bytes = Buffer::huge(PLANES * plane_bytes)?;
        let all = Disjoint::new(&mut bytes);
        pool.for_each(panels, |panel| {
            let mut planes: [_; PLANES] = std::array::from_fn(|plane| {
                let start = plane * plane_bytes + panel * share;
                // SAFETY: each panel has its own stretch of each plane, and one task.
                unsafe { all.get(start..start + share) }
            });
            let rows =
                std::array::from_fn(|lane| row_of_column(panel * PANEL + lane).unwrap_or_default());
            match dtype {
                Dtype::Bf16 => transpose::<4>(dtype, &rows, &mut planes),
                Dtype::F16 => transpose::<2>(dtype, &rows, &mut planes),
                Dtype::F32 => transpose::<4>(dtype, &rows, &mut planes),
            }
        });
        Ok(Self { dtype, inputs, outputs, is_gated, panels, plane_bytes, bytes })
    }

    /// Groups of inputs in a panel.
    pub(super) fn groups(&self) -> usize {
        self.inputs.div_ceil(GROUP)
    }

    /// Each plane's part of some groups of a panel.
    #[inline(always)]
    pub(super) fn planes(&self, panel: usize, groups: Range<usize>) -> [&[u8]; PLANES] {
        let (bytes, size): (&[u8], _) = (&self.bytes, group_bytes(self.dtype));
        let start = (panel * self.groups() + groups.start) * size;
        std::array::from_fn(|plane| {
            &bytes[plane * self.plane_bytes + start..][..groups.len() * size]
        })
    }

    /// Unpacks the weights of one output, so that tied embeddings need no second copy.
    pub(super) fn unpack_row(&self, output: usize, into: &mut [f32]) {
        assert!(!self.is_gated && output < self.outputs && into.len() == self.inputs);
        let planes = self.planes(output / PANEL, 0..self.groups());
        for (input, value) in into.iter_mut().enumerate() {
            let (plane, at) = place(self.dtype, input, output % PANEL);
            *value = self.dtype.weight(&planes[plane][at..]);
        }
    }
}

/// The plane that holds a weight, and its offset in the panel's part of that plane.
#[inline(always)]
fn place(dtype: Dtype, input: usize, lane: usize) -> (usize, usize) {
    let (pair, parity) = (input / 2, input % 2);
    let index = if dtype == Dtype::Bf16 { 2 * lane + parity } else { parity * PANEL + lane };
    (pair % PLANES, pair / PLANES * pair_bytes(dtype) + index * dtype.bytes())
}

/// Fills a panel from its rows, a group of inputs at a time, so that every cache line is read
/// once and written once. `UNIT` bytes of a row stay together.
#[inline(always)]
fn transpose<const UNIT: usize>(
    dtype: Dtype,
    rows: &[&[u8]; PANEL],
    planes: &mut [&mut [u8]; PLANES],
) {
    let size = GROUP * dtype.bytes();
    let mut tile = [[0u16; 2 * GROUP]; PANEL];
    for group in 0..planes[0].len() / group_bytes(dtype) {
        for (staged, row) in tile.iter_mut().zip(rows) {
            let bytes = &mut bytemuck::cast_slice_mut(staged)[..size];
            match row.get(group * size..).unwrap_or_default() {
                rest if rest.len() >= size => bytes.copy_from_slice(&rest[..size]),
                rest => {
                    bytes.fill(0);
                    bytes[..rest.len()].copy_from_slice(rest);
                }
            }
            if dtype == Dtype::Bf16 {
                staged[..GROUP].iter_mut().for_each(|weight| *weight = flush(*weight));
            }
        }
        for unit in 0..size / UNIT {
            let (plane, at) = place(dtype, group * GROUP + unit * UNIT / dtype.bytes(), 0);
            let line = planes[plane][at..at + PANEL * UNIT].as_chunks_mut::<UNIT>().0;
            for (to, staged) in line.iter_mut().zip(&tile) {
                to.copy_from_slice(&bytemuck::cast_slice(staged)[unit * UNIT..][..UNIT]);
            }
        }
    }
}
