//! Rows of values on the device.

use std::sync::{Arc, OnceLock};

use super::driver::Memory;
use super::stream_context::StreamContext;
use crate::math::from_bf16;
use crate::{DeviceError, Dtype};

/// Launches cover the next of these row counts, so that a few graphs serve all short steps.
pub const GRAPH_ROWS: [usize; 9] = [1, 4, 8, 16, 32, 64, 128, 192, 256];

/// The rows that launches cover when `rows` are in use. The others hold stale values, which affect
/// no row in use.
pub fn covered(rows: usize) -> usize {
    GRAPH_ROWS.into_iter().find(|covered| *covered >= rows && rows > 0).unwrap_or(rows)
}

/// Values from one row to the next: whole pairs of slabs, in any precision.
pub fn stride(width: usize) -> usize {
    width.next_multiple_of(64)
}

/// Rows, of which the first `len` are in use.
pub struct Rows {
    pub(super) memory: Arc<Memory>,
    pub(super) dtype: Dtype,
    pub(super) width: usize,
    pub(super) len: usize,
    pub(super) capacity: usize,
    /// Room for a 16-bit copy of fp32 rows, made when a GEMM first wants one.
    converted: OnceLock<Arc<Memory>>,
    /// Room for a 16-bit input for each of these rows, made when a grouped GEMM first wants one.
    gathered: OnceLock<Arc<Memory>>,
}

impl Rows {
    pub(super) fn new(
        stream_context: &mut StreamContext,
        capacity: usize,
        width: usize,
        dtype: Dtype,
    ) -> Result<Self, DeviceError> {
        let memory = stream_context
            .zeroed(covered(capacity).saturating_mul(stride(width) * dtype.bytes()))?;
        Ok(Self::in_memory(memory, capacity, width, dtype))
    }

    /// In zeroed memory that is large enough for them.
    pub(super) fn in_memory(
        memory: Arc<Memory>,
        capacity: usize,
        width: usize,
        dtype: Dtype,
    ) -> Self {
        let converted = OnceLock::new();
        Self { memory, dtype, width, len: 0, capacity, converted, gathered: OnceLock::new() }
    }

    pub(super) fn upload(
        stream_context: &mut StreamContext,
        values: &[f32],
        width: usize,
    ) -> Result<Self, DeviceError> {
        let mut rows = Self::new(stream_context, values.len() / width, width, Dtype::F32)?;
        rows.len = rows.capacity;
        let mut padded = vec![0.0; rows.len * rows.stride()];
        for (to, row) in padded.chunks_mut(rows.stride()).zip(values.chunks(width)) {
            to[..width].copy_from_slice(row);
        }
        stream_context.write_bytes(&rows.memory, bytemuck::cast_slice(&padded))?;
        stream_context.wait(0)?;
        Ok(rows)
    }

    pub(super) fn download(
        &self,
        stream_context: &mut StreamContext,
    ) -> Result<Vec<f32>, DeviceError> {
        let size = self.dtype.bytes();
        let pitch = self.stride() * self.dtype.bytes();
        let mut bytes = vec![0; self.len * pitch];
        stream_context.read(&self.memory, &mut bytes)?;
        let values = bytes.chunks(pitch).flat_map(|row| row[..self.width * size].chunks(size));
        let to_f32 = |value: &[u8]| match self.dtype {
            Dtype::Bf16 => from_bf16(u16::from_le_bytes([value[0], value[1]])),
            dtype => dtype.weight(value),
        };
        Ok(values.map(to_f32).collect())
    }

    pub(super) fn stride(&self) -> usize {
        stride(self.width)
    }

    /// Puts the first `len` rows of `width` values in use, and returns how many a launch covers.
    pub(super) fn resize(&mut self, len: usize, width: usize) -> usize {
        assert!(len <= self.capacity && width == self.width, "the rows do not fit");
        self.len = len;
        covered(len)
    }

    /// The memory of rows that have to be in fp32.
    pub(super) fn fp32(&self) -> &Arc<Memory> {
        assert_eq!(self.dtype, Dtype::F32, "operands are for GEMMs alone");
        &self.memory
    }

    /// The inputs have this `stride` in every GEMM that writes these rows.
    pub(super) fn gathered(
        &self,
        stream_context: &mut StreamContext,
        stride: usize,
    ) -> Result<&Arc<Memory>, DeviceError> {
        let bytes = self.capacity * stride * size_of::<u16>();
        if let Some(memory) = self.gathered.get() {
            assert_eq!(memory.bytes, bytes);
            return Ok(memory);
        }
        let memory = stream_context.zeroed(bytes)?;
        Ok(self.gathered.get_or_init(|| memory))
    }

    pub(super) fn converted(
        &self,
        stream_context: &mut StreamContext,
    ) -> Result<&Arc<Memory>, DeviceError> {
        if let Some(memory) = self.converted.get() {
            return Ok(memory);
        }
        let memory = stream_context.zeroed(self.memory.bytes / 2)?;
        Ok(self.converted.get_or_init(|| memory))
    }
}
