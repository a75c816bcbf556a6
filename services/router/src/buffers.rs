//! The memory that waits for slow clients: request bodies that are still arriving, and large
//! responses that have not been read.
//!
//! When it is full, the buffer that has held the most bytes for the longest is dropped. A request that
//! is small or arrives quickly therefore gets through, however many slow clients there are.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub const CAPACITY_BYTES: usize = 192 << 20;
/// What a buffer counts at the least, for its connection.
const LEAST_BYTES: usize = 16 << 10;

struct Entry {
    bytes: Vec<u8>,
    since: Instant,
    evicted: CancellationToken,
}

impl Entry {
    fn size(&self) -> usize {
        // The largest responses would otherwise leave no room for any request.
        self.bytes.capacity().clamp(LEAST_BYTES, CAPACITY_BYTES / 2)
    }
}

#[derive(Default)]
struct Table {
    entries: HashMap<u64, Entry>,
    used: usize,
    next_id: u64,
}

impl Table {
    fn insert(&mut self, id: u64, entry: Entry) {
        self.used += entry.size();
        while self.used > CAPACITY_BYTES {
            let now = Instant::now();
            let cost = |entry: &Entry| entry.size() as u128 * (now - entry.since).as_micros();
            let costliest = self.entries.iter().max_by_key(|(_, entry)| cost(entry));
            let Some((&other, _)) = costliest else { break };
            self.remove(other).inspect(|evicted| evicted.evicted.cancel());
        }
        self.entries.insert(id, entry);
    }

    fn remove(&mut self, id: u64) -> Option<Entry> {
        self.entries.remove(&id).inspect(|entry| self.used -= entry.size())
    }
}

#[derive(Clone, Default)]
pub struct Buffers(Arc<Mutex<Table>>);

/// Bytes that are dropped if the room is needed.
pub struct Buffer {
    id: u64,
    pub evicted: CancellationToken,
    buffers: Buffers,
}

impl Buffers {
    pub fn hold(&self, bytes: Vec<u8>) -> Buffer {
        let evicted = CancellationToken::new();
        let mut table = self.0.lock();
        table.next_id += 1;
        let id = table.next_id;
        table.insert(id, Entry { bytes, since: Instant::now(), evicted: evicted.clone() });
        Buffer { id, evicted, buffers: self.clone() }
    }
}

impl Buffer {
    /// Reads or changes the bytes, unless they have been dropped.
    pub fn with<T>(&self, work: impl FnOnce(&mut Vec<u8>) -> T) -> Option<T> {
        let mut table = self.buffers.0.lock();
        let mut entry = table.remove(self.id)?;
        let outcome = work(&mut entry.bytes);
        table.insert(self.id, entry);
        Some(outcome)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.buffers.0.lock().remove(self.id);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_full_table_drops_large_old_buffers_and_keeps_small_and_new_ones() {
        let buffers = Buffers::default();
        let large = || buffers.hold(Vec::with_capacity(16 << 20));
        let stalled = Vec::from_iter((0..120).map(|_| large()));
        let small = buffers.hold(vec![1; 100]);
        std::thread::sleep(Duration::from_millis(20));
        let quick = large();
        let _next = large();
        assert!(buffers.0.lock().used <= CAPACITY_BYTES);
        assert_eq!(small.with(|bytes| bytes.len()), Some(100));
        assert!(!quick.evicted.is_cancelled());
        let kept = stalled.iter().filter(|buffer| buffer.with(|_| ()).is_some());
        assert_eq!(kept.count(), CAPACITY_BYTES / (16 << 20) - 3);
    }
}
