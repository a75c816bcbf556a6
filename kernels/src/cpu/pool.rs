//! Persistent threads for loops that last microseconds.
//!
//! The caller works too, and never waits for a thread that has not begun, so a worker that the
//! system has descheduled or that is still waking costs only its share of the speed.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::cores;
use crate::DeviceError;

/// Long enough to bridge the gaps within a step. A worker that waits longer sleeps.
const SPIN: Duration = Duration::from_micros(300);

/// The least time between two moves of a worker, which do not help if every core is taken.
const SETTLE: Duration = Duration::from_millis(5);

/// A thread takes this part of what is left of a share, and no more than so many tasks.
const RUNS: usize = 3;
const LONGEST_RUN: usize = 16;

// The state word holds the number of the current job, whether it is open, and how many workers
// are inside it.
const INSIDE: u64 = (1 << 16) - 1;
const OPEN: u64 = 1 << 16;
const NEXT_JOB: u64 = 1 << 17;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// Keeps a value off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct CacheAligned<T>(T);

#[derive(Default)]
struct Shared {
    state: AtomicU64,
    /// Points to a [`Job`] while one is open or has workers inside.
    job: AtomicPtr<()>,
    /// The core from which the latest job was opened.
    caller_core: AtomicUsize,
    has_panicked: AtomicBool,
    is_closing: AtomicBool,
    /// The cores that its threads keep to, if not all.
    cores: Option<Vec<usize>>,
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// The next task of each thread's share. The lock admits one loop at a time.
    cursors: Mutex<Vec<CacheAligned<AtomicUsize>>>,
    /// Tasks that callers have done. Nothing relies on its value, so updates may race.
    progress: CacheAligned<AtomicU64>,
}

impl Pool {
    pub fn new(threads: usize, cores: Option<Vec<usize>>) -> Result<Self, DeviceError> {
        let cursors = Mutex::new((0..threads).map(|_| CacheAligned::default()).collect());
        let mut pool = Self {
            shared: Arc::new(Shared { cores, ..Shared::default() }),
            workers: Vec::new(),
            cursors,
            progress: CacheAligned::default(),
        };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("tandem-cpu-{index}"));
            pool.workers.push(builder.spawn(move || shared.serve(index)).map_err(|error| {
                DeviceError::Unavailable(format!("cannot start a thread: {error}; lower --threads"))
            })?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Keeps the calling thread to the pool's cores.
    pub fn bind_thread(&self) {
        self.shared.bind_thread();
    }

    /// Changes while tasks get done.
    pub fn progress(&self) -> u64 {
        self.progress.0.load(Relaxed)
    }

    fn note_progress(&self) {
        self.progress.0.store(self.progress() + 1, Relaxed);
    }

    /// Calls `task` once with each index below `count`.
    ///
    /// Each thread walks a contiguous share in order, so that a task can prefetch for the next,
    /// and then helps with the other shares.
    pub fn for_each(&self, count: usize, task: impl Fn(usize) + Sync) {
        let threads = self.threads().min(count);
        if threads <= 1 {
            return (0..count).for_each(|index| {
                task(index);
                self.note_progress();
            });
        }
        let cursors = self.cursors.lock();
        let cursors = &cursors[..threads];
        let start = |share: usize| share * count / threads;
        for (share, cursor) in cursors.iter().enumerate() {
            cursor.0.store(start(share), Relaxed);
        }
        self.run(&|thread| {
            for share in (thread..thread + threads).map(|share| share % threads) {
                let end = start(share + 1);
                // Taking tasks waits for earlier stores, so they go in runs that shrink toward the end.
                while let left @ 1.. = end.saturating_sub(cursors[share].0.load(Relaxed)) {
                    let run = left.div_ceil(RUNS).min(LONGEST_RUN);
                    let first = cursors[share].0.fetch_add(run, Relaxed);
                    (first..end.min(first + run)).for_each(&task);
                    if thread == 0 {
                        self.note_progress();
                    }
                }
            }
        });
    }

    /// Calls `task` with each chunk of `len` items and its index.
    pub fn for_chunks<T: Send + Sync>(
        &self,
        items: &mut [T],
        len: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let total = items.len();
        let items = Disjoint::new(items);
        self.for_each(total.div_ceil(len), |index| {
            // SAFETY: each index comes once, and chunks do not overlap.
            task(index, unsafe { items.get(index * len..total.min((index + 1) * len)) });
        });
    }

    fn run(&self, job: Job<'_>) {
        let shared = &*self.shared;
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.caller_core.store(cores::current().unwrap_or(0), Relaxed);
        shared.state.fetch_add(NEXT_JOB | OPEN, Release);
        self.wake();
        let outcome = catch_unwind(AssertUnwindSafe(|| job(0)));
        shared.state.fetch_and(!OPEN, AcqRel);
        let mut spins = 0u32;
        while shared.state.load(Acquire) & INSIDE != 0 {
            spins = spins.saturating_add(1);
            if spins < 2000 { std::hint::spin_loop() } else { thread::yield_now() }
        }
        let has_worker_panicked = shared.has_panicked.swap(false, Relaxed);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
        assert!(!has_worker_panicked, "a task panicked on a worker");
    }

    /// Costs a system call only for workers that sleep.
    fn wake(&self) {
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, Release);
        self.wake();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Shared {
    fn bind_thread(&self) {
        if let Some(cores) = &self.cores {
            cores::bind(cores);
        }
    }

    fn serve(&self, index: usize) {
        self.bind_thread();
        let mut last_job = 0;
        let mut moved = Instant::now();
        while let Some(state) = self.wait_for_job_after(last_job) {
            let shared_core =
                cores::current().filter(|core| *core == self.caller_core.load(Relaxed));
            if let Some(core) = shared_core.filter(|_| moved.elapsed() > SETTLE) {
                cores::leave(core);
                moved = Instant::now();
            }
            if self.state.compare_exchange(state, state + 1, Acquire, Relaxed).is_err() {
                continue;
            }
            last_job = state / NEXT_JOB;
            // SAFETY: this thread entered while the job was open, and `run` keeps the job alive
            // until all who entered have left.
            let job = unsafe { *self.job.load(Relaxed).cast::<Job<'_>>() };
            if catch_unwind(AssertUnwindSafe(|| job(index))).is_err() {
                self.has_panicked.store(true, Relaxed);
            }
            self.state.fetch_sub(1, Release);
        }
    }

    fn wait_for_job_after(&self, last_job: u64) -> Option<u64> {
        let mut since = Instant::now();
        while !self.is_closing.load(Acquire) {
            for _ in 0..256 {
                let state = self.state.load(Relaxed);
                if state & OPEN != 0 && state / NEXT_JOB != last_job {
                    return Some(state);
                }
                std::hint::spin_loop();
            }
            if since.elapsed() < SPIN {
                thread::yield_now();
            } else {
                thread::park();
                since = Instant::now();
            }
        }
        None
    }
}

/// A slice whose parts tasks write side by side.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the only accesses are `get` and `read`, whose callers keep writes apart from all else.
unsafe impl<T: Send + Sync> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), len: items.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other slice from `get` or `read` that overlaps `range` may be in use.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the caller vouches for exclusive use")]
    pub unsafe fn get(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is within the borrowed slice, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    /// No slice from `get` that overlaps `range` may be in use.
    #[inline(always)]
    pub unsafe fn read(&self, range: Range<usize>) -> &[T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is within the borrowed slice, and nothing writes it.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whatever_the_counts() {
        for threads in [1, 2, 5] {
            let pool = Pool::new(threads, None).unwrap();
            for count in (0..40).cycle().take(2000) {
                let mut runs = vec![0; count];
                pool.for_chunks(&mut runs, 3, |_, chunk| chunk.iter_mut().for_each(|n| *n += 1));
                assert_eq!(runs, vec![1; count]);
            }
        }
    }

    #[test]
    fn a_panic_in_any_task_reaches_the_caller_and_the_pool_lives_on() {
        let pool = Pool::new(3, None).unwrap();
        for bad in 0..6 {
            let run = AssertUnwindSafe(|| pool.for_each(6, |index| assert_ne!(index, bad)));
            assert!(catch_unwind(run).is_err());
        }
        pool.for_each(6, |index| assert!(index < 6));
    }

    #[test]
    fn workers_wake_after_sleeping() {
        let pool = Pool::new(3, None).unwrap();
        thread::sleep(SPIN * 100);
        // Each task blocks until all three run at once, on three threads.
        let barrier = std::sync::Barrier::new(3);
        let leaders = AtomicUsize::new(0);
        pool.for_each(3, |_| _ = leaders.fetch_add(barrier.wait().is_leader().into(), Relaxed));
        assert_eq!(leaders.into_inner(), 1);
    }
}
