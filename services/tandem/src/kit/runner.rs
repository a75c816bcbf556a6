//! Runs the stages one after another, and writes the report as they go.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, anyhow, bail, ensure};
use clap::ValueEnum;
use serde_json::{Map, Value};
use tokio::time::Instant;

use super::Kit;
use super::environment::{Environment, LIBRARY_PATH};
use super::folder::{Folder, LOG, SUMMARY};
use super::process::last_lines;
use super::protocol::{Event, Job, Task};
use super::stage::{Limits, SURVEY_LIMIT, Stage};
use super::summary::{CheckResult, Rehearsal, StageResult, Status, Summary};
use super::supervised::{Waited, Worker};
use crate::signals::Signals;

struct Runner {
    job: Job,
    environment: Environment,
    folder: Folder,
    summary: Summary,
    log: String,
}

/// The stages go on if nobody reads the output.
fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

pub async fn run(args: &Kit) -> anyhow::Result<ExitCode> {
    let mut signals = Signals::catch()?;
    signals.take_over();
    let scratch =
        tempfile::Builder::new().prefix("tandem-gpu-kit-").tempdir().map_err(|error| {
            anyhow!(
                "cannot make a temporary folder: {}; set TMPDIR to a writable one",
                error.kind()
            )
        })?;
    tokio::select! {
        code = run_stages(args, scratch.path()) => code,
        _ = signals.next() => bail!("interrupted; {SUMMARY} has the checks that had ended"),
    }
}

async fn run_stages(args: &Kit, scratch: &Path) -> anyhow::Result<ExitCode> {
    let mut stages = BTreeSet::from_iter(args.stage.iter().flat_map(|named| named.0.clone()));
    if stages.is_empty() {
        stages.extend(Stage::value_variants());
    }
    ensure!(
        args.check.is_none() || stages.len() == 1,
        "--check needs one stage; give --stage the one that has it"
    );
    let mut runner = Runner::prepare(args, scratch).await?;
    for stage in &stages {
        *runner.summary.stage(*stage) = StageResult::new(*stage);
    }
    for stage in &stages {
        let given = args.time_limit.iter().rfind(|(named, _)| named == stage);
        let given = given.map(|(_, limit)| Limits { stage: *limit, check: *limit });
        runner.run_stage(*stage, given.unwrap_or(stage.limits(args.rehearse)), &args.check).await?;
    }
    runner.print_conclusion();
    let has_problem = stages.iter().any(|stage| runner.summary.stage(*stage).status.is_problem());
    Ok(if has_problem { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// The machine's facts, and the GPUs to use.
async fn survey(
    job: &Job,
    environment: &Environment,
) -> anyhow::Result<(Map<String, Value>, Vec<usize>)> {
    let mut worker =
        Worker::start(job, Task::Survey, environment, &job.scratch.join("worker.log"))?;
    let waited = worker.next(Instant::now() + SURVEY_LIMIT).await;
    let stopped = worker.stop().await;
    match waited {
        Waited::Event(Event::Surveyed { facts, gpus }) => Ok((facts, gpus)),
        Waited::Event(Event::Unable(why)) => bail!("{why}"),
        Waited::TimedOut => bail!(
            "the NVIDIA driver did not answer in {SURVEY_LIMIT:?}; check that nvidia-smi works"
        ),
        _ => bail!(
            "looking at the GPUs ended with {}: {}; check that nvidia-smi works",
            stopped.status,
            last_lines(&stopped.output)
        ),
    }
}

impl Runner {
    /// Fails with one line if the stages could not run here at all.
    async fn prepare(args: &Kit, scratch: &Path) -> anyhow::Result<Self> {
        let out = std::path::absolute(&args.out).context("--out is empty; give it a folder")?;
        let folder = Folder::new(&out, scratch);
        let earlier = folder.prepare()?;
        let (rehearsal, environment) = if args.rehearse {
            let emulator =
                args.emulator.as_ref().map(|folder| Environment::for_emulator(scratch, folder));
            match emulator.transpose()?.flatten() {
                Some(environment) => (Some(Rehearsal::EmulatedGpu), environment),
                None => (Some(Rehearsal::Cpu), Environment::new(scratch)),
            }
        } else {
            (None, Environment::for_gpu(scratch, &args.python).await?)
        };
        let mut job = Job {
            task: Task::Survey,
            rehearsal,
            gpus: Vec::new(),
            out,
            scratch: scratch.into(),
            python: args.python.clone(),
            user_library_path: std::env::var_os(LIBRARY_PATH),
        };
        let (machine, gpus) = survey(&job, &environment).await?;
        job.gpus = gpus;

        let tandem = env!("CARGO_PKG_VERSION").to_owned();
        let is_alike = |earlier: &Summary| {
            earlier.tandem == tandem
                && earlier.rehearsal == rehearsal
                && earlier.machine.get("GPUs") == machine.get("GPUs")
        };
        ensure!(
            earlier.as_ref().is_none_or(is_alike),
            "{} has the report of another device or release; give --out an empty folder",
            args.out.display()
        );
        say(match rehearsal {
            Some(Rehearsal::EmulatedGpu) => {
                "Rehearsing on the emulated GPU. Its timings mean nothing.".into()
            }
            Some(Rehearsal::Cpu) => {
                "Rehearsing on the CPU, since the emulated GPU or its C++ compiler is missing."
                    .into()
            }
            None => format!("Checking {}.", machine["GPU under test"].as_str().unwrap_or_default()),
        });
        let stages = earlier.map(|earlier| earlier.stages).unwrap_or_default();
        let summary = Summary {
            tandem,
            rehearsal,
            machine,
            problems: Vec::new(),
            could_not_run: Vec::new(),
            stages,
        };
        let log = std::fs::read_to_string(folder.path.join(LOG)).unwrap_or_default();
        Ok(Self { job, environment, folder, summary, log })
    }

    fn save(&mut self) -> anyhow::Result<()> {
        self.summary.refresh();
        self.folder.write_stored(SUMMARY, &self.summary)
    }

    async fn run_stage(
        &mut self,
        stage: Stage,
        limits: Limits,
        only: &Option<String>,
    ) -> anyhow::Result<()> {
        say(format!("\n{stage}, for up to {:?}", limits.stage));
        let start = Instant::now();
        self.summary.stage(stage).status = Status::Running;
        self.save()?;
        let mut first_check = 0;
        loop {
            let task = Task::Stage { stage, first_check, only: only.clone() };
            self.run_worker(stage, task, start + limits.stage, limits).await?;
            let result = self.summary.stage(stage);
            let next = result.checks.iter().position(|check| check.status == Status::NotRun);
            match next.filter(|_| result.error.is_none()) {
                None => break,
                Some(_) if start.elapsed() >= limits.stage => {
                    result.status = Status::TimedOut;
                    result.error = Some(format!("it reached its limit of {:?}", limits.stage));
                    break;
                }
                Some(next) => first_check = next,
            }
        }
        let result = self.summary.stage(stage);
        result.seconds = start.elapsed().as_secs_f64();
        result.conclude();
        self.save()
    }

    /// Follows one worker to its end. Afterwards either one more check has a result, or the stage has
    /// an error.
    async fn run_worker(
        &mut self,
        stage: Stage,
        task: Task,
        stage_end: Instant,
        limits: Limits,
    ) -> anyhow::Result<()> {
        let log = self.job.scratch.join("worker.log");
        let mut worker = Worker::start(&self.job, task, &self.environment, &log)?;
        let mut running = None;
        let mut has_finished_one = false;
        let mut since = Instant::now();
        let mut inability = None;
        let is_late = loop {
            let event = match worker.next(stage_end.min(since + limits.check)).await {
                Waited::Event(event) => event,
                Waited::Exited => break false,
                Waited::TimedOut => break true,
            };
            let checks = &mut self.summary.stage(stage).checks;
            match (event, running) {
                (Event::Planned(names), _) if checks.is_empty() => {
                    checks.extend(
                        names
                            .into_iter()
                            .map(|name| CheckResult { name, ..CheckResult::default() }),
                    );
                }
                (Event::Started(index), _) => {
                    checks[index].status = Status::Running;
                    running = Some(index);
                    since = Instant::now();
                }
                (Event::Figure(figure), Some(index)) => checks[index].figures.push(figure),
                (Event::Finished(result), Some(index)) => {
                    self.finish_check(stage, index, *result);
                    running = None;
                    has_finished_one = true;
                    since = Instant::now();
                }
                (Event::Unable(why), _) => inability = Some(why),
                _ => {}
            }
            self.save()?;
        };
        let seconds = since.elapsed().as_secs_f64();
        let stopped = worker.stop().await;
        self.log += &stopped.output;
        self.folder.write_text(LOG, &self.log)?;

        let (status, message) = if is_late {
            (Status::TimedOut, format!("it had not ended after {seconds:.0} s, and was killed"))
        } else {
            let crash = || {
                format!(
                    "its process ended with {}: {}",
                    stopped.status,
                    last_lines(&stopped.output)
                )
            };
            (Status::Failed, inability.unwrap_or_else(crash))
        };
        if let Some(index) = running {
            self.finish_check(
                stage,
                index,
                CheckResult { status, seconds, message, ..CheckResult::default() },
            );
        } else if !has_finished_one {
            let error = self.folder.redactor.apply(&message);
            say(format!("  {status}: {error}"));
            let result = self.summary.stage(stage);
            result.status = status;
            result.error = Some(error);
        }
        self.save()
    }

    fn finish_check(&mut self, stage: Stage, index: usize, result: CheckResult) {
        let check = &mut self.summary.stage(stage).checks[index];
        *check = CheckResult {
            name: std::mem::take(&mut check.name),
            figures: std::mem::take(&mut check.figures),
            message: self.folder.redactor.apply(&result.message),
            ..result
        };
        // That stage has over a hundred checks.
        if stage != Stage::Kernels || check.status != Status::Passed {
            say(format!("  {}: {}: {}", check.status, check.name, check.message));
        }
    }

    fn print_conclusion(&self) {
        say("");
        for stage in &self.summary.stages {
            let StageResult { name, status, seconds, checks, .. } = stage;
            let passed = stage.count(Status::Passed);
            say(format!(
                "{name:<13} {status:<10} {passed:3} of {:3} checks passed in {seconds:.0} s",
                checks.len()
            ));
        }
        self.summary.could_not_run.iter().for_each(|line| say(format!("Could not run {line}")));
        let problems = self.summary.problems.len();
        say(format!("{SUMMARY} lists {problems} problem{}.", if problems == 1 { "" } else { "s" }));
    }
}
