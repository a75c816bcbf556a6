//! The harness against a scripted server, its readers against files, and the planner.

mod agents;
mod figures;
mod files;
mod planner;
mod reports;
mod server;
mod shards;
mod workloads;

use clap::Parser;
use tandem_loadtest::record::Targets;
use tandem_loadtest::workload::{self, Session, Workload};
use tandem_loadtest::{Result, client, plan};
use tempfile::NamedTempFile;

#[derive(Parser)]
#[command(args_override_self = true)]
struct Flags {
    #[command(flatten)]
    server: client::Options,
    #[command(flatten)]
    workload: workload::Options,
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    cluster: plan::Options,
}

fn flags(line: &str) -> Flags {
    Flags::try_parse_from(["test"].into_iter().chain(line.split_whitespace())).unwrap()
}

fn file(content: impl AsRef<[u8]>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(file.path(), content).unwrap();
    file
}

fn sessions(line: &str) -> Result<Vec<Session>> {
    let workload = Workload::open(flags(line).workload, 100)?;
    workload.sessions(workload.rate(), 0).collect()
}
