//! The flags of the kit's `run`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::stage::{self, Stage, Stages};

#[derive(Args)]
#[allow(missing_docs, reason = "clap would show doc comments as help")]
pub struct Kit {
    /// The folder for the report. One that holds an earlier call's report gets these stages added
    #[arg(long, value_name = "DIR")]
    pub(super) out: PathBuf,
    /// Run only these: first (kernels, serving, nccl), second (timings, sanitizer, tensor-cores),
    /// or single stages. Each of the two calls takes under ten minutes [default: all]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = stage::parse)]
    pub(super) stage: Vec<Stages>,
    /// Run the stages small and with no GPU: on the emulated one, or without a C++ compiler on the CPU
    #[arg(long)]
    pub(super) rehearse: bool,
    /// Run only the check of this name, as summary.json has it
    #[arg(long, value_name = "NAME", requires = "stage")]
    pub(super) check: Option<String>,
    /// Another limit for a stage and for each of its checks, such as timings=20m
    #[arg(long, value_name = "NAME=TIME", value_delimiter = ',', value_parser = stage::parse_limit)]
    pub(super) time_limit: Vec<(Stage, Duration)>,
    /// The Python that has PyTorch, transformers and NVIDIA's wheels
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    pub(super) python: PathBuf,
    /// The folder with the emulated GPU's libraries, which `run` gives
    #[arg(long, hide = true)]
    pub(super) emulator: Option<PathBuf>,
    /// Be a worker with this job
    #[arg(long, hide = true)]
    pub(super) worker_job: Option<String>,
}
