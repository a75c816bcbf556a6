//! Whether a node takes work, and whether its engine is getting on with what it has.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use tokio::sync::watch;
use tonic::Status;

/// Looks at the engine within the time that it may stand still.
const LOOKS: u32 = 16;

/// What keeps a node from serving, if anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// Routers choose it for no new request, and it will stop.
    pub(crate) is_draining: bool,
    /// It gives back the work that it still has.
    pub(crate) is_leaving: bool,
    /// Its engine has work and does none. This may pass.
    pub(crate) is_stalled: bool,
    /// Its engine has ended, or has been told to.
    pub(crate) has_stopped: bool,
}

impl Health {
    /// Why it should get no new requests.
    pub fn refusal(self) -> Option<Status> {
        self.interruption().or_else(|| self.is_draining.then(|| Status::aborted("it is draining")))
    }

    /// Why all work is turned away or given up. `ABORTED` tells a router that nothing has failed.
    pub(crate) fn interruption(self) -> Option<Status> {
        match self {
            Self { is_stalled: true, .. } => Some(Status::unavailable("its engine has stalled")),
            Self { is_leaving: true, .. } | Self { has_stopped: true, is_draining: true, .. } => {
                Some(Status::aborted("it is stopping"))
            }
            Self { has_stopped: true, .. } => Some(Status::unavailable("it has stopped")),
            _ => None,
        }
    }
}

/// Completes as soon as `cause` finds one.
pub async fn first(
    mut health: watch::Receiver<Health>,
    cause: fn(Health) -> Option<Status>,
) -> Status {
    loop {
        if let Some(status) = cause(*health.borrow_and_update()) {
            return status;
        }
        if health.changed().await.is_err() {
            return Status::unavailable("it has stopped");
        }
    }
}

/// The worker's signs of life.
#[derive(Default)]
pub struct Heartbeat {
    beats: AtomicU64,
    is_resting: AtomicBool,
}

impl Heartbeat {
    pub fn beat(&self) {
        self.beats.fetch_add(1, Relaxed);
    }

    /// No beat is expected while `wait` runs.
    pub fn rest<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.is_resting.store(true, Relaxed);
        let woken = wait();
        self.is_resting.store(false, Relaxed);
        woken
    }

    /// Keeps `health` true to the worker and to its device's `progress`. It counts looks and not
    /// seconds, so a process that was frozen as a whole does not wake to find itself stalled.
    pub async fn monitor(
        &self,
        progress: impl Fn() -> u64,
        patience: Duration,
        health: &watch::Sender<Health>,
    ) {
        let mut seen = (0, 0);
        let mut still = 0u32;
        loop {
            tokio::time::sleep(patience / LOOKS).await;
            let now = (self.beats.load(Relaxed), progress());
            let has_moved = std::mem::replace(&mut seen, now) != now;
            still =
                if has_moved || self.is_resting.load(Relaxed) { 0 } else { LOOKS.min(still + 1) };
            let is_stalled = still == LOOKS;
            let has_changed = health.send_if_modified(|health| {
                std::mem::replace(&mut health.is_stalled, is_stalled) != is_stalled
            });
            if has_changed && is_stalled {
                tracing::error!(
                    "the engine has done nothing for {patience:?}, so its requests go elsewhere; \
                     if the machine is only slow, raise --stall-timeout"
                );
            } else if has_changed {
                tracing::info!("the engine works again");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_step_of_any_length_is_no_stall_while_the_device_works() {
        let heartbeat = Heartbeat::default();
        let looks = AtomicU64::new(0);
        let health = watch::Sender::default();
        let progress = || (looks.fetch_add(1, Relaxed) + 1).min(100);
        tokio::select! {
            () = heartbeat.monitor(progress, Duration::from_millis(16), &health) => unreachable!(),
            _ = first(health.subscribe(), Health::interruption) => {}
        }
        assert_eq!(looks.into_inner(), 100 + u64::from(LOOKS));
    }
}
