//! `doctor`: what the machine has, whether each device computes rightly, and how fast.
//!
//! The report is plain text with no host name or path, so that it can be pasted as it is.

mod kernels;
mod link;
mod machine;
mod profile;
mod steps;
mod transports;
mod yardstick;

use std::io::Write;
use std::time::Instant;

use anyhow::{Context, bail};
use tandem_kernels::conformance::{self, Shapes};
use tandem_kernels::cuda::{Cuda, Driver};
use tandem_kernels::{DeviceError, Format, Heads};
use tandem_model::tiny::Tiny;
use tandem_model::{Checkpoint, Config, Rope, Switches, quiet};
use tandem_node::{Available, promise};

use self::yardstick::Yardstick;
use crate::args::{Device, Doctor};
use crate::claim::available;
use crate::devices::{self, side_by_side};

/// Lines of the report, and how many of them tell of a problem.
#[derive(Default)]
struct Section {
    text: String,
    problems: usize,
}

impl Section {
    fn line(&mut self, label: &str, text: impl std::fmt::Display) {
        self.text += &format!("  {label:<34} {text}\n");
    }

    fn problem(&mut self, label: &str, error: impl std::fmt::Display) {
        self.problems += 1;
        self.line(label, format!("FAILED: {error}"));
    }

    /// Runs a check that says what it found, and returns whether it passed.
    fn check(&mut self, label: &str, check: impl FnOnce() -> anyhow::Result<String>) -> bool {
        let start = Instant::now();
        match check() {
            Ok(found) => self.line(label, format!("ok: {found} ({:.1?})", start.elapsed())),
            Err(error) => self.problem(label, error),
        }
        self.problems == 0
    }

    fn print(self, title: &str) -> std::io::Result<usize> {
        write!(std::io::stdout(), "\n{title}\n{}", self.text)?;
        Ok(self.problems)
    }
}

/// The model whose shapes are timed.
struct Subject {
    name: &'static str,
    config: Config,
    /// Rows in a step of prefill.
    prefill: usize,
    /// Bytes that no cache holds.
    uncached: usize,
}

impl Subject {
    /// Memory that timing the large shapes takes, with two layers.
    const LARGE_BYTES: u64 = 5 << 30;

    fn new(is_large: bool) -> Self {
        // Llama 3 8B.
        let config = Config {
            layers: 32,
            width: 4096,
            inner_width: 14_336,
            heads: Heads { query: 32, kv: 8, dim: 128 },
            embeddings: 128_256,
            context: 4096,
            norm_eps: 1e-5,
            rope: Rope::plain(500_000.0),
            is_tied: false,
            switches: Switches::default(),
        };
        if is_large {
            return Self { name: "an 8B model", config, prefill: 512, uncached: 256 << 20 };
        }
        let heads = Heads { query: 2, kv: 1, dim: 32 };
        let config = Config {
            layers: 2,
            width: 64,
            inner_width: 96,
            heads,
            embeddings: 200,
            context: 320,
            ..config
        };
        Self { name: "a toy model", config, prefill: 48, uncached: 16 << 10 }
    }

    fn is_large(&self) -> bool {
        self.config.width >= 4096
    }

    fn shapes(&self) -> Shapes {
        let Config { heads, embeddings, .. } = self.config;
        let weights = self.weights().map(|(_, weight)| weight).into();
        Shapes { weights, heads, logits: embeddings, vocab: embeddings, rows: self.prefill }
    }

    /// A layer's matrices, then the output layer.
    fn weights(&self) -> [(&'static str, conformance::Weight); 5] {
        let Config { width, inner_width, heads, embeddings, .. } = self.config;
        [
            ("qkv", width, heads.qkv_width()),
            ("attention out", heads.query * heads.dim, width),
            ("gate and up", width, inner_width),
            ("down", inner_width, width),
            ("logits", width, embeddings),
        ]
        .map(|(name, inputs, outputs)| {
            let is_gated = name == "gate and up";
            (name, conformance::Weight { format: Format::BF16, inputs, outputs, is_gated })
        })
    }
}

pub async fn run(args: Doctor) -> anyhow::Result<()> {
    if args.link_listen.is_some() || args.link_to.is_some() {
        return link::run(&args).await;
    }
    if let Some(path) = &args.profile {
        return profile::run(&args, path).await;
    }
    let tiny = Tiny { window: Some(27), ..Tiny::default() };
    let folders = [tiny.save(), tiny.draft().save()];
    let mut models = Vec::new();
    for folder in &folders {
        let folder = folder.as_ref().map_err(|error| {
            anyhow::anyhow!("cannot write a test model: {error}; set TMPDIR to a writable folder")
        })?;
        let name =
            folder.path().to_str().context("TMPDIR is not UTF-8; set it to another folder")?;
        models.push(Checkpoint::open(name, &quiet()).await?);
    }
    let start = Instant::now();
    match tokio::task::block_in_place(|| examine_all(&args, &models))? {
        0 => Ok(writeln!(std::io::stdout(), "\nAll checks passed in {:.0?}.", start.elapsed())?),
        1 => bail!("a check failed; see FAILED above"),
        problems => bail!("{problems} checks failed; see FAILED above"),
    }
}

/// Returns the number of problems.
fn examine_all(args: &Doctor, models: &[Checkpoint]) -> anyhow::Result<usize> {
    let named = &args.hardware.device;
    let is_wanted = |device| named.contains(&Device::Auto) || named.contains(&device);
    writeln!(std::io::stdout(), "tandem {} doctor", env!("CARGO_PKG_VERSION"))?;
    let mut section = Section::default();
    machine::host(&mut section);
    let cuda = machine::cuda(&args.hardware, &mut section);
    let mut problems = section.print("Machine")?;

    if is_wanted(Device::Cpu) {
        let cpu = devices::cpu(&args.hardware)?;
        problems +=
            examine(&cpu, models, args.quick).print(&tandem_kernels::Backend::describe(&cpu))?;
    }
    let Some((Driver { gpus, .. }, compiler)) = cuda else {
        return Ok(problems + transports::check(args, &[])?.print("Moving KV")?);
    };
    let gpus: Vec<_> = gpus.iter().filter(|gpu| is_wanted(Device::Cuda(gpu.ordinal))).collect();
    // Side by side, so that eight take no longer than one.
    let examined = side_by_side(&gpus, |gpu| match Cuda::open(gpu, &compiler) {
        Ok(cuda) => (examine(&cuda, models, args.quick), Some(cuda)),
        Err(error) => {
            let mut section = Section::default();
            section.problem("open", error);
            (section, None)
        }
    });
    let mut open = Vec::new();
    for (gpu, (section, cuda)) in gpus.iter().zip(examined) {
        problems += section.print(&gpu.to_string())?;
        open.extend(cuda);
    }
    Ok(problems + transports::check(args, &open)?.print("Moving KV")?)
}

fn examine<B: Yardstick>(backend: &B, models: &[Checkpoint], is_quick: bool) -> Section {
    let mut section = Section::default();
    let free = available(backend).map(|(Available::Host(free) | Available::Device(free))| free);
    let subject =
        Subject::new(!is_quick && free.as_ref().is_ok_and(|free| *free >= Subject::LARGE_BYTES));
    let conformance = || {
        conformance::check(backend, B::TOLERANCE)?;
        if !is_quick {
            conformance::check_quantized(backend, B::TOLERANCE)?;
        }
        Ok(if B::TOLERANCE == 0.0 { "the reference's bits" } else { "within tolerance" }.into())
    };
    let promise = || {
        let answers = promise::check(backend, &models[0], &models[1])?;
        Ok(format!("{answers} answers, batched, cached, preempted and drafted"))
    };
    let shapes = || {
        conformance::check_shapes(backend, &subject.shapes(), B::TOLERANCE)?;
        Ok("within tolerance, and row-invariant".into())
    };
    let is_right = section.check("conformance", conformance)
        && section.check("same request, same tokens", promise)
        // A CPU's kernels do not vary with the shape, and take long over these.
        && (B::TOLERANCE == 0.0 || section.check(&format!("shapes of {}", subject.name), shapes));
    if is_right {
        if !is_quick && !subject.is_large() {
            section.line("note", "less than 5 GiB is free, so a toy model is timed");
        }
        if let Err(error) = time(backend, &subject, &mut section) {
            section.problem("timing", error);
        }
    }
    section
}

fn time<B: Yardstick>(
    backend: &B,
    subject: &Subject,
    section: &mut Section,
) -> Result<(), DeviceError> {
    let bandwidth = backend.bandwidth(4 * subject.uncached)?;
    section.line("read bandwidth", format!("{:.1} GB/s", bandwidth / 1e9));
    let prefill = kernels::time(backend, subject, bandwidth, section)?;
    steps::time(backend, subject, (bandwidth, prefill), section)
}
