//! Runs the stages one after another, and writes the report as they go.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use clap::ValueEnum;
use serde_json::{Map, Value};
use tandem_launch::signals::Signals;
use tokio::time::Instant;

use super::environment::{Environment, LIBRARY_PATH};
use super::flags::Kit;
use super::folder::{Folder, LOG, SUMMARY};
use super::protocol::{Event, Job, Task};
use super::stage::{Limits, SURVEY_LIMIT, Stage};
use super::summary::{CheckResult, Rehearsal, StageResult, Status, Summary};
use super::supervised::{Waited, Worker};

/// How often the log of a running stage is copied to the report.
const LOG_INTERVAL: Duration = Duration::from_secs(2);

/// How far a worker has come.
struct Progress {
    /// The place of the check that has begun and not ended.
    running: Option<usize>,
    has_finished_one: bool,
    /// When that check began, or else when the last one ended.
    since: Instant,
    /// How long the worker gets from then on.
    limit: Duration,
    /// Why it cannot do its task, if it has said so.
    inability: Option<String>,
}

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
        let result = runner.summary.stage(*stage);
        ensure!(
            args.check.is_none() || result.checks.len() <= 1,
            "--check would replace all results of {stage} in {}; give --out another folder",
            args.out.display()
        );
        *result = StageResult::new(*stage);
    }
    for stage in &stages {
        let given = args.time_limit.iter().rfind(|(named, _)| named == stage);
        let given = given.map(|(_, limit)| Limits::uniform(*limit));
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
            "the look at the GPUs {}; check that nvidia-smi works",
            stopped.err().unwrap_or_default()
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
            check_limit: SURVEY_LIMIT,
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
        self.job.check_limit = limits.check;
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
        let mut progress = Progress {
            running: None,
            has_finished_one: false,
            since: Instant::now(),
            limit: limits.check,
            inability: None,
        };
        let mut log_due = Instant::now() + LOG_INTERVAL;
        let timeout = loop {
            let check_end = progress.since + progress.limit;
            match worker.next(stage_end.min(check_end).min(log_due)).await {
                Waited::Event(event) => self.take_event(stage, event, &mut progress, limits)?,
                Waited::Exited => break None,
                Waited::TimedOut if Instant::now() >= stage_end => {
                    break Some(format!(
                        "it was killed at the stage's limit of {:?}",
                        limits.stage
                    ));
                }
                Waited::TimedOut if Instant::now() >= check_end => {
                    break Some(format!("it hung, and was killed after {:?}", progress.limit));
                }
                Waited::TimedOut => {}
            }
            if Instant::now() >= log_due {
                self.folder.write_text(LOG, &(self.log.clone() + &worker.output()))?;
                log_due = Instant::now() + LOG_INTERVAL;
            }
        };
        let ended = worker.stop().await;
        self.log += &worker.output();
        self.folder.write_text(LOG, &self.log)?;

        let (status, message) = match (timeout, progress.inability.take(), ended) {
            (Some(timeout), ..) => (Status::TimedOut, timeout),
            (_, Some(inability), _) => (Status::Failed, inability),
            (_, _, Err(crash)) => (Status::Failed, format!("its process {crash}")),
            (_, _, Ok(())) if progress.has_finished_one && progress.running.is_none() => {
                return Ok(());
            }
            (_, _, Ok(())) => (Status::Failed, "its process ended with no result".into()),
        };
        self.blame(stage, &progress, status, message);
        self.save()
    }

    fn take_event(
        &mut self,
        stage: Stage,
        event: Event,
        progress: &mut Progress,
        limits: Limits,
    ) -> anyhow::Result<()> {
        let checks = &mut self.summary.stage(stage).checks;
        match (event, progress.running) {
            (Event::Planned(names), _) if checks.is_empty() => {
                checks.extend(
                    names.into_iter().map(|name| CheckResult { name, ..CheckResult::default() }),
                );
            }
            (Event::Started { index, is_brief, repeat }, _) => {
                checks[index].status = Status::Running;
                checks[index].repeat = repeat;
                progress.running = Some(index);
                progress.since = Instant::now();
                progress.limit = if is_brief { limits.brief_check } else { limits.check };
            }
            (Event::Figure(figure), Some(index)) => checks[index].figures.push(figure),
            (Event::Finished(result), Some(index)) => {
                self.finish_check(stage, index, *result);
                progress.running = None;
                progress.has_finished_one = true;
                progress.since = Instant::now();
                progress.limit = limits.brief_check;
            }
            (Event::Unable(why), _) => progress.inability = Some(why),
            _ => {}
        }
        self.save()
    }

    /// Puts a worker's bad end down to its running check, or else to the stage.
    fn blame(&mut self, stage: Stage, progress: &Progress, status: Status, message: String) {
        if let Some(index) = progress.running {
            let seconds = progress.since.elapsed().as_secs_f64();
            let result = CheckResult { status, seconds, message, ..CheckResult::default() };
            return self.finish_check(stage, index, result);
        }
        let error = self.folder.redactor.apply(&message);
        let result = self.summary.stage(stage);
        // A worker that has lost its GPU may well end badly, and the next one can still go on.
        if progress.has_finished_one && result.count(Status::NotRun) > 0 {
            return;
        }
        say(format!("  {status}: outside the checks: {error}"));
        result.status = status;
        result.error = Some(error);
    }

    fn finish_check(&mut self, stage: Stage, index: usize, result: CheckResult) {
        let check = &mut self.summary.stage(stage).checks[index];
        *check = CheckResult {
            name: std::mem::take(&mut check.name),
            figures: std::mem::take(&mut check.figures),
            repeat: check.repeat.take().filter(|_| result.status.is_problem()),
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
