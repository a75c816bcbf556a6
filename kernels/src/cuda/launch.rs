//! Loaded kernels, and their launches as plain data.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::{self, CUfunction_attribute, CUresult};

use super::driver::{Context, Handle, Memory, Stream, explain};
use super::program::Program;
use super::tensor_map::TensorMap;
use crate::DeviceError;

const MAX_ARGUMENTS: usize = 18;

/// A program on a device.
pub struct Kernel {
    context: Arc<Context>,
    module: Handle<sys::CUmod_st>,
    function: Handle<sys::CUfunc_st>,
    pub threads: u32,
    shared_bytes: u32,
    /// How many of its blocks a multiprocessor runs at once.
    pub resident_blocks: usize,
    /// Whether it is launched as a programmatic dependent of the kernel before it.
    starts_early: bool,
    launches: AtomicU64,
}

impl Kernel {
    pub fn load(
        context: &Arc<Context>,
        program: &Program,
        cubin: &[u8],
        starts_early: bool,
    ) -> Result<Self, DeviceError> {
        let mut module = null_mut();
        context.health()?;
        // SAFETY: the image is one that NVRTC made, and has passed its checksum if it was cached.
        let load = || unsafe { sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()) };
        match context.attempt(load) {
            CUresult::CUDA_SUCCESS => {}
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                let device = context.name.clone();
                return Err(DeviceError::OutOfMemory { device, bytes: cubin.len() });
            }
            result => {
                return Err(DeviceError::Unavailable(format!(
                    "{} cannot load the kernel {}: {}; install an NVRTC that is no newer than \
                     the driver",
                    context.name,
                    program.name,
                    explain(result)
                )));
            }
        }
        let Program { threads, shared_bytes, .. } = *program;
        let mut kernel = Self {
            context: Arc::clone(context),
            module: Handle(module),
            function: Handle(null_mut()),
            threads,
            shared_bytes,
            resident_blocks: 0,
            starts_early,
            launches: AtomicU64::new(0),
        };
        let name = CString::new(&*program.name).expect("a kernel's name has no NUL");
        // SAFETY: the module is loaded, and it writes one pointer.
        context.call("loading a kernel", || unsafe {
            sys::cuModuleGetFunction(&mut kernel.function.0, module, name.as_ptr())
        })?;
        // A launch gets more than 48 KiB only if its function has asked for that.
        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is loaded.
        context.call("reserving shared memory", || unsafe {
            sys::cuFuncSetAttribute(kernel.function.0, limit, shared_bytes as i32)
        })?;
        let mut blocks = 0;
        // SAFETY: the function is loaded, and it writes one number.
        context.call("asking for a kernel's occupancy", || unsafe {
            let function = kernel.function.0;
            let shared_bytes = shared_bytes as usize;
            sys::cuOccupancyMaxActiveBlocksPerMultiprocessor(
                &mut blocks,
                function,
                threads as i32,
                shared_bytes,
            )
        })?;
        // A launch with no blocks would be skipped, where one that does not fit fails.
        kernel.resident_blocks = blocks.max(1) as usize;
        Ok(kernel)
    }

    /// How many launches have been made of it.
    pub fn launches(&self) -> u64 {
        self.launches.load(Ordering::Relaxed)
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: the device keeps its kernels until all its queues are gone.
        self.context.attempt(|| unsafe { sys::cuModuleUnload(self.module.0) });
    }
}

/// One argument of a kernel.
#[derive(Clone, Copy)]
pub enum Argument<'a> {
    Word(u32),
    /// An address at this offset.
    Memory(&'a Arc<Memory>, usize),
    /// One or two, and only as the last argument.
    TensorMaps(&'a [TensorMap]),
}

impl From<usize> for Argument<'_> {
    fn from(number: usize) -> Self {
        Self::Word(number.try_into().expect("sizes fit in 32 bits"))
    }
}

impl From<f32> for Argument<'_> {
    fn from(number: f32) -> Self {
        Self::Word(number.to_bits())
    }
}

impl<'a> From<&'a Arc<Memory>> for Argument<'a> {
    fn from(memory: &'a Arc<Memory>) -> Self {
        Self::Memory(memory, 0)
    }
}

/// Memory that is absent is a null pointer.
impl<'a> From<Option<&'a Arc<Memory>>> for Argument<'a> {
    fn from(memory: Option<&'a Arc<Memory>>) -> Self {
        memory.map_or(Self::Word(0), Self::from)
    }
}

/// Makes a slice of arguments from numbers and memory.
macro_rules! arguments {
    ($($value:expr),* $(,)?) => { &[$($crate::cuda::launch::Argument::from($value)),*] };
}
pub(super) use arguments;

/// A kernel, its grid and its arguments.
#[derive(Clone, PartialEq)]
pub struct Launch {
    function: usize,
    blocks: u32,
    threads: u32,
    shared_bytes: u32,
    /// The driver reads as many of each one's low bytes as the kernel's parameter has.
    arguments: [u64; MAX_ARGUMENTS],
    count: usize,
    /// One more argument, after those.
    tensor_maps: Option<[[u64; 16]; 2]>,
    pub starts_early: bool,
}

impl Launch {
    pub fn new(kernel: &Kernel, [blocks, threads]: [usize; 2], given: &[Argument<'_>]) -> Self {
        let (given, tensor_maps) = match given {
            [others @ .., Argument::TensorMaps(maps)] => {
                (others, Some([0, maps.len() - 1].map(|index| maps[index].encoded)))
            }
            _ => (given, None),
        };
        let mut arguments = [0; MAX_ARGUMENTS];
        for (slot, argument) in arguments[..given.len()].iter_mut().zip(given) {
            *slot = match argument {
                Argument::Word(word) => u64::from(*word),
                Argument::Memory(memory, offset) => memory.at(*offset, 0),
                Argument::TensorMaps(_) => panic!("tensor maps are the last argument"),
            };
        }
        assert!(blocks <= i32::MAX as usize && threads <= kernel.threads as usize);
        kernel.launches.fetch_add(1, Ordering::Relaxed);
        Self {
            function: kernel.function.0.expose_provenance(),
            blocks: blocks as u32,
            threads: threads as u32,
            shared_bytes: kernel.shared_bytes,
            arguments,
            count: given.len(),
            tensor_maps,
            starts_early: kernel.starts_early,
        }
    }

    /// Lends the launch in the driver's form. The driver copies the arguments during its call.
    fn with_parameters<R>(&self, call: impl FnOnce(&sys::CUDA_KERNEL_NODE_PARAMS) -> R) -> R {
        // One longer than any list, so that it always ends with a null.
        let mut pointers = [null_mut::<c_void>(); MAX_ARGUMENTS + 2];
        for (pointer, argument) in pointers.iter_mut().zip(&self.arguments[..self.count]) {
            *pointer = std::ptr::from_ref(argument).cast_mut().cast();
        }
        if let Some(maps) = &self.tensor_maps {
            pointers[self.count] = maps.as_ptr().cast_mut().cast();
        }
        call(&sys::CUDA_KERNEL_NODE_PARAMS {
            func: std::ptr::with_exposed_provenance_mut(self.function),
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            kernelParams: pointers.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        })
    }

    pub fn start(&self, stream: &Stream) -> Result<(), DeviceError> {
        let mut starts_early = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream.raw.0,
            attrs: &mut starts_early,
            numAttrs: self.starts_early.into(),
        };
        self.with_parameters(|node| {
            // SAFETY: the arguments are the kernel's, and the queue keeps their memory alive.
            stream.context.call("starting a kernel", || unsafe {
                sys::cuLaunchKernelEx(&config, node.func, node.kernelParams, null_mut())
            })
        })
    }

    /// Adds the launch to a graph that this thread is building, after the node `last` unless that is null.
    pub fn add_to_graph(
        &self,
        context: &Context,
        graph: sys::CUgraph,
        last: sys::CUgraphNode,
    ) -> Result<sys::CUgraphNode, DeviceError> {
        let mut node = null_mut();
        let waits = !last.is_null() && !self.starts_early;
        let after = if waits { &raw const last } else { std::ptr::null() };
        self.with_parameters(|parameters| {
            // SAFETY: the graph is this thread's alone, and `after` has as many nodes as given.
            context.call("making a graph", || unsafe {
                sys::cuGraphAddKernelNode_v2(&mut node, graph, after, waits.into(), parameters)
            })
        })?;
        if !last.is_null() && self.starts_early {
            let edge = sys::CUgraphEdgeData {
                from_port: sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
                to_port: 0,
                type_: sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
                reserved: [0; 5],
            };
            // SAFETY: both nodes are in the graph, and each list has one element.
            context.call("making a graph", || unsafe {
                sys::cuGraphAddDependencies_v2(graph, &last, &node, &edge, 1)
            })?;
        }
        Ok(node)
    }
}
