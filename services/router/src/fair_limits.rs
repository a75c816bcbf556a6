//! Bounds on the router's own memory and threads that no key can take from the others.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tandem_domain::KeyId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Default)]
struct Used {
    total: usize,
    /// Of the keys that hold any.
    by_key: HashMap<KeyId, usize>,
}

/// A budget of bytes. Once it is spent, keys that hold less than an equal part of it have a second one.
pub struct ByteBudget {
    capacity: usize,
    used: Arc<Mutex<Used>>,
}

/// Bytes of a budget, for as long as this is kept.
pub struct HeldBytes {
    key: KeyId,
    bytes: usize,
    used: Arc<Mutex<Used>>,
}

impl ByteBudget {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, used: Arc::default() }
    }

    /// More than the capacity counts as all of it.
    pub fn take(&self, key: KeyId, bytes: usize) -> Option<HeldBytes> {
        let bytes = bytes.min(self.capacity);
        let mut used = self.used.lock();
        let held = used.by_key.get(&key).copied().unwrap_or(0);
        let keys = used.by_key.len() + usize::from(held == 0);
        let budgets = if held + bytes <= self.capacity / keys { 2 } else { 1 };
        if bytes > 0 {
            if used.total + bytes > budgets * self.capacity {
                return None;
            }
            used.total += bytes;
            used.by_key.insert(key, held + bytes);
        }
        Some(HeldBytes { key, bytes, used: Arc::clone(&self.used) })
    }
}

impl Drop for HeldBytes {
    fn drop(&mut self) {
        let mut used = self.used.lock();
        used.total -= self.bytes;
        let left = used.by_key.remove(&self.key).unwrap_or(0) - self.bytes;
        used.by_key.extend((left > 0).then_some((self.key, left)));
    }
}

/// So many turns at a time. A key queues for no more than that, and its other callers wait behind its own.
pub struct Workers {
    count: usize,
    shared: Arc<Semaphore>,
    by_key: Mutex<HashMap<KeyId, Weak<Semaphore>>>,
}

/// A worker's turn, for as long as this is kept.
pub struct Turn {
    _permits: [OwnedSemaphorePermit; 2],
}

impl Workers {
    pub fn new(count: usize) -> Self {
        Self { count, shared: Arc::new(Semaphore::new(count)), by_key: Mutex::default() }
    }

    pub async fn turn(&self, key: KeyId) -> Turn {
        let is_open = "no semaphore is closed";
        let own = self.semaphore_of(key).acquire_owned().await.expect(is_open);
        let shared = Arc::clone(&self.shared).acquire_owned().await.expect(is_open);
        Turn { _permits: [own, shared] }
    }

    fn semaphore_of(&self, key: KeyId) -> Arc<Semaphore> {
        let mut by_key = self.by_key.lock();
        by_key.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            by_key.retain(|_, semaphore| semaphore.strong_count() > 0);
            let semaphore = Arc::new(Semaphore::new(self.count));
            by_key.insert(key, Arc::downgrade(&semaphore));
            semaphore
        })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_key_that_has_spent_the_budget_leaves_others_their_part_within_twice_the_budget() {
        let budget = ByteBudget::new(120);
        let fill = |key| Vec::from_iter(std::iter::from_fn(|| budget.take(KeyId(key), 10)));
        let held = [0, 1, 2, 3, 4].map(fill);
        assert_eq!(held.each_ref().map(Vec::len), [12, 6, 4, 2, 0]);
        drop(held);
        assert!(budget.used.lock().by_key.is_empty());
        assert_eq!(fill(4).len(), 12);
    }

    #[test]
    fn a_keys_turn_does_not_wait_behind_the_queue_of_another() {
        let workers = Workers::new(1);
        let first = workers.turn(KeyId(0)).now_or_never().unwrap();
        let mut queue = [0, 0, 0, 1].map(|key| Box::pin(workers.turn(KeyId(key))));
        assert!(queue.iter_mut().all(|turn| turn.now_or_never().is_none()));
        drop(first);
        let served = queue.each_mut().map(|turn| turn.now_or_never().is_some());
        assert_eq!(served, [false, false, false, true]);
    }
}
