//! When a backend's operations run.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::{DeviceError, Format};

/// An operation whose work a backend can divide in several ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum TiledOperation {
    /// With weights in this format.
    Gemm(Format),
    /// With few or many of an expert's rows in a block. The tiling is chosen when the rows are routed.
    GroupedGemm,
    /// With `mma` or `wgmma`, and with a sequence's keys in one block, or split among several.
    Attention,
}

impl std::fmt::Display for TiledOperation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Gemm(format) => write!(f, "the GEMM in {format}"),
            Self::GroupedGemm => f.write_str("the grouped GEMM"),
            Self::Attention => f.write_str("attention"),
        }
    }
}

/// One way to do a [`TiledOperation`].
#[derive(Clone, Debug)]
pub struct KernelVariant {
    /// Unique among the operation's variants.
    pub name: String,
    /// The rows that one block takes.
    pub block_rows: usize,
    /// Whether it is the kernel whose bits the others have to give, and which serves where none may.
    pub is_plain: bool,
}

impl KernelVariant {
    /// Whether it is not worth timing at so many rows: its blocks would be mostly empty, or would read
    /// the weight many times over.
    pub fn is_hopeless(&self, rows: usize) -> bool {
        let is_too_large = self.block_rows > 4 * rows.max(8);
        let is_too_small = self.block_rows < 64 && rows > 8 * self.block_rows;
        !self.is_plain && (is_too_large || is_too_small)
    }
}

impl std::fmt::Display for KernelVariant {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)
    }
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

    /// A [fork](Self::fork) whose work goes ahead of the work that waits on other queues.
    fn fork_urgent(&self) -> Result<Self, DeviceError> {
        self.fork()
    }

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

    /// The time on the host. A simulated device has a clock of its own.
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// Reads a count that changes while the device works, for devices on which one operation may take
    /// seconds. It does not keep the device open.
    fn progress(&self) -> impl Fn() -> u64 + Send + Sync + use<Self> {
        || 0
    }

    /// The variants of an operation that a check may force at any shape. All have to give the same bits.
    fn tilings(&self, _operation: TiledOperation) -> Vec<KernelVariant> {
        Vec::new()
    }

    /// Makes every operation that has a variant of this name take it, or with `None` lets the backend
    /// choose again. For checks.
    fn force_tiling(&self, _name: Option<&str>) {}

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
