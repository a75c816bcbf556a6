//! KV cache events for the routers that watch a node.

use std::collections::{BTreeMap, HashMap};

use tandem_domain::{Forecast, KvEvent, Location, PrefixHash};

/// The most blocks in one update. A disk may hold millions, and an update is made under the node's lock.
const MOST_CHANGES: usize = 1 << 15;

/// The router that a request comes from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Caller {
    /// Names that router's watch of this node.
    pub watcher: u64,
    /// Rises with each request that the router sends to any node.
    pub serial: u64,
}

/// What a node tells one router.
pub struct NodeUpdate {
    /// With all that has been admitted.
    pub forecast: Forecast,
    /// The blocks of which that router has to be told.
    pub changes: CacheChanges,
    /// The highest [`Caller::serial`] that has come from that router.
    pub serial: u64,
    /// What sending a token's KV took lately, in seconds.
    pub link_seconds: f64,
    /// What pulling one took, or 0 while unknown.
    pub pull_seconds: f64,
    /// See [`Health::is_draining`](crate::Health::is_draining).
    pub is_draining: bool,
}

/// What has changed in a node's caches since a router's last update.
pub struct CacheChanges {
    /// Each with its fastest location now, or with none if the node has lost it.
    pub blocks: Vec<(PrefixHash, Option<Location>)>,
    /// Whether some were left for the next update.
    pub has_more: bool,
}

/// Whether a block is in each of [`Location::ALL`].
#[derive(Clone, Copy, Default)]
struct Copies([bool; Location::ALL.len()]);

impl Copies {
    fn fastest(self) -> Option<Location> {
        Location::ALL.into_iter().find(|location| self.0[location.index()])
    }
}

/// What one router has not been told yet. It is never more than twice the cache, however slowly the
/// router reads.
#[derive(Default)]
struct Watcher {
    /// It has been told of no block from this one on.
    unlisted: Option<PrefixHash>,
    /// The others that have changed, each with the location that it was told.
    outdated: BTreeMap<PrefixHash, Option<Location>>,
    serial: u64,
}

impl Watcher {
    fn note(&mut self, block: PrefixHash, before: Option<Location>, after: Option<Location>) {
        if self.unlisted.is_some_and(|first| block >= first) {
            return;
        }
        // A block that comes and goes between two updates is left out of both.
        if *self.outdated.entry(block).or_insert(before) == after {
            self.outdated.remove(&block);
        }
    }
}

/// Turns a scheduler's events into what each router has to be told.
#[derive(Default)]
pub struct KvEventPublisher {
    /// Ordered, so that a new watcher gets it in parts while it changes.
    cached: BTreeMap<PrefixHash, Copies>,
    watchers: HashMap<u64, Watcher>,
}

impl KvEventPublisher {
    /// Takes events in the order in which they happened.
    pub fn publish(&mut self, events: Vec<KvEvent>) {
        for KvEvent { prefix_hash, location, is_cached } in events {
            let copies = self.cached.entry(prefix_hash).or_default();
            let before = copies.fastest();
            copies.0[location.index()] = is_cached;
            let after = copies.fastest();
            if after.is_none() {
                self.cached.remove(&prefix_hash);
            }
            if before != after {
                self.watchers.values_mut().for_each(|all| all.note(prefix_hash, before, after));
            }
        }
    }

    /// A watcher's first updates have the whole cache.
    pub fn watch(&mut self, watcher: u64) {
        self.watchers
            .insert(watcher, Watcher { unlisted: Some(PrefixHash(0)), ..Watcher::default() });
    }

    pub(crate) fn unwatch(&mut self, watcher: u64) {
        self.watchers.remove(&watcher);
    }

    pub(crate) fn note_call(&mut self, Caller { watcher, serial }: Caller) {
        self.watchers.entry(watcher).and_modify(|known| known.serial = known.serial.max(serial));
    }

    /// The next changes that a watcher has not been told, and its latest serial.
    pub fn take(&mut self, watcher: u64) -> (CacheChanges, u64) {
        let Watcher { unlisted, outdated, serial } = self.watchers.entry(watcher).or_default();
        let changed = std::iter::from_fn(|| outdated.pop_first()).take(MOST_CHANGES);
        let locate = |block| (block, self.cached.get(&block).and_then(|copies| copies.fastest()));
        let mut blocks = Vec::from_iter(changed.map(|(block, _)| locate(block)));
        if let Some(first) = *unlisted {
            let mut rest =
                self.cached.range(first..).map(|(block, copies)| (*block, copies.fastest()));
            blocks.extend(rest.by_ref().take(MOST_CHANGES - blocks.len()));
            *unlisted = rest.next().map(|(block, _)| block);
        }
        let has_more = unlisted.is_some() || !outdated.is_empty();
        (CacheChanges { blocks, has_more }, *serial)
    }
}

#[cfg(test)]
mod tests {
    use tandem_domain::Tier;

    use super::*;

    const DISK: Location = Location::Tier(Tier::Disk);

    fn event(block: u64, location: Location, is_cached: bool) -> KvEvent {
        KvEvent { prefix_hash: PrefixHash(block), location, is_cached }
    }

    #[test]
    fn a_router_hears_only_of_changes_to_a_blocks_fastest_location() {
        let mut publisher = KvEventPublisher::default();
        publisher.watch(0);
        let mut told = |events: &[(Location, bool)]| {
            publisher.publish(events.iter().map(|(at, is_in)| event(1, *at, *is_in)).collect());
            Vec::from_iter(publisher.take(0).0.blocks.into_iter().map(|(_, location)| location))
        };
        assert_eq!(told(&[(Location::Pool, true)]), [Some(Location::Pool)]);
        assert_eq!(told(&[(DISK, true)]), []);
        assert_eq!(told(&[(Location::Pool, false)]), [Some(DISK)]);
        assert_eq!(told(&[(Location::Pool, true), (Location::Pool, false)]), []);
        assert_eq!(told(&[(DISK, false)]), [None]);
    }

    #[test]
    fn a_large_cache_reaches_a_new_router_in_parts_while_it_changes() {
        let mut publisher = KvEventPublisher::default();
        let all = 0..3 * MOST_CHANGES as u64;
        publisher.publish(all.clone().map(|block| event(block, DISK, true)).collect());
        publisher.watch(0);
        let mut known = HashMap::new();
        for update in 0.. {
            let CacheChanges { blocks, has_more } = publisher.take(0).0;
            assert!(blocks.len() <= MOST_CHANGES);
            known.extend(blocks);
            if update == 0 {
                let lost = all.clone().step_by(2);
                publisher.publish(lost.map(|block| event(block, DISK, false)).collect());
            } else if !has_more {
                break;
            }
        }
        for block in all {
            let location = known.get(&PrefixHash(block)).copied().flatten();
            assert_eq!(location, (block % 2 == 1).then_some(DISK));
        }
    }
}
