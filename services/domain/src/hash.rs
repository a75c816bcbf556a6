//! Hashes that name things: revisions, KV blocks and streams of noise.

use std::fmt;

use crate::{BLOCK_TOKENS, TokenId};

/// A BLAKE3 hash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// Hashes `parts` so that neither another `purpose` nor another division into parts collides.
    pub fn of<P: AsRef<[u8]>>(purpose: &str, parts: impl IntoIterator<Item = P>) -> Self {
        let mut hasher = blake3::Hasher::new();
        let mut add = |part: &[u8]| {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        };
        add(purpose.as_bytes());
        parts.into_iter().for_each(|part| add(part.as_ref()));
        Self(hasher.finalize().into())
    }

    /// The first 64 bits.
    pub fn short(self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|i| self.0[i]))
    }
}

/// The first 128 bits in hexadecimal, which is how a revision appears in the API.
impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0[..16].iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

fn token_bytes(tokens: &[TokenId]) -> Vec<u8> {
    tokens.iter().flat_map(|token| token.0.to_le_bytes()).collect()
}

/// Names a full KV block by the model that computed it and by every token up to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockHash(pub Digest);

impl BlockHash {
    /// The hash before a sequence's first block, for the model of this revision.
    pub fn root(revision: &str, salt: Digest) -> Self {
        Self(Digest::of("block root", [revision.as_bytes(), &salt.0]))
    }

    /// What routers know a block by, if it is one of those that they follow. It is the `place`th of its sequence.
    pub fn prefix_hash(self, place: usize) -> Option<PrefixHash> {
        (place < DENSE_HASHES || (place + 1).is_multiple_of(HASH_STRIDE))
            .then_some(PrefixHash(self.0.short()))
    }

    /// The prefix hashes of all that a cache could give for a `prompt` that follows this root.
    pub fn prefix_hashes(mut self, prompt: &[TokenId]) -> Vec<PrefixHash> {
        let blocks = prompt[..prompt.len().saturating_sub(1)].chunks_exact(BLOCK_TOKENS);
        let prefix_hashes = blocks.enumerate().filter_map(|(place, block)| {
            self = self.then(block);
            self.prefix_hash(place)
        });
        prefix_hashes.collect()
    }

    /// The hash of the next block, which holds `tokens`.
    pub fn then(self, tokens: &[TokenId]) -> Self {
        Self(Digest(blake3::keyed_hash(&self.0.0, &token_bytes(tokens)).into()))
    }
}

/// Each of the first so many blocks has a prefix hash, and then one in so many.
const DENSE_HASHES: usize = 16;
const HASH_STRIDE: usize = 4;

/// The start of a block's hash. It only guides routing, so a collision costs nothing but time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PrefixHash(pub u64);

/// The tokens up to the end of the `count`th block that has a prefix hash.
#[inline]
pub fn hashed_tokens(count: usize) -> usize {
    (count + count.saturating_sub(DENSE_HASHES) * (HASH_STRIDE - 1)) * BLOCK_TOKENS
}

/// Selects the noise with which one answer is sampled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NoiseKey(pub u64);

impl NoiseKey {
    /// The key of the `choice`th answer to `prompt`. The prompt is part of it so that requests
    /// which share a seed do not share their luck.
    pub fn new(seed: u64, choice: u32, prompt: &[TokenId]) -> Self {
        let parts = [&seed.to_le_bytes()[..], &choice.to_le_bytes(), &token_bytes(prompt)];
        Self(Digest::of("noise", parts).short())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_hash_depends_on_the_model_the_salt_and_earlier_blocks() {
        let [a, b] = [[TokenId(1)], [TokenId(2)]];
        let root = BlockHash::root("x", Digest([0; 32]));
        assert_eq!(root.then(&a).then(&b), root.then(&a).then(&b));
        assert_ne!(root.then(&a).then(&b), root.then(&b).then(&b));
        assert_ne!(root.then(&a), BlockHash::root("x", Digest([1; 32])).then(&a));
        assert_ne!(root.then(&a), BlockHash::root("y", Digest([0; 32])).then(&a));
    }

    #[test]
    fn moving_a_boundary_between_parts_changes_the_digest() {
        assert_ne!(Digest::of("t", ["ab", "c"]), Digest::of("t", ["a", "bc"]));
    }

    #[test]
    fn seed_choice_and_prompt_each_change_the_noise() {
        let key = NoiseKey::new(1, 0, &[TokenId(5)]);
        assert_ne!(key, NoiseKey::new(2, 0, &[TokenId(5)]));
        assert_ne!(key, NoiseKey::new(1, 1, &[TokenId(5)]));
        assert_ne!(key, NoiseKey::new(1, 0, &[TokenId(6)]));
    }
}
