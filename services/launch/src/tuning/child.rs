//! The process in which kernel variants first run. It reads its job as one line of JSON, and prints
//! each event as one.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tandem_kernels::cuda::{self, Allowed, Compiler, Cuda, Driver, Problem, Rejection};
use tandem_kernels::cuda::{TunerEvent, Tuning};
use tandem_kernels::exit;

/// The hidden command that calls [`run`].
pub const COMMAND: &str = "tune-kernels";

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub ordinal: usize,
    /// JSON could not hold every path as text.
    pub kernel_cache: Option<OsString>,
    pub rejections: Vec<Rejection>,
    /// Each problem with its buckets of rows.
    pub work: Vec<(Problem, Vec<usize>)>,
}

/// Does the job on standard input.
pub fn run() -> anyhow::Result<()> {
    let mut line = String::new();
    std::io::stdin().read_line(&mut line)?;
    let job: Job = serde_json::from_str(&line)?;
    // The parent writes no more, so this returns when it has gone. No hung kernel may outlive it.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        exit::immediately(1)
    });

    let driver = Driver::start()?;
    let compiler = Compiler::find(driver.version, job.kernel_cache.as_ref().map(Path::new))?;
    let gpu = Cuda::open(driver.gpu(job.ordinal)?, &compiler)?;
    gpu.apply_tuning(Tuning { choices: Vec::new(), rejections: job.rejections }, Allowed::All);
    let report = |event: TunerEvent| {
        let line = serde_json::to_string(&event).expect("an event is plain data");
        // A library may have left a line unfinished. A write fails only if the parent has gone.
        let _ = std::io::stdout().write_all(format!("\n{line}\n").as_bytes());
    };
    if !cuda::tune(&gpu, &job.work, &report) {
        exit::immediately(1);
    }
    Ok(())
}
