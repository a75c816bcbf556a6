//! When a simulated device works, and when it idles.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use cpu_time::ThreadTime;

/// What the host's time is measured by.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Clock {
    /// Real time. The router and the clients need cores of their own.
    Wall,
    /// The CPU time of the engine's thread, which then computes all masks too. It suits a small or busy machine.
    Thread,
}

/// The target's queue, or the draft's, whose work goes first.
#[derive(Clone, Copy, PartialEq)]
pub enum QueueKind {
    Target,
    Draft,
}

/// Totals since the start.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub steps: usize,
    pub busy: Duration,
    pub idle: Duration,
    /// How long the host waited for the device.
    pub waited: Duration,
}

#[derive(Default)]
struct Queue {
    /// The work of the piece that has yet to be submitted.
    recorded: Duration,
    /// The end and the length of each piece that has not been waited for.
    unfinished: VecDeque<(Instant, Duration)>,
    /// How many of those came before the read that was started last.
    before_read: usize,
    finished: Duration,
}

pub struct Timeline {
    clock: Clock,
    start: Instant,
    /// When all work will have ended, once there has been any.
    free: Option<Instant>,
    queues: [Queue; 2],
    pub usage: Usage,
}

impl Timeline {
    pub fn new(clock: Clock) -> Self {
        let start = Instant::now();
        Self { clock, start, free: None, queues: Default::default(), usage: Usage::default() }
    }

    pub fn now(&self) -> Instant {
        if self.clock == Clock::Wall {
            return Instant::now();
        }
        // Until its first step the engine is set up on other threads, whose times say nothing.
        if self.usage.steps == 0 {
            return self.start;
        }
        self.start + ThreadTime::now().as_duration() + self.usage.waited
    }

    pub fn record(&mut self, kind: QueueKind, work: Duration) {
        self.queues[kind as usize].recorded += work;
    }

    pub fn discard(&mut self, kind: QueueKind) {
        self.queues[kind as usize].recorded = Duration::ZERO;
    }

    pub fn submit(&mut self, kind: QueueKind) {
        let length = std::mem::take(&mut self.queues[kind as usize].recorded);
        if length.is_zero() {
            return;
        }
        let now = self.now();
        let free = self.free.unwrap_or(now);
        self.usage.idle += now.saturating_duration_since(free);
        self.usage.busy += length;
        let mut end = free.max(now) + length;
        self.free = Some(end);
        if kind == QueueKind::Draft {
            let [target, draft] = &mut self.queues;
            let start = draft.unfinished.back().map_or(now, |(end, _)| now.max(*end));
            let delayed = target.unfinished.iter_mut().filter(|(end, _)| *end > start);
            delayed.for_each(|(end, _)| *end += length);
            end = start + length;
        }
        self.queues[kind as usize].unfinished.push_back((end, length));
    }

    pub fn start_read(&mut self, kind: QueueKind) {
        self.submit(kind);
        let queue = &mut self.queues[kind as usize];
        queue.before_read = queue.unfinished.len();
    }

    /// The pieces that have been submitted since the last read was started.
    pub fn pieces_after_read(&self, kind: QueueKind) -> usize {
        let queue = &self.queues[kind as usize];
        queue.unfinished.len() - queue.before_read
    }

    /// Ends all but the last `unfinished` pieces of a queue. Returns how long the host has to wait for that.
    pub fn retire(&mut self, kind: QueueKind, unfinished: usize) -> Duration {
        let now = self.now();
        let queue = &mut self.queues[kind as usize];
        let count = queue.unfinished.len().saturating_sub(unfinished);
        queue.before_read = queue.before_read.saturating_sub(count);
        let mut wait = Duration::ZERO;
        for (end, length) in queue.unfinished.drain(..count) {
            queue.finished += length;
            wait = end.saturating_duration_since(now);
        }
        self.usage.waited += wait;
        wait
    }

    pub fn finished(&self, kind: QueueKind) -> Duration {
        self.queues[kind as usize].finished
    }
}
