//! One rank's handle on its tensor-parallel group: a barrier, and the group's failure.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::DeviceError;

/// The most ranks in a group.
pub const MAX_RANKS: usize = 8;

/// Long enough for the usual lag of a rank within a step. One that waits longer sleeps.
const SPIN: Duration = Duration::from_millis(2);

/// Polls without sleeping for a short while, and returns whether `is_done` came to hold.
pub fn spin_until(mut is_done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while start.elapsed() < SPIN {
        for _ in 0..64 {
            if is_done() {
                return true;
            }
            std::hint::spin_loop();
        }
        std::thread::yield_now();
    }
    false
}

/// What carries a group's data.
pub trait Transport: Send + Sync + 'static {
    /// Ends all collectives that wait on a device. It must not block.
    fn abort(&self) {}

    /// Whether a graph can hold its collectives.
    fn is_capturable(&self) -> bool {
        false
    }
}

/// What one rank has taken part in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Collectives.
    pub collectives: u64,
    /// Bytes that it received from other ranks, without padding.
    pub bytes: u64,
}

#[derive(Default)]
#[repr(align(128))]
struct Counters {
    collectives: AtomicU64,
    bytes: AtomicU64,
}

struct Group<T> {
    transport: T,
    /// At the barrier, since the start.
    arrivals: AtomicUsize,
    sleepers: (Mutex<()>, Condvar),
    failure: OnceLock<DeviceError>,
    counters: Vec<Counters>,
}

/// A rank's membership of a group. All ranks make the same collectives in the same order.
pub struct Communicator<T> {
    rank: usize,
    group: Arc<Group<T>>,
}

impl<T> Clone for Communicator<T> {
    fn clone(&self) -> Self {
        Self { rank: self.rank, group: Arc::clone(&self.group) }
    }
}

impl<T: Transport> Communicator<T> {
    /// One for each rank of a new group.
    pub(crate) fn group(width: usize, transport: T) -> Vec<Self> {
        assert!((2..=MAX_RANKS).contains(&width));
        let group = Arc::new(Group {
            transport,
            arrivals: AtomicUsize::new(0),
            sleepers: Default::default(),
            failure: OnceLock::new(),
            counters: (0..width).map(|_| Counters::default()).collect(),
        });
        (0..width).map(|rank| Self { rank, group: Arc::clone(&group) }).collect()
    }

    /// This rank, from zero.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The ranks in the group.
    pub fn width(&self) -> usize {
        self.group.counters.len()
    }

    /// What carries the group's data.
    pub fn transport(&self) -> &T {
        &self.group.transport
    }

    /// Ends the group for good, so that no rank waits for another. Returns the first cause that it was given.
    pub fn abort(&self, cause: DeviceError) -> DeviceError {
        if self.group.failure.set(cause).is_ok() {
            self.group.transport.abort();
            self.wake();
        }
        self.group.failure.wait().clone()
    }

    /// Aborts the group because this rank's thread is ending.
    pub fn abort_as_ended(&self) {
        let device = format!("rank {}", self.rank);
        self.abort(DeviceError::Fault { device, cause: "its thread has ended".into() });
    }

    /// Does this rank's part of some work, and aborts the group if that fails or panics.
    pub fn abort_on_failure<R>(
        &self,
        work: impl FnOnce() -> Result<R, DeviceError>,
    ) -> Result<R, DeviceError> {
        let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            self.abort_as_ended();
            resume_unwind(panic)
        });
        outcome.map_err(|error| self.abort(error))
    }

    /// Fails once the group is aborted. Results that were computed since the last check are then invalid.
    pub fn check(&self) -> Result<(), DeviceError> {
        self.group.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// The collectives of this rank since the start, or since the last reset.
    pub fn traffic(&self) -> Traffic {
        let Counters { collectives, bytes } = &self.group.counters[self.rank];
        Traffic { collectives: collectives.load(Relaxed), bytes: bytes.load(Relaxed) }
    }

    /// Sets the counts, so that work which is only recorded for a graph can be left out of them.
    pub fn reset_traffic(&self, to: Traffic) {
        let Counters { collectives, bytes } = &self.group.counters[self.rank];
        collectives.store(to.collectives, Relaxed);
        bytes.store(to.bytes, Relaxed);
    }

    /// Counts a collective in which this rank receives so many bytes.
    pub(crate) fn count(&self, received: usize) {
        let Counters { collectives, bytes } = &self.group.counters[self.rank];
        collectives.fetch_add(1, Relaxed);
        bytes.fetch_add(received as u64, Relaxed);
    }

    /// How many barriers this rank has passed.
    pub(crate) fn barriers(&self) -> usize {
        self.group.arrivals.load(Acquire) / self.width()
    }

    /// Waits until all ranks have called this, or the group is aborted.
    pub(crate) fn barrier(&self) -> Result<(), DeviceError> {
        self.check()?;
        let Group { arrivals, sleepers, failure, .. } = &*self.group;
        let arrived = arrivals.fetch_add(1, AcqRel) + 1;
        let goal = arrived.next_multiple_of(self.width());
        let is_over = || arrivals.load(Acquire) >= goal || failure.get().is_some();
        if arrived == goal {
            self.wake();
        } else if !spin_until(is_over) {
            sleepers.1.wait_while(&mut sleepers.0.lock(), |()| !is_over());
        }
        self.check()
    }

    fn wake(&self) {
        // Taking the lock orders this after any sleeper's last look.
        drop(self.group.sleepers.0.lock());
        self.group.sleepers.1.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Absent;
    impl Transport for Absent {}

    #[test]
    fn no_rank_passes_a_barrier_before_all_have_reached_it() {
        let reached = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            for communicator in Communicator::group(3, Absent) {
                let reached = &reached;
                scope.spawn(move || {
                    for round in 1..=200 {
                        if round % 50 == communicator.rank() {
                            std::thread::sleep(2 * SPIN);
                        }
                        reached.fetch_add(1, Relaxed);
                        communicator.barrier().unwrap();
                        assert!(reached.load(Relaxed) >= 3 * round);
                    }
                });
            }
        });
    }

    #[test]
    fn an_abort_releases_the_ranks_that_wait_with_its_first_cause() {
        let group = Communicator::group(2, Absent);
        let cause = |text: &str| DeviceError::Unavailable(text.into());
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| group[0].barrier());
            std::thread::sleep(4 * SPIN);
            group[1].abort(cause("first"));
            assert_eq!(waiting.join().unwrap().unwrap_err().to_string(), "first");
        });
        assert_eq!(group[0].abort(cause("second")).to_string(), "first");
    }
}
