//! The GPU kit: every check and timing of a GPU in one command, with a report to send.
//!
//! The `runner` never touches the GPU. For each stage it starts a `worker`, which is this binary
//! again, and keeps `summary.json` up to date from the worker's events. A worker that hangs, crashes
//! or loses the GPU costs one check: another takes over at the next.

mod environment;
mod folder;
mod machine;
mod process;
mod protocol;
mod redact;
mod runner;
mod stage;
mod stages;
mod summary;
mod supervised;
mod worker;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;

use self::stage::{Stage, Stages};

#[derive(Args)]
pub struct Kit {
    /// The folder for the report. One that holds an earlier call's report gets these stages added
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Run only these: first (kernels, serving, nccl), second (timings, sanitizer, tensor-cores),
    /// or single stages. Each of the two calls takes under ten minutes [default: all]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = stage::parse)]
    stage: Vec<Stages>,
    /// Run the stages small and with no GPU: on the emulated one, or without a C++ compiler on the CPU
    #[arg(long)]
    rehearse: bool,
    /// Run only the check of this name, as summary.json has it
    #[arg(long, value_name = "NAME", requires = "stage")]
    check: Option<String>,
    /// Another limit for a stage and for each of its checks, such as timings=20m
    #[arg(long, value_name = "NAME=TIME", value_delimiter = ',', value_parser = stage::parse_limit)]
    time_limit: Vec<(Stage, Duration)>,
    /// The Python that has PyTorch, transformers and NVIDIA's wheels
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: PathBuf,
    /// The folder with the emulated GPU's libraries, which `run` gives
    #[arg(long, hide = true)]
    emulator: Option<PathBuf>,
    /// Be a worker with this job
    #[arg(long, hide = true)]
    worker_job: Option<String>,
}

pub async fn run(args: Kit) -> anyhow::Result<ExitCode> {
    match &args.worker_job {
        Some(job) => tokio::task::block_in_place(|| worker::run(&serde_json::from_str(job)?)),
        None => runner::run(&args).await,
    }
}
