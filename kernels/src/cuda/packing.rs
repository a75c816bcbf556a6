//! Weights in the layout that `gemm.cuh` and `quantized.cuh` describe.

use std::sync::Arc;

use super::driver::{Context, Memory};
use super::limits::{LINE_BYTES, PIECE_BYTES, TILE_OUTPUTS, padded};
use super::quantized::{self, CHUNK_INPUTS};
use super::rows::stride;
use super::stream_context::StreamContext;
use crate::quant::BLOCK;
use crate::{DeviceError, Format};

/// The bytes that a tile has in one chunk.
pub fn chunk_bytes(format: Format) -> usize {
    match format {
        Format::Plain(_) => TILE_OUTPUTS * LINE_BYTES,
        Format::Quantized(scheme) => quantized::chunk_bytes(scheme),
    }
}

/// The bytes of a row that meet one chunk.
pub fn chunk_row_bytes(format: Format) -> usize {
    match format {
        Format::Plain(_) => LINE_BYTES,
        Format::Quantized(_) => CHUNK_INPUTS * size_of::<u16>(),
    }
}

/// Some tiles of a weight on the device.
pub struct Tiles {
    pub memory: Arc<Memory>,
    pub format: Format,
    /// In each tile.
    pub chunks: usize,
    inputs: usize,
}

impl Tiles {
    /// Room for `count` tiles.
    pub fn new(
        context: &Arc<Context>,
        format: Format,
        inputs: usize,
        count: usize,
    ) -> Result<Self, DeviceError> {
        let chunks = chunks(format, inputs);
        let memory = Memory::new(context, count * chunks * chunk_bytes(format))?;
        Ok(Self { memory, format, chunks, inputs })
    }

    /// The bytes of a row that a GEMM reads.
    pub fn row_bytes(&self) -> usize {
        row_bytes(self.format, self.inputs)
    }

    pub fn tile_bytes(&self) -> usize {
        self.chunks * chunk_bytes(self.format)
    }

    /// Packs one row for each output from `first_tile` on, straight into the buffers that go to the device.
    pub fn fill(
        &self,
        stream_context: &mut StreamContext,
        first_tile: usize,
        rows: &[&[u8]],
    ) -> Result<(), DeviceError> {
        let chunk_bytes = chunk_bytes(self.format);
        let end_tile = first_tile + rows.len().div_ceil(TILE_OUTPUTS);
        let bytes = first_tile * self.tile_bytes()..end_tile * self.tile_bytes();
        let mut packed = vec![0; chunk_bytes];
        stream_context.write(&self.memory, bytes, |mut offset, mut buffer| {
            // A chunk may lie across two buffers.
            while !buffer.is_empty() {
                let index = offset / chunk_bytes;
                let tile = &rows[index / self.chunks * TILE_OUTPUTS..];
                self.pack(tile, index % self.chunks, &mut packed);
                let rest = &packed[offset % chunk_bytes..];
                let len = rest.len().min(buffer.len());
                buffer.split_off_mut(..len).expect("it is that long").copy_from_slice(&rest[..len]);
                offset += len;
            }
        })
    }

    /// Packs one chunk of the first 16 of `rows`.
    fn pack(&self, rows: &[&[u8]], chunk: usize, to: &mut [u8]) {
        match self.format {
            Format::Plain(_) => pack_plain(rows, chunk, to),
            Format::Quantized(scheme) => quantized::pack(scheme, self.inputs, rows, chunk, to),
        }
    }
}

/// The chunks in a tile.
pub fn chunks(format: Format, inputs: usize) -> usize {
    row_bytes(format, inputs).div_ceil(chunk_row_bytes(format))
}

fn row_bytes(format: Format, inputs: usize) -> usize {
    match format {
        Format::Plain(dtype) => stride(inputs) * dtype.bytes(),
        Format::Quantized(_) => inputs.next_multiple_of(BLOCK) * size_of::<u16>(),
    }
}

/// What is missing is zero.
fn pack_plain(rows: &[&[u8]], chunk: usize, to: &mut [u8]) {
    for (line, to) in to.as_chunks_mut::<LINE_BYTES>().0.iter_mut().enumerate() {
        let output = line % 8 * 2 + line / 8;
        let values = padded::<LINE_BYTES>(rows.get(output).copied(), chunk);
        let pieces = to.as_chunks_mut::<PIECE_BYTES>().0;
        for (piece, bytes) in values.as_chunks().0.iter().enumerate() {
            pieces[piece ^ (line % 8)] = *bytes;
        }
    }
}
