//! Where pages lie end to end on their way out of a pool or into it. The blocks of a pool that has
//! been in use are scattered, and a copy for each would cost more than the bytes do.

use std::sync::Arc;

use tandem_domain::{BlockId, Blocks};

use super::device::DeviceContext;
use super::driver::{Memory, Pinned, Stream};
use super::launch::{Argument, Kernel, Launch, arguments};
use super::program::Program;
use crate::DeviceError;

/// The most bytes of pages, unless one page is more.
const STAGING_BYTES: usize = 8 << 20;

/// The pages of one layer of a pool, or some heads of each.
#[derive(Clone, Copy)]
pub struct LayerPages<'a> {
    pub first: Argument<'a>,
    pub bytes: usize,
    /// Bytes from one page to the next.
    pub pitch: usize,
}

/// The pages, then the list of their blocks, both on the device and in page-locked memory.
pub struct StagingBuffer {
    /// First, so that it is waited for before the memory is dropped.
    pub stream: Stream,
    /// How many whole pages it holds. Of pages with only some heads, it holds as many bytes.
    pub pages: usize,
    page_bytes: usize,
    pool: Blocks,
    pub device: Arc<Memory>,
    host: Pinned,
    mover: Arc<Kernel>,
    hasher: Arc<Kernel>,
}

impl StagingBuffer {
    pub fn new(
        device: &DeviceContext,
        page_bytes: usize,
        heads: usize,
        pool: Blocks,
    ) -> Result<Self, DeviceError> {
        let pages = (STAGING_BYTES / page_bytes).min(pool.0).max(1);
        let bytes = pages * (page_bytes + heads * size_of::<u32>());
        Ok(Self {
            // Its short kernels should not queue behind all the blocks of a GEMM.
            stream: Stream::urgent(&device.context)?,
            pages,
            page_bytes,
            pool,
            device: Memory::new(&device.context, bytes)?,
            host: Pinned::new(&device.context, bytes)?,
            mover: device.kernel(Program::move_pages())?,
            hasher: device.kernel(Program::hash_pages())?,
        })
    }

    /// Bytes of pages when it is full.
    fn bytes(&self) -> usize {
        self.pages * self.page_bytes
    }

    /// Starts to take in pages of a layer. `download` or another's `fetch` has to follow.
    pub fn pack(&mut self, layer: LayerPages<'_>, blocks: &[BlockId]) -> Result<(), DeviceError> {
        let own = Arc::clone(&self.device);
        self.start_moving(Argument::Memory(&own, 0), layer, blocks, false)
    }

    /// Puts its pages into a layer, and waits.
    pub fn unpack(&mut self, layer: LayerPages<'_>, blocks: &[BlockId]) -> Result<(), DeviceError> {
        let own = Arc::clone(&self.device);
        self.unpack_from(Argument::Memory(&own, 0), layer, blocks)
    }

    /// Puts pages of a layer end to end in other memory, which has room for them, and waits.
    pub fn pack_into(
        &mut self,
        packed: Argument<'_>,
        layer: LayerPages<'_>,
        blocks: &[BlockId],
    ) -> Result<(), DeviceError> {
        self.start_moving(packed, layer, blocks, false)?;
        self.stream.wait()
    }

    /// Puts the pages that lie end to end at `packed` into a layer, and waits.
    pub fn unpack_from(
        &mut self,
        packed: Argument<'_>,
        layer: LayerPages<'_>,
        blocks: &[BlockId],
    ) -> Result<(), DeviceError> {
        self.start_moving(packed, layer, blocks, true)?;
        self.stream.wait()
    }

    fn start_moving(
        &mut self,
        packed: Argument<'_>,
        layer: LayerPages<'_>,
        blocks: &[BlockId],
        unpacks: bool,
    ) -> Result<(), DeviceError> {
        self.list(layer, blocks)?;
        let list = Argument::Memory(&self.device, self.bytes());
        let page_size = layer.bytes / 16;
        let threads = self.mover.threads as usize;
        let grid = [(blocks.len() * page_size).div_ceil(threads), threads];
        let arguments = arguments![
            layer.first,
            layer.pitch / 16,
            list,
            packed,
            blocks.len(),
            page_size,
            usize::from(unpacks)
        ];
        Launch::new(&self.mover, grid, arguments).start(&self.stream)
    }

    /// Eight bytes for each of a layer's pages, worked out where they lie.
    pub fn hash(
        &mut self,
        layer: LayerPages<'_>,
        blocks: &[BlockId],
    ) -> Result<Vec<u8>, DeviceError> {
        self.list(layer, blocks)?;
        let list = Argument::Memory(&self.device, self.bytes());
        let arguments =
            arguments![layer.first, layer.pitch / 16, list, layer.bytes / 16, &self.device];
        let grid = [blocks.len(), self.hasher.threads as usize];
        Launch::new(&self.hasher, grid, arguments).start(&self.stream)?;
        let mut hashes = vec![0; blocks.len() * size_of::<u64>()];
        self.download(&mut hashes).map(|()| hashes)
    }

    fn list(&mut self, layer: LayerPages<'_>, blocks: &[BlockId]) -> Result<(), DeviceError> {
        assert!(blocks.len() * layer.bytes <= self.bytes());
        assert!(blocks.iter().all(|b| b.index() < self.pool.0));
        let list = self.bytes();
        let ids = self.host.bytes()[list..].as_chunks_mut().0;
        ids.iter_mut().zip(blocks).for_each(|(id, block)| *id = block.0.to_le_bytes());
        self.stream.upload((&self.device, list), (&self.host, list), size_of_val(blocks))
    }

    /// Waits, and copies its first pages out.
    pub fn download(&mut self, into: &mut [u8]) -> Result<(), DeviceError> {
        self.stream.download((&self.host, 0), (&self.device, 0), into.len())?;
        self.stream.wait()?;
        into.copy_from_slice(&self.host.bytes()[..into.len()]);
        Ok(())
    }

    /// Starts to take in these pages. `unpack` has to follow.
    pub fn upload(&mut self, from: &[u8]) -> Result<(), DeviceError> {
        self.host.bytes()[..from.len()].copy_from_slice(from);
        self.stream.upload((&self.device, 0), (&self.host, 0), from.len())
    }

    /// Takes in the first bytes of a staging buffer that has been packed, on this device or another.
    pub fn fetch(&mut self, source: &Self, bytes: usize) -> Result<(), DeviceError> {
        self.stream.fetch(&self.device, &source.stream, &source.device, bytes)
    }
}
