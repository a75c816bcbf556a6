//! The processor, the GPUs, the driver and the libraries.

use bytesize::ByteSize;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};
use tandem_kernels::ARITHMETIC_VERSION;
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_kernels::cuda::probe::cublaslt_version;
use tandem_kernels::cuda::{Compiler, Driver};

use super::Section;
use crate::args::{Device, Hardware};
use crate::{claim, devices};

pub fn host(section: &mut Section) {
    let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::everything()));
    let (os, kernel) = (System::long_os_version(), System::kernel_long_version());
    let arch = std::env::consts::ARCH;
    section.line("system", format!("{}, {kernel}, {arch}", os.as_deref().unwrap_or("unknown")));
    let brand = system.cpus().first().map_or("unknown", |cpu| cpu.brand().trim());
    section.line("CPU", format!("{brand}, {} usable threads", Cpu::available_threads()));
    let sets: Vec<_> = Isa::available().iter().map(Isa::to_string).collect();
    section.line("instruction sets", sets.join(", "));
    let [free, total] = [claim::host_memory(), system.total_memory()].map(ByteSize);
    section.line("memory", format!("{free} available of {total}"));
    section.line("arithmetic version", ARITHMETIC_VERSION);
}

/// Returns what it takes to open a GPU. Its lack is a problem only if the machine has a driver, or
/// a GPU was asked for.
pub fn cuda(args: &Hardware, section: &mut Section) -> Option<(Driver, Compiler)> {
    let named = args.device.iter().filter_map(|device| match device {
        Device::Cuda(ordinal) => Some(*ordinal),
        Device::Auto | Device::Cpu => None,
    });
    if args.device.iter().all(|device| *device == Device::Cpu) {
        return None;
    }
    if !Driver::is_installed() && named.clone().count() == 0 {
        section.line("NVIDIA driver", "none");
        return None;
    }
    let driver = Driver::start().map_err(|error| section.problem("NVIDIA driver", error)).ok()?;
    let release = std::fs::read_to_string("/sys/module/nvidia/version");
    let release = release.map(|text| format!("{}, ", text.trim())).unwrap_or_default();
    section.line("NVIDIA driver", format!("{release}for CUDA {}", driver.version));
    for gpu in &driver.gpus {
        section.line("GPU", format!("{gpu}, {} multiprocessors", gpu.multiprocessors));
    }
    for error in named.filter_map(|ordinal| driver.gpu(ordinal).err()) {
        section.problem("GPU", error);
    }
    let compiler = devices::compiler(args, &driver);
    let compiler = compiler.map_err(|error| section.problem("NVRTC", error)).ok()?;
    section.line("NVRTC", compiler.version);
    let found = cublaslt_version().map(|n| format!("{}.{}.{}", n / 10_000, n / 100 % 100, n % 100));
    section.line("cuBLASLt", found.as_deref().unwrap_or("not found; only this report uses it"));
    Some((driver, compiler))
}
