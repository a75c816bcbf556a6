//! `loadtest`: progress goes to standard error, the summary to standard output, and the result and
//! its page to files.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Arc, Mutex};

use anyhow::ensure;
use clap::{Args, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use tandem_launch::output::Output;
use tandem_loadtest::client::{self, Client};
use tandem_loadtest::record::Targets;
use tandem_loadtest::report::{self, Report};
use tandem_loadtest::run::{Progress, Run, Test};
use tandem_loadtest::stored;
use tandem_loadtest::sweep::Sweep;
use tandem_loadtest::units::{number, seconds};
use tandem_loadtest::workload::{self, Workload};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// The exit status when the targets are missed. 1 is an error, and 2 a wrong flag.
pub const MISSED: u8 = 3;
const INTERRUPTED: u8 = 130;
const USUAL_REQUESTS: u64 = 100;
/// How often progress is logged where it cannot be redrawn, in seconds.
const LOG_EVERY: f64 = 10.0;

#[derive(Args)]
pub struct Loadtest {
    /// Print what the workload holds, and send nothing
    #[arg(long)]
    dry_run: bool,
    /// Find the highest rate that meets the targets, starting from --rate
    #[arg(long, conflicts_with = "concurrency")]
    sweep: bool,
    /// The most rates that a sweep tries
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = value_parser!(u64).range(1..=100))]
    sweep_runs: u64,
    /// A request fails if it has not ended this long after it was due
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = seconds)]
    timeout: f64,
    /// Send nothing, and lay these earlier results side by side in one page
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["dry_run", "sweep", "json", "output"])]
    compare: Vec<PathBuf>,
    /// The test's name in a comparison [default: its result file's]
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,
    /// The result, as JSON with every request [default: loadtest-DATE-TIME.json]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The page [default: the same as .html, with a number if that file exists]
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Print JSON instead of the summary
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: client::Options,
    #[command(flatten)]
    workload: workload::Options,
    #[command(flatten)]
    targets: Targets,
}

fn dated_path() -> PathBuf {
    chrono::Local::now().format("loadtest-%Y%m%d-%H%M%S.json").to_string().into()
}

/// The file that `flag` names, or else a new one at or near `usual`.
fn output(named: Option<&Path>, usual: &Path, flag: &'static str) -> anyhow::Result<Output> {
    named.map_or_else(|| Output::unnamed(usual, flag), |path| Output::new(path, flag))
}

/// Refuses to write two things to one file, or over one that is read.
pub fn keep_apart<'a>(
    outputs: &[&Output],
    inputs: impl IntoIterator<Item = &'a PathBuf>,
) -> anyhow::Result<()> {
    let real = |path: &Path| {
        path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_default()
    };
    let mut taken = Vec::from_iter(inputs.into_iter().map(|path| real(path)));
    let named = outputs.iter().filter(|output| output.is_named()).map(|output| &output.path);
    for path in named.filter(|path| !path.starts_with("/dev")) {
        ensure!(
            !taken.contains(&real(path)),
            "{} would be overwritten; give --output and --report paths of their own",
            path.display()
        );
        taken.push(real(path));
    }
    Ok(())
}

pub fn write_page(output: &Output, reports: &[Report]) -> anyhow::Result<PathBuf> {
    output.write(|mut file| file.write_all(report::page(reports).as_bytes()))
}

fn compare(args: &Loadtest) -> anyhow::Result<ExitCode> {
    let reports =
        args.compare.iter().map(|path| stored::read(path)).collect::<Result<Vec<Report>, _>>()?;
    let page = output(args.report.as_deref(), &dated_path().with_extension("html"), "--report")?;
    keep_apart(&[&page], &args.compare)?;
    writeln!(std::io::stdout(), "Wrote {}", write_page(&page, &reports)?.display())?;
    Ok(ExitCode::SUCCESS)
}

pub async fn run(mut args: Loadtest) -> anyhow::Result<ExitCode> {
    if !args.compare.is_empty() {
        return compare(&args);
    }
    let mut workload = Workload::open(args.workload.clone(), USUAL_REQUESTS)?;
    if args.sweep && workload.rate().is_none() {
        args.workload.rate = Some(1.0);
        workload = Workload::open(args.workload.clone(), USUAL_REQUESTS)?;
    }
    let mut description = workload.describe()?;
    let mut out = std::io::stdout();
    if args.dry_run {
        writeln!(
            out,
            "{}",
            if args.json {
                serde_json::to_string_pretty(&description)?
            } else {
                description.to_string()
            }
        )?;
        return Ok(ExitCode::SUCCESS);
    }
    let Loadtest { targets, timeout, sweep: is_sweep, .. } = args;
    ensure!(
        !is_sweep || targets.each().next().is_some(),
        "--sweep needs a target to meet; give --ttft-target, --tpot-target or --gap-target"
    );
    let result = output(args.output.as_deref(), &dated_path(), "--output")?;
    let beside = if result.path.starts_with("/dev") { dated_path() } else { result.path.clone() };
    let page = output(args.report.as_deref(), &beside.with_extension("html"), "--report")?;
    keep_apart(&[&result, &page], &args.workload.workload)?;
    // Each HTTP stream takes a file. A limit that stays too low shows as failures, with a warning.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let client = Arc::new(Client::connect(args.server.clone(), &description).await?);
    if let Some(context) = client.context.filter(|_| args.workload.agent) {
        workload.fit_context(context)?;
        description = workload.describe()?;
    }
    let created = report::now();

    let meter = Meter::new(description.requests);
    let stop = stop_on_signal()?;
    let test = Test {
        client: Arc::clone(&client),
        workload: &workload,
        targets,
        timeout,
        stop,
        progress: &|progress| meter.show(progress),
    };
    let (runs, outcome) = run_all(&test, if is_sweep { args.sweep_runs } else { 1 }).await;
    meter.bar.finish_and_clear();
    let label = args
        .label
        .unwrap_or_else(|| result.path.file_stem().unwrap_or_default().to_string_lossy().into());
    let server = client.server.clone();
    let model = client.model.clone();
    let report = Report {
        label,
        is_simulated: false,
        created,
        server,
        model,
        workload: description,
        targets,
        is_sweep,
        runs,
    };

    // Whichever of the three fails, the others still have the figures.
    let result = result.write(|file| stored::write(&report, file));
    let page = write_page(&page, std::slice::from_ref(&report));
    let printed = if args.json { stored::write(&report, &out) } else { writeln!(out, "{report}") };
    let result = result?;
    let page = page?;
    printed.or_else(|error| {
        if error.kind() == std::io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) }
    })?;
    let _ = writeln!(std::io::stderr(), "Wrote {} and {}", result.display(), page.display());
    outcome?;
    Ok(ExitCode::from(match report.best() {
        _ if test.stop.is_cancelled() => INTERRUPTED,
        Some(_) => 0,
        None => MISSED,
    }))
}

/// One run, or up to `most` of a sweep.
async fn run_all(test: &Test<'_>, most: u64) -> (Vec<Run>, tandem_loadtest::Result<()>) {
    let mut runs = Vec::new();
    let mut sweep = Sweep::default();
    let mut rate = test.workload.rate();
    for round in 0..most {
        let (run, outcome) = test.run(rate, round).await;
        // No rate helps a server that answers nothing.
        let is_hopeless = run.figures.succeeded == 0
            && sweep.passed.is_none()
            && !run.figures.failures.contains_key("timeout");
        rate = rate.and_then(|rate| sweep.after(rate, run.figures.meets(&test.targets)));
        runs.push(run);
        if rate.is_none() || is_hopeless || test.stop.is_cancelled() || outcome.is_err() {
            return (runs, outcome);
        }
    }
    (runs, Ok(()))
}

fn stop_on_signal() -> std::io::Result<CancellationToken> {
    let stop = CancellationToken::new();
    // Under nohup neither is a terminal, and a hangup has to stay ignored.
    let has_terminal = std::io::stdout().is_terminal() || std::io::stderr().is_terminal();
    let hangup = has_terminal.then(SignalKind::hangup);
    for kind in [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup) {
        let mut signals = signal(kind)?;
        let stop = stop.clone();
        tokio::spawn(async move { signals.recv().await.map(|()| stop.cancel()) });
    }
    Ok(stop)
}

/// One line that is redrawn on a terminal, and logged now and then elsewhere.
struct Meter {
    bar: ProgressBar,
    requests: u64,
    logged: Mutex<f64>,
}

impl Meter {
    fn new(requests: u64) -> Self {
        let style = ProgressStyle::with_template("{wide_msg}").expect("the template is valid");
        Self {
            bar: ProgressBar::no_length().with_style(style),
            requests,
            logged: Mutex::new(f64::INFINITY),
        }
    }

    fn show(&self, Progress { rate, seconds, sent, ended, failed, good, tokens }: Progress) {
        let rate = rate.map(|rate| format!(" at {}/s", number(rate))).unwrap_or_default();
        let all = if self.requests >= sent as u64 {
            format!(" of {}", self.requests)
        } else {
            String::new()
        };
        let running = sent - ended;
        let speed = tokens as f64 / seconds;
        let line = format!(
            "{seconds:.0} s{rate}: {ended}{all} ended, {good} good, {failed} failed, {running} running, {speed:.0} tokens/s"
        );
        if std::io::stderr().is_terminal() {
            return self.bar.set_message(line);
        }
        // The time starts again with each run.
        let Ok(mut logged) = self.logged.lock() else { return };
        if !(*logged..*logged + LOG_EVERY).contains(&seconds) {
            *logged = seconds;
            let _ = writeln!(std::io::stderr(), "{line}");
        }
    }
}
