//! The backend for NVIDIA GPUs from Ampere on. The driver and NVRTC are loaded at run time, and the
//! kernels in `kernels/cuda` are compiled when a model first needs them.
//!
//! An operation only records its launches. They start when their piece is submitted, as one graph
//! if one was built for that piece. A failure is kept by the context, and surfaces at the next wait.

mod attention_tiling;
mod buffers;
mod catalog;
mod collective;
mod compile;
mod device;
mod dma_buf;
mod driver;
mod gemm;
mod gemm_programs;
mod graph;
mod grouped_gemm;
mod kv;
mod latent;
mod latent_programs;
mod launch;
mod launch_gate;
mod library;
mod limits;
mod link;
mod matrix;
pub mod mma_probe;
pub mod nccl;
mod nccl_staging;
mod nvrtc;
mod operations;
mod packing;
mod partial_sums;
pub mod probe;
mod program;
mod quantized;
mod recurrence_records;
mod recurrent;
mod recurrent_programs;
mod role;
mod routing;
mod rows;
mod sampling;
mod splits;
mod staging;
mod step;
mod stream_context;
mod system;
mod tensor_map;
mod tiling;
mod tiling_choice;
mod tuner;
mod tuning_workloads;
mod variant_selection;
mod variants;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

pub use self::compile::{Compiled, Compiler};
use self::device::DeviceContext;
pub use self::dma_buf::DmaBuf;
pub use self::driver::wait_until_closed;
use self::driver::{Memory, Stream};
pub use self::kv::page_bytes;
use self::launch::Kernel;
pub use self::nccl_staging::NcclStagingBuffers;
pub use self::program::Program;
use self::recurrent_programs::RecurrentKernel;
pub use self::role::{Role, Stages};
use self::stream_context::StreamContext;
pub use self::system::{Driver, Gpu, Version};
pub use self::tiling_choice::{Allowed, Choice, Problem, Rejection, Tuning};
pub use self::tuner::{LONG_DEADLINE, TunerEvent, tune};
use crate::{DeviceError, KernelVariant, KvDtype, Queue, TiledOperation};

/// How far a result may be from the reference's, relative to the size of its kind. Attention is the
/// furthest: its weights are rounded to bfloat16 for the tensor cores.
pub const TOLERANCE: f32 = 0.02;

/// A queue on a GPU.
pub struct Cuda {
    /// First, so that its work is finished before anything else is dropped.
    stream_context: Mutex<StreamContext>,
    forced_tiling: Mutex<Option<String>>,
    /// Scratch memory of one GEMM: the sums of its splits.
    workspace: Arc<Memory>,
    arrivals: Arc<Memory>,
    common: Common,
    recurrent_kernels: [OnceLock<Arc<Kernel>>; RecurrentKernel::ALL.len()],
    kv_dtype: KvDtype,
    device: Arc<DeviceContext>,
}

/// The kernels that are the same for every model, in the order of their programs.
struct Common {
    embed: Arc<Kernel>,
    gather: Arc<Kernel>,
    convert: Arc<Kernel>,
    norm: Arc<Kernel>,
    rope_store: Arc<Kernel>,
    merge: Arc<Kernel>,
    sample: Arc<Kernel>,
    scan_logits: Arc<Kernel>,
    add_bias: Arc<Kernel>,
    gate: Arc<Kernel>,
    norm_heads: Arc<Kernel>,
    scatter_states: Arc<Kernel>,
    gather_states: Arc<Kernel>,
    copy_columns: Arc<Kernel>,
    expand_vocab: Arc<Kernel>,
    scale: Arc<Kernel>,
    add_scaled: Arc<Kernel>,
    move_slots: Arc<Kernel>,
}

impl Cuda {
    /// Opens a GPU.
    pub fn open(gpu: &Gpu, compiler: &Compiler) -> Result<Self, DeviceError> {
        Self::on(DeviceContext::open(gpu, compiler)?)
    }

    fn on(device: Arc<DeviceContext>) -> Result<Self, DeviceError> {
        Self::on_stream(Stream::new(&device.context)?, device)
    }

    fn on_stream(stream: Stream, device: Arc<DeviceContext>) -> Result<Self, DeviceError> {
        let mut kernels = device.kernels(&Program::common())?.into_iter();
        let mut next = || kernels.next().expect("each program gives a kernel");
        let mut stream_context = StreamContext::on(stream)?;
        Ok(Self {
            workspace: Memory::new(&device.context, tiling::WORKSPACE_BYTES)?,
            arrivals: stream_context.zeroed(tiling::ARRIVALS * size_of::<u32>())?,
            stream_context: Mutex::new(stream_context),
            forced_tiling: Mutex::default(),
            kv_dtype: KvDtype::default(),
            common: Common {
                embed: next(),
                gather: next(),
                convert: next(),
                norm: next(),
                rope_store: next(),
                merge: next(),
                sample: next(),
                scan_logits: next(),
                add_bias: next(),
                gate: next(),
                norm_heads: next(),
                scatter_states: next(),
                gather_states: next(),
                copy_columns: next(),
                expand_vocab: next(),
                scale: next(),
                add_scaled: next(),
                move_slots: next(),
            },
            recurrent_kernels: Default::default(),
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
        let mut source_stream = StreamContext::new(&source.device.context)?;
        self.device.link(&mut self.stream_context.lock(), &source.device, &mut source_stream)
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

    fn fork_urgent(&self) -> Result<Self, DeviceError> {
        let stream = Stream::urgent(&self.device.context)?;
        Ok(Self { kv_dtype: self.kv_dtype, ..Self::on_stream(stream, Arc::clone(&self.device))? })
    }

    fn graph_rows(&self) -> &'static [usize] {
        &rows::GRAPH_ROWS
    }

    fn build_graph(&self) -> Result<(), DeviceError> {
        self.stream_context.lock().build_graph()
    }

    fn drop_graphs(&self) -> Result<(), DeviceError> {
        self.stream_context.lock().forget_graphs()
    }

    fn submit(&self) {
        self.defer(self.stream_context.lock().submit());
    }

    fn wait(&self, unfinished: usize) -> Result<(), DeviceError> {
        self.stream_context.lock().wait(unfinished)
    }

    fn device_time(&self) -> Option<Duration> {
        Some(self.stream_context.lock().time)
    }

    fn tilings(&self, operation: TiledOperation) -> Vec<KernelVariant> {
        self.forceable_variants(operation)
    }

    fn force_tiling(&self, name: Option<&str>) {
        *self.forced_tiling.lock() = name.map(String::from);
    }

    fn launch_counts(&self) -> BTreeMap<String, u64> {
        self.device.launch_counts()
    }
}
