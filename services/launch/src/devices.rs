//! From `--device` to open devices, with the reason for a choice that `auto` made.

use std::cmp::Reverse;
use std::path::PathBuf;

use anyhow::{anyhow, bail, ensure};
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_kernels::cuda::{Compiler, Cuda, Driver, Gpu};
use tandem_kernels::{Device, DeviceError};

use crate::flags::{DeviceArg, Hardware};

/// Devices of one kind, so that they all give the same tokens.
pub enum Devices {
    /// The host.
    Cpu(Cpu),
    /// GPUs of one architecture.
    Gpus(Vec<Cuda>),
}

/// Opens at most `most` devices. For `auto` it also says which it chose and why.
pub fn open(args: &Hardware, most: usize) -> anyhow::Result<(Devices, Option<String>)> {
    match args.device[..] {
        [DeviceArg::Auto] => choose(args, most).map(|(devices, why)| (devices, Some(why))),
        [DeviceArg::Cpu] => Ok((Devices::Cpu(cpu(args)?), None)),
        _ => Ok((Devices::Gpus(named_gpus(args, most)?), None)),
    }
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

fn named_gpus(args: &Hardware, most: usize) -> anyhow::Result<Vec<Cuda>> {
    let mut ordinals = Vec::new();
    for device in &args.device {
        let DeviceArg::Cuda(ordinal) = *device else {
            bail!(
                "--device lists auto or cpu beside another; a list takes GPUs only, as cuda:0,cuda:1"
            );
        };
        ensure!(!ordinals.contains(&ordinal), "--device lists cuda:{ordinal} twice; list it once");
        ordinals.push(ordinal);
    }
    ensure!(
        ordinals.len() <= most,
        "--device lists {} GPUs where {most} can be used; list fewer, or run `tandem up` with more \
         --prefill and --decode nodes",
        ordinals.len()
    );
    let or_cpu = |error: DeviceError| anyhow!("{error}, or else use --device cpu");
    let driver = Driver::start().map_err(or_cpu)?;
    let gpus = ordinals.into_iter().map(|n| driver.gpu(n)).collect::<Result<Vec<_>, _>>()?;
    gpus.iter().try_for_each(|gpu| gpu.check()).map_err(or_cpu)?;
    if let Some(other) = gpus.iter().find(|gpu| gpu.capability != gpus[0].capability) {
        bail!("{} and {other} would give different tokens; list GPUs of one architecture", gpus[0]);
    }
    Ok(open_gpus(&gpus, &compiler(args, &driver).map_err(or_cpu)?)?)
}

/// The usable GPU with the most free memory, then others of its architecture, or else the CPU.
fn choose(args: &Hardware, most: usize) -> anyhow::Result<(Devices, String)> {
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
    let all = usable.iter().map(|(gpu, _)| gpu);
    let alike = all.filter(|gpu| gpu.capability == usable[0].0.capability);
    // One that another job has mostly taken would only fail the start.
    let is_roomy = |gpu: &&Gpu| {
        usable.iter().any(|(other, free)| other.ordinal == gpu.ordinal && *free >= usable[0].1 / 2)
    };
    let chosen: Vec<_> = alike.filter(is_roomy).take(most).collect();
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

/// Does a job for each item, each on a thread of its own.
pub fn side_by_side<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    job: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| job(item))).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}
