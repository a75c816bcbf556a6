//! The backend for NVIDIA GPUs from Ampere on. The driver and NVRTC are loaded at run time, and the
//! kernels in `kernels/cuda` are compiled when a model first needs them.
//!
//! An operation only records its launches. They start when their piece is submitted, as one graph
//! if that piece was rehearsed. A failure is kept by the context, and surfaces at the next wait.

mod compile;
mod conveyor;
mod device;
mod driver;
mod gemm;
mod kv;
mod lane;
mod launch;
mod library;
mod matrix;
pub mod mma_probe;
mod nvrtc;
mod operations;
mod parcel;
pub mod probe;
mod program;
mod quantized;
mod rows;
mod step;
mod system;
mod tensor_map;
mod tiling;
mod tiling_choice;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

pub use self::compile::{Compiled, Compiler};
pub use self::conveyor::Conveyor;
use self::device::Device;
use self::driver::Memory;
pub use self::driver::wait_until_closed;
use self::lane::Lane;
use self::launch::Kernel;
pub use self::program::Program;
pub use self::system::{Driver, Gpu, Version};
use self::tiling::Variant;
use crate::{DeviceError, KvDtype, Queue, TiledOperation};

/// How far a result may be from the reference's, relative to the size of its kind. Attention is the
/// furthest: its weights are rounded to bfloat16 for the tensor cores.
pub const TOLERANCE: f32 = 0.02;

/// A queue on a GPU.
pub struct Cuda {
    /// First, so that its work is finished before anything else is dropped.
    lane: Mutex<Lane>,
    forced_tiling: Mutex<Option<usize>>,
    /// Scratch memory of one GEMM: the sums of its splits, or its interleaved rows.
    workspace: Arc<Memory>,
    arrivals: Arc<Memory>,
    common: Common,
    kv_dtype: KvDtype,
    device: Arc<Device>,
}

/// The kernels that are the same for every model, in the order of their programs.
struct Common {
    embed: Arc<Kernel>,
    gather: Arc<Kernel>,
    narrow: Arc<Kernel>,
    norm: Arc<Kernel>,
    rope_store: Arc<Kernel>,
    merge: Arc<Kernel>,
    sample: Arc<Kernel>,
    shape: Arc<Kernel>,
    add_bias: Arc<Kernel>,
    gate: Arc<Kernel>,
    norm_heads: Arc<Kernel>,
    keep: Arc<Kernel>,
    recall: Arc<Kernel>,
    paste: Arc<Kernel>,
    spread: Arc<Kernel>,
}

impl Cuda {
    /// Opens a GPU.
    pub fn open(gpu: &Gpu, compiler: &Compiler) -> Result<Self, DeviceError> {
        Self::on(Device::open(gpu, compiler)?)
    }

    fn on(device: Arc<Device>) -> Result<Self, DeviceError> {
        let mut kernels = device.kernels(&Program::common())?.into_iter();
        let mut next = || kernels.next().expect("each program gives a kernel");
        let mut lane = Lane::new(&device.context)?;
        Ok(Self {
            workspace: Memory::new(&device.context, tiling::WORKSPACE_BYTES)?,
            arrivals: lane.zeroed(tiling::ARRIVALS * size_of::<u32>())?,
            lane: Mutex::new(lane),
            forced_tiling: Mutex::default(),
            kv_dtype: KvDtype::default(),
            common: Common {
                embed: next(),
                gather: next(),
                narrow: next(),
                norm: next(),
                rope_store: next(),
                merge: next(),
                sample: next(),
                shape: next(),
                add_bias: next(),
                gate: next(),
                norm_heads: next(),
                keep: next(),
                recall: next(),
                paste: next(),
                spread: next(),
            },
            device,
        })
    }

    /// The GPU.
    pub fn gpu(&self) -> &Gpu {
        &self.device.gpu
    }

    /// Compiles and loads programs side by side. Otherwise each waits until an operation needs it.
    pub fn load(&self, programs: &[Program]) -> Result<(), DeviceError> {
        self.device.kernels(programs).map(drop)
    }

    /// Lets this GPU's KV pools copy from those of `source`, if a test copy arrives intact.
    pub fn link(&self, source: &Self) -> Result<(), DeviceError> {
        if self.device.reaches(&source.device) {
            return Ok(());
        }
        let mut source_lane = Lane::new(&source.device.context)?;
        self.device.link(&mut self.lane.lock(), (&source.device, &mut source_lane))
    }

    /// Keeps the failure of an operation for the next wait.
    fn defer(&self, outcome: Result<(), DeviceError>) {
        if let Err(error) = outcome {
            self.device.context.fail(error.to_string());
        }
    }
}

impl Queue for Cuda {
    const LEAD: usize = 1;
    const TURN: Duration = Duration::from_millis(2);

    fn fork(&self) -> Result<Self, DeviceError> {
        Ok(Self { kv_dtype: self.kv_dtype, ..Self::on(Arc::clone(&self.device))? })
    }

    fn replayed_rows(&self) -> &'static [usize] {
        &rows::REPLAYED_ROWS
    }

    fn rehearse(&self) -> Result<(), DeviceError> {
        self.lane.lock().rehearse()
    }

    fn forget_rehearsed(&self) -> Result<(), DeviceError> {
        self.lane.lock().forget_graphs()
    }

    fn submit(&self) {
        self.defer(self.lane.lock().submit());
    }

    fn wait(&self, unfinished: usize) -> Result<(), DeviceError> {
        self.lane.lock().wait(unfinished)
    }

    fn device_time(&self) -> Option<Duration> {
        Some(self.lane.lock().time)
    }

    fn tilings(&self, operation: TiledOperation) -> Vec<String> {
        match operation {
            TiledOperation::Gemm(format) => {
                Variant::all(format, self.gpu().capability).into_iter().map(Variant::name).collect()
            }
            TiledOperation::Attention => {
                Vec::from(step::FORCED_SPREADS.map(|(name, _)| name.into()))
            }
        }
    }

    fn force_tiling(&self, index: Option<usize>) {
        *self.forced_tiling.lock() = index;
    }

    fn launch_counts(&self) -> BTreeMap<String, u64> {
        self.device.launch_counts()
    }
}
