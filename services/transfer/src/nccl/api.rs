//! NCCL's non-blocking calls, with cudarc's types. cudarc's own loader does not look for
//! `libnccl.so.2`, its communicator blocks, and its results are an enum that later releases outgrow.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::nccl::sys::{ncclComm_t, ncclConfig_t, ncclDataType_t, ncclUniqueId};
use libloading::Library;

/// The release whose configuration cudarc declares here.
const OLDEST: c_int = 22_200;
const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;

/// Names a communicator that is to be made.
pub type Id = [u8; 128];

type Move = unsafe extern "C" fn(
    *mut c_void,
    usize,
    ncclDataType_t,
    c_int,
    ncclComm_t,
    *mut c_void,
) -> c_int;

pub struct Nccl {
    /// Such as 22703.
    pub version: c_int,
    explain: unsafe extern "C" fn(c_int) -> *const c_char,
    new_id: unsafe extern "C" fn(*mut ncclUniqueId) -> c_int,
    init: unsafe extern "C" fn(
        *mut ncclComm_t,
        c_int,
        ncclUniqueId,
        c_int,
        *mut ncclConfig_t,
    ) -> c_int,
    state: unsafe extern "C" fn(ncclComm_t, *mut c_int) -> c_int,
    /// Send for rank 0, receive for rank 1.
    moves: [Move; 2],
    abort: unsafe extern "C" fn(ncclComm_t) -> c_int,
    _library: Library,
}

impl Nccl {
    /// Loads the library for good.
    pub fn get() -> Result<&'static Self, String> {
        static LOADED: OnceLock<Result<Nccl, String>> = OnceLock::new();
        let remedy = "install NCCL 2.22 or later (PyPI: nvidia-nccl-cu13) and put its folder on LD_LIBRARY_PATH";
        LOADED.get_or_init(Self::load).as_ref().map_err(|cause| format!("{cause}; {remedy}"))
    }

    fn load() -> Result<Self, String> {
        // SAFETY: it is NVIDIA's library, and each field has the type that nccl.h gives its symbol.
        unsafe {
            let library = Library::new("libnccl.so.2").map_err(|_| "libnccl.so.2 was not found")?;
            macro_rules! symbol {
                ($name:literal) => {
                    *library.get($name).map_err(|_| concat!("the library lacks ", $name))?
                };
            }
            let (mut version, ask): (_, unsafe extern "C" fn(*mut c_int) -> c_int) =
                (0, symbol!("ncclGetVersion"));
            if ask(&mut version) != SUCCESS || version < OLDEST {
                return Err(format!("the library has version {version}"));
            }
            Ok(Self {
                version,
                explain: symbol!("ncclGetErrorString"),
                new_id: symbol!("ncclGetUniqueId"),
                init: symbol!("ncclCommInitRankConfig"),
                state: symbol!("ncclCommGetAsyncError"),
                moves: [symbol!("ncclSend"), symbol!("ncclRecv")],
                abort: symbol!("ncclCommAbort"),
                _library: library,
            })
        }
    }

    /// Whether a call has finished, and not merely begun.
    fn judge(&self, result: c_int) -> Result<bool, String> {
        match result {
            SUCCESS => Ok(true),
            IN_PROGRESS => Ok(false),
            // SAFETY: it gives a static string for any number.
            error => Err(unsafe { CStr::from_ptr((self.explain)(error)) }.to_string_lossy().into()),
        }
    }

    pub fn new_id(&self) -> Result<Id, String> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: it writes the id.
        self.judge(unsafe { (self.new_id)(&mut id) })?;
        Ok(id.internal.map(|byte| byte as u8))
    }
}

/// One of two ranks. It stays on the thread that made it, and dropping it aborts whatever it does.
pub struct Communicator {
    nccl: &'static Nccl,
    raw: ncclComm_t,
    rank: usize,
}

impl Communicator {
    /// Starts to join, on the current GPU. Rank 0 sends, and rank 1 receives.
    pub fn start(nccl: &'static Nccl, id: Id, rank: usize) -> Result<Self, String> {
        const UNSET: c_int = c_int::MIN;
        let mut config = ncclConfig_t {
            // Without the padding, which later releases would read as their next field.
            size: std::mem::offset_of!(ncclConfig_t, splitShare) + size_of::<c_int>(),
            magic: 0xcafe_beef,
            version: OLDEST as u32,
            blocking: 0,
            cgaClusterSize: UNSET,
            minCTAs: UNSET,
            // Each takes a multiprocessor from the model while it waits.
            maxCTAs: 4,
            netName: std::ptr::null(),
            splitShare: UNSET,
        };
        let mut made = Self { nccl, raw: null_mut(), rank };
        let id = id.map(|byte| byte as c_char);
        // SAFETY: it writes one pointer, and copies the configuration.
        let result = unsafe {
            (nccl.init)(&mut made.raw, 2, ncclUniqueId { internal: id }, rank as c_int, &mut config)
        };
        nccl.judge(result).map(|_| made)
    }

    /// Whether the last call has finished. No other may be made before that.
    pub fn is_ready(&self) -> Result<bool, String> {
        let mut state = SUCCESS;
        // SAFETY: the communicator is alive, and it writes one number.
        self.nccl.judge(unsafe { (self.nccl.state)(self.raw, &mut state) })?;
        self.nccl.judge(state)
    }

    /// Starts to send or to receive. It is on the stream once the communicator is ready again.
    ///
    /// # Safety
    /// The memory and the stream have to outlive the communicator.
    pub unsafe fn start_move(
        &self,
        [memory, stream]: [*mut c_void; 2],
        bytes: usize,
    ) -> Result<(), String> {
        let start = self.nccl.moves[self.rank];
        let peer = 1 - self.rank as c_int;
        // SAFETY: the communicator is alive, and the caller vouches for the rest.
        self.nccl
            .judge(unsafe {
                start(memory, bytes, ncclDataType_t::ncclUint8, peer, self.raw, stream)
            })
            .map(drop)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: it is not used again. Unlike destroying it, this does not wait for the peer.
            unsafe { (self.nccl.abort)(self.raw) };
        }
    }
}
