//! The name of a block's file. It has all that the index keeps, so a restart opens no file.

use std::fmt;

use tandem_domain::{BlockHash, Digest, KeyId};

/// What follows a name while its file is being written.
pub const TEMPORARY_SUFFIX: &str = ".tmp";

#[derive(Clone, Copy)]
pub struct FileName {
    pub hash: BlockHash,
    /// Stands for the format's version, and for the revision and the layout of the block's group.
    pub group_tag: u64,
    pub place: u32,
    pub parent: u64,
    pub key: KeyId,
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hash, group_tag, place, parent, key } = self;
        for half in hash.0.0.as_chunks().0 {
            write!(f, "{:032x}", u128::from_be_bytes(*half))?;
        }
        write!(f, "-{group_tag:016x}-{place}-{parent:016x}-{:016x}.kv", key.0)
    }
}

impl FileName {
    /// Accepts only what `to_string` gives, so that nobody else's file passes for a block.
    pub fn parse(text: &str) -> Option<Self> {
        let fields = Vec::from_iter(text.strip_suffix(".kv")?.split('-'));
        let [hash, group_tag, place, parent, key] = fields[..] else { return None };
        let (high, low) = hash.split_at_checked(32)?;
        let half = |text| u128::from_str_radix(text, 16).ok().map(u128::to_be_bytes);
        let number = |text| u64::from_str_radix(text, 16).ok();
        let name = Self {
            hash: BlockHash(Digest([half(high)?, half(low)?].as_flattened().try_into().ok()?)),
            group_tag: number(group_tag)?,
            place: place.parse().ok()?,
            parent: number(parent)?,
            key: KeyId(number(key)?),
        };
        (name.to_string() == text).then_some(name)
    }
}
