//! Fair turns on a device that several engines share, or on all the devices of their ranks at once.
//!
//! Whoever has had the least time goes next. An engine offers the device after every layer of a long
//! pass, so a prefill delays a decoding neighbour by one layer at a time.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
struct Queue {
    is_taken: bool,
    /// The account of each waiting engine, and its order of arrival.
    waiting: BTreeSet<(Duration, u64)>,
    arrivals: u64,
    /// The lowest account among busy engines. One that was idle starts here, with no savings.
    floor: Duration,
}

#[derive(Default)]
pub struct DeviceArbiter {
    queue: Mutex<Queue>,
    released: Condvar,
}

/// One engine's place at a device.
pub struct DeviceLease {
    arbiter: Arc<DeviceArbiter>,
    /// How far this engine may get ahead of one that waits.
    lead: Duration,
    account: Duration,
    used: Duration,
    /// Set while the engine has the device: the moment up to which it has been charged.
    charged_until: Option<Instant>,
}

impl DeviceLease {
    pub fn new(arbiter: Arc<DeviceArbiter>, lead: Duration) -> Self {
        Self { arbiter, lead, account: Duration::ZERO, used: Duration::ZERO, charged_until: None }
    }

    /// How long this engine has had the device in all. Waiting does not count.
    pub fn used(&self) -> Duration {
        self.used + self.charged_until.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Whether this engine has the device while another is owed a turn.
    pub fn is_overdue(&mut self) -> bool {
        if self.charged_until.is_none() {
            return false;
        }
        self.charge();
        let mut queue = self.arbiter.queue.lock();
        let neediest = queue.waiting.first().map_or(self.account, |(account, _)| *account);
        queue.floor = neediest.min(self.account);
        neediest + self.lead < self.account
    }

    /// Whether another engine waits for the device, or has it.
    pub fn is_contended(&self) -> bool {
        let queue = self.arbiter.queue.lock();
        !queue.waiting.is_empty() || (queue.is_taken && self.charged_until.is_none())
    }

    /// Returns with the device. Unless this engine has it already, those that have had less time go first.
    pub fn acquire(&mut self) {
        if self.charged_until.is_none() {
            self.acquire_anew();
        }
    }

    /// Joins the queue. If this engine has the device, it gives that up in the same step, and so misses no turn.
    pub fn acquire_anew(&mut self) {
        self.charge();
        let mut queue = self.arbiter.queue.lock();
        if self.charged_until.take().is_some() {
            queue.is_taken = false;
            self.arbiter.released.notify_all();
        }
        self.account = self.account.max(queue.floor);
        queue.arrivals += 1;
        let place = (self.account, queue.arrivals);
        queue.waiting.insert(place);
        self.arbiter
            .released
            .wait_while(&mut queue, |q| q.is_taken || q.waiting.first() != Some(&place));
        queue.waiting.remove(&place);
        queue.is_taken = true;
        self.charged_until = Some(Instant::now());
    }

    /// Gives the device up, if this engine has it.
    pub fn release(&mut self) {
        self.charge();
        if self.charged_until.take().is_some() {
            self.arbiter.queue.lock().is_taken = false;
            self.arbiter.released.notify_all();
        }
    }

    fn charge(&mut self) {
        if let Some(since) = &mut self.charged_until {
            let spent = since.elapsed();
            *since += spent;
            self.account += spent;
            self.used += spent;
        }
    }
}

impl Drop for DeviceLease {
    fn drop(&mut self) {
        self.release();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_with_short_layers_gets_as_much_time_as_one_with_long_layers() {
        let arbiter = Arc::new(DeviceArbiter::default());
        let log = Mutex::new(Vec::new());
        let mut holder = DeviceLease::new(Arc::clone(&arbiter), Duration::ZERO);
        holder.acquire();
        std::thread::scope(|scope| {
            for (layer_seconds, layers) in [(100, 20), (10, 200)] {
                let mut lease = DeviceLease::new(Arc::clone(&arbiter), Duration::from_millis(20));
                let log = &log;
                scope.spawn(move || {
                    for _ in 0..layers {
                        if lease.is_overdue() {
                            lease.acquire_anew();
                        }
                        lease.acquire();
                        log.lock().push(layer_seconds);
                        lease.account += Duration::from_secs(layer_seconds);
                    }
                });
            }
            while arbiter.queue.lock().waiting.len() < 2 {
                std::thread::yield_now();
            }
            holder.release();
        });
        let mut lead = 0i64;
        for seconds in log.into_inner() {
            lead += if seconds == 100 { 100 } else { -10 };
            assert!(lead.abs() <= 110, "one engine is {lead} s ahead");
        }
    }
}
