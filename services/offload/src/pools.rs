//! Copies between records and the ranks' pools.

use std::sync::Arc;

use parking_lot::Mutex;
use tandem_domain::{BlockId, Digest, GroupId, PerGroup};
use tandem_kernels::{DeviceError, KvShard};

use crate::arena::Buffer;
use crate::record::RecordLayout;

/// Few enough bytes to stay in a core's cache between their copy and their checksum.
const HOST_BATCH_BYTES: usize = 1 << 20;
/// Each layer of a batch is one copy and one wait, so a GPU needs many blocks to fill its link.
const GPU_BATCH_BYTES: usize = 32 << 20;

/// The pages of one cache group.
#[derive(Clone)]
pub struct GroupPool {
    /// The group's revision.
    pub revision: Digest,
    /// Each rank's pages, in the order of their heads. Ranks may have copies of the same head.
    pub shards: Vec<KvShard>,
}

/// Why blocks were not copied.
pub enum CopyError {
    /// The pool has gone with its draft or its node.
    Released,
    Device(DeviceError),
}

pub struct Pool {
    pub layout: RecordLayout,
    pub is_on_gpu: bool,
    /// How many blocks to copy at once.
    pub batch_blocks: usize,
    shards: Mutex<Option<Arc<[KvShard]>>>,
}

pub type Pools = PerGroup<Pool>;

impl Pool {
    pub fn new(GroupPool { revision, shards }: GroupPool) -> Self {
        let first = &shards[0];
        let layout = RecordLayout {
            revision,
            layers: first.store.shape().layers,
            heads: shards.iter().map(|shard| shard.heads().end).fold(0, usize::max),
            head_bytes: first.store.page_bytes() / first.heads().len(),
        };
        let is_on_gpu = first.store.region().is_some_and(|region| region.gpu.is_some());
        let batch_bytes = if is_on_gpu { GPU_BATCH_BYTES } else { HOST_BATCH_BYTES };
        let batch_blocks = (batch_bytes / layout.bytes()).max(1);
        Self { layout, is_on_gpu, batch_blocks, shards: Mutex::new(Some(shards.into())) }
    }

    /// Lets go of the pages, which are freed once no copy uses them.
    pub fn release(&self) {
        self.shards.lock().take();
    }

    fn shards(&self) -> Result<Arc<[KvShard]>, CopyError> {
        self.shards.lock().clone().ok_or(CopyError::Released)
    }

    /// Copies each of the `blocks` into the pages of its record, and takes each head from its first rank.
    pub fn read(
        &self,
        blocks: &[BlockId],
        records: &mut [Buffer<'_>],
        staging: &mut Vec<u8>,
    ) -> Result<(), CopyError> {
        let mut next_head = 0;
        for shard in &*self.shards()? {
            let heads = next_head..shard.heads().end;
            if heads.is_empty() {
                continue;
            }
            next_head = heads.end;
            let skipped = (heads.start - shard.first_head) * self.layout.head_bytes;
            let page_bytes = shard.store.page_bytes();
            for layer in 0..self.layout.layers {
                let offset = self.layout.offset(layer, heads.start);
                let mut copy = |pages: &[&[u8]]| {
                    for (record, page) in records.iter_mut().zip(pages) {
                        record.write_at(offset, &page[skipped..]);
                    }
                };
                let mut is_lent = false;
                shard.store.lend(layer, blocks, &mut |pages| {
                    is_lent = true;
                    copy(pages);
                });
                if !is_lent {
                    let pages = leading(staging, blocks.len() * page_bytes);
                    shard.store.read(layer, blocks, pages).map_err(CopyError::Device)?;
                    copy(&Vec::from_iter(pages.chunks(page_bytes)));
                }
            }
        }
        Ok(())
    }

    /// Copies each of the `records` into its block, on every rank.
    pub fn write(
        &self,
        blocks: &[BlockId],
        records: &[Arc<Buffer<'_>>],
        staging: &mut Vec<u8>,
    ) -> Result<(), CopyError> {
        for shard in &*self.shards()? {
            let page_bytes = shard.store.page_bytes();
            for layer in 0..self.layout.layers {
                let offset = self.layout.offset(layer, shard.first_head);
                let copy = |pages: &mut [&mut [u8]]| {
                    for (record, page) in records.iter().zip(pages) {
                        record.read_at(offset, page);
                    }
                };
                let mut is_lent = false;
                shard.store.lend_mut(layer, blocks, &mut |pages| {
                    is_lent = true;
                    copy(pages);
                });
                if !is_lent {
                    let pages = leading(staging, blocks.len() * page_bytes);
                    copy(&mut Vec::from_iter(pages.chunks_mut(page_bytes)));
                    shard.store.write(layer, blocks, pages).map_err(CopyError::Device)?;
                }
            }
        }
        Ok(())
    }

    /// What a whole batch takes of an arena.
    pub fn batch_bytes(&self) -> usize {
        self.batch_blocks * self.layout.memory_bytes()
    }
}

/// The first bytes of a buffer that only ever grows, so that it is zeroed once.
fn leading(staging: &mut Vec<u8>, bytes: usize) -> &mut [u8] {
    staging.resize(staging.len().max(bytes), 0);
    &mut staging[..bytes]
}

/// Sorts the indices of some blocks into batches of one group each, in the order of their first blocks.
pub fn batches(
    pools: &Pools,
    blocks: impl IntoIterator<Item = (usize, GroupId)>,
) -> Vec<(GroupId, Vec<usize>)> {
    let mut batches = Vec::<(GroupId, Vec<usize>)>::new();
    let mut latest = pools.map(|_, _| None::<usize>);
    for (index, group) in blocks {
        match latest[group].filter(|batch| batches[*batch].1.len() < pools[group].batch_blocks) {
            Some(batch) => batches[batch].1.push(index),
            None => {
                latest[group] = Some(batches.len());
                batches.push((group, vec![index]));
            }
        }
    }
    batches
}
