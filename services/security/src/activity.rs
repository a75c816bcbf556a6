//! Whether a connection is waiting for the server or for its peer, and since when.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

/// The most connections of one server that wait for their peers. Past it, the one that has waited
/// longest is closed.
const MAX_IDLE: usize = 4096;

/// The most bytes of responses that wait for their peers on all of a server's connections. Past it, the
/// connection with the most is closed. HTTP/2 lets one connection hold thousands of responses.
const MAX_UNSENT_BYTES: usize = 128 << 20;
/// What a waiting response takes besides its bytes.
const RESPONSE_BYTES: usize = 4 << 10;

struct State {
    /// Requests for which the server has the next move.
    busy: usize,
    changed: Instant,
}

/// One connection's.
pub struct Activity {
    state: Mutex<State>,
    unsent_bytes: AtomicUsize,
    connections: Connections,
    pub evicted: CancellationToken,
}

/// The connection is not idle for as long as this is kept.
pub struct Busy(Arc<Activity>);

impl Drop for Busy {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        *state = State { busy: state.busy - 1, changed: Instant::now() };
    }
}

/// Part of a response counts as waiting for its peer for as long as this is kept.
pub struct Unsent {
    activity: Arc<Activity>,
    bytes: usize,
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.activity.unsent_bytes.fetch_sub(self.bytes, Relaxed);
        self.activity.connections.unsent_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

impl Activity {
    pub fn unsent(self: &Arc<Self>, bytes: usize) -> Unsent {
        let bytes = RESPONSE_BYTES + bytes;
        self.unsent_bytes.fetch_add(bytes, Relaxed);
        if self.connections.unsent_bytes.fetch_add(bytes, Relaxed) > MAX_UNSENT_BYTES {
            self.connections.evict_most_unsent();
        }
        Unsent { activity: Arc::clone(self), bytes }
    }

    pub fn busy(self: &Arc<Self>) -> Busy {
        self.state.lock().busy += 1;
        Busy(Arc::clone(self))
    }

    fn idle_since(&self) -> Option<Instant> {
        let state = self.state.lock();
        (state.busy == 0).then_some(state.changed)
    }

    /// Completes once the connection has been idle for `limit`, counted from now at the earliest.
    pub async fn idle_for(&self, limit: Duration) {
        let mut deadline = Instant::now() + limit;
        while deadline > Instant::now() {
            sleep_until(deadline).await;
            deadline = self.idle_since().unwrap_or_else(Instant::now) + limit;
        }
    }
}

/// All of one server's connections.
#[derive(Clone, Default)]
pub struct Connections {
    all: Arc<Mutex<HashMap<usize, Arc<Activity>>>>,
    /// It includes those of evicted connections, until they have closed.
    unsent_bytes: Arc<AtomicUsize>,
}

/// A connection is listed for as long as this is kept.
pub struct Listed {
    pub activity: Arc<Activity>,
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.activity.connections.all.lock().remove(&Arc::as_ptr(&self.activity).addr());
    }
}

impl Connections {
    fn evict_most_unsent(&self) {
        let mut all = self.all.lock();
        let sizes = || all.iter().map(|(key, one)| (one.unsent_bytes.load(Relaxed), *key));
        let is_full = sizes().map(|(bytes, _)| bytes).sum::<usize>() > MAX_UNSENT_BYTES;
        let largest = sizes().max().filter(|_| is_full);
        largest.and_then(|(_, key)| all.remove(&key)).inspect(|one| one.evicted.cancel());
    }

    pub fn add(&self) -> Listed {
        let mut all = self.all.lock();
        if all.len() >= MAX_IDLE {
            let idle =
                Vec::from_iter(all.iter().filter_map(|(key, one)| Some((one.idle_since()?, *key))));
            let longest = idle.iter().min().filter(|_| idle.len() >= MAX_IDLE);
            longest.and_then(|(_, key)| all.remove(key)).inspect(|one| one.evicted.cancel());
        }
        let state = Mutex::new(State { busy: 0, changed: Instant::now() });
        let activity = Arc::new(Activity {
            state,
            unsent_bytes: AtomicUsize::new(0),
            connections: self.clone(),
            evicted: CancellationToken::new(),
        });
        all.insert(Arc::as_ptr(&activity).addr(), Arc::clone(&activity));
        Listed { activity }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn one_idle_connection_too_many_closes_the_longest_idle_and_never_a_busy_one() {
        let connections = Connections::default();
        let working = connections.add();
        let _busy = working.activity.busy();
        let oldest = connections.add();
        tokio::time::sleep(Duration::from_millis(1)).await;
        let others = Vec::from_iter((0..MAX_IDLE).map(|_| connections.add()));
        assert!(oldest.activity.evicted.is_cancelled());
        assert!(others.iter().chain([&working]).all(|one| !one.activity.evicted.is_cancelled()));
    }
}
