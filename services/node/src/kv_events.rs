//! KV cache events and load reports for routers, with the admission controller. All of it answers in
//! the middle of a step.

use std::collections::{HashMap, HashSet};

use tandem_domain::{Forecast, Mark};
use tandem_scheduler::{AdmissionController, SchedulerStats};

/// What one router has not been told yet. It is never more than twice the cache, however slowly the
/// router reads.
#[derive(Default)]
struct Watcher {
    changes: HashMap<Mark, bool>,
    /// The latest of its places that has come here.
    serial: u64,
}

pub struct KvEventPublisher {
    pub admission: AdmissionController,
    cached: HashSet<Mark>,
    watchers: HashMap<u64, Watcher>,
    /// What sending a token's KV took lately, in seconds.
    link_seconds: f64,
    /// All transfers, and their seconds.
    pub sent: (u64, f64),
}

pub struct NodeUpdate {
    pub forecast: Forecast,
    pub changes: HashMap<Mark, bool>,
    pub serial: u64,
    pub link_seconds: f64,
}

impl KvEventPublisher {
    pub fn new(admission: AdmissionController) -> Self {
        Self {
            admission,
            cached: HashSet::new(),
            watchers: HashMap::new(),
            link_seconds: 0.0,
            sent: (0, 0.0),
        }
    }

    /// Takes what the scheduler says between two steps.
    pub fn update(&mut self, stats: SchedulerStats, changes: Vec<(Mark, bool)>) {
        self.admission.update(stats);
        for (mark, is_cached) in changes {
            let _ = if is_cached { self.cached.insert(mark) } else { self.cached.remove(&mark) };
            for watcher in self.watchers.values_mut() {
                // A block that comes and goes is no news.
                if watcher.changes.remove(&mark).is_none() {
                    watcher.changes.insert(mark, is_cached);
                }
            }
        }
    }

    /// The KV of so many tokens was sent in so many seconds. A large transfer says more of the link.
    pub fn note_transfer(&mut self, tokens: usize, seconds: f64) {
        let weight = 1.0 / (tokens as f64 + 2048.0);
        self.link_seconds += weight * (seconds - tokens as f64 * self.link_seconds);
        self.sent = (self.sent.0 + 1, self.sent.1 + seconds);
    }

    /// The first news has the whole cache.
    pub fn watch(&mut self, watcher: u64) {
        let changes = self.cached.iter().map(|mark| (*mark, true)).collect();
        self.watchers.insert(watcher, Watcher { changes, serial: 0 });
    }

    pub fn unwatch(&mut self, watcher: u64) {
        self.watchers.remove(&watcher);
    }

    pub fn hear(&mut self, watcher: u64, serial: u64) {
        self.watchers.entry(watcher).and_modify(|known| known.serial = known.serial.max(serial));
    }

    pub fn update_for(&mut self, watcher: u64) -> NodeUpdate {
        let Watcher { changes, serial } = self.watchers.entry(watcher).or_default();
        let forecast = self.admission.forecast();
        let link_seconds = self.link_seconds;
        NodeUpdate { forecast, changes: std::mem::take(changes), serial: *serial, link_seconds }
    }
}
