//! A block as tiers keep it, which is the same in memory and in a file, and at every tensor-parallel width.
//!
//! A header comes first, then the pages as `[layer][head]`, then zeros up to a multiple of 4,096 bytes.

use tandem_domain::{BlockHash, Digest};

use crate::arena::{Buffer, CHUNK_BYTES};

const MAGIC: &[u8; 8] = b"TANDEMKV";
/// Raise it with any change to a record, or to the layout of a backend's pages.
const VERSION: u32 = 1;
/// With zeros at its end, so that the pages start on a cache line.
const HEADER_BYTES: usize = 128;
/// Direct I/O moves only whole sectors.
const ALIGNMENT: usize = 4096;

/// The records of one cache group.
#[derive(Clone, Copy)]
pub struct RecordLayout {
    pub revision: Digest,
    pub layers: usize,
    /// The different heads of all ranks.
    pub heads: usize,
    /// What one head takes of a page.
    pub head_bytes: usize,
}

impl RecordLayout {
    /// Where a head of a layer starts.
    pub fn offset(&self, layer: usize, head: usize) -> usize {
        HEADER_BYTES + (layer * self.heads + head) * self.head_bytes
    }

    fn pages_end(&self) -> usize {
        self.offset(self.layers, 0)
    }

    /// The length of a record.
    pub fn bytes(&self) -> usize {
        self.pages_end().next_multiple_of(ALIGNMENT)
    }

    /// What a record takes of an arena.
    pub fn memory_bytes(&self) -> usize {
        self.bytes().next_multiple_of(CHUNK_BYTES)
    }

    /// The part of the header that all its records share.
    pub fn describe(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend(VERSION.to_le_bytes());
        for size in [self.layers, self.heads, self.head_bytes] {
            bytes.extend((size as u32).to_le_bytes());
        }
        bytes.extend((self.bytes() as u64).to_le_bytes());
        bytes.extend(self.revision.0);
        bytes
    }

    /// The header that belongs before the rest of this `record`, if it is the block with this `hash`.
    fn header(&self, hash: BlockHash, record: &Buffer<'_>) -> Vec<u8> {
        let mut checksum = crc32fast::Hasher::new();
        record.slices(HEADER_BYTES..self.bytes()).for_each(|slice| checksum.update(slice));
        let mut header = self.describe();
        header.extend(hash.0.0);
        header.extend(checksum.finalize().to_le_bytes());
        header.resize(HEADER_BYTES, 0);
        header
    }

    /// Completes a record whose pages have been written.
    pub fn seal(&self, hash: BlockHash, record: &mut Buffer<'_>) {
        record.slices_mut(self.pages_end()..self.bytes()).for_each(|padding| padding.fill(0));
        let header = self.header(hash, record);
        record.write_at(0, &header);
    }

    /// Whether a record is the block with this `hash`, as it was sealed.
    pub fn verify(&self, hash: BlockHash, record: &Buffer<'_>) -> bool {
        let mut header = [0; HEADER_BYTES];
        record.read_at(0, &mut header);
        self.header(hash, record) == header
    }
}
