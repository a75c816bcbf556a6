//! What a pool's blocks are called in the tiers.

use tandem_domain::{BlockHash, Digest, GroupId};

use super::protocol::StoredBlock;
use crate::block_table::BlockName;
use crate::group::{CacheGroup, Retention};

/// Tells apart the blocks of groups that share hashes: those that are kept alongside each other, and a draft that is
/// its own target. It is combined with a hash by exclusive or, so either name gives the other.
#[derive(Clone, Copy)]
pub struct GroupTag {
    group: GroupId,
    tag: Digest,
}

impl GroupTag {
    pub fn new(id: GroupId, group: &CacheGroup) -> Self {
        // These words are part of the names of files.
        let kind = match group.retention {
            Retention::Required(_) => "required",
            Retention::Window(..) => "window",
            Retention::Snapshots(_) => "snapshots",
            Retention::BestEffort(_) => "best effort",
            Retention::Alongside(_) => "alongside",
        };
        Self {
            group: id,
            tag: Digest::of("stored block", [&group.revision.0[..], kind.as_bytes()]),
        }
    }

    /// Turns a hash in the pool into that in the tiers, and back.
    pub fn convert(self, hash: BlockHash) -> BlockHash {
        BlockHash(Digest(std::array::from_fn(|i| hash.0.0[i] ^ self.tag.0[i])))
    }

    pub fn stored(self, BlockName { hash, place, parent, key }: BlockName) -> StoredBlock {
        let parent = if place == 0 { 0 } else { parent ^ self.tag.short() };
        StoredBlock { hash: self.convert(hash), group: self.group, place, parent, key }
    }
}
