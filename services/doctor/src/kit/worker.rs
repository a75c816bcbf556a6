//! The process that opens the GPU and runs a stage's checks.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, ensure};
use rustix::process::{Signal, getpid, kill_process, kill_process_group};
use tandem_kernels::LaunchLog;
use tandem_kernels::conformance::Failure;
use tandem_kernels::cuda::Cuda;
use tandem_launch::devices::{self, Devices};

use super::protocol::{Event, Job, Task};
use super::stage::Stage;
use super::summary::{CheckResult, Status, WrongValue};
use super::{machine, stages};
use crate::baseline::Baseline;
use crate::check::{Check, Skipped};
use crate::timings::Timings;

/// The socket to the runner.
struct Events(File);

impl Events {
    fn open() -> std::io::Result<Self> {
        let socket = File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        let mut watched = socket.try_clone()?;
        // The runner never writes, so this returns when it has gone. No hung kernel or server may
        // outlive it, however it ended.
        std::thread::spawn(move || {
            let _ = watched.read(&mut [0]);
            kill_process_group(getpid(), Signal::KILL)
        });
        Ok(Self(socket))
    }

    fn send(&self, event: &Event) {
        let line = serde_json::to_string(event).expect("an event is plain data") + "\n";
        // This fails only if the runner has gone, which ends the process.
        let _ = (&self.0).write_all(line.as_bytes());
    }
}

pub fn run(job: &Job) -> anyhow::Result<ExitCode> {
    let is_workload = matches!(job.task, Task::SanitizerWorkload | Task::ProfilerWorkload { .. });
    let events = (!is_workload).then(Events::open).transpose()?;
    if is_workload {
        // The tool that started it may have given it a process group that the runner does not kill.
        let limit = job.check_limit;
        std::thread::spawn(move || {
            std::thread::sleep(limit);
            kill_process(getpid(), Signal::KILL)
        });
    }
    let outcome = match (&job.task, &events) {
        (Task::Survey, Some(events)) => machine::survey(job).map(|event| events.send(&event)),
        _ => devices::open(&job.hardware(), 1).and_then(|(devices, _)| match devices {
            Devices::Cpu(cpu) => run_on(&cpu, None, job, events.as_ref()),
            Devices::Gpus(gpus) => run_on(&gpus[0], Some(&gpus[0]), job, events.as_ref()),
        }),
    };
    if let (Err(error), Some(events)) = (&outcome, events) {
        events.send(&Event::Unable(format!("{error:#}")));
    }
    outcome.map(|()| ExitCode::SUCCESS)
}

/// `gpu` is the same device as `backend`, unless that is the CPU.
fn run_on<B: Baseline>(
    backend: &B,
    gpu: Option<&Cuda>,
    job: &Job,
    events: Option<&Events>,
) -> anyhow::Result<()> {
    let mut timings = Timings::new(backend, stages::subject(job));
    let (stage, first_check, only) = match &job.task {
        Task::Stage { stage, first_check, only } => (*stage, *first_check, only.as_deref()),
        Task::SanitizerWorkload => return stages::sanitizer::workload(backend, gpu, job),
        Task::ProfilerWorkload { check, figure } => {
            timings.only_figure = Some(figure.clone());
            let mut checks = stages::timings::checks(&timings, job).into_iter();
            let check = checks.find(|own| own.name == *check).context("there is no such check")?;
            return (check.run)(&mut |figure| println!("{} {figure}", figure.name)).map(drop);
        }
        Task::Survey => unreachable!("a survey opens no device"),
    };
    let events = events.expect("a stage has a runner");
    let mut checks = match stage {
        Stage::Kernels => stages::kernels::checks(backend, gpu, job, only.is_some()),
        Stage::Serving => stages::serving::checks(job),
        Stage::Nccl => stages::nccl::checks(job),
        Stage::Timings => stages::timings::checks(&timings, job),
        Stage::Sanitizer => stages::sanitizer::checks(job),
        Stage::TensorCores => stages::tensor_cores::checks(gpu, job),
    };
    if let Some(only) = only {
        checks.retain(|check| check.name == only);
        ensure!(
            !checks.is_empty(),
            "it has no check {only:?}; give --check a name from summary.json"
        );
    }
    events.send(&Event::Planned(checks.iter().map(|check| check.name.clone()).collect()));
    for (index, check) in checks.into_iter().enumerate().skip(first_check) {
        println!("\n== {stage}: {}", check.name);
        let repeatable = gpu.filter(|_| stage == Stage::Kernels);
        let repeat = repeatable.map(|gpu| stages::kernels::repeat_command(gpu.gpu(), &check.name));
        events.send(&Event::Started { index, is_brief: check.is_brief, repeat });
        events.send(&Event::Finished(Box::new(run_check(backend, check, events))));
        // A fault lasts for the rest of the process, so the runner starts another.
        if backend.wait(0).is_err() {
            break;
        }
    }
    Ok(())
}

fn run_check<B: Baseline>(backend: &B, check: Check<'_>, events: &Events) -> CheckResult {
    let start = Instant::now();
    let mut launches = LaunchLog::start(backend);
    let outcome = (check.run)(&mut |figure| {
        figure.lines().iter().for_each(|(label, text)| println!("{label:<44} {text}"));
        events.send(&Event::Figure(serde_json::json!(figure)));
    });
    // A fault may show only now.
    let outcome = outcome.and_then(|found| Ok(backend.wait(0).map(|()| found)?));
    let mismatch = match outcome.as_ref().err().and_then(anyhow::Error::downcast_ref) {
        Some(Failure::Mismatch { check, mismatch }) => Some(WrongValue::new(check, mismatch)),
        _ => None,
    };
    let (status, message) = match outcome {
        Ok(found) => (Status::Passed, found),
        Err(why) if why.is::<Skipped>() => (Status::Skipped, why.to_string()),
        Err(error) => (Status::Failed, format!("{error:#}")),
    };
    println!("{status}: {message}");
    CheckResult {
        name: check.name,
        status,
        seconds: start.elapsed().as_secs_f64(),
        message,
        mismatch,
        kernels: launches.take(backend),
        ..CheckResult::default()
    }
}
