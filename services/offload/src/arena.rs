//! The memory for all records: one mapping, in chunks of one size.
//!
//! Records of different groups differ in size a thousandfold. Chunks let one take the place of others without
//! fragmentation, so the tiers never outgrow the mapping, and memory is faulted in and zeroed only once.

use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::sync::Arc;

use memmap2::MmapMut;
use parking_lot::Mutex;

/// A multiple of the alignment that direct I/O needs.
pub const CHUNK_BYTES: usize = 16 << 10;
/// The smallest page of any system.
const PAGE_BYTES: usize = 4096;

/// Memory whose first bytes are `resident` at once, and the rest as they are first used.
pub fn map(bytes: usize, resident: usize) -> io::Result<MmapMut> {
    let mut memory = MmapMut::map_anon(bytes)?;
    // Faults of small pages would cost more than the copies do.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory[..resident].chunks_mut(PAGE_BYTES).for_each(|page| page[0] = 0);
    Ok(memory)
}

#[derive(Clone)]
pub struct Arena<'a>(Arc<Mutex<FreeChunks<'a>>>);

struct FreeChunks<'a> {
    /// The last of them is the next to be used.
    used_before: Vec<&'a mut [u8]>,
    untouched: std::slice::ChunksExactMut<'a, u8>,
}

impl<'a> Arena<'a> {
    pub fn new(memory: &'a mut [u8]) -> Self {
        let untouched = memory.chunks_exact_mut(CHUNK_BYTES);
        Self(Arc::new(Mutex::new(FreeChunks { used_before: Vec::new(), untouched })))
    }

    /// A buffer with an earlier one's contents, if there is room.
    pub fn allocate(&self, len: usize) -> Option<Buffer<'a>> {
        let count = len.div_ceil(CHUNK_BYTES);
        let FreeChunks { used_before, untouched } = &mut *self.0.lock();
        if count > used_before.len() + untouched.len() {
            return None;
        }
        let reused = std::iter::from_fn(|| used_before.pop());
        let mut chunks = Vec::with_capacity(count);
        chunks.extend(reused.chain(untouched).take(count));
        Some(Buffer { chunks, len, arena: self.clone() })
    }
}

/// Bytes that go back to their arena when dropped.
pub struct Buffer<'a> {
    chunks: Vec<&'a mut [u8]>,
    len: usize,
    arena: Arena<'a>,
}

/// The part of a `range` of a buffer that lies in the chunk at `index`, counted from the start of that chunk.
fn within_chunk(range: &Range<usize>, index: usize) -> Range<usize> {
    let start = index * CHUNK_BYTES;
    range.start.saturating_sub(start)..(range.end - start).min(CHUNK_BYTES)
}

impl Buffer<'_> {
    /// The bytes of a range, in order.
    pub fn slices(&self, range: Range<usize>) -> impl Iterator<Item = &[u8]> {
        let indices = range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES);
        let chunks = self.chunks[indices.clone()].iter().zip(indices);
        chunks.map(move |(chunk, index)| &chunk[within_chunk(&range, index)])
    }

    /// The bytes of a range, in order, for writing.
    pub fn slices_mut(&mut self, range: Range<usize>) -> impl Iterator<Item = &mut [u8]> {
        let indices = range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES);
        let chunks = self.chunks[indices.clone()].iter_mut().zip(indices);
        chunks.map(move |(chunk, index)| &mut chunk[within_chunk(&range, index)])
    }

    pub fn read_at(&self, offset: usize, mut into: &mut [u8]) {
        for slice in self.slices(offset..offset + into.len()) {
            let (part, rest) = into.split_at_mut(slice.len());
            part.copy_from_slice(slice);
            into = rest;
        }
    }

    pub fn write_at(&mut self, offset: usize, mut from: &[u8]) {
        for slice in self.slices_mut(offset..offset + from.len()) {
            let (part, rest) = from.split_at(slice.len());
            slice.copy_from_slice(part);
            from = rest;
        }
    }

    pub fn io_slices(&self) -> Vec<IoSlice<'_>> {
        self.slices(0..self.len).map(IoSlice::new).collect()
    }

    pub fn io_slices_mut(&mut self) -> Vec<IoSliceMut<'_>> {
        self.slices_mut(0..self.len).map(IoSliceMut::new).collect()
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        // In reverse, so that the next buffer gets neighbouring chunks in their order again.
        self.arena.0.lock().used_before.extend(self.chunks.drain(..).rev());
    }
}
