//! Hands the further connections of a transfer to the task that serves its first.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::TransferError;

/// A request on this node, and one of its transfer's routes.
pub type Key = (u64, u32);

/// The routes that wait for connections.
pub struct Arrivals<T>(Mutex<HashMap<Key, mpsc::Sender<T>>>);

/// One of those.
pub struct Awaited<'a, T> {
    arrivals: &'a Arrivals<T>,
    key: Key,
    receiver: mpsc::Receiver<T>,
}

impl<T> Default for Arrivals<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Arrivals<T> {
    /// Makes room for up to `count` connections, which is at least one.
    pub fn expect(&self, key: Key, count: usize) -> Awaited<'_, T> {
        let (sender, receiver) = mpsc::channel(count);
        self.0.lock().insert(key, sender);
        Awaited { arrivals: self, key, receiver }
    }

    /// A connection that nothing waits for is closed.
    pub fn deliver(&self, key: Key, connection: T) {
        self.0.lock().get(&key).map(|waiting| waiting.try_send(connection));
    }
}

impl<T> Awaited<'_, T> {
    pub async fn next(&mut self, patience: Duration) -> Result<T, TransferError> {
        timeout(patience, self.receiver.recv()).await?.ok_or(TransferError::Revoked)
    }
}

impl<T> Drop for Awaited<'_, T> {
    fn drop(&mut self) {
        self.arrivals.0.lock().remove(&self.key);
    }
}
