//! `plan`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, anyhow};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use tandem_launch::flags::size;
use tandem_launch::output::Output;
use tandem_loadtest::plan::{self, Plan};
use tandem_loadtest::record::Targets;
use tandem_loadtest::stored;
use tandem_loadtest::units::{count, positive};
use tandem_loadtest::workload::{self, Workload};
use tandem_sim::{Device, Profile, Size};

use crate::loadtest::{MISSED, keep_apart, write_page};

const USUAL_REQUESTS: u64 = 2000;

#[derive(Clone, Copy, ValueEnum)]
enum Gpu {
    A100,
    H100,
    H200,
    L40s,
}

impl Gpu {
    /// From NVIDIA's data sheets: its name, GB, GB/s and dense bfloat16 TFLOPS.
    fn sheet(self) -> (&'static str, [f64; 3]) {
        match self {
            Self::A100 => ("A100 SXM", [80.0, 2039.0, 312.0]),
            Self::H100 => ("H100 SXM", [80.0, 3350.0, 989.0]),
            Self::H200 => ("H200 SXM", [141.0, 4800.0, 989.0]),
            Self::L40s => ("L40S", [48.0, 864.0, 362.0]),
        }
    }

    fn arithmetic_share(self) -> f64 {
        match self {
            Self::A100 | Self::L40s => Device::SHARE_BEFORE_HOPPER,
            Self::H100 | Self::H200 => Device::SHARE_FROM_HOPPER,
        }
    }
}

/// A device and a model that are not at hand.
#[derive(Args)]
#[command(next_help_heading = "Stated figures, in place of --profile")]
#[group(conflicts_with = "profile")]
struct Stated {
    /// Gives the next three
    #[arg(long)]
    gpu: Option<Gpu>,
    /// The device's memory, such as 80GB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    device_memory: Option<ByteSize>,
    /// Its bandwidth in GB/s
    #[arg(long, value_name = "F", value_parser = positive)]
    device_bandwidth: Option<f64>,
    /// Its dense bfloat16 TFLOPS
    #[arg(long, value_name = "F", value_parser = positive)]
    device_tflops: Option<f64>,
    /// The model's parameters, such as 8B
    #[arg(long, value_name = "N", value_parser = count)]
    model_size: Option<f64>,
    /// Its KV for one token, such as 128KiB [default: that of eight KV heads]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    kv_per_token: Option<ByteSize>,
    /// The draft's parameters [default: no draft]
    #[arg(long, value_name = "N", value_parser = count)]
    draft_size: Option<f64>,
}

#[derive(Args)]
pub struct Planning {
    /// A device and a model, as `tandem doctor --profile` measured them
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Print JSON instead of the summary
    #[arg(long)]
    json: bool,
    /// Write the simulated run as a result, for `tandem loadtest --compare`
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write it as a page
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    stated: Stated,
    #[command(flatten)]
    cluster: plan::Options,
    #[command(flatten)]
    workload: workload::Options,
    #[command(flatten)]
    targets: Targets,
}

impl Stated {
    fn profile(&self) -> anyhow::Result<Profile> {
        let missing = |flag| {
            anyhow!(
                "a plan needs a device and a model; give --profile, or --gpu and --model-size ({flag} is missing)"
            )
        };
        let sheet = self.gpu.map(Gpu::sheet);
        let given = [
            self.device_memory.map(|size| size.0 as f64 / 1e9),
            self.device_bandwidth,
            self.device_tflops,
        ];
        let figure = |index: usize, flag| {
            given[index].or(sheet.map(|sheet| sheet.1[index])).ok_or_else(|| missing(flag))
        };
        let device = Device {
            name: sheet
                .filter(|_| given == [None; 3])
                .map_or("a stated device", |sheet| sheet.0)
                .into(),
            memory: figure(0, "--device-memory")? * 1e9,
            bandwidth: figure(1, "--device-bandwidth")? * 1e9,
            operations: figure(2, "--device-tflops")? * 1e12,
            // A device that is not listed is likely to be newer, and too low a share is the safer error.
            arithmetic_share: self.gpu.map_or(Device::SHARE_FROM_HOPPER, Gpu::arithmetic_share),
        };
        let target = Size {
            parameters: self.model_size.ok_or_else(|| missing("--model-size"))?,
            kv_bytes_per_token: self.kv_per_token.map(|size| size.0),
        };
        let draft = self.draft_size.map(|parameters| Size { parameters, kv_bytes_per_token: None });
        let profile = Profile::stated(&device, target, draft).context("the weights do not fit on one device in bfloat16; choose a larger device or a smaller model")?;
        profile
            .check()
            .map_err(|cause| anyhow!("the stated figures are not usable: {cause}; correct them"))?;
        Ok(profile)
    }
}

pub fn run(args: &Planning) -> anyhow::Result<ExitCode> {
    let profile = match &args.profile {
        Some(path) => stored::read(path)?,
        None => args.stated.profile()?,
    };
    let result = args.output.as_ref().map(|path| Output::new(path, "--output")).transpose()?;
    let page = args.report.as_ref().map(|path| Output::new(path, "--report")).transpose()?;
    keep_apart(
        &Vec::from_iter(result.iter().chain(&page)),
        args.profile.iter().chain(&args.workload.workload),
    )?;
    let workload = Workload::open(args.workload.clone(), USUAL_REQUESTS)?;
    let plan = Plan::make(&args.cluster, &profile, &workload, args.targets)?;
    result.map(|result| result.write(|file| stored::write(&plan.report, file))).transpose()?;
    page.map(|page| write_page(&page, std::slice::from_ref(&plan.report))).transpose()?;
    writeln!(
        std::io::stdout(),
        "{}",
        if args.json { serde_json::to_string_pretty(&plan)? } else { plan.to_string() }
    )?;
    Ok(ExitCode::from(if plan.meets_targets { 0 } else { MISSED }))
}
