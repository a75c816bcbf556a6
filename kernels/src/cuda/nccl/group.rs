//! The communicators of a node's ranks, which are GPUs of one process.
//!
//! Their calls block, since a call that does not is handed to a new thread. They are aborted from other
//! threads, which ends the kernels that wait for a peer.

use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use cudarc::nccl::sys::{ncclComm, ncclDataType_t, ncclRedOp_t};
use parking_lot::Mutex;

use super::library::Nccl;
use crate::DeviceError;
use crate::cuda::driver::{Context, Handle, Memory, Stream};
use crate::cuda::launch_gate::LAUNCH_GATE;

/// NCCL chooses its algorithm by the bytes that a rank receives, and each has connections of its own. At the
/// last of these sizes bandwidth alone decides, as at all larger ones.
const WARM_UP_BYTES: [usize; 4] = [512, 256 << 10, 4 << 20, 32 << 20];

/// What a collective does with each rank's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Every rank receives those of all ranks, in their order.
    AllGather,
    /// Each rank sends its nth part of so many bytes to the nth rank.
    AllToAll,
    /// Every rank receives their sum as 32-bit integers, which no order changes.
    SumWords,
}

/// The device addresses of a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffers {
    pub send: u64,
    pub receive: u64,
    /// From each rank.
    pub bytes: usize,
}

struct Member {
    context: Arc<Context>,
    /// Gone once it is aborted.
    raw: Mutex<Option<Handle<ncclComm>>>,
}

pub struct NcclGroup {
    nccl: &'static Nccl,
    members: Vec<Arc<Member>>,
}

fn unavailable(cause: String) -> DeviceError {
    DeviceError::Unavailable(format!("--tensor-parallel needs NCCL, which does not work: {cause}"))
}

/// The library, or why `--tensor-parallel` cannot have it.
pub fn for_ranks() -> Result<&'static Nccl, DeviceError> {
    Nccl::get().map_err(unavailable)
}

impl NcclGroup {
    /// `ordinals` are those of the GPUs that the contexts are on.
    pub fn new(contexts: &[&Arc<Context>], ordinals: &[usize]) -> Result<Self, DeviceError> {
        let nccl = for_ranks()?;
        let ordinals = Vec::from_iter(ordinals.iter().map(|ordinal| *ordinal as c_int));
        let mut raw = vec![null_mut(); ordinals.len()];
        // SAFETY: it reads so many ordinals, and writes so many pointers.
        let result =
            unsafe { (nccl.init_all)(raw.as_mut_ptr(), raw.len() as c_int, ordinals.as_ptr()) };
        nccl.judge(result).map_err(unavailable)?;
        let member = |(context, raw): (&&Arc<Context>, _)| {
            Arc::new(Member { context: Arc::clone(context), raw: Mutex::new(Some(Handle(raw))) })
        };
        Ok(Self { nccl, members: contexts.iter().zip(raw).map(member).collect() })
    }

    /// Makes the connections that a kind of collective needs, which NCCL leaves until their first use.
    ///
    /// All ranks' calls are in one group on this thread, so NCCL ends them all if one fails. On their own
    /// threads, the others would block for good. The connections also get their memory before the KV pools do.
    pub fn warm_up(&self, kind: Kind) -> Result<(), DeviceError> {
        let parts = if kind == Kind::SumWords { 1 } else { self.members.len() };
        let most = WARM_UP_BYTES[WARM_UP_BYTES.len() - 1];
        let prepare = |Member { context, .. }: &Member| {
            let stream = Stream::new(context)?;
            let memory = Memory::new(context, 2 * most)?;
            stream.fill((&memory, 0), memory.bytes, 0)?;
            Ok::<_, DeviceError>((stream, memory))
        };
        let ranks = self.members.iter().map(|member| prepare(member));
        let ranks = ranks.collect::<Result<Vec<_>, _>>()?;
        let start_all = |total: usize| {
            let bytes = total / parts.next_power_of_two();
            let _launch = LAUNCH_GATE.admit_launch();
            // SAFETY: it only opens a group on this thread, which is closed below.
            let opened = unsafe { (self.nccl.group_start)() };
            let started = ranks.iter().enumerate().try_for_each(|(rank, (stream, memory))| {
                let [send, receive] = [0, most].map(|at| memory.at(at, total));
                // SAFETY: no kind moves more, and a stream is dropped before its memory, which waits for it.
                unsafe { self.start(rank, kind, Buffers { send, receive, bytes }, stream) }
            });
            // SAFETY: the group is open.
            let closed = unsafe { (self.nccl.group_end)() };
            started.and_then(|()| self.judge([opened, closed], &ranks[0].0))
        };
        let outcome = WARM_UP_BYTES.into_iter().try_for_each(start_all);
        let outcome = outcome.and_then(|()| ranks.iter().try_for_each(|(stream, _)| stream.wait()));
        outcome.inspect_err(|_| self.abort())
    }

    /// Calls `work` unless the rank's communicator is aborted, and keeps it from being aborted meanwhile.
    pub fn while_alive(
        &self,
        rank: usize,
        work: impl FnOnce(*mut ncclComm) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        match *self.members[rank].raw.lock() {
            Some(raw) => work(raw.0),
            None => Err(DeviceError::Unavailable("the ranks' communicator was aborted".into())),
        }
    }

    /// Puts a rank's part in a collective on its stream.
    ///
    /// # Safety
    /// The buffers have to be large enough for the kind, and stay alive until the stream is done with them.
    pub unsafe fn start(
        &self,
        rank: usize,
        kind: Kind,
        buffers: Buffers,
        stream: &Stream,
    ) -> Result<(), DeviceError> {
        const BYTE: ncclDataType_t = ncclDataType_t::ncclUint8;
        const WORD: ncclDataType_t = ncclDataType_t::ncclUint32;
        let nccl = self.nccl;
        let Buffers { send, receive, bytes } = buffers;
        let at = |start: u64, part: usize| {
            without_provenance_mut::<c_void>(start as usize + part * bytes)
        };
        let queue = stream.raw.0.cast();
        stream.context.enter()?;
        self.while_alive(rank, |raw| {
            // SAFETY: the communicator and the stream are alive, and the caller vouches for the buffers.
            let results = unsafe {
                match kind {
                    Kind::AllGather => {
                        vec![(nccl.all_gather)(
                            at(send, 0),
                            at(receive, 0),
                            bytes,
                            BYTE,
                            raw,
                            queue,
                        )]
                    }
                    Kind::SumWords => {
                        let words = bytes / size_of::<u32>();
                        let sum = ncclRedOp_t::ncclSum;
                        vec![(nccl.all_reduce)(
                            at(send, 0),
                            at(receive, 0),
                            words,
                            WORD,
                            sum,
                            raw,
                            queue,
                        )]
                    }
                    Kind::AllToAll => {
                        let mut results = vec![(nccl.group_start)()];
                        for peer in 0..self.members.len() {
                            let number = peer as c_int;
                            results.push((nccl.send)(
                                at(send, peer),
                                bytes,
                                BYTE,
                                number,
                                raw,
                                queue,
                            ));
                            results.push((nccl.receive)(
                                at(receive, peer),
                                bytes,
                                BYTE,
                                number,
                                raw,
                                queue,
                            ));
                        }
                        results.push((nccl.group_end)());
                        results
                    }
                }
            };
            self.judge(results, stream)
        })
    }

    fn judge(
        &self,
        results: impl IntoIterator<Item = c_int>,
        stream: &Stream,
    ) -> Result<(), DeviceError> {
        let judged = results.into_iter().try_for_each(|result| self.nccl.judge(result).map(drop));
        judged.map_err(|cause| DeviceError::Fault {
            device: stream.context.name.clone(),
            cause: format!("{cause} in a collective of NCCL"),
        })
    }

    /// Each abort has a thread, since it returns only once the graphs that use the communicator are gone.
    pub fn abort(&self) {
        for member in &self.members {
            if member.raw.try_lock().is_some_and(|raw| raw.is_none()) {
                continue;
            }
            let member = Arc::clone(member);
            let abort = self.nccl.abort;
            let work = move || {
                let Some(raw) = member.raw.lock().take() else { return };
                // After a fault of the device this fails, and NCCL then chooses the device itself.
                let _ = member.context.enter();
                // SAFETY: it was taken out, so nothing uses it again.
                unsafe { abort(raw.0) };
            };
            if let Err(error) = std::thread::Builder::new().name("tandem-nccl".into()).spawn(work) {
                tracing::error!("cannot start a thread to abort a communicator: {error}");
            }
        }
    }
}

impl Drop for NcclGroup {
    fn drop(&mut self) {
        self.abort();
    }
}
