//! The driver and the GPUs of this machine, and why they cannot be used if they cannot.

use std::sync::Arc;

use bytesize::ByteSize;
use cudarc::driver::DriverError;
use cudarc::driver::result::device;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::driver::{Context, explain};
use super::library;
use super::limits::{HOPPER, MAX_SHARED_BYTES};
use crate::DeviceError;

const OLDEST_DRIVER: Version = Version(12, 0);
/// Ampere, the first with bfloat16 tensor cores and asynchronous copies.
const OLDEST_CAPABILITY: u32 = 80;

/// A CUDA release, major and minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// A driver that has started.
#[derive(Clone, Debug)]
pub struct Driver {
    /// The newest CUDA that it supports.
    pub version: Version,
    /// The GPUs that this process may see. There is at least one.
    pub gpus: Vec<Gpu>,
}

/// A GPU that has not been opened.
#[derive(Clone, Debug)]
pub struct Gpu {
    /// The N of `cuda:N`.
    pub ordinal: usize,
    /// The product's name.
    pub model: String,
    /// The compute capability, such as 90.
    pub capability: u32,
    /// Its streaming multiprocessors.
    pub multiprocessors: usize,
    /// All its memory.
    pub memory: u64,
    /// As nvidia-smi writes it. Each MIG instance has its own.
    pub(super) uuid: String,
    /// As sysfs writes it, such as `0000:3b:00.0`.
    pub(super) pci_address: String,
    /// The driver's version.
    pub(super) driver: Version,
    pub(super) l2_bytes: usize,
    shared_bytes: usize,
    raw: sys::CUdevice,
}

fn unavailable<T>(message: impl Into<String>) -> Result<T, DeviceError> {
    Err(DeviceError::Unavailable(message.into()))
}

impl Driver {
    /// Whether the machine has a driver's library at all.
    pub fn is_installed() -> bool {
        // SAFETY: it loads NVIDIA's library, if there is one. Every other call panics without it.
        let is_found = || unsafe { sys::is_culib_present() };
        is_found() || {
            library::load_mounted_driver();
            is_found()
        }
    }

    /// Starts the driver, and lists its GPUs.
    pub fn start() -> Result<Self, DeviceError> {
        if !Self::is_installed() {
            return unavailable(
                "no NVIDIA driver was found (libcuda.so.1); install driver 525 or later, and in a \
                 container pass the GPUs in (docker run --gpus all)",
            );
        }
        let mut number = 0;
        // SAFETY: it writes one number, and may be called before `cuInit`.
        let asked = unsafe { sys::cuDriverGetVersion(&mut number) };
        let version = Version(number as u32 / 1000, number as u32 % 1000 / 10);
        if asked == CUresult::CUDA_SUCCESS && version < OLDEST_DRIVER {
            return unavailable(format!(
                "the NVIDIA driver supports only CUDA {version}, and {OLDEST_DRIVER} is needed; \
                 install driver 525 or later"
            ));
        }
        let list = || -> Result<Vec<Gpu>, DriverError> {
            cudarc::driver::result::init()?;
            (0..device::get_count()?).map(|ordinal| Gpu::describe(ordinal, version)).collect()
        };
        match list().map_err(|error| error.0) {
            Ok(gpus) if !gpus.is_empty() => Ok(Self { version, gpus }),
            Ok(_) | Err(CUresult::CUDA_ERROR_NO_DEVICE) => unavailable(
                "the NVIDIA driver shows no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES",
            ),
            Err(CUresult::CUDA_ERROR_STUB_LIBRARY) => unavailable(
                "libcuda is the toolkit's stub, not a driver; take its stubs folder off \
                 LD_LIBRARY_PATH",
            ),
            Err(result) => unavailable(format!(
                "the NVIDIA driver does not start: {}; check that nvidia-smi works, and reboot if \
                 the driver was just updated",
                explain(result)
            )),
        }
    }

    /// The GPU that `cuda:N` names.
    pub fn gpu(&self, ordinal: usize) -> Result<&Gpu, DeviceError> {
        self.gpus.get(ordinal).ok_or_else(|| {
            let all: Vec<_> = self.gpus.iter().map(Gpu::name).collect();
            let all = all.join(", ");
            DeviceError::Unavailable(format!("there is no cuda:{ordinal}; choose among {all}"))
        })
    }
}

impl Gpu {
    fn describe(ordinal: i32, driver: Version) -> Result<Self, DriverError> {
        let raw = device::get(ordinal)?;
        // SAFETY: the driver has just given this device.
        let ask = |attribute| unsafe { device::get_attribute(raw, attribute) }.map(|n| n as usize);
        let major = ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let domain = ask(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?;
        let bus = ask(Attribute::CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?;
        let slot = ask(Attribute::CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?;
        let hex = String::from_iter(device::get_uuid(raw)?.bytes.map(|byte| format!("{byte:02x}")));
        Ok(Self {
            uuid: format!(
                "GPU-{}",
                [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &hex[part]).join("-")
            ),
            pci_address: format!("{domain:04x}:{bus:02x}:{slot:02x}.0"),
            ordinal: ordinal as usize,
            model: device::get_name(raw)?,
            capability: (10 * major + minor) as u32,
            multiprocessors: ask(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            // SAFETY: as above.
            memory: unsafe { device::total_mem(raw) }? as u64,
            driver,
            l2_bytes: ask(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
            shared_bytes: ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            raw,
        })
    }

    /// As `--device` names it.
    pub fn name(&self) -> String {
        format!("cuda:{}", self.ordinal)
    }

    /// Checks that the kernels can run on it.
    pub fn check(&self) -> Result<(), DeviceError> {
        if self.capability < OLDEST_CAPABILITY {
            return unavailable(format!(
                "{self} is too old; use a GPU from Ampere on (sm_80: A100, A10, RTX 30 series)"
            ));
        }
        if self.shared_bytes < MAX_SHARED_BYTES {
            let has = self.shared_bytes;
            let needed = MAX_SHARED_BYTES;
            return unavailable(format!(
                "{self} gives a block {has} bytes of shared memory, and {needed} are needed; use \
                 another GPU"
            ));
        }
        Ok(())
    }

    /// Whether a kernel can start before the one before it has ended. Graphs can say so since CUDA 12.3.
    pub(super) fn has_dependent_launch(&self) -> bool {
        self.capability >= HOPPER && self.driver >= Version(12, 3)
    }

    /// Free bytes, after what this process's own context takes.
    pub fn free_memory(&self) -> Result<u64, DeviceError> {
        self.context()?.free_memory()
    }

    pub(super) fn context(&self) -> Result<Arc<Context>, DeviceError> {
        Context::retain(self.raw, self.name())
    }
}

impl std::fmt::Display for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { model, capability, memory, .. } = self;
        write!(f, "{} ({model}, sm_{capability}, {})", self.name(), ByteSize(*memory))
    }
}
