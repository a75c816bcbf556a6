//! From `--device` to open devices, with the reason for a choice that `auto` made.

use std::cmp::Reverse;
use std::path::PathBuf;

use anyhow::{anyhow, bail, ensure};
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_kernels::cuda::{Compiler, Cuda, Driver, Gpu};
use tandem_kernels::{Device, DeviceError, side_by_side};

use crate::flags::{DeviceArg, Hardware};

/// Devices of one kind, so that they all give the same tokens.
pub enum Devices {
    /// The host.
    Cpu(Cpu),
    /// GPUs of one architecture.
    Gpus(Vec<Cuda>),
}

/// There are not enough GPUs of one architecture for a node's ranks.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct TooFewGpus {
    cause: String,
    /// The most that are alike.
    pub alike: usize,
}

/// Opens at most `most` devices. For `auto` it also says which it chose and why.
pub fn open(args: &Hardware, most: usize) -> anyhow::Result<(Devices, Option<String>)> {
    open_groups(args, most, 1)
}

/// As [`open`], for at most `most` groups of `width` GPUs each.
pub fn open_groups(
    args: &Hardware,
    most: usize,
    width: usize,
) -> anyhow::Result<(Devices, Option<String>)> {
    match args.device[..] {
        [DeviceArg::Auto] => choose(args, most, width).map(|(devices, why)| (devices, Some(why))),
        [DeviceArg::Cpu] => Ok((Devices::Cpu(cpu(args)?), None)),
        _ => Ok((Devices::Gpus(named_gpus(args, most, width)?), None)),
    }
}

/// How many of the GPUs have this one's architecture.
fn count_alike(gpus: &[&Gpu], like: &Gpu) -> usize {
    gpus.iter().filter(|gpu| gpu.capability == like.capability).count()
}

fn too_few(cause: String, gpus: &[&Gpu]) -> anyhow::Error {
    let alike = gpus.iter().map(|gpu| count_alike(gpus, gpu)).fold(0, usize::max);
    TooFewGpus { cause, alike }.into()
}

/// Opens the CPU with the threads and the instruction set of the flags.
pub fn cpu(args: &Hardware) -> Result<Cpu, DeviceError> {
    Cpu::new(args.threads(), args.cpu_isa.unwrap_or_else(Isa::best))
}

/// Finds NVRTC and the kernel cache.
pub fn compiler(args: &Hardware, driver: &Driver) -> Result<Compiler, DeviceError> {
    let set = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let caches = set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache")));
    let cache = args.kernel_cache.clone().or_else(|| Some(caches?.join("tandem/kernels")));
    Compiler::find(driver.version, cache.as_deref())
}

fn named_gpus(args: &Hardware, most: usize, width: usize) -> anyhow::Result<Vec<Cuda>> {
    let mut ordinals = Vec::new();
    for device in &args.device {
        let ordinal = match *device {
            DeviceArg::Cuda(ordinal) => ordinal,
            DeviceArg::FirstGpus => 0,
            DeviceArg::Auto | DeviceArg::Cpu => bail!(
                "--device lists auto or cpu beside another; a list takes GPUs only, as cuda:0,cuda:1"
            ),
        };
        ensure!(!ordinals.contains(&ordinal), "--device lists cuda:{ordinal} twice; list it once");
        ordinals.push(ordinal);
    }
    ensure!(
        ordinals.len() <= most.saturating_mul(width),
        "--device lists {} GPUs where {} can be used; list fewer, raise --tensor-parallel, or run \
         `tandem up` with more --prefill and --decode nodes",
        ordinals.len(),
        most * width
    );
    let or_cpu = |error: DeviceError| anyhow!("{error}, or else use --device cpu");
    let driver = Driver::start().map_err(or_cpu)?;
    if args.device == [DeviceArg::FirstGpus] {
        ordinals = (0..width.min(driver.gpus.len())).collect();
    }
    let gpus = ordinals.into_iter().map(|n| driver.gpu(n)).collect::<Result<Vec<_>, _>>()?;
    gpus.iter().try_for_each(|gpu| gpu.check()).map_err(or_cpu)?;
    if let Some(other) = gpus.iter().find(|gpu| gpu.capability != gpus[0].capability) {
        let cause = format!(
            "{} and {other} would give different tokens; list GPUs of one architecture",
            gpus[0]
        );
        return Err(too_few(cause, &gpus));
    }
    if !gpus.len().is_multiple_of(width) {
        let count = gpus.len();
        let cause = format!(
            "--tensor-parallel {width} needs GPUs in groups of {width}, and --device gives {count}"
        );
        return Err(too_few(cause, &gpus));
    }
    Ok(open_gpus(&gpus, &compiler(args, &driver).map_err(or_cpu)?)?)
}

/// The usable GPU with the most free memory, then others of its architecture, or else the CPU.
fn choose(args: &Hardware, most: usize, width: usize) -> anyhow::Result<(Devices, String)> {
    let (compiler, usable) = match usable_gpus(args) {
        Ok(found) => found,
        Err(cause) => {
            let cpu = cpu(args)?;
            let cause = match Driver::is_installed() {
                true => cause.to_string(),
                false => "there is no NVIDIA driver".into(),
            };
            let why = format!("--device auto chose {}, since {cause}", cpu.describe());
            return Ok((Devices::Cpu(cpu), why));
        }
    };
    let all = Vec::from_iter(usable.iter().map(|(gpu, _)| gpu));
    let Some((first, most_free)) = usable.iter().find(|(gpu, _)| count_alike(&all, gpu) >= width)
    else {
        let names = Vec::from_iter(all.iter().map(|gpu| gpu.to_string())).join(", ");
        let cause = format!(
            "--tensor-parallel {width} needs {width} GPUs of one architecture, and there are only {names}"
        );
        return Err(too_few(cause, &all));
    };
    let alike = Vec::from_iter(usable.iter().filter(|(gpu, _)| gpu.capability == first.capability));
    // One that another job has mostly taken would only fail the start.
    let roomy = alike.iter().filter(|(_, free)| *free >= most_free / 2).count();
    let groups = (roomy / width).clamp(1, most);
    let chosen = Vec::from_iter(alike.iter().take(groups * width).map(|(gpu, _)| gpu));
    let reason = match (usable.len(), chosen.len()) {
        (1, _) => "the only usable GPU".into(),
        (all, taken) if all == taken => "all the usable GPUs".into(),
        (all, 1) => format!("which has the most free memory of {all} usable GPUs"),
        (all, _) => format!("which are alike and have the most free memory of {all} usable GPUs"),
    };
    let names = Vec::from_iter(chosen.iter().map(|gpu| gpu.to_string())).join(", ");
    let why = format!("--device auto chose {names}, {reason}");
    Ok((Devices::Gpus(open_gpus(&chosen, &compiler)?), why))
}

/// Each with its free memory, the most first. If there is none, the error is the first GPU's.
pub fn usable_gpus(args: &Hardware) -> Result<(Compiler, Vec<(Gpu, u64)>), DeviceError> {
    let driver = Driver::start()?;
    let mut checks: Vec<_> = driver.gpus.iter().map(Gpu::check).collect();
    if checks.iter().all(Result::is_err) {
        checks.swap_remove(0)?;
    }
    let compiler = compiler(args, &driver)?;
    let mut tried = side_by_side(&driver.gpus, |gpu| {
        gpu.check().and_then(|()| compiler.check(gpu))?;
        Ok::<_, DeviceError>((gpu.clone(), gpu.free_memory()?))
    });
    if tried.iter().all(Result::is_err) {
        tried.swap_remove(0)?;
    }
    let skip = |error: &DeviceError| tracing::warn!("--device auto passes over a GPU: {error}");
    let mut usable = Vec::from_iter(tried.into_iter().filter_map(|gpu| gpu.inspect_err(skip).ok()));
    // In whole GiB, so that idle GPUs keep their order.
    usable.sort_by_key(|(gpu, free)| (Reverse(free.div_ceil(1 << 30)), gpu.ordinal));
    Ok((compiler, usable))
}

/// Opens GPUs, and lets each copy KV from the others.
fn open_gpus(gpus: &[&Gpu], compiler: &Compiler) -> Result<Vec<Cuda>, DeviceError> {
    let open = gpus.iter().map(|gpu| Cuda::open(gpu, compiler));
    let backends = open.collect::<Result<Vec<_>, _>>()?;
    for (to, from) in backends.iter().flat_map(|to| backends.iter().map(move |from| (to, from))) {
        match to.link(from) {
            Err(DeviceError::Unavailable(cause)) => {
                tracing::warn!("{cause}; their KV goes through the host instead");
            }
            other => other?,
        }
    }
    Ok(backends)
}
