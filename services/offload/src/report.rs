//! What the tiers' threads tell the node.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tandem_kernels::DeviceError;
use tandem_kv_cache::tiers::TierEvent;

/// A full or broken disk fails every block, and the log should stay readable.
const WARNING_GAP: Duration = Duration::from_secs(60);

/// For the thread that owns the engine.
#[derive(Debug)]
pub enum Report {
    /// For the KV cache manager.
    Event(TierEvent),
    /// A copy failed, and the device may be at fault.
    DeviceFailed,
}

pub struct Reporter {
    send: Box<dyn Fn(Report) + Send + Sync>,
    last_warning: Mutex<Option<Instant>>,
}

impl Reporter {
    pub fn new(send: impl Fn(Report) + Send + Sync + 'static) -> Self {
        Self { send: Box::new(send), last_warning: Mutex::default() }
    }

    pub fn event(&self, event: TierEvent) {
        (self.send)(Report::Event(event));
    }

    pub fn device_failed(&self, error: &DeviceError) {
        self.warn(format_args!("a copy between a KV pool and a tier failed: {error}"));
        (self.send)(Report::DeviceFailed);
    }

    /// Logs a message, unless another was logged a short while ago.
    pub fn warn(&self, message: std::fmt::Arguments<'_>) {
        let mut last = self.last_warning.lock();
        if last.is_none_or(|last| last.elapsed() >= WARNING_GAP) {
            *last = Some(Instant::now());
            drop(last);
            tracing::warn!("{message}");
        }
    }
}
