//! The processor, the GPUs, the driver and the libraries.

use bytesize::ByteSize;
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};
use tandem_kernels::ARITHMETIC_VERSION;
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_kernels::cuda::probe::cublaslt_version;
use tandem_kernels::cuda::{Compiler, Driver};
use tandem_launch::flags::{DeviceArg, Hardware};
use tandem_launch::{claim, devices};

use crate::section::Section;

/// Each has its label.
pub type Facts = Vec<(&'static str, String)>;

pub fn host() -> Facts {
    let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let system = System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::everything()));
    let os = System::long_os_version().unwrap_or("unknown".into());
    let kernel = System::kernel_long_version();
    let brand = system.cpus().first().map_or("unknown", |cpu| cpu.brand().trim());
    let sets: Vec<_> = Isa::available().iter().map(Isa::to_string).collect();
    let [free, total] = [claim::host_memory(), system.total_memory()].map(ByteSize);
    vec![
        ("system", format!("{os}, {kernel}, {}", std::env::consts::ARCH)),
        ("CPU", format!("{brand}, {} usable threads", Cpu::available_threads())),
        ("instruction sets", sets.join(", ")),
        ("memory", format!("{free} available of {total}")),
        ("arithmetic version", ARITHMETIC_VERSION.to_string()),
    ]
}

pub fn driver(driver: &Driver) -> Facts {
    let release = std::fs::read_to_string("/sys/module/nvidia/version");
    let release = release.map(|text| format!("{}, ", text.trim())).unwrap_or_default();
    let gpus =
        driver.gpus.iter().map(|gpu| format!("{gpu}, {} multiprocessors", gpu.multiprocessors));
    vec![
        ("NVIDIA driver", format!("{release}for CUDA {}", driver.version)),
        ("GPUs", Vec::from_iter(gpus).join("; ")),
    ]
}

pub fn libraries(compiler: &Compiler) -> Facts {
    let cublaslt = cublaslt_version().map(dotted);
    vec![
        ("NVRTC", compiler.version.to_string()),
        ("cuBLASLt", cublaslt.unwrap_or("not found; only timings use it".into())),
    ]
}

/// A release of cuBLASLt or NCCL as people write it: 22703 is 2.27.3.
pub fn dotted(version: usize) -> String {
    format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100)
}

/// Returns what it takes to open a GPU. Its lack is a problem only if the machine has a driver, or
/// a GPU was asked for.
pub fn cuda(args: &Hardware, section: &mut Section) -> Option<(Driver, Compiler)> {
    let named = args.device.iter().filter_map(|device| match device {
        DeviceArg::Cuda(ordinal) => Some(*ordinal),
        DeviceArg::FirstGpus => Some(0),
        DeviceArg::Auto | DeviceArg::Cpu => None,
    });
    if args.device.iter().all(|device| *device == DeviceArg::Cpu) {
        return None;
    }
    if !Driver::is_installed() && named.clone().count() == 0 {
        section.line("NVIDIA driver", "none");
        return None;
    }
    let driver = Driver::start().map_err(|error| section.problem("NVIDIA driver", error)).ok()?;
    section.lines(self::driver(&driver));
    for error in named.filter_map(|ordinal| driver.gpu(ordinal).err()) {
        section.problem("GPU", error);
    }
    let compiler = devices::compiler(args, &driver);
    let compiler = compiler.map_err(|error| section.problem("NVRTC", error)).ok()?;
    section.lines(libraries(&compiler));
    Some((driver, compiler))
}
