//! The flags for models, their precision and their device.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum};
use serde_json::{Map, Value};
use tandem_checkpoint::{Overrides, Quantize};
use tandem_domain::{DEFAULT_DRAFT_HISTORY, DEFAULT_MAX_QUEUE, DEFAULT_STEP_TOKENS, MAX_BRANCHES};
use tandem_kernels::cpu::{Cpu, Isa, MAX_THREADS};
use tandem_kernels::{KvDtype, MAX_RANKS};
use tandem_node::{DraftLength, Overlap};
use tandem_placement::Scope;

use super::{count, share, size, time};

fn stall_timeout(text: &str) -> Result<Duration, &'static str> {
    Some(time(text)?).filter(|time| time.as_millis() >= 100).ok_or("give 100ms or more")
}

fn draft_tokens(text: &str) -> Result<DraftLength, &'static str> {
    let fixed = text.parse().ok().filter(|n| (1..=64).contains(n)).map(DraftLength::Fixed);
    let length = if text == "auto" { Some(DraftLength::Auto) } else { fixed };
    length.ok_or("use auto or 1 to 64; --draft none turns drafting off")
}

fn overlap_schedule(text: &str) -> Result<Overlap, &'static str> {
    match text {
        "auto" => Ok(Overlap::Auto),
        "off" => Ok(Overlap::OFF),
        _ => Err("use auto or off"),
    }
}

fn draft_history(text: &str) -> Result<ByteSize, &'static str> {
    let bytes = text.parse().ok().filter(|bytes| *bytes <= ByteSize::gib(4));
    bytes.ok_or("give a size of up to 4GiB, such as 256MiB, or 0")
}

fn device_id(text: &str) -> Result<String, &'static str> {
    let scope = format!("device:{text}").parse::<Scope>();
    scope.map(|_| text.into()).or(Err("give a short name with no control characters"))
}

fn device(text: &str) -> Result<DeviceArg, &'static str> {
    match text.trim() {
        "auto" => Some(DeviceArg::Auto),
        "cpu" => Some(DeviceArg::Cpu),
        "cuda" => Some(DeviceArg::FirstGpus),
        other => other.strip_prefix("cuda:").and_then(|n| n.parse().ok()).map(DeviceArg::Cuda),
    }
    .ok_or("use auto, cpu, or cuda:N with N from 0")
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeviceArg {
    Auto,
    Cpu,
    /// As many as one node has ranks.
    FirstGpus,
    Cuda(usize),
}

#[derive(Clone, Copy, ValueEnum)]
enum WeightBits {
    None,
    Int8,
    Int5,
    Int4,
}

#[derive(Clone, Copy, ValueEnum)]
enum KvBits {
    Bf16,
    Int8,
}

#[derive(Args, Clone, Copy)]
pub struct Precision {
    /// Quantize the model while it loads, which changes the answers
    #[arg(long, default_value = "none")]
    quantize: WeightBits,
    /// How the KV cache is stored; int8 halves it and the handoff, and changes the answers
    #[arg(long, default_value = "bf16")]
    kv_precision: KvBits,
    /// The same as --quantize for the draft, which changes no answer [default: int5 on a CPU, int8 on a GPU]
    #[arg(long)]
    draft_quantize: Option<WeightBits>,
    /// Let the draft model propose only among the first N tokens, which are the most frequent [default: all]
    #[arg(long, value_name = "N", value_parser = count(32..=1 << 24))]
    draft_vocab: Option<usize>,
}

impl From<WeightBits> for Option<Quantize> {
    fn from(bits: WeightBits) -> Self {
        match bits {
            WeightBits::None => None,
            WeightBits::Int8 => Some(Quantize::Int8),
            WeightBits::Int5 => Some(Quantize::Int5),
            WeightBits::Int4 => Some(Quantize::Int4),
        }
    }
}

impl Precision {
    pub fn weights(self) -> Option<Quantize> {
        self.quantize.into()
    }

    /// A CPU's draft pass is bound by its bytes. A GPU takes more instructions to unpack five bits than eight.
    pub fn of_draft(self, is_on_cpu: bool) -> Overrides {
        let usual = if is_on_cpu { WeightBits::Int5 } else { WeightBits::Int8 };
        Overrides {
            quantize: self.draft_quantize.unwrap_or(usual).into(),
            logits: self.draft_vocab,
            ..Overrides::default()
        }
    }

    /// The value of `--draft-quantize`, if it was given.
    pub fn draft_quantize(self) -> Option<String> {
        Some(self.draft_quantize?.to_possible_value()?.get_name().into())
    }

    pub fn kv(self) -> KvDtype {
        match self.kv_precision {
            KvBits::Bf16 => KvDtype::Bf16,
            KvBits::Int8 => KvDtype::Int8,
        }
    }
}

#[derive(Args)]
pub struct Hardware {
    /// Where to run; `up`, `doctor` and --tensor-parallel take a list, such as cuda:0,cuda:1
    #[arg(long, value_name = "auto|cpu|cuda:N", default_value = "auto")]
    #[arg(value_parser = device, value_delimiter = ',')]
    pub device: Vec<DeviceArg>,
    /// CPU threads [default: the cores that affinity and cgroup quota allow]
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_THREADS as u64))]
    pub threads: Option<usize>,
    /// avx512-bf16, avx512, avx2 or portable; all give the same tokens [default: the best here]
    #[arg(long, value_name = "ISA")]
    pub cpu_isa: Option<Isa>,
    /// Where compiled GPU kernels are kept [default: ~/.cache/tandem/kernels]
    #[arg(long, value_name = "DIR")]
    pub kernel_cache: Option<PathBuf>,
}

impl Hardware {
    pub fn threads(&self) -> usize {
        self.threads.unwrap_or_else(Cpu::available_threads)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Model and device")]
pub struct Models {
    /// A Hub id, a folder, or a .gguf file here or as owner/name/file.gguf on the Hub
    /// [default: HuggingFaceTB/SmolLM2-1.7B-Instruct]
    #[arg(long)]
    pub model: Option<String>,
    /// The branch, tag or commit of --model on the Hub [default: main]
    #[arg(long, value_name = "REV")]
    pub hub_revision: Option<String>,
    /// What clients call the model; several names are separated by commas [default: --model]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    pub served_model_name: Vec<String>,
    /// The most tokens in a prompt and its answer together [default: the model's context]
    #[arg(long, value_name = "N", value_parser = count(2..=1 << 24))]
    pub max_model_len: Option<usize>,
    /// A file with a Jinja template to use in place of the model's
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// The template's variables for requests that do not set them, such as {"enable_thinking": false}
    #[arg(long, value_name = "JSON", value_parser = Overrides::parse_template_variables)]
    pub default_chat_template_kwargs: Option<Map<String, Value>>,
    /// Sampling defaults in place of those in generation_config.json, such as {"temperature": 0.6}
    #[arg(long, value_name = "JSON", value_parser = Overrides::parse_generation_config)]
    pub override_generation_config: Option<Map<String, Value>>,
    /// RoPE settings or max_position_embeddings in place of those in config.json
    #[arg(long, value_name = "JSON", value_parser = Overrides::parse_config)]
    pub hf_overrides: Option<Map<String, Value>>,
    /// `tandem serve`'s --quantization, if it holds only for a checkpoint that is quantized already.
    #[arg(skip)]
    pub expected_quantization: Option<String>,
    /// As --model; `mtp` for the model's own multi-token-prediction layer; `lookup` to draft from the text alone;
    /// `none` for no speculation [default: HuggingFaceTB/SmolLM2-135M-Instruct; with --model, mtp if it has
    /// that layer, else lookup]
    #[arg(long)]
    pub draft: Option<String>,
    /// Tokens to draft in each step; auto chooses what pays, from measured costs and chances
    #[arg(long, value_name = "auto|N", default_value = "auto", value_parser = draft_tokens)]
    pub draft_tokens: DraftLength,
    /// The most alternatives for one position in a tree of draft tokens; 1 makes a chain
    /// [default: 4, or 1 with --draft-tokens N]
    #[arg(long, value_name = "N", value_parser = count(1..=MAX_BRANCHES as u64))]
    pub draft_branches: Option<usize>,
    /// Memory for earlier prompts and answers, from which later requests with the same API key and
    /// cache_salt are drafted; 0 keeps none
    #[arg(long, value_name = "SIZE", default_value_t = ByteSize(DEFAULT_DRAFT_HISTORY as u64), value_parser = draft_history)]
    pub draft_history: ByteSize,
    /// The most of a node's busy time that its draft takes; `tandem policy` can only lower it
    /// [default: as the policy says, or 0.35]
    #[arg(long, value_name = "F", value_parser = share, allow_negative_numbers = true)]
    pub draft_time_share: Option<f64>,
    #[command(flatten)]
    pub precision: Precision,
    #[command(flatten)]
    pub hardware: Hardware,
    /// Divide each node's model among N GPUs, or N groups of a CPU's threads; every N gives the same tokens
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count(1..=MAX_RANKS as u64))]
    pub tensor_parallel: usize,
    /// What nodes that share the device call it in their claims [default: a GPU's UUID, or HOSTNAME/cpu]
    #[arg(long, value_name = "ID", value_parser = device_id)]
    pub device_id: Option<String>,
    /// KV memory for each node on each of its devices, target and draft together, such as 512MiB [default: of what
    /// the weights leave, about a quarter on a CPU and nine tenths on a GPU]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub kv_memory: Option<ByteSize>,
    /// Without --kv-memory, the largest share of a device's whole memory for weights, buffers and KV
    #[arg(long, value_name = "F", value_parser = share, allow_negative_numbers = true)]
    pub gpu_memory_utilization: Option<f64>,
    /// The most tokens in one step; fewer keep token gaps short while prompts are computed
    #[arg(long, value_name = "N", default_value_t = DEFAULT_STEP_TOKENS, value_parser = count(1..=65_536))]
    pub max_step_tokens: usize,
    /// Whether a GPU's next step is planned while it runs this one: auto, wherever that is faster, or off
    #[arg(long, value_name = "WHEN", default_value = "auto", value_parser = overlap_schedule)]
    pub overlap_schedule: Overlap,
    /// The most requests that wait on a node for their first token; more get 429
    #[arg(long, value_name = "N", default_value_t = DEFAULT_MAX_QUEUE, value_parser = count(1..=1 << 20))]
    pub max_queue: usize,
    /// A node whose engine has work and does none for this long counts as dead until it goes on
    #[arg(long, value_name = "TIME", default_value = "4s", value_parser = stall_timeout)]
    pub stall_timeout: Duration,
}
