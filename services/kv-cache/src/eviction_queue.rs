//! The order in which a pool or a tier evicts its blocks: the least recently used first, but so that no API key
//! can flush the others' cache.
//!
//! Half of the capacity is divided equally among the keys that have blocks. A key that holds no more than its part
//! loses none while another holds more. Finding the next block costs O(keys), and all else O(log keys).

use std::collections::BTreeMap;

use tandem_domain::KeyId;

/// A key loses its part once the whole cache has been replaced so many times without it, or keys that are no longer
/// in use would keep theirs for good.
const IDLE_TURNOVERS: u64 = 100;

#[derive(Clone, Copy, Default)]
struct Entry {
    older: Option<u32>,
    newer: Option<u32>,
    key: KeyId,
    weight: u64,
    /// Orders the entries of all keys. Zero for one that is to be evicted first.
    used_at: u64,
}

/// The entries of one key, as a linked list.
#[derive(Default)]
struct KeyEntries {
    oldest: Option<u32>,
    newest: Option<u32>,
    weight: u64,
    /// The queue's `evicted` when the key last used an entry.
    evicted_at_use: u64,
}

/// Entries are numbered densely from 0. Their weights and the capacity have the same unit.
pub struct EvictionQueue {
    capacity: u64,
    entries: Vec<Entry>,
    keys: BTreeMap<KeyId, KeyEntries>,
    len: usize,
    uses: u64,
    /// The weight of all evictions so far.
    evicted: u64,
}

impl EvictionQueue {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, entries: Vec::new(), keys: BTreeMap::new(), len: 0, uses: 0, evicted: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Adds an entry that is not in the queue, as the most recently used.
    pub fn push(&mut self, id: u32, key: KeyId, weight: u64) {
        self.uses += 1;
        let own = self.keys.entry(key).or_default();
        own.evicted_at_use = self.evicted;
        let older = own.newest;
        self.link(id, Entry { older, newer: None, key, weight, used_at: self.uses });
    }

    /// Adds an entry that is not in the queue, to be evicted before those of any key.
    pub fn push_first(&mut self, id: u32, key: KeyId, weight: u64) {
        let newer = self.keys.entry(key).or_default().oldest;
        self.link(id, Entry { older: None, newer, key, weight, used_at: 0 });
    }

    /// Makes an entry the most recently used.
    pub fn touch(&mut self, id: u32) {
        let Entry { key, weight, .. } = self.entries[id as usize];
        self.remove(id);
        self.push(id, key, weight);
    }

    /// Changes the weight of an entry, and leaves it in its place.
    pub fn set_weight(&mut self, id: u32, weight: u64) {
        let entry = &mut self.entries[id as usize];
        let own = self.keys.get_mut(&entry.key).expect("it is in the queue");
        own.weight = own.weight - entry.weight + weight;
        entry.weight = weight;
    }

    /// Takes out an entry that is in the queue.
    pub fn remove(&mut self, id: u32) {
        let Entry { older, newer, key, weight, .. } = self.entries[id as usize];
        let own = self.keys.get_mut(&key).expect("it is in the queue");
        *older.map_or(&mut own.oldest, |older| &mut self.entries[older as usize].newer) = newer;
        *newer.map_or(&mut own.newest, |newer| &mut self.entries[newer as usize].older) = older;
        own.weight -= weight;
        if own.oldest.is_none() {
            self.keys.remove(&key);
        }
        self.len -= 1;
    }

    /// Takes out the next entry to evict, among those that `may_go`.
    pub fn evict(&mut self, may_go: impl Fn(u32) -> bool) -> Option<u32> {
        let part = self.capacity / (2 * self.keys.len().max(1) as u64);
        let candidates = self.keys.values().filter_map(|own| {
            let id = self.oldest_first(own).find(|id| may_go(*id))?;
            let used_at = self.entries[id as usize].used_at;
            let is_idle = (self.evicted - own.evicted_at_use) / IDLE_TURNOVERS > self.capacity;
            let is_protected = own.weight <= part && used_at > 0 && !is_idle;
            // If all are protected, the key that holds the most loses a block.
            let order = if is_protected { u64::MAX - own.weight } else { used_at };
            Some((order, id))
        });
        let (_, id) = candidates.min()?;
        self.evicted += self.entries[id as usize].weight;
        self.remove(id);
        Some(id)
    }

    /// The least recently used entry of a key, among those that `may_go`.
    pub fn oldest_of(&self, key: KeyId, may_go: impl Fn(u32) -> bool) -> Option<u32> {
        self.oldest_first(self.keys.get(&key)?).find(|id| may_go(*id))
    }

    fn oldest_first(&self, own: &KeyEntries) -> impl Iterator<Item = u32> {
        std::iter::successors(own.oldest, |id| self.entries[*id as usize].newer)
    }

    /// Puts an entry between the neighbours that it names.
    fn link(&mut self, id: u32, entry: Entry) {
        self.entries.resize(self.entries.len().max(id as usize + 1), Entry::default());
        self.entries[id as usize] = entry;
        let own = self.keys.get_mut(&entry.key).expect("the caller has added it");
        let Entry { older, newer, .. } = entry;
        *older.map_or(&mut own.oldest, |older| &mut self.entries[older as usize].newer) = Some(id);
        *newer.map_or(&mut own.newest, |newer| &mut self.entries[newer as usize].older) = Some(id);
        own.weight += entry.weight;
        self.len += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIGHT: KeyId = KeyId(1);
    const FLOOD: KeyId = KeyId(2);

    /// A full cache of 100 entries, of which the light key has used the first so many.
    fn full(light: u32) -> EvictionQueue {
        let mut queue = EvictionQueue::new(100);
        (0..100).for_each(|id| queue.push(id, if id < light { LIGHT } else { FLOOD }, 1));
        queue
    }

    /// The light key's entries after the other key has added so many.
    fn left_after(mut queue: EvictionQueue, flood: usize) -> Vec<u32> {
        for _ in 0..flood {
            let id = queue.evict(|_| true).unwrap();
            queue.push(id, FLOOD, 1);
        }
        queue.keys.get(&LIGHT).map_or(Vec::new(), |own| queue.oldest_first(own).collect())
    }

    #[test]
    fn a_flood_leaves_another_key_the_newest_of_its_part() {
        assert_eq!(left_after(full(60), 10), Vec::from_iter(10..60));
        assert_eq!(left_after(full(60), 5000), Vec::from_iter(35..60));
        assert_eq!(left_after(full(7), 5000), Vec::from_iter(0..7));
    }

    #[test]
    fn a_key_that_is_no_longer_used_loses_its_part_in_the_end() {
        assert_eq!(left_after(full(60), 11_000), []);
    }

    #[test]
    fn entries_pushed_first_go_first_and_pinned_ones_are_passed_over() {
        let mut queue = full(7);
        queue.remove(3);
        queue.push_first(3, LIGHT, 1);
        queue.touch(7);
        let evicted = [(); 3].map(|()| queue.evict(|id| id != 9).unwrap());
        assert_eq!((evicted, queue.len()), ([3, 8, 10], 97));
    }
}
