//! Weights in the layout that `gemm.cuh` describes.

use std::sync::Arc;

use super::driver::{Context, Memory};
use super::launch::Kernel;
use super::limits::TILE_OUTPUTS;
use super::quantized::{self, Quantized};
use super::rows::stride;
use super::stream_context::{BUFFER_BYTES, StreamContext};
use super::tiling::{SLAB_BYTES, Size, Variant};
use crate::quant::BLOCK;
use crate::{DeviceError, Dtype, HostMatrix, Portion};

const TILE_SLAB_BYTES: usize = TILE_OUTPUTS * SLAB_BYTES;
const _: () = assert!(BUFFER_BYTES.is_multiple_of(TILE_SLAB_BYTES));

/// A packed weight.
pub struct Matrix {
    pub(super) inputs: usize,
    pub(super) is_gated: bool,
    pub(super) portion: Portion,
    pub(super) pieces: Vec<Piece>,
}

/// The rows of a weight in the order of its packed outputs. Each gate comes just before what it gates.
pub(super) fn gated_rows<'a>(gate: HostMatrix<'a>, up: HostMatrix<'a>) -> Vec<&'a [u8]> {
    assert!(gate.is_like(&up));
    gate.rows().zip(up.rows()).flat_map(|(gate, up)| [gate, up]).collect()
}

/// A run of outputs that are stored alike.
pub(super) struct Piece {
    /// Doubled if the weight is gated.
    pub(super) outputs: usize,
    /// How many all ranks have of these outputs.
    pub(super) whole_outputs: usize,
    pub(super) values: Values,
    /// Each variant of the GEMM, with its kernel.
    pub(super) gemms: Vec<(Variant, Arc<Kernel>)>,
}

pub(super) enum Values {
    Plain(Plain),
    Quantized(Quantized),
}

impl Matrix {
    pub(super) fn outputs(&self) -> usize {
        self.pieces.iter().map(|piece| piece.outputs).sum()
    }

    /// The size of one piece's GEMM with so many rows.
    pub(super) fn size(&self, piece: &Piece, rows: usize) -> Size {
        let outputs = piece.outputs;
        match &piece.values {
            Values::Plain(plain) => {
                let slabs = plain.slabs;
                // These two write 16 bits, so their output cannot hold a sum between splits.
                let is_one_split = self.is_gated || self.portion == Portion::Leaf;
                let splits = if is_one_split { 1 } else { splits(piece.whole_outputs, slabs) };
                Size { rows, outputs, slabs, splits }
            }
            Values::Quantized(_) => Size {
                rows,
                outputs,
                slabs: self.inputs.div_ceil(BLOCK),
                splits: quantized::SPLITS,
            },
        }
    }
}

/// Outputs that are not quantized.
pub(super) struct Plain {
    pub(super) memory: Arc<Memory>,
    pub(super) dtype: Dtype,
    /// In each tile.
    pub(super) slabs: usize,
}

impl Plain {
    /// Room for so many tiles.
    pub(super) fn new(
        context: &Arc<Context>,
        dtype: Dtype,
        inputs: usize,
        tiles: usize,
    ) -> Result<Self, DeviceError> {
        let slabs = slabs(inputs, dtype);
        Ok(Self { memory: Memory::new(context, tiles * slabs * TILE_SLAB_BYTES)?, dtype, slabs })
    }

    /// Packs one row for each output from `first_tile` on, straight into the buffers that go to the device.
    pub(super) fn fill(
        &self,
        stream_context: &mut StreamContext,
        first_tile: usize,
        rows: &[&[u8]],
    ) -> Result<(), DeviceError> {
        let slabs = self.slabs;
        let end_tile = first_tile + rows.len().div_ceil(TILE_OUTPUTS);
        let bytes = first_tile * slabs * TILE_SLAB_BYTES..end_tile * slabs * TILE_SLAB_BYTES;
        stream_context.write(&self.memory, bytes, |offset, buffer| {
            let units = buffer.as_chunks_mut::<TILE_SLAB_BYTES>().0;
            for (unit, to) in (offset / TILE_SLAB_BYTES..).zip(units) {
                pack_slab(&rows[unit / slabs * TILE_OUTPUTS..], unit % slabs * SLAB_BYTES, to);
            }
        })
    }
}

fn slabs(inputs: usize, dtype: Dtype) -> usize {
    stride(inputs) * dtype.bytes() / SLAB_BYTES
}

/// A tile's sum is one chain of instructions, so a weight with few tiles and long rows is split to
/// keep the memory busy. This fixes the order of every sum, and depends on nothing but the whole
/// tensor's shape.
fn splits(outputs: usize, slabs: usize) -> usize {
    const SHORTEST_SPLIT: usize = 64;
    const ENOUGH_CHAINS: usize = 1024;
    let helps = |splits: &usize| {
        slabs.is_multiple_of(2 * splits)
            && slabs / splits >= SHORTEST_SPLIT
            && outputs.div_ceil(TILE_OUTPUTS) * splits <= ENOUGH_CHAINS
    };
    [4, 2].into_iter().find(helps).unwrap_or(1)
}

/// Packs the slab at byte `start` of the first 16 of `rows`. What is missing is zero.
fn pack_slab(rows: &[&[u8]], start: usize, to: &mut [u8; TILE_SLAB_BYTES]) {
    let words = to.as_chunks_mut::<4>().0;
    for output in 0..TILE_OUTPUTS {
        let rest = rows.get(output).and_then(|row| row.get(start..)).unwrap_or_default();
        let slab = rest.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; SLAB_BYTES];
            padded[..rest.len()].copy_from_slice(rest);
            padded
        });
        for (word, bytes) in slab.as_chunks::<4>().0.iter().enumerate() {
            let half = word / 8;
            let lane = output / 2 * 4 + word % 4;
            words[(half * 32 + lane) * 4 + word / 4 % 2 * 2 + output % 2] = *bytes;
        }
    }
}
