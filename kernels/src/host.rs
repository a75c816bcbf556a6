//! Buffers in host memory.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::MmapMut;

use crate::DeviceError;

/// Zeroed, page-aligned memory that becomes resident only as it is written.
pub struct Buffer<T> {
    map: MmapMut,
    len: usize,
    item: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub fn new(len: usize) -> Result<Self, DeviceError> {
        let bytes = len.saturating_mul(size_of::<T>());
        // Linux aligns a mapping for huge pages only if its length is a multiple of one.
        const HUGE_PAGE: usize = 2 << 20;
        let unit = if bytes < HUGE_PAGE { size_of::<T>() } else { HUGE_PAGE };
        let map = bytes.max(1).checked_next_multiple_of(unit);
        let map = map.and_then(|bytes| MmapMut::map_anon(bytes).ok());
        let too_large = || DeviceError::OutOfMemory { device: "the host".into(), bytes };
        Ok(Self { map: map.ok_or_else(too_large)?, len, item: PhantomData })
    }

    /// As `new`, on huge pages where the system grants them: streaming over small pages is
    /// bound by address translation.
    pub fn huge(len: usize) -> Result<Self, DeviceError> {
        let buffer = Self::new(len)?;
        #[cfg(target_os = "linux")]
        let _ = buffer.map.advise_range(memmap2::Advice::HugePage, 0, len * size_of::<T>());
        Ok(buffer)
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.map[..self.len * size_of::<T>()])
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map[..self.len * size_of::<T>()])
    }
}

/// Rows of fp32 values, of which the first `len` are in use.
pub struct Rows {
    values: Buffer<f32>,
    pub(crate) width: usize,
    pub(crate) len: usize,
}

impl Rows {
    pub(crate) fn new(capacity: usize, width: usize) -> Result<Self, DeviceError> {
        Ok(Self { values: Buffer::new(capacity.saturating_mul(width))?, width, len: 0 })
    }

    pub(crate) fn from_values(values: &[f32], width: usize) -> Result<Self, DeviceError> {
        let len = values.len() / width;
        let mut rows = Self::new(len, width)?;
        rows.resize(len).copy_from_slice(values);
        Ok(rows)
    }

    /// Puts the first `len` rows in use, and returns them.
    pub(crate) fn resize(&mut self, len: usize) -> &mut [f32] {
        self.len = len;
        &mut self.values[..len * self.width]
    }

    /// As `resize`, row by row.
    pub(crate) fn resize_rows(&mut self, len: usize) -> std::slice::ChunksExactMut<'_, f32> {
        let width = self.width;
        self.resize(len).chunks_exact_mut(width)
    }

    pub(crate) fn values(&self) -> &[f32] {
        &self.values[..self.len * self.width]
    }

    pub(crate) fn row(&self, index: usize) -> &[f32] {
        &self.values()[index * self.width..][..self.width]
    }

    /// All rows, in use or not, which is how a replay log has them.
    pub(crate) fn entries_mut(&mut self) -> &mut [f32] {
        &mut self.values
    }

    /// One row, in use or not.
    pub(crate) fn entry(&self, index: usize) -> &[f32] {
        &self.values[index * self.width..][..self.width]
    }

    /// One row to write, in use or not.
    pub(crate) fn entry_mut(&mut self, index: usize) -> &mut [f32] {
        &mut self.values[index * self.width..][..self.width]
    }

    /// See [`Ops::copy_columns`](crate::Ops::copy_columns).
    pub(crate) fn copy_columns(&mut self, from: &Self, column: usize) {
        for (row, out) in self.resize_rows(from.len).enumerate() {
            out[column..][..from.width].copy_from_slice(from.row(row));
        }
    }

    /// One row of [`Ops::expand_vocab`](crate::Ops::expand_vocab).
    pub(crate) fn expand_vocab(&self, row: usize, columns: &Self, out: &mut [f32]) {
        assert_eq!(columns.width, out.len());
        let row = self.row(row);
        for (out, column) in out.iter_mut().zip(columns.row(0)) {
            *out = *row.get(*column as i32 as usize).unwrap_or(&crate::UNLIKELY);
        }
    }

    /// Becomes a copy of the rows of `from` that `batch` draws from.
    pub(crate) fn gather(&mut self, from: &Self, batch: &crate::Batch) {
        for (out, request) in
            self.resize_rows(batch.sample_requests().len()).zip(batch.sample_requests())
        {
            out.copy_from_slice(from.row(request.row));
        }
    }
}
