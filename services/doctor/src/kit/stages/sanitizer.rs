//! NVIDIA's tools on the kernels: compute-sanitizer's memory and race checks, and ncu.

use std::collections::HashSet;
use std::process::{Command, ExitStatus};
use std::time::Instant;

use anyhow::{bail, ensure};
use serde::Deserialize;
use tandem_kernels::conformance;
use tandem_kernels::cuda::Cuda;

use super::load_all_kernels;
use crate::baseline::Baseline;
use crate::check::{Check, Skipped};
use crate::kit::folder::NCU_REPORT;
use crate::kit::process::{Process, last_lines};
use crate::kit::protocol::{Job, Task};
use crate::kit::stage::Stage;
use crate::kit::summary::CheckResult;

const PROFILED_KERNELS: usize = 3;
/// Starts the line with which the workload says that it has left some checks out.
const OUT_OF_TIME: &str = "there was time for ";

pub fn checks(job: &Job) -> Vec<Check<'_>> {
    vec![
        // The padding shows an access that would land in the next allocation.
        Check::new("compute-sanitizer memcheck", |_| {
            sanitize(job, &["--tool", "memcheck", "--padding", "256"])
        }),
        Check::new("ncu on the three slowest kernels", |_| profile(job)),
        // Last, since it is by far the slowest.
        Check::new("compute-sanitizer racecheck", |_| sanitize(job, &["--tool", "racecheck"])),
    ]
}

/// The conformance checks, each after a line with its name, so that the log shows which one a finding
/// belongs to. It stops before the runner would kill it, so that a slow tool still gives its verdict.
pub fn workload<B: Baseline>(backend: &B, gpu: Option<&Cuda>, job: &Job) -> anyhow::Result<()> {
    let start = Instant::now();
    let mut checks = [conformance::checks(), conformance::quantized_checks(B::ROTATES)].concat();
    checks.retain(|check| !check.is_row_sweep());
    if job.rehearsal.is_some() {
        checks.truncate(3);
    } else if let Some(gpu) = gpu {
        load_all_kernels(gpu)?;
    }
    for (done, check) in checks.iter().enumerate() {
        if start.elapsed() > job.check_limit * 3 / 4 {
            println!("{OUT_OF_TIME}{done} of {} checks", checks.len());
            break;
        }
        println!("{check}");
        match check.run(backend, B::TOLERANCE) {
            // The first stage reports it, and the tool may yet show its cause.
            Err(wrong @ conformance::Failure::Mismatch { .. }) => println!("{wrong}"),
            other => other?,
        }
    }
    Ok(())
}

/// Runs a workload under one of NVIDIA's tools. A rehearsal runs it bare, and is then [`Skipped`].
fn run_under(
    tool: &str,
    flags: &[&str],
    job: &Job,
    task: Task,
) -> anyhow::Result<(ExitStatus, String)> {
    let workload = job.command(task)?;
    if job.rehearsal.is_some() {
        Process::tandem("the workload", workload)?.finish()?;
        bail!(Skipped(format!("{tool} needs a real GPU; its workload ran without it")));
    }
    let mut command = Command::new(tool);
    command.args(flags).arg(workload.get_program()).args(workload.get_args());
    let mut process = Process::start(tool, command, "install the CUDA toolkit, or put it on PATH")?;
    Ok((process.wait()?, process.lines.join("\n")))
}

fn sanitize(job: &Job, flags: &[&str]) -> anyhow::Result<String> {
    let flags = [flags, &["--error-exitcode", "9", "--print-limit", "20"]].concat();
    let (status, output) = run_under("compute-sanitizer", &flags, job, Task::SanitizerWorkload)?;
    judge_sanitizer(status.success(), &output)
}

fn judge_sanitizer(has_succeeded: bool, output: &str) -> anyhow::Result<String> {
    let findings =
        || output.lines().filter_map(|line| line.strip_prefix("========= ")).map(str::trim);
    if let Some(line) = findings().find(|line| line.contains("Device not supported")) {
        bail!(Skipped(format!("compute-sanitizer says: {line}")));
    }
    let summary = findings().find(|line| line.contains(" SUMMARY: "));
    match summary.filter(|summary| summary.contains(" SUMMARY: 0 ")) {
        Some(clean) if has_succeeded => {
            match output.lines().find(|line| line.starts_with(OUT_OF_TIME)) {
                Some(cut) => bail!(Skipped(format!("{clean}, but {cut}; raise --time-limit"))),
                None => Ok(clean.into()),
            }
        }
        None if summary.is_some() => {
            let first = findings().filter(|line| *line != "COMPUTE-SANITIZER").take(4);
            bail!(
                "{}; the first: {}",
                summary.unwrap_or_default(),
                Vec::from_iter(first).join(" | ")
            )
        }
        _ => bail!("the workload failed: {}", last_lines(output)),
    }
}

/// A figure of the timings stage that names its kernels.
#[derive(Deserialize)]
struct TimedKernels {
    #[serde(skip)]
    check: String,
    name: String,
    value: f64,
    kernels: Vec<String>,
}

/// The longest launches, one for each kernel's source, which has variants for tiles and formats.
fn slowest(checks: &[CheckResult]) -> Vec<TimedKernels> {
    let mut all = Vec::new();
    for check in checks {
        let timed =
            check.figures.iter().filter_map(|figure| TimedKernels::deserialize(figure).ok());
        all.extend(timed.map(|timed| TimedKernels { check: check.name.clone(), ..timed }));
    }
    all.sort_by(|a, b| b.value.total_cmp(&a.value));
    let source =
        |kernel: &String| kernel.split(|c: char| c.is_ascii_digit()).next().map(String::from);
    let mut sources = HashSet::new();
    all.retain(|timed| sources.insert(Vec::from_iter(timed.kernels.iter().map(source))));
    all.truncate(PROFILED_KERNELS);
    all
}

fn profile(job: &Job) -> anyhow::Result<String> {
    let folder = job.folder();
    let chosen = slowest(&folder.read_summary()?.stage(Stage::Timings).checks);
    let lacking =
        "no kernel has been timed; run the timings stage on a GPU first, with the same --out";
    ensure!(!chosen.is_empty(), Skipped(lacking.into()));
    let mut report = String::new();
    for TimedKernels { check, name, value, kernels } in &chosen {
        let pattern = format!("regex:^({})$", kernels.join("|"));
        let count = kernels.len().to_string();
        // The clocks stay as the machine's owner has set them.
        let flags = [
            // The process that tunes would otherwise be profiled first.
            "--target-processes",
            "application-only",
            "--set",
            "full",
            "--clock-control",
            "none",
            "--kernel-name",
            &pattern,
            "--launch-count",
            &count,
        ];
        let task = Task::ProfilerWorkload { check: check.clone(), figure: name.clone() };
        let (status, output) = run_under("ncu", &flags, job, task)?;
        let forbidden = "ncu may not read the GPU's counters; run the kit as root";
        ensure!(!output.contains("ERR_NVGPUCTRPERM"), Skipped(forbidden.into()));
        let unsupported = "ncu cannot start its profiler on this machine";
        ensure!(!output.contains("Failed to initialize the profiler"), Skipped(unsupported.into()));
        ensure!(
            status.success() && output.contains("Duration"),
            "ncu profiled nothing: {}",
            last_lines(&output)
        );
        report += &format!("==== {name}: {value:.1} us\n{output}\n\n");
        folder.write_text(NCU_REPORT, &report)?;
    }
    let names = Vec::from_iter(chosen.iter().map(|timed| timed.name.as_str()));
    Ok(format!("{NCU_REPORT} has {}", names.join("; ")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_sanitizer_passes_only_with_a_clean_summary_and_a_workload_that_succeeded() {
        let judge = |has_succeeded, lines: &[&str]| {
            let lines = ["COMPUTE-SANITIZER"].iter().chain(lines);
            judge_sanitizer(
                has_succeeded,
                &String::from_iter(lines.map(|line| format!("========= {line}\n"))),
            )
        };
        let no_race = "RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)";
        assert_eq!(judge(true, &[no_race]).unwrap(), no_race);
        assert!(
            judge(true, &["RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"]).is_err()
        );
        assert!(judge(false, &["ERROR SUMMARY: 0 errors"]).is_err());
        assert!(judge(true, &[]).is_err());
        let cut = format!("{OUT_OF_TIME}3 of 60 checks\n========= {no_race}");
        assert!(judge_sanitizer(true, &cut).unwrap_err().is::<Skipped>());
        let found = [
            "Invalid __global__ read of size 4 bytes",
            "    at tandem_norm+0x70",
            "ERROR SUMMARY: 10 errors",
        ];
        let error = judge(false, &found).unwrap_err().to_string();
        assert!(
            error.starts_with("ERROR SUMMARY: 10 errors") && error.contains("tandem_norm"),
            "{error}"
        );
        assert!(judge(false, &["Error: Device not supported."]).unwrap_err().is::<Skipped>());
    }

    #[test]
    fn the_slowest_kernels_come_from_three_different_sources() {
        let figure =
            |name, value, kernel| json!({"name": name, "value": value, "kernels": [kernel]});
        let figures = vec![
            json!({"name": "a whole step", "value": 9000.0}),
            figure("norm", 2.0, "tandem_norm"),
            figure("int8", 800.0, "tandem_gemm_mma_32x8_k4_u8"),
            figure("int4", 900.0, "tandem_gemm_mma_32x8_k4_u4"),
            figure("bf16", 300.0, "tandem_gemm_tiled_128x128_bf16"),
            figure("sampling", 400.0, "tandem_sample"),
        ];
        let chosen = slowest(&[CheckResult { figures, ..CheckResult::default() }]);
        assert!(chosen.iter().map(|timed| &timed.name).eq(["int4", "sampling", "bf16"]));
    }
}
