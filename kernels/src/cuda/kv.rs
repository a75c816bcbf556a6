//! The KV pool, and copies of its pages on a stream of their own.
//!
//! Pages lie as `[layer][block]`. `step.cuh` has the layout of one.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use tandem_domain::{BLOCK_TOKENS, BlockId};

use super::attention_tiling::AttentionTiling;
use super::device::DeviceContext;
use super::driver::{Context, Memory};
use super::launch::{Argument, Kernel};
use super::staging::{LayerPages, StagingBuffer};
use super::system::Gpu;
use super::tensor_map::{Elements, PANEL_COLUMNS, Tensor, TensorMap};
use super::variants::{self, Variants};
use crate::kv::copy_through_host;
use crate::{DeviceError, GpuIdentity, Heads, KvDtype, KvShape, KvStore, Pages, Region};
use crate::{MAX_HEAD_DIM, TiledOperation};

/// One token's key or value for one head, with any scale.
fn slot_bytes(heads: Heads, dtype: KvDtype) -> usize {
    let pitch = heads.dim.next_multiple_of(8);
    if dtype == KvDtype::Int8 { pitch + size_of::<u16>() } else { pitch * size_of::<u16>() }
}

/// The size of one block's keys and values in one layer.
pub fn page_bytes(heads: Heads, dtype: KvDtype) -> usize {
    heads.kv * 2 * BLOCK_TOKENS * slot_bytes(heads, dtype)
}

/// A pool of pages in one allocation. Slots start undefined, and are never read before a write.
#[derive(Clone)]
pub struct Kv {
    /// First, so that its copies are waited for before the memory is dropped.
    pub(super) staging: Arc<Mutex<StagingBuffer>>,
    memory: Arc<Memory>,
    /// Where its first page starts, and the bytes from one page to the next.
    start: usize,
    page_pitch: usize,
    pub(super) attention: Variants<(AttentionTiling, Arc<Kernel>)>,
    shape: KvShape,
    pub(super) dtype: KvDtype,
    device: Arc<DeviceContext>,
}

impl Kv {
    pub(super) fn new(
        device: &Arc<DeviceContext>,
        shape: KvShape,
        dtype: KvDtype,
    ) -> Result<Self, DeviceError> {
        let context = &device.context;
        let page = page_bytes(shape.heads, dtype);
        let bytes = (shape.layers * shape.blocks.0).saturating_mul(page);
        let attention = |tiling: AttentionTiling| tiling.program(shape.heads.dim, dtype);
        let mut variants = variants::attention(shape.heads.dim, device.gpu.capability);
        // Only a pool of latents has wider heads, and it has kernels of its own.
        variants.retain(|_| shape.heads.dim <= MAX_HEAD_DIM);
        let staging = StagingBuffer::new(device, page, shape.heads.kv, shape.blocks)?;
        Ok(Self {
            staging: Arc::new(Mutex::new(staging)),
            start: 0,
            page_pitch: page,
            attention: device.load_allowed(TiledOperation::Attention, variants, attention)?,
            memory: Memory::new(context, bytes)?,
            shape,
            dtype,
            device: Arc::clone(device),
        })
    }

    /// The GPU's pool that a store is, or wraps.
    pub(super) fn behind(store: &dyn KvStore) -> Result<&Self, DeviceError> {
        let kv = (store.inner().unwrap_or(store) as &dyn Any).downcast_ref();
        kv.ok_or_else(|| DeviceError::Unavailable("the KV is not on a GPU".into()))
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.device.context
    }

    /// From its first page to the end of its allocation.
    pub(super) fn addresses(&self) -> Range<usize> {
        self.memory.at(self.start, 0) as usize..self.memory.at(self.memory.bytes, 0) as usize
    }

    fn offset(&self, layer: usize, block: BlockId) -> usize {
        assert!(layer < self.shape.layers && block.index() < self.shape.blocks.0);
        self.start + (layer * self.shape.blocks.0 + block.index()) * self.page_pitch
    }

    /// A layer's pages, as a kernel takes them.
    pub(super) fn layer(&self, layer: usize) -> Argument<'_> {
        Argument::Memory(&self.memory, self.offset(layer, BlockId(0)))
    }

    /// A layer's pages, as `attention_wgmma.cu` describes them to TMA. Eight-bit pages do not use the map.
    pub(super) fn tensor_map(&self, layer: usize) -> Result<TensorMap, DeviceError> {
        let pitch = self.shape.heads.dim.next_multiple_of(8);
        let row_bytes = pitch * size_of::<u16>();
        let rows = self.shape.blocks.0 * self.page_pitch / row_bytes;
        let tensor = Tensor {
            memory: &self.memory,
            offset: self.offset(layer, BlockId(0)),
            elements: Elements::Swizzled,
            sizes: [pitch, BLOCK_TOKENS, rows - (BLOCK_TOKENS - 1)],
            strides: [row_bytes, row_bytes],
            box_sizes: [PANEL_COLUMNS, BLOCK_TOKENS, 1],
        };
        TensorMap::new(&self.device.context, tensor)
    }

    /// A layer's pages, as a staging buffer takes them.
    pub(super) fn pages(&self, layer: usize) -> LayerPages<'_> {
        LayerPages { first: self.layer(layer), bytes: self.page_bytes(), pitch: self.page_pitch }
    }

    fn reached<'a>(&self, source: &'a dyn KvStore) -> Option<&'a Self> {
        let source = (source as &dyn Any).downcast_ref::<Self>()?;
        let is_other = !Arc::ptr_eq(&source.staging, &self.staging);
        let layout = |kv: &Self| (kv.shape.heads.kv, kv.shape.heads.dim, kv.dtype);
        (is_other && layout(source) == layout(self) && self.device.reaches(&source.device))
            .then_some(source)
    }
}

impl KvStore for Kv {
    fn shape(&self) -> KvShape {
        self.shape
    }

    fn page_bytes(&self) -> usize {
        page_bytes(self.shape.heads, self.dtype)
    }

    fn read(&self, layer: usize, blocks: &[BlockId], into: &mut [u8]) -> Result<(), DeviceError> {
        let staging = &mut *self.staging.lock();
        let mut parts =
            blocks.chunks(staging.pages).zip(into.chunks_mut(staging.pages * self.page_bytes()));
        parts.try_for_each(|(blocks, into)| {
            staging.pack(self.pages(layer), blocks)?;
            staging.download(into)
        })
    }

    fn write(&self, layer: usize, blocks: &[BlockId], from: &[u8]) -> Result<(), DeviceError> {
        let staging = &mut *self.staging.lock();
        let mut parts =
            blocks.chunks(staging.pages).zip(from.chunks(staging.pages * self.page_bytes()));
        parts.try_for_each(|(blocks, from)| {
            assert_eq!(from.len(), blocks.len() * self.page_bytes());
            staging.upload(from)?;
            staging.unpack(self.pages(layer), blocks)
        })
    }

    fn checksum(&self, layer: usize, blocks: &[BlockId]) -> Result<u32, DeviceError> {
        let staging = &mut *self.staging.lock();
        let mut hasher = crc32fast::Hasher::new();
        for blocks in blocks.chunks(staging.pages) {
            hasher.update(&staging.hash(self.pages(layer), blocks)?);
        }
        Ok(hasher.finalize())
    }

    fn region(&self) -> Option<Region> {
        let Gpu { pci_address, uuid, .. } = self.device.gpu.clone();
        let gpu = Some(GpuIdentity { pci_address, uuid });
        let address = self.memory.at(self.start, 0) as usize;
        Some(Region { address, page_pitch: self.page_pitch, gpu })
    }

    fn view(&self, heads: Range<usize>) -> Option<Arc<dyn KvStore>> {
        let start = self.start + heads.start * self.page_bytes() / self.shape.heads.kv;
        Some(Arc::new(Self { start, shape: self.shape.of_view(&heads), ..self.clone() }))
    }

    fn poison(&self, block: BlockId, slot: usize) -> Result<(), DeviceError> {
        let stream = &self.staging.lock().stream;
        let page = self.page_bytes();
        let slot_bytes = slot_bytes(self.shape.heads, self.dtype);
        // Each head ends with a strip for its keys and one for its values, or for their scales.
        let size = if self.dtype == KvDtype::Int8 { size_of::<u16>() } else { slot_bytes };
        let head = 2 * BLOCK_TOKENS * slot_bytes;
        let strip = BLOCK_TOKENS * size;
        for start in (0..self.shape.layers).map(|layer| self.offset(layer, block)) {
            // A bfloat16 of all ones is a NaN.
            if slot == 0 {
                stream.fill((&self.memory, start), page, 0xff)?;
            }
            let ends =
                (start + head..=start + page).step_by(head).flat_map(|end| [end - strip, end]);
            if (1..BLOCK_TOKENS).contains(&slot) {
                for end in ends {
                    stream.fill(
                        (&self.memory, end - strip + slot * size),
                        strip - slot * size,
                        0xff,
                    )?;
                }
            }
        }
        stream.wait()
    }

    fn clear(&self, block: BlockId) -> Result<(), DeviceError> {
        let stream = &self.staging.lock().stream;
        for layer in 0..self.shape.layers {
            stream.fill((&self.memory, self.offset(layer, block)), self.page_bytes(), 0)?;
        }
        stream.wait()
    }

    fn reaches(&self, source: &dyn KvStore) -> bool {
        self.reached(source).is_some()
    }

    fn copy(&self, layer: usize, blocks: &[BlockId], from: Pages<'_>) -> Result<(), DeviceError> {
        let Some(source) = self.reached(from.0) else {
            return copy_through_host(self, layer, blocks, from);
        };
        assert_eq!(blocks.len(), from.1.len());
        // In one order, whichever way the pages go.
        let (mut own, mut theirs) = if Arc::as_ptr(&self.staging) < Arc::as_ptr(&source.staging) {
            (self.staging.lock(), source.staging.lock())
        } else {
            let theirs = source.staging.lock();
            (self.staging.lock(), theirs)
        };
        let pages = own.pages.min(theirs.pages);
        blocks.chunks(pages).zip(from.1.chunks(pages)).try_for_each(|(blocks, source_blocks)| {
            theirs.pack(source.pages(layer), source_blocks)?;
            own.fetch(&theirs, blocks.len() * self.page_bytes())?;
            own.unpack(self.pages(layer), blocks)
        })
    }
}
