//! Buffers and a stream for a library that moves device memory, such as NCCL. The library never
//! sees a pool, so however it fails, it cannot write to one.

use std::ffi::c_void;
use std::sync::Arc;

use tandem_domain::BlockId;

use super::driver::{Event, Memory, Stream};
use super::kv::Kv;
use super::launch::Argument;
use crate::{DeviceError, KvStore};

/// Each buffer holds pages end to end, on the GPU of a pool. Its owner uses it for one thing at a time.
///
/// Pages are gathered and scattered on the pool's stream, so that never waits for the library's work on
/// another buffer.
pub struct NcclStagingBuffers {
    /// First, so that it is waited for before the memory is dropped.
    stream: Stream,
    /// For each buffer, the end of the library's last work on it.
    events: Vec<Event>,
    memory: Arc<Memory>,
    buffer_bytes: usize,
}

impl NcclStagingBuffers {
    /// Makes `count` buffers with room for `bytes` each, which should be no more than a few MiB or one page.
    pub fn new(beside: &dyn KvStore, count: usize, bytes: usize) -> Result<Self, DeviceError> {
        let context = Kv::behind(beside)?.context();
        // The kernel that moves pages takes 16 bytes at a time.
        let buffer_bytes = bytes.next_multiple_of(16);
        Ok(Self {
            stream: Stream::urgent(context)?,
            events: (0..count).map(|_| Event::new(context, false)).collect::<Result<_, _>>()?,
            memory: Memory::new(context, count * buffer_bytes)?,
            buffer_bytes,
        })
    }

    /// Where the first `bytes` of a buffer start.
    fn offset(&self, buffer: usize, bytes: usize) -> usize {
        assert!(buffer < self.events.len() && bytes <= self.buffer_bytes);
        buffer * self.buffer_bytes
    }

    fn for_pages(&self, buffer: usize, kv: &Kv, blocks: &[BlockId]) -> Argument<'_> {
        Argument::Memory(&self.memory, self.offset(buffer, blocks.len() * kv.page_bytes()))
    }

    /// Copies pages into a buffer, and waits.
    pub fn gather(
        &self,
        buffer: usize,
        from: &dyn KvStore,
        layer: usize,
        blocks: &[BlockId],
    ) -> Result<(), DeviceError> {
        let kv = Kv::behind(from)?;
        kv.staging.lock().pack_into(self.for_pages(buffer, kv, blocks), kv.pages(layer), blocks)
    }

    /// Copies a buffer's pages into blocks, and waits.
    pub fn scatter(
        &self,
        buffer: usize,
        to: &dyn KvStore,
        layer: usize,
        blocks: &[BlockId],
    ) -> Result<(), DeviceError> {
        let kv = Kv::behind(to)?;
        kv.staging.lock().unpack_from(self.for_pages(buffer, kv, blocks), kv.pages(layer), blocks)
    }

    /// Makes the GPU current on this thread.
    pub fn enter(&self) -> Result<(), DeviceError> {
        self.stream.context.enter()
    }

    /// The address of the first `bytes` of a buffer, and the stream, as the library takes them.
    pub fn raw(&self, buffer: usize, bytes: usize) -> [*mut c_void; 2] {
        let address = self.memory.at(self.offset(buffer, bytes), bytes);
        [std::ptr::without_provenance_mut(address as usize), self.stream.raw.0.cast()]
    }

    /// Notes that all of the library's work on a buffer is on the stream.
    pub fn record(&self, buffer: usize) -> Result<(), DeviceError> {
        self.events[buffer].record(&self.stream)
    }

    /// Whether the work that was recorded for a buffer has finished. It does not wait.
    pub fn is_done(&self, buffer: usize) -> Result<bool, DeviceError> {
        self.events[buffer].is_reached()
    }
}
