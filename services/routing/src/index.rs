//! Which nodes have which prefixes cached, by the prefix hashes of their blocks.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use smallvec::SmallVec;
use tandem_domain::PrefixHash;

/// A node is its slot in the table. It holds a prefix hash as often as it was added.
#[derive(Default)]
pub struct Index(HashMap<PrefixHash, SmallVec<[u32; 4]>>);

impl Index {
    pub fn add(&mut self, prefix_hash: PrefixHash, slot: usize) {
        self.0.entry(prefix_hash).or_default().push(slot as u32);
    }

    pub fn remove(&mut self, prefix_hash: PrefixHash, slot: usize) {
        let Entry::Occupied(mut holders) = self.0.entry(prefix_hash) else { return };
        if let Some(at) = holders.get().iter().rposition(|holder| *holder as usize == slot) {
            holders.get_mut().swap_remove(at);
        }
        if holders.get().is_empty() {
            holders.remove();
        }
    }

    /// For each slot, how many of the leading `prefix_hashes` it has.
    ///
    /// Caches lose the ends of prompts first, so who has a prefix hash has those before it. A prefix that
    /// all nodes share therefore costs one walk through them, however long it is.
    pub fn depths(&self, prefix_hashes: &[PrefixHash], slots: usize) -> Vec<u32> {
        let known =
            Vec::from_iter(prefix_hashes.iter().map_while(|prefix_hash| self.0.get(prefix_hash)));
        let mut depths = vec![0; slots];
        let mut found = 0;
        for (at, holders) in known.iter().enumerate().rev() {
            if holders.len() <= found {
                continue;
            }
            for slot in holders.iter().map(|slot| *slot as usize) {
                if depths[slot] == 0 {
                    depths[slot] = at as u32 + 1;
                    found += 1;
                }
            }
        }
        depths
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.0.len()
    }
}
