//! The GPU kit: every check and timing of a GPU in one command, with a report to send.
//!
//! The `runner` never touches the GPU. For each stage it starts a `worker`, which is this binary
//! again, and keeps `summary.json` up to date from the worker's events. A worker that hangs, crashes
//! or loses the GPU costs one check: another takes over at the next.

mod environment;
mod flags;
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

pub use self::flags::Kit;
use std::process::ExitCode;

/// Runs the GPU kit, or one of its workers.
pub async fn run(args: Kit) -> anyhow::Result<ExitCode> {
    match &args.worker_job {
        Some(job) => tokio::task::block_in_place(|| worker::run(&serde_json::from_str(job)?)),
        None => runner::run(&args).await,
    }
}
