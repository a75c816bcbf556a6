//! When a backend's operations run.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{DeviceError, Format};

/// An operation whose work a backend can divide in several ways.
#[derive(Clone, Copy, Debug)]
pub enum TiledOperation {
    /// With weights in this format.
    Gemm(Format),
    /// With few or many of an expert's rows in a block. The tiling is chosen when the rows are routed.
    GroupedGemm,
    /// With a sequence's keys in one block, or split among several.
    Attention,
}

/// The order and timing of a backend's work. The defaults suit a device on which an operation has
/// run when it returns.
///
/// A *piece* is the operations between one [`submit`](Self::submit) and the next.
pub trait Queue: Sized + Send + Sync + 'static {
    /// How many pieces the host should stay ahead by, to keep the device busy.
    const LEAD: usize = 0;

    /// How far one engine may get ahead of another that waits for the same device.
    const TURN: Duration = Duration::from_millis(20);

    /// Another queue on the same device, which can use this one's weights.
    fn fork(&self) -> Result<Self, DeviceError>;

    /// Keeps the calling thread near this device. A thread that drives a rank calls it first.
    fn bind_thread(&self) {}

    /// The row counts, in rising order, at which a piece can be replayed. A piece is padded to the
    /// next of them.
    fn graph_rows(&self) -> &'static [usize] {
        &[]
    }

    /// Ends a piece without running it. A later piece of the same operations on the same buffers is
    /// then replayed as a whole.
    fn build_graph(&self) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Waits, and drops all graphs. Until then, the buffers of such pieces stay allocated.
    fn drop_graphs(&self) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Ends a piece, and starts it.
    fn submit(&self) {}

    /// Submits, and waits until no more than `unfinished` pieces are left.
    fn wait(&self, _unfinished: usize) -> Result<(), DeviceError> {
        Ok(())
    }

    /// What the pieces that were waited for have taken in all, if the device has its own clock.
    fn device_time(&self) -> Option<Duration> {
        None
    }

    /// Reads a count that changes while the device works, for devices on which one operation may take
    /// seconds. It does not keep the device open.
    fn progress(&self) -> impl Fn() -> u64 + Send + Sync + use<Self> {
        || 0
    }

    /// Names the tilings of an operation among which the backend chooses. All give the same bits.
    fn tilings(&self, _operation: TiledOperation) -> Vec<String> {
        Vec::new()
    }

    /// Makes every operation that has a tiling with this index take it, or with `None` lets the backend
    /// choose again. For checks.
    fn force_tiling(&self, _index: Option<usize>) {}

    /// How often each kernel has been launched, on any queue of the device. A CPU has no kernels.
    fn launch_counts(&self) -> BTreeMap<String, u64> {
        BTreeMap::new()
    }
}

/// Tells which kernels a stretch of work launched, so that a report can name them.
pub struct LaunchLog(BTreeMap<String, u64>);

impl LaunchLog {
    /// Starts an empty log.
    pub fn start(queue: &impl Queue) -> Self {
        Self(queue.launch_counts())
    }

    /// The kernels that were launched since the start or the last call, by name.
    pub fn take(&mut self, queue: &impl Queue) -> Vec<String> {
        let before = std::mem::replace(&mut self.0, queue.launch_counts());
        let launched =
            self.0.iter().filter(|(name, count)| **count > *before.get(*name).unwrap_or(&0));
        launched.map(|(name, _)| name.clone()).collect()
    }
}
