//! A KV pool as transfers see it.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use tandem_domain::{BlockId, Blocks};

use crate::{DeviceError, Heads};

/// How keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum KvDtype {
    /// In bfloat16.
    #[default]
    Bf16,
    /// As whole numbers up to ±127, with a bfloat16 scale for each token's key or value in each head.
    Int8,
}

/// The dimensions of a KV pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    /// Layers of the model.
    pub layers: usize,
    /// Heads of each layer.
    pub heads: Heads,
    /// Blocks in the pool.
    pub blocks: Blocks,
}

impl KvShape {
    /// That of a view of some KV heads.
    pub(crate) fn of_view(self, heads: &Range<usize>) -> Self {
        assert!(!heads.is_empty() && heads.end <= self.heads.kv);
        let query = self.heads.query / self.heads.kv * heads.len();
        Self { heads: Heads { query, kv: heads.len(), ..self.heads }, ..self }
    }
}

/// Memory in which a pool's pages lie as `[layer][block]`, for as long as the pool lives.
#[derive(Clone, Debug)]
pub struct Region {
    /// Where it starts.
    pub address: usize,
    /// Bytes from one page to the next. In a [view](KvStore::view) that is more than a page has.
    pub page_pitch: usize,
    /// The GPU whose memory it is, unless it is the host's.
    pub gpu: Option<GpuIdentity>,
}

/// Tells one GPU from another.
#[derive(Clone, Debug)]
pub struct GpuIdentity {
    /// As sysfs writes it, such as `0000:3b:00.0`.
    pub pci_address: String,
    /// As nvidia-smi writes it.
    pub uuid: String,
}

/// A page is one block of one layer, in the backend's own layout.
///
/// These calls may come from any thread while steps run, and return once they are done. They are
/// not ordered against queued work, so use them only on pages that no unfinished step writes.
pub trait KvStore: Any + Send + Sync {
    /// The pool's dimensions.
    fn shape(&self) -> KvShape;
    /// Bytes in one page.
    fn page_bytes(&self) -> usize;
    /// Copies the pages of `blocks` out, end to end.
    fn read(&self, layer: usize, blocks: &[BlockId], into: &mut [u8]) -> Result<(), DeviceError>;
    /// Copies such pages in.
    fn write(&self, layer: usize, blocks: &[BlockId], from: &[u8]) -> Result<(), DeviceError>;
    /// Fills a block with NaN in every layer, from token `slot` to its end, so that a read of
    /// those slots cannot go unnoticed.
    fn poison(&self, block: BlockId, slot: usize) -> Result<(), DeviceError>;

    /// Fills a block with zeros in every layer.
    fn clear(&self, block: BlockId) -> Result<(), DeviceError> {
        let zeros = vec![0; self.page_bytes()];
        (0..self.shape().layers).try_for_each(|layer| self.write(layer, &[block], &zeros))
    }

    /// A checksum of pages where they lie. Pools of one revision agree on it.
    fn checksum(&self, layer: usize, blocks: &[BlockId]) -> Result<u32, DeviceError> {
        let mut pages = vec![0; blocks.len() * self.page_bytes()];
        self.read(layer, blocks, &mut pages).map(|()| crc32fast::hash(&pages))
    }

    /// The pool's memory, if a network card could be given it.
    fn region(&self) -> Option<Region> {
        None
    }

    /// A pool whose pages are some `heads` of this one's, if a head's bytes lie together. Its pages equal those
    /// of a pool that has only those heads, so KV can move between ranks that hold different ones.
    fn view(&self, _heads: Range<usize>) -> Option<Arc<dyn KvStore>> {
        None
    }

    /// The pool that this one only wraps, if it does.
    fn inner(&self) -> Option<&dyn KvStore> {
        None
    }

    /// Calls `read` with the pages themselves, if the host can reach them. It must not block.
    fn lend(&self, _layer: usize, _blocks: &[BlockId], _read: &mut dyn FnMut(&[&[u8]])) {}

    /// Lends the pages themselves for writing, if the host can reach them. The blocks are all different.
    fn lend_mut(
        &self,
        _layer: usize,
        _blocks: &[BlockId],
        _write: &mut dyn FnMut(&mut [&mut [u8]]),
    ) {
    }

    /// Whether [`copy`](Self::copy) from `source` goes from device to device.
    fn reaches(&self, _source: &dyn KvStore) -> bool {
        false
    }

    /// Copies pages in from the same layer of a pool with the same layout.
    fn copy(&self, layer: usize, blocks: &[BlockId], from: Pages<'_>) -> Result<(), DeviceError> {
        copy_through_host(self, layer, blocks, from)
    }
}

/// One rank's pool of a cache group.
#[derive(Clone)]
pub struct KvShard {
    /// The pages.
    pub store: Arc<dyn KvStore>,
    /// Where its heads start among those of all ranks.
    pub first_head: usize,
}

impl KvShard {
    /// The only rank's.
    pub fn whole(store: Arc<dyn KvStore>) -> Self {
        Self { store, first_head: 0 }
    }

    /// Its heads among those of all ranks.
    pub fn heads(&self) -> Range<usize> {
        self.first_head..self.first_head + self.store.shape().heads.kv
    }

    /// Its bytes.
    pub fn bytes(&self) -> u64 {
        let KvShape { layers, blocks, .. } = self.store.shape();
        (layers * blocks.0 * self.store.page_bytes()) as u64
    }
}

/// Some blocks of a pool.
pub type Pages<'a> = (&'a dyn KvStore, &'a [BlockId]);

pub(crate) fn copy_through_host(
    to: &(impl KvStore + ?Sized),
    layer: usize,
    blocks: &[BlockId],
    (source, source_blocks): Pages<'_>,
) -> Result<(), DeviceError> {
    let mut pages = vec![0; source_blocks.len() * source.page_bytes()];
    source.read(layer, source_blocks, &mut pages)?;
    to.write(layer, blocks, &pages)
}
