//! Which nodes have which prefixes cached, and where, by the prefix hashes of their blocks.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use smallvec::SmallVec;
use tandem_domain::{Location, PerTier, PrefixHash, hashed_tokens};

/// A node's slot in the table, and where that node has a block. A node's fastest copy sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder(u32);

impl Holder {
    /// Each location, and then a promise.
    const KINDS: usize = Location::ALL.len() + 1;

    /// The node has reported the block.
    pub fn at(slot: usize, location: Location) -> Self {
        Self((slot * Self::KINDS + location.index()) as u32)
    }

    /// The node has been sent a prompt with the block.
    pub fn promised(slot: usize) -> Self {
        Self((slot * Self::KINDS + Location::ALL.len()) as u32)
    }

    fn slot(self) -> usize {
        self.0 as usize / Self::KINDS
    }

    fn location(self) -> Option<Location> {
        Location::ALL.get(self.0 as usize % Self::KINDS).copied()
    }
}

/// What one node has of a prompt.
#[derive(Clone, Copy, Debug, Default)]
pub struct CachedPrefix {
    /// The leading prefix hashes that it has, or is about to.
    pub depth: usize,
    /// The leading ones among those that it has reported.
    pub reported: usize,
    /// The tokens that it would have to load from each tier.
    pub in_tiers: PerTier<usize>,
}

/// A holder is listed as often as it was added, and holders are sorted.
#[derive(Default)]
pub struct Index(HashMap<PrefixHash, SmallVec<[Holder; 4]>>);

impl Index {
    pub fn add(&mut self, prefix_hash: PrefixHash, holder: Holder) {
        let holders = self.0.entry(prefix_hash).or_default();
        holders.insert(holders.partition_point(|other| *other < holder), holder);
    }

    pub fn remove(&mut self, prefix_hash: PrefixHash, holder: Holder) {
        let Entry::Occupied(mut holders) = self.0.entry(prefix_hash) else { return };
        if let Ok(at) = holders.get().binary_search(&holder) {
            holders.get_mut().remove(at);
        }
        if holders.get().is_empty() {
            holders.remove();
        }
    }

    /// For each slot, what it has of the leading `prefix_hashes`, up to the first that it lacks.
    ///
    /// Neighbours mostly have the same holders, so each run of those costs one walk through them.
    pub fn prefixes(&self, prefix_hashes: &[PrefixHash], slots: usize) -> Vec<CachedPrefix> {
        let known =
            Vec::from_iter(prefix_hashes.iter().map_while(|prefix_hash| self.0.get(prefix_hash)));
        let mut prefixes = vec![CachedPrefix::default(); slots];
        let mut start = 0;
        for run in known.chunk_by(|a, b| are_same(a, b)) {
            let end = start + run.len();
            for holder in run[0] {
                let prefix = &mut prefixes[holder.slot()];
                if prefix.depth != start {
                    continue;
                }
                prefix.depth = end;
                if prefix.reported == start && holder.location().is_some() {
                    prefix.reported = end;
                }
                if let Some(Location::Tier(tier)) = holder.location() {
                    prefix.in_tiers[tier] += hashed_tokens(end) - hashed_tokens(start);
                }
            }
            start = end;
        }
        prefixes
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.0.len()
    }
}

/// With no early exit, so that the comparison is vectorized.
fn are_same(a: &[Holder], b: &[Holder]) -> bool {
    a.len() == b.len() && a.iter().zip(b).fold(0, |differing, (a, b)| differing | (a.0 ^ b.0)) == 0
}
