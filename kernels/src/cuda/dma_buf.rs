//! Exports a pool in a GPU's memory as a DMA-BUF, which an RDMA card can register.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};

use cudarc::driver::sys::{self, CUresult};

use super::driver::{Context, explain};
use super::kv::Kv;
use crate::{DeviceError, KvStore};

/// `cuMemGetHandleForAddressRange`.
type Export = unsafe extern "C" fn(
    *mut c_void,
    sys::CUdeviceptr,
    usize,
    sys::CUmemRangeHandleType,
    u64,
) -> CUresult;

// SAFETY: the C library has it with this signature, and it touches no memory of the caller's.
unsafe extern "C" {
    safe fn getpagesize() -> c_int;
}

/// The whole host pages that cover a pool. What has registered it keeps it alive by itself.
#[derive(Debug)]
pub struct DmaBuf {
    /// Its file descriptor.
    pub fd: OwnedFd,
    /// Where the pool starts in it.
    pub offset: usize,
}

impl DmaBuf {
    /// A refusal is no fault of the GPU, which goes on working.
    pub fn export(store: &dyn KvStore) -> Result<Self, DeviceError> {
        let kv = Kv::behind(store)?;
        let context = kv.context();
        let unavailable = |why: &str| {
            DeviceError::Unavailable(format!("{} exports no DMA-BUF: {why}", context.name))
        };
        // The binding panics if a driver lacks the symbol.
        // SAFETY: the symbol has this signature in cuda.h, and the driver is never unloaded.
        let export = unsafe { sys::culib().get::<Export>(b"cuMemGetHandleForAddressRange") };
        let export = export.ok().filter(|_| is_supported(context));
        let export = export.ok_or_else(|| {
            unavailable("that takes a data-center GPU, NVIDIA's open kernel modules and Linux 5.12")
        })?;

        let addresses = kv.addresses();
        let pages = covering_pages(&addresses, getpagesize() as usize);
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        let mut fd: c_int = -1;
        // SAFETY: for this kind of handle it writes one `int`.
        let call =
            || unsafe { export((&raw mut fd).cast(), pages.start as u64, pages.len(), kind, 0) };
        match context.attempt(call) {
            CUresult::CUDA_SUCCESS => {
                // SAFETY: the driver has just opened it for this caller.
                let fd = unsafe { OwnedFd::from_raw_fd(fd) };
                Ok(Self { fd, offset: addresses.start - pages.start })
            }
            refusal => Err(unavailable(&explain(refusal))),
        }
    }
}

/// A driver that does not know the attribute leaves it at zero.
fn is_supported(context: &Context) -> bool {
    let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED;
    let mut value = 0;
    // SAFETY: the device exists, and it writes one number.
    context.attempt(|| unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, context.device) });
    value != 0
}

/// The driver exports whole host pages only, and an allocation may start or end within one.
fn covering_pages(addresses: &Range<usize>, page_bytes: usize) -> Range<usize> {
    addresses.start / page_bytes * page_bytes..addresses.end.next_multiple_of(page_bytes)
}
