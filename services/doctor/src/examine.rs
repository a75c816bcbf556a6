//! `doctor`: what the machine has, whether each device computes rightly, and how fast.
//!
//! The report is plain text with no host name or path, so that it can be pasted as it is.

use std::io::Write;
use std::time::Instant;

use anyhow::bail;
use tandem_kernels::cuda::{Cuda, Driver};
use tandem_kernels::{Device, KvDtype, conformance, side_by_side};
use tandem_launch::claim::available;
use tandem_launch::devices;
use tandem_launch::flags::DeviceArg;
use tandem_node::Available;

use crate::baseline::Baseline;
use crate::correctness::{WINDOWED, conforms, invariance_check};
use crate::section::Section;
use crate::subject::{ModelShape, Precision};
use crate::timings::Timings;
use crate::{Doctor, link, machine, model, profile, transports};

/// Runs `tandem doctor`.
pub async fn run(args: Doctor) -> anyhow::Result<()> {
    if args.link_listen.is_some() || args.link_to.is_some() {
        return link::run(&args).await;
    }
    if let Some(path) = &args.profile {
        return profile::run(&args, path).await;
    }
    if let Some(name) = &args.model {
        return model::run(name).await;
    }
    let start = Instant::now();
    match tokio::task::block_in_place(|| examine_all(&args))? {
        0 => Ok(writeln!(std::io::stdout(), "\nAll checks passed in {:.0?}.", start.elapsed())?),
        1 => bail!("a check failed; see FAILED above"),
        problems => bail!("{problems} checks failed; see FAILED above"),
    }
}

/// Returns the number of problems.
fn examine_all(args: &Doctor) -> anyhow::Result<usize> {
    let named = &args.hardware.device;
    let is_first_gpu =
        |device| device == DeviceArg::Cuda(0) && named.contains(&DeviceArg::FirstGpus);
    let is_wanted = |device| {
        named.contains(&DeviceArg::Auto) || named.contains(&device) || is_first_gpu(device)
    };
    writeln!(std::io::stdout(), "tandem {} doctor", env!("CARGO_PKG_VERSION"))?;
    let mut section = Section::start("Machine", "");
    section.lines(machine::host());
    let cuda = machine::cuda(&args.hardware, &mut section);
    let mut problems = section.finish()?;

    if is_wanted(DeviceArg::Cpu) {
        let cpu = devices::cpu(&args.hardware)?;
        let mut section = Section::start(cpu.describe(), "");
        examine(&cpu, args.quick, &mut section);
        problems += section.finish()?;
    }
    let Some((Driver { gpus, .. }, compiler)) = cuda else {
        return Ok(problems + transports::check(args, &[])?);
    };
    let gpus: Vec<_> = gpus.iter().filter(|gpu| is_wanted(DeviceArg::Cuda(gpu.ordinal))).collect();
    let sections = gpus.iter().map(|gpu| {
        let prefix = if gpus.len() > 1 { format!("{}  ", gpu.name()) } else { String::new() };
        (gpu, Section::start(gpu, &prefix))
    });
    let runtime = tokio::runtime::Handle::current();
    // Side by side, so that eight take no longer than one.
    let examined = side_by_side(Vec::from_iter(sections), |(gpu, mut section)| {
        let _entered = runtime.enter();
        let cuda = Cuda::open(gpu, &compiler).map_err(|error| section.problem("open", error)).ok();
        cuda.iter().for_each(|cuda| examine(cuda, args.quick, &mut section));
        (section, cuda)
    });
    let mut open = Vec::new();
    for (section, cuda) in examined {
        problems += section.finish()?;
        open.extend(cuda);
    }
    Ok(problems + transports::check(args, &open)?)
}

/// Runs every check, whatever the others found, for as long as the device works.
fn examine<B: Baseline>(backend: &B, is_quick: bool, section: &mut Section) {
    let is_gpu = backend.device_time().is_some();
    let free = available(std::slice::from_ref(backend))
        .map(|(Available::Host(free) | Available::Device(free))| free);
    let has_room = free.is_ok_and(|free| free >= ModelShape::LARGE_BYTES);
    let subject = match (is_quick || !has_room, is_gpu) {
        (true, _) => ModelShape::toy(),
        (false, true) => ModelShape::llama_8b(),
        (false, false) => ModelShape::llama_8b_on_cpu(),
    };
    let works = || backend.wait(0).is_ok();
    let each = |checks: Vec<_>| {
        checks.into_iter().take_while(|_| works()).map(|check| conforms(backend, check))
    };

    let timings = Timings::new(backend, subject);
    let subject = &timings.subject;
    let precisions: &[_] = match is_quick {
        true => &[Precision::Bf16],
        false => &[Precision::Bf16, Precision::Int8, Precision::Int4],
    };
    // First, so that this process launches no variant that faults or hangs at these shapes.
    if is_gpu {
        timings.tune(subject.attention_shapes(), KvDtype::Int8);
        section.check(timings.variants(precisions));
    }

    let mut suite = conformance::checks();
    if !is_quick {
        suite.extend(conformance::quantized_checks(B::ROTATES));
    }
    section.check_all("conformance", each(suite));
    if works() {
        section.check(invariance_check(backend, WINDOWED, None, KvDtype::Bf16));
    }
    // A CPU's kernels do not vary with the shape, and take long over these.
    if is_gpu {
        let checks =
            conformance::shape_checks(&subject.shapes::<B>(Precision::Bf16), KvDtype::Bf16);
        let checks = [checks, subject.latent_checks(KvDtype::Bf16)].concat();
        section.check_all(&format!("shapes of {}", subject.name), each(checks));
        section
            .check_all(&format!("heads of {}", subject.hybrid.name), each(subject.hybrid.checks()));
    }

    if !is_quick && !has_room {
        section.line("note", "less than 5 GiB is free, so a toy model is timed");
    }
    let mut checks = timings.bf16_steps();
    checks.extend(timings.bf16_kernels());
    checks.extend(precisions[1..].iter().flat_map(|precision| timings.quantized(*precision)));
    checks.extend(timings.experts(&[Precision::Bf16]));
    checks.push(timings.delta_rule());
    checks.into_iter().take_while(|_| works()).for_each(|check| section.check(check));
    if !works() {
        section.line("note", "this process has lost the GPU; the GPU kit goes on in a new one");
    }
}
