//! `plan`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use tandem_checkpoint::{CONFIG, MTP, Outline, quiet};
use tandem_launch::flags::{Precision, size};
use tandem_launch::output::Output;
use tandem_loadtest::plan::{self, Model, ModelFlags, ModelSize, NodeChoices, Plan, Storage};
use tandem_loadtest::record::Targets;
use tandem_loadtest::stored;
use tandem_loadtest::units::{positive, share};
use tandem_loadtest::workload::{self, Workload};
use tandem_sim::{Device, Efficiency};

use crate::loadtest::{MISSED, keep_apart, write_page};

/// Made workloads have so many requests at first, and more if those are too few for queues to show.
const USUAL_REQUESTS: u64 = 2000;
const MOST_USUAL_REQUESTS: u64 = 200_000;
/// Answers take longer once queues show, so a load is lengthened by this much more than it lacks.
const LENGTHENING: f64 = 1.5;

#[derive(Clone, Copy, ValueEnum)]
enum Gpu {
    A100,
    H100,
    H200,
    B200,
    L40s,
}

impl From<Gpu> for Device {
    fn from(gpu: Gpu) -> Self {
        match gpu {
            Gpu::A100 => Self::A100,
            Gpu::H100 => Self::H100,
            Gpu::H200 => Self::H200,
            Gpu::B200 => Self::B200,
            Gpu::L40s => Self::L40S,
        }
    }
}

/// A device that is not at hand.
#[derive(Args)]
#[command(next_help_heading = "Device, in place of --profile")]
#[group(conflicts_with = "profile")]
struct StatedDevice {
    /// Gives the next five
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
    /// The GB/s that it receives from the other devices of its machine [default: 32, as over PCIe 4]
    #[arg(long, value_name = "F", value_parser = positive)]
    device_interconnect: Option<f64>,
    /// One share of all those peaks that kernels reach [default: estimates for Tandem's kernels]
    #[arg(long, value_name = "F", value_parser = share)]
    efficiency: Option<f64>,
}

/// Models whose weights are not needed.
#[derive(Args)]
#[command(next_help_heading = "Model, in place of --profile")]
#[group(conflicts_with = "profile")]
struct StatedModels {
    /// A Hub id, a folder, its config.json or a .gguf file here; no weights are downloaded
    #[arg(long, conflicts_with = "model_size")]
    model: Option<String>,
    /// A typical model of so many parameters, such as 8B, or with experts 235B-A22B
    #[arg(long, value_name = "N")]
    model_size: Option<ModelSize>,
    /// Its KV for one token, such as 128KiB [default: from its heads and --kv-precision]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    kv_per_token: Option<ByteSize>,
    /// The draft, as --model, or `mtp` for that model's own layer [default: no draft]
    #[arg(long, conflicts_with = "draft_size")]
    draft: Option<String>,
    /// A typical draft of so many parameters
    #[arg(long, value_name = "N")]
    draft_size: Option<ModelSize>,
}

#[derive(Args)]
#[command(mut_group("Precision", |group| group.conflicts_with("profile")))]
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
    device: StatedDevice,
    #[command(flatten)]
    models: StatedModels,
    #[command(flatten)]
    precision: Precision,
    #[command(flatten)]
    cluster: plan::Options,
    #[command(flatten)]
    workload: workload::Options,
    #[command(flatten)]
    targets: Targets,
}

fn missing(flag: &str) -> anyhow::Error {
    anyhow!(
        "a plan needs a device and a model; give --profile, or --gpu with --model or --model-size ({flag} is missing)"
    )
}

impl StatedDevice {
    fn device(&self) -> anyhow::Result<Device> {
        let sheet = self.gpu.map(Device::from);
        let memory = self.device_memory.map(|size| size.0 as f64);
        let bandwidth = self.device_bandwidth.map(|gigabytes| gigabytes * 1e9);
        let operations = self.device_tflops.map(|tflops| tflops * 1e12);
        let interconnect = self.device_interconnect.map(|gigabytes| gigabytes * 1e9);
        let is_listed = [memory, bandwidth, operations, interconnect] == [None; 4];
        let figure = |given: Option<f64>, listed: fn(Device) -> f64, flag| {
            given.or(sheet.map(listed)).ok_or_else(|| missing(flag))
        };
        // A device that is not listed is likely to be newer, and too low a share is the safer error.
        let estimate = sheet.map_or(Efficiency::HOPPER, |sheet| sheet.efficiency);
        Ok(Device {
            name: sheet.filter(|_| is_listed).map_or("a stated device", |sheet| sheet.name),
            memory: figure(memory, |sheet| sheet.memory, "--device-memory")?,
            bandwidth: figure(bandwidth, |sheet| sheet.bandwidth, "--device-bandwidth")?,
            operations: figure(operations, |sheet| sheet.operations, "--device-tflops")?,
            interconnect: interconnect.unwrap_or(sheet.unwrap_or(Device::L40S).interconnect),
            host_link: sheet.unwrap_or(Device::L40S).host_link,
            efficiency: self.efficiency.map_or(estimate, Efficiency::uniform),
        })
    }
}

fn is_config_file(name: &str) -> bool {
    Path::new(name).extension().is_some_and(|end| end == "json") && !Path::new(name).is_dir()
}

/// The name by which a node loads the model. A config that is not in its model's folder gives none.
fn loadable_name(name: &str) -> Option<String> {
    if !is_config_file(name) {
        return Some(name.into());
    }
    let folder = Path::new(name).parent().filter(|_| Path::new(name).ends_with(CONFIG))?;
    Some(if folder == Path::new("") { ".".into() } else { folder.display().to_string() })
}

async fn open(
    name: Option<&str>,
    size: Option<ModelSize>,
    storage: Storage,
) -> anyhow::Result<Option<Model>> {
    let Some(name) = name else {
        return Ok(size.map(|size| Model::typical(size, storage)).transpose()?);
    };
    Ok(Some(Model::new(name, &outline(name).await?, storage)?))
}

async fn outline(name: &str) -> anyhow::Result<Outline> {
    ensure!(
        !is_config_file(name) || Path::new(name).exists(),
        "there is no file {name}; give the path of a config.json"
    );
    Ok(match loadable_name(name) {
        Some(name) => Outline::open(&name, &quiet()).await?,
        None => Outline::from_file(Path::new(name))?,
    })
}

impl Planning {
    /// N-gram drafting is not simulated, so `lookup` counts as no draft.
    fn draft(&self) -> Option<&str> {
        self.models.draft.as_deref().filter(|name| !["none", "lookup"].contains(name))
    }

    async fn stated_choices(&self) -> anyhow::Result<NodeChoices> {
        let Self { models, precision, .. } = self;
        let device = &self.device.device()?;
        let storage = Storage { quantize: precision.weights(), kv: precision.kv() };
        let target = open(models.model.as_deref(), models.model_size, storage).await?;
        let mut target = target.with_context(|| missing("--model"))?;
        if let Some(size) = models.kv_per_token {
            ensure!(
                (1..1 << 30).contains(&size.0),
                "--kv-per-token is {size}; give from 1B to under 1GiB"
            );
            target.kv_bytes_per_token = size.0;
        }
        let storage = Storage { quantize: precision.of_draft(false).quantize, ..storage };
        let draft = match self.draft() {
            Some(MTP) => {
                let name = models.model.as_deref();
                let name = name.context(
                    "--draft mtp needs a model's config; give --model, or use --draft-size",
                )?;
                Some(target.mtp_draft(&outline(name).await?, storage)?)
            }
            name => open(name, models.draft_size, storage).await?,
        };
        draft.as_ref().map(plan::Model::check_draft).transpose()?;
        let are_named = models.model.is_some() && self.draft().is_some();
        target.check_target(draft.as_ref().filter(|_| are_named))?;
        let stated = plan::Stated { device, target: &target, draft: draft.as_ref() };
        Ok(NodeChoices::stated(stated, self.cluster.widths)?)
    }

    fn plan(&self, choices: &NodeChoices) -> anyhow::Result<Plan> {
        let is_open_ended = self.workload.is_open_ended();
        let mut requests = USUAL_REQUESTS;
        loop {
            let mut workload = Workload::open(self.workload.clone(), requests)?;
            workload.fit_context(choices.context().try_into().unwrap_or(u32::MAX))?;
            let plan =
                Plan::make(&self.cluster, choices, &self.model_flags(), &workload, self.targets)?;
            let may_lengthen = is_open_ended && requests < MOST_USUAL_REQUESTS;
            // A cluster that fails a short load fails a long one too.
            if !may_lengthen || !plan.meets_targets || plan.too_short_by <= 1.0 {
                return Ok(plan);
            }
            let more = requests as f64 * plan.too_short_by * LENGTHENING;
            requests = MOST_USUAL_REQUESTS.min(more as u64);
            eprintln!("Planning again with {requests} requests, so that queues have time to show.");
        }
    }

    fn model_flags(&self) -> ModelFlags {
        let draft = self.precision.of_draft(false);
        let quantize =
            self.precision.draft_quantize().map(|bits| format!("--draft-quantize={bits}"));
        let vocab = draft.logits.map(|tokens| format!("--draft-vocab={tokens}"));
        ModelFlags {
            model: self.models.model.as_deref().and_then(loadable_name),
            draft: self.draft().and_then(loadable_name),
            storage: Storage { quantize: self.precision.weights(), kv: self.precision.kv() },
            draft_args: quantize.into_iter().chain(vocab).collect(),
        }
    }
}

pub async fn run(args: &Planning) -> anyhow::Result<ExitCode> {
    let choices = match &args.profile {
        Some(path) => NodeChoices::measured(stored::read(path)?, args.cluster.widths)?,
        None => args.stated_choices().await?,
    };
    let result = args.output.as_ref().map(|path| Output::new(path, "--output")).transpose()?;
    let page = args.report.as_ref().map(|path| Output::new(path, "--report")).transpose()?;
    let configs = [args.models.model.as_deref(), args.draft()].into_iter().flatten();
    let configs = Vec::from_iter(configs.map(PathBuf::from));
    keep_apart(
        &Vec::from_iter(result.iter().chain(&page)),
        args.profile.iter().chain(&args.workload.workload).chain(&configs),
    )?;
    let plan = args.plan(&choices)?;
    result.map(|result| result.write(|file| stored::write(&plan.report, file))).transpose()?;
    page.map(|page| write_page(&page, std::slice::from_ref(&plan.report))).transpose()?;
    writeln!(
        std::io::stdout(),
        "{}",
        if args.json { serde_json::to_string_pretty(&plan)? } else { plan.to_string() }
    )?;
    Ok(ExitCode::from(if plan.meets_targets { 0 } else { MISSED }))
}
