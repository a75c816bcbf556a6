//! Owned handles of the CUDA driver API, which keep its rules.
//!
//! - Every call goes through [`Context::call`], which makes the context current on the calling
//!   thread first. So handles may move between threads, and one thread may serve several devices.
//! - Streams are non-blocking, and nothing uses the default stream or waits for a whole context.
//! - A handle keeps its context alive, and the context's first fault fails every later call.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUresult};
use parking_lot::{Condvar, Mutex};

use super::launch_gate::LAUNCH_GATE;
use crate::DeviceError;

/// A driver object's address, which the driver lets any thread use.
#[derive(Debug, PartialEq, Eq)]
pub struct Handle<T>(pub *mut T);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}
impl<T> Copy for Handle<T> {}
// SAFETY: the driver API is thread-safe, apart from graphs, which their queue's lock guards.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// The driver's name and explanation of a result.
pub fn explain(result: CUresult) -> String {
    let error = DriverError(result);
    let text = error.error_string().map_or("no explanation".into(), CStr::to_string_lossy);
    format!("{text} ({result:?})")
}

/// The contexts that are retained, and a signal for each release.
static OPEN: (Mutex<usize>, Condvar) = (Mutex::new(0), Condvar::new());

/// Waits, for so long at most, until no GPU is open, and says whether none is. Only then may the process
/// end normally. Otherwise it has to [exit immediately](crate::exit).
#[must_use]
pub fn wait_until_closed(patience: Duration) -> bool {
    let mut open = OPEN.0.lock();
    OPEN.1.wait_while_for(&mut open, |open| *open > 0, patience);
    *open == 0
}

/// A device's primary context, which other CUDA libraries in the process share.
pub struct Context {
    pub raw: Handle<sys::CUctx_st>,
    pub device: sys::CUdevice,
    /// As `--device` names it.
    pub name: String,
    fault: OnceLock<DeviceError>,
}

impl Context {
    pub fn retain(device: sys::CUdevice, name: String) -> Result<Arc<Self>, DeviceError> {
        let mut raw = null_mut();
        // SAFETY: the driver gave this device, and writes one pointer.
        match unsafe { sys::cuDevicePrimaryCtxRetain(&mut raw, device) } {
            CUresult::CUDA_SUCCESS => {
                *OPEN.0.lock() += 1;
                Ok(Arc::new(Self { raw: Handle(raw), device, name, fault: OnceLock::new() }))
            }
            result => Err(DeviceError::Unavailable(format!(
                "{name} cannot be opened: {}; see with nvidia-smi whether another process holds \
                 it or its memory, or choose another --device",
                explain(result)
            ))),
        }
    }

    /// Makes one driver call in this context, and returns its result unjudged.
    pub fn attempt(&self, call: impl FnOnce() -> CUresult) -> CUresult {
        // SAFETY: the context is retained for as long as `self` lives.
        match unsafe { sys::cuCtxSetCurrent(self.raw.0) } {
            CUresult::CUDA_SUCCESS => call(),
            failure => failure,
        }
    }

    /// Makes one driver call in this context. Any failure is a fault.
    pub fn call(&self, what: &str, call: impl FnOnce() -> CUresult) -> Result<(), DeviceError> {
        self.health()?;
        match self.attempt(call) {
            CUresult::CUDA_SUCCESS => Ok(()),
            result => Err(self.fail(format!("{} while {what}", explain(result)))),
        }
    }

    /// Makes this context current on the calling thread, for a library that uses the current one.
    pub fn enter(&self) -> Result<(), DeviceError> {
        self.call("entering the context", || CUresult::CUDA_SUCCESS)
    }

    /// As `call`, for one that takes memory. Finding none harms nothing.
    pub fn allocate(
        &self,
        owner: &str,
        bytes: usize,
        call: impl FnOnce() -> CUresult,
    ) -> Result<(), DeviceError> {
        self.health()?;
        match self.attempt(call) {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Err(DeviceError::OutOfMemory { device: owner.into(), bytes })
            }
            result => self.call("allocating memory", || result),
        }
    }

    /// Records a fault, and returns the first that there has been.
    pub fn fail(&self, cause: String) -> DeviceError {
        self.fault.get_or_init(|| DeviceError::Fault { device: self.name.clone(), cause }).clone()
    }

    pub fn health(&self) -> Result<(), DeviceError> {
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    pub fn free_memory(&self) -> Result<u64, DeviceError> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: it writes the two numbers.
        self.call("asking for free memory", || unsafe {
            sys::cuMemGetInfo_v2(&mut free, &mut total)
        })?;
        Ok(free as u64)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and all handles into it are gone.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
        *OPEN.0.lock() -= 1;
        OPEN.1.notify_all();
    }
}

/// Device memory. Whoever queues work on it keeps it alive until that work is done.
pub struct Memory {
    context: Arc<Context>,
    address: sys::CUdeviceptr,
    pub bytes: usize,
}

impl Memory {
    /// Its content is undefined.
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Arc<Self>, DeviceError> {
        let mut address = 0;
        // SAFETY: it writes one address. The driver refuses a size of zero.
        context.allocate(&context.name, bytes, || unsafe {
            sys::cuMemAlloc_v2(&mut address, bytes.max(1))
        })?;
        Ok(Arc::new(Self { context: Arc::clone(context), address, bytes }))
    }

    /// The address of `len` bytes at `offset`.
    pub fn at(&self, offset: usize, len: usize) -> sys::CUdeviceptr {
        assert!(offset + len <= self.bytes, "outside the allocation");
        self.address + offset as u64
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let _free = LAUNCH_GATE.admit_free();
        // SAFETY: no queued work uses it any more.
        self.context.attempt(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

/// Page-locked host memory, the only kind that a copy uses without holding up the host.
pub struct Pinned {
    context: Arc<Context>,
    start: Handle<c_void>,
    bytes: usize,
}

impl Pinned {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self, DeviceError> {
        let mut start = null_mut();
        // SAFETY: it writes one address.
        context.allocate("the host's page-locked pool", bytes, || unsafe {
            sys::cuMemHostAlloc(&mut start, bytes.max(1), 0)
        })?;
        // SAFETY: that many bytes were allocated.
        unsafe { start.cast::<u8>().write_bytes(0, bytes) };
        Ok(Self { context: Arc::clone(context), start: Handle(start), bytes })
    }

    /// The caller has waited for any copy that uses it.
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the memory is initialised, and is this value's alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.0.cast(), self.bytes) }
    }

    fn at(&self, offset: usize, len: usize) -> *mut c_void {
        assert!(offset + len <= self.bytes, "outside the allocation");
        self.start.0.wrapping_byte_add(offset)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _free = LAUNCH_GATE.admit_free();
        // SAFETY: its owner drops its stream first, which waits for the copies.
        self.context.attempt(|| unsafe { sys::cuMemFreeHost(self.start.0) });
    }
}

/// Work that runs in order. Dropping it waits for that work.
pub struct Stream {
    pub context: Arc<Context>,
    pub raw: Handle<sys::CUstream_st>,
}

/// Memory and an offset into it.
pub type Place<'a, T> = (&'a T, usize);

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self, DeviceError> {
        Self::with_priority(context, 0)
    }

    /// One whose blocks start before those that wait on other streams.
    pub fn urgent(context: &Arc<Context>) -> Result<Self, DeviceError> {
        Self::with_priority(context, -1)
    }

    /// The driver clamps the priority to the device's range.
    fn with_priority(context: &Arc<Context>, priority: i32) -> Result<Self, DeviceError> {
        let mut raw = null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: it writes one pointer.
        let create = || unsafe { sys::cuStreamCreateWithPriority(&mut raw, flags, priority) };
        context.call("making a stream", create)?;
        Ok(Self { context: Arc::clone(context), raw: Handle(raw) })
    }

    pub fn wait(&self) -> Result<(), DeviceError> {
        // SAFETY: the stream is alive.
        self.context.call("running", || unsafe { sys::cuStreamSynchronize(self.raw.0) })
    }

    pub fn fill(&self, to: Place<Memory>, len: usize, byte: u8) -> Result<(), DeviceError> {
        // SAFETY: `at` checks the range.
        self.context.call("filling memory", || unsafe {
            sys::cuMemsetD8Async(to.0.at(to.1, len), byte, len, self.raw.0)
        })
    }

    pub fn upload(
        &self,
        to: Place<Memory>,
        from: Place<Pinned>,
        len: usize,
    ) -> Result<(), DeviceError> {
        // SAFETY: `at` checks both ranges.
        self.context.call("copying to the device", || unsafe {
            sys::cuMemcpyHtoDAsync_v2(to.0.at(to.1, len), from.0.at(from.1, len), len, self.raw.0)
        })
    }

    pub fn download(
        &self,
        to: Place<Pinned>,
        from: Place<Memory>,
        len: usize,
    ) -> Result<(), DeviceError> {
        // SAFETY: `at` checks both ranges.
        self.context.call("copying from the device", || unsafe {
            sys::cuMemcpyDtoHAsync_v2(to.0.at(to.1, len), from.0.at(from.1, len), len, self.raw.0)
        })
    }

    /// Copies the first `len` bytes of what another stream leaves in `from`, on this device or
    /// another, and waits. It succeeds only if both devices are well after the copy.
    pub fn fetch(
        &self,
        to: &Memory,
        other: &Self,
        from: &Memory,
        len: usize,
    ) -> Result<(), DeviceError> {
        other.wait()?;
        let target = to.at(0, len);
        let source = from.at(0, len);
        let own = to.context.raw.0;
        let theirs = from.context.raw.0;
        // SAFETY: `at` has checked both ranges, and the memory keeps both contexts alive.
        let started = self.context.attempt(|| unsafe {
            match own == theirs {
                true => sys::cuMemcpyDtoDAsync_v2(target, source, len, self.raw.0),
                false => sys::cuMemcpyPeerAsync(target, own, source, theirs, len, self.raw.0),
            }
        });
        self.wait()?;
        other.wait()?;
        if started != CUresult::CUDA_SUCCESS {
            let from = &other.context.name;
            let to = &self.context.name;
            let cause = explain(started);
            return Err(DeviceError::Unavailable(format!(
                "a copy from {from} to {to} failed: {cause}"
            )));
        }
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is alive until the second call, and is not used after it.
        self.context.attempt(|| unsafe {
            sys::cuStreamSynchronize(self.raw.0);
            sys::cuStreamDestroy_v2(self.raw.0)
        });
    }
}

/// A point in a stream, with the time at which the device reached it.
pub struct Event {
    context: Arc<Context>,
    raw: Handle<sys::CUevent_st>,
}

type ElapsedTime = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;

impl Event {
    /// Only a timed event can be given to [`since`](Self::since). The others cost less.
    pub fn new(context: &Arc<Context>, is_timed: bool) -> Result<Self, DeviceError> {
        let untimed = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let mut raw = null_mut();
        let flags = if is_timed { 0 } else { untimed };
        // SAFETY: it writes one pointer.
        context.call("making an event", || unsafe { sys::cuEventCreate(&mut raw, flags) })?;
        Ok(Self { context: Arc::clone(context), raw: Handle(raw) })
    }

    pub fn record(&self, stream: &Stream) -> Result<(), DeviceError> {
        // SAFETY: both are alive.
        self.context.call("running", || unsafe { sys::cuEventRecord(self.raw.0, stream.raw.0) })
    }

    pub fn wait(&self) -> Result<(), DeviceError> {
        // SAFETY: the event is alive.
        self.context.call("running", || unsafe { sys::cuEventSynchronize(self.raw.0) })
    }

    /// Whether the device has reached it. It does not wait.
    pub fn is_reached(&self) -> Result<bool, DeviceError> {
        // SAFETY: the event is alive.
        match self.context.attempt(|| unsafe { sys::cuEventQuery(self.raw.0) }) {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => self.context.call("running", || result).map(|()| true),
        }
    }

    /// The device has reached both events.
    pub fn since(&self, start: &Self) -> Result<Duration, DeviceError> {
        // The binding knows only this call's second version, which drivers before CUDA 12.8 lack.
        static ELAPSED: OnceLock<ElapsedTime> = OnceLock::new();
        // SAFETY: every driver has the symbol, with this signature, and is never unloaded.
        let elapsed = ELAPSED.get_or_init(|| unsafe {
            *sys::culib().get(b"cuEventElapsedTime").expect("every CUDA driver has it")
        });
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and it writes one number.
        self.context.call("reading the clock", || unsafe {
            elapsed(&mut milliseconds, start.raw.0, self.raw.0)
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is not used again. The driver lets an event go before it is reached.
        self.context.attempt(|| unsafe { sys::cuEventDestroy_v2(self.raw.0) });
    }
}
