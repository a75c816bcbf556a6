//! NCCL's calls, with cudarc's types. cudarc's own loader does not look for
//! `libnccl.so.2`, its communicator blocks, and its results are an enum that later releases outgrow.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use cudarc::nccl::sys::{ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use libloading::Library;

/// The release whose configuration cudarc declares here.
pub(super) const OLDEST: c_int = 22_200;
pub(super) const SUCCESS: c_int = 0;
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

type AllGather = unsafe extern "C" fn(
    *mut c_void,
    *mut c_void,
    usize,
    ncclDataType_t,
    ncclComm_t,
    *mut c_void,
) -> c_int;

type AllReduce = unsafe extern "C" fn(
    *mut c_void,
    *mut c_void,
    usize,
    ncclDataType_t,
    ncclRedOp_t,
    ncclComm_t,
    *mut c_void,
) -> c_int;

/// The loaded library.
pub struct Nccl {
    /// Such as 22703.
    pub version: c_int,
    explain: unsafe extern "C" fn(c_int) -> *const c_char,
    new_id: unsafe extern "C" fn(*mut ncclUniqueId) -> c_int,
    pub(super) init: unsafe extern "C" fn(
        *mut ncclComm_t,
        c_int,
        ncclUniqueId,
        c_int,
        *mut ncclConfig_t,
    ) -> c_int,
    pub(super) state: unsafe extern "C" fn(ncclComm_t, *mut c_int) -> c_int,
    pub(super) init_all: unsafe extern "C" fn(*mut ncclComm_t, c_int, *const c_int) -> c_int,
    pub(super) send: Move,
    pub(super) receive: Move,
    pub(super) all_gather: AllGather,
    pub(super) all_reduce: AllReduce,
    pub(super) group_start: unsafe extern "C" fn() -> c_int,
    pub(super) group_end: unsafe extern "C" fn() -> c_int,
    pub(super) abort: unsafe extern "C" fn(ncclComm_t) -> c_int,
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
                init_all: symbol!("ncclCommInitAll"),
                send: symbol!("ncclSend"),
                receive: symbol!("ncclRecv"),
                all_gather: symbol!("ncclAllGather"),
                all_reduce: symbol!("ncclAllReduce"),
                group_start: symbol!("ncclGroupStart"),
                group_end: symbol!("ncclGroupEnd"),
                abort: symbol!("ncclCommAbort"),
                _library: library,
            })
        }
    }

    /// Whether a call has finished, and not merely begun.
    pub(super) fn judge(&self, result: c_int) -> Result<bool, String> {
        match result {
            SUCCESS => Ok(true),
            IN_PROGRESS => Ok(false),
            // SAFETY: it gives a static string for any number.
            error => Err(unsafe { CStr::from_ptr((self.explain)(error)) }.to_string_lossy().into()),
        }
    }

    /// Names a communicator, on the current GPU.
    pub fn new_id(&self) -> Result<Id, String> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: it writes the id.
        self.judge(unsafe { (self.new_id)(&mut id) })?;
        Ok(id.internal.map(|byte| byte as u8))
    }
}
