//! A piece of recorded work, and its CUDA graph.
//!
//! A graph of kernels alone is built node by node. NCCL enters a graph only through stream capture, so a
//! piece with collectives is captured, in the relaxed mode that restricts no other call on any thread.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;

use super::driver::{Context, Handle, Memory, Stream};
use super::launch::Launch;
use super::link::Call;
use crate::DeviceError;

/// One entry of a piece.
#[derive(Clone, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "nearly all are launches")]
pub enum Work {
    Launch(Launch),
    Collective(Call),
}

impl Work {
    pub fn start(&self, stream: &Stream) -> Result<(), DeviceError> {
        match self {
            Self::Launch(launch) => launch.start(stream),
            Self::Collective(call) => call.start(stream),
        }
    }

    fn launch(&self) -> Option<&Launch> {
        if let Self::Launch(launch) = self { Some(launch) } else { None }
    }

    fn collective(&self) -> Option<&Call> {
        if let Self::Collective(call) = self { Some(call) } else { None }
    }
}

/// Work that starts with one call, each entry after the one before.
pub struct Graph {
    context: Arc<Context>,
    executable: Handle<sys::CUgraphExec_st>,
    pub work: Vec<Work>,
    _memory: Vec<Arc<Memory>>,
}

/// A graph that is not executable yet.
struct Template<'a>(&'a Context, sys::CUgraph);

impl<'a> Template<'a> {
    fn chained(context: &'a Context, work: &[Work]) -> Result<Self, DeviceError> {
        let mut graph = null_mut();
        // SAFETY: it writes one pointer.
        context.call("making a graph", || unsafe { sys::cuGraphCreate(&mut graph, 0) })?;
        let template = Self(context, graph);
        let mut launches = work.iter().filter_map(Work::launch);
        launches.try_fold(null_mut(), |last, launch| launch.add_to_graph(context, graph, last))?;
        Ok(template)
    }

    fn captured(stream: &'a Stream, work: &[Work]) -> Result<Self, DeviceError> {
        let context = &*stream.context;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is alive.
        context.call("capturing a graph", || unsafe {
            sys::cuStreamBeginCapture_v2(stream.raw.0, mode)
        })?;
        let started = work.iter().try_for_each(|work| work.start(stream));
        let mut graph = null_mut();
        // SAFETY: the stream is being captured, and it writes one pointer.
        let ended =
            context.attempt(|| unsafe { sys::cuStreamEndCapture(stream.raw.0, &mut graph) });
        let template = Self(context, graph);
        started?;
        context.call("capturing a graph", || ended).map(|()| template)
    }
}

impl Drop for Template<'_> {
    fn drop(&mut self) {
        if !self.1.is_null() {
            // SAFETY: an executable graph does not need the graph that it was made from.
            self.0.attempt(|| unsafe { sys::cuGraphDestroy(self.1) });
        }
    }
}

impl Graph {
    /// `memory` is all that the work uses. With collectives, all ranks make their graphs together.
    pub fn new(
        stream: &Stream,
        work: Vec<Work>,
        memory: Vec<Arc<Memory>>,
    ) -> Result<Self, DeviceError> {
        let context = &stream.context;
        let template = match work.iter().find_map(Work::collective) {
            Some(_) => Template::captured(stream, &work)?,
            None => Template::chained(context, &work)?,
        };
        let mut executable = null_mut();
        // SAFETY: the graph is complete, and it writes one pointer.
        context.allocate(&context.name, size_of_val(&*work), || unsafe {
            sys::cuGraphInstantiateWithFlags(&mut executable, template.1, 0)
        })?;
        let executable = Handle(executable);
        let made = Self { context: Arc::clone(context), executable, work, _memory: memory };
        // Otherwise its first launch would take the device memory that it needs.
        // SAFETY: both are alive.
        made.context.call("uploading a graph", || unsafe {
            sys::cuGraphUpload(executable.0, stream.raw.0)
        })?;
        Ok(made)
    }

    pub fn start(&self, stream: &Stream) -> Result<(), DeviceError> {
        // SAFETY: both are alive, and the graph keeps its memory alive.
        let launch = || unsafe { sys::cuGraphLaunch(self.executable.0, stream.raw.0) };
        let start = || self.context.call("starting a graph", launch);
        match self.work.iter().find_map(Work::collective) {
            Some(call) => call.replay(start),
            None => start(),
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: its queue has waited for the stream.
        self.context.attempt(|| unsafe { sys::cuGraphExecDestroy(self.executable.0) });
    }
}
