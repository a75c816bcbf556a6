//! KV cache events for the routers that watch a node.

use std::collections::{HashMap, HashSet};

use tandem_domain::{Forecast, KvEvent, Location, PrefixHash};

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
    /// The blocks that have entered the prefix cache or left it since that router's last update.
    pub changes: HashMap<PrefixHash, bool>,
    /// The highest [`Caller::serial`] that has come from that router.
    pub serial: u64,
    /// What sending a token's KV took lately, in seconds.
    pub link_seconds: f64,
    /// See [`Health::is_draining`](crate::Health::is_draining).
    pub is_draining: bool,
}

/// What one router has not been told yet. It is never more than twice the cache, however slowly the
/// router reads.
#[derive(Default)]
struct Watcher {
    changes: HashMap<PrefixHash, bool>,
    serial: u64,
}

#[derive(Default)]
pub struct KvEventPublisher {
    cached: HashSet<PrefixHash>,
    watchers: HashMap<u64, Watcher>,
}

impl KvEventPublisher {
    pub fn publish(&mut self, events: Vec<KvEvent>) {
        let of_pool = events.into_iter().filter(|event| event.location == Location::Pool);
        for KvEvent { prefix_hash, is_cached, .. } in of_pool {
            let _ = if is_cached {
                self.cached.insert(prefix_hash)
            } else {
                self.cached.remove(&prefix_hash)
            };
            for watcher in self.watchers.values_mut() {
                // A block that comes and goes between two updates is left out of both.
                if watcher.changes.remove(&prefix_hash).is_none() {
                    watcher.changes.insert(prefix_hash, is_cached);
                }
            }
        }
    }

    /// A watcher's first update has the whole cache.
    pub fn watch(&mut self, watcher: u64) {
        let changes = self.cached.iter().map(|prefix_hash| (*prefix_hash, true)).collect();
        self.watchers.insert(watcher, Watcher { changes, serial: 0 });
    }

    pub fn unwatch(&mut self, watcher: u64) {
        self.watchers.remove(&watcher);
    }

    pub fn note_call(&mut self, Caller { watcher, serial }: Caller) {
        self.watchers.entry(watcher).and_modify(|known| known.serial = known.serial.max(serial));
    }

    /// The changes that a watcher has not been told, and its latest serial.
    pub fn take(&mut self, watcher: u64) -> (HashMap<PrefixHash, bool>, u64) {
        let Watcher { changes, serial } = self.watchers.entry(watcher).or_default();
        (std::mem::take(changes), *serial)
    }
}
