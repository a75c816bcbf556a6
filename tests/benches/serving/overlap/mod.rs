//! How long a simulated device idles under a real router and a real node, with and without overlap.

mod device;
mod texts;
mod timeline;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::json;
use tandem_domain::{Blocks, DEFAULT_DRAFT_HISTORY, DEFAULT_DRAFT_SHARE, DEFAULT_STEP_TOKENS};
use tandem_domain::{MAX_BRANCHES, Role, TokenId};
use tandem_engine::Draft;
use tandem_node::{DraftLength, Overlap, Settings, StepMode};
use tandem_proto::v1::structure::Form;
use tandem_proto::v1::{GenerateRequest, NodeTotals, Structure};
use tandem_tests::REAL_MODEL;
use tandem_tests::client::{Client, greedy, random_ids};
use tandem_tests::cluster::{Cluster, cpu, load_models, open};
use tandem_tests::tiny::Tiny;
use tandem_text::{TextAssets, Tokenizer};
use tempfile::TempDir;
use tokio::task::JoinSet;

use self::device::{LAYERS, PROMPT_TOKENS, Simulated};
use self::timeline::{Clock, Timeline, Usage};
use crate::report::{Report, Target};

const STREAMS: u64 = 256;
const ANSWER_TOKENS: std::ops::Range<u32> = 400..1600;
/// With fewer streams in its steps the host has an easier task, and the run does not count.
const FEWEST_RUNNING: f64 = 230.0;
const MOST_IDLE_PERCENT: f64 = 3.0;

/// A node's defaults, with room for all streams.
const SETTINGS: Settings = Settings {
    draft_length: DraftLength::Auto,
    draft_branches: MAX_BRANCHES,
    draft_history: DEFAULT_DRAFT_HISTORY,
    draft_share: DEFAULT_DRAFT_SHARE,
    ..Settings::untimed(Blocks(32_000), DEFAULT_STEP_TOKENS, 1)
};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// What `overlap` measures the host's time by; `thread` needs RAYON_NUM_THREADS=1
    #[arg(long, value_enum, default_value = "wall")]
    host_clock: Clock,
    /// The simulated device's microseconds for a step
    #[arg(long, default_value_t = 4000, value_parser = clap::value_parser!(u64).range(100..))]
    step_micros: u64,
    /// The steps that are measured in each case of `overlap`, after half as many that are not
    #[arg(long, default_value_t = 2000, value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..))]
    overlap_steps: usize,
    /// Runs only the cases of `overlap` whose title has this text
    #[arg(long, default_value = "")]
    overlap_cases: String,
    /// The tokenizer.json of the simulated model [default: SmolLM2's]
    #[arg(long)]
    tokenizer: Option<PathBuf>,
}

/// The simulated target and its draft of one layer.
struct Models {
    target: TempDir,
    draft: TempDir,
    scripts: Arc<[Vec<TokenId>]>,
}

impl Models {
    async fn new(tokenizer: Option<&Path>) -> anyhow::Result<Self> {
        let source = match tokenizer {
            Some(file) => crate::read(file)?,
            None => open(Path::new(REAL_MODEL)).await?.text.tokenizer,
        };
        let tokenizer =
            Tokenizer::new(&TextAssets { tokenizer: source.clone(), ..TextAssets::default() })?;
        let write = |layers| {
            let embeddings = tokenizer.vocab();
            let folder = Tiny { layers, embeddings, context: 2048, ..Tiny::default() }.save()?;
            std::fs::write(folder.path().join("tokenizer.json"), &source)?;
            std::fs::write(folder.path().join("tokenizer_config.json"), "{}")?;
            // No script has the last token.
            let config = folder.path().join("config.json");
            tandem_tests::tiny::edit_json(&config, &json!({"eos_token_id": embeddings - 1}));
            anyhow::Ok(folder)
        };
        Ok(Self { target: write(LAYERS)?, draft: write(1)?, scripts: texts::scripts(&tokenizer)? })
    }
}

/// Streams one answer after another. It returns only with an error.
async fn stream(client: Client, number: u64, has_grammar: bool) -> anyhow::Result<()> {
    let mut rng = fastrand::Rng::with_seed(number);
    let form = Some(Form::JsonSchema(texts::schema().to_string()));
    let structure = has_grammar.then(|| Structure { form, ..Structure::default() });
    loop {
        let seed = rng.u64(..);
        let request = GenerateRequest {
            structure: structure.clone(),
            ignore_eos: false,
            // Scripts recur, and n-grams must not find them in earlier answers.
            cache_salt: seed.to_string(),
            ..greedy(random_ids(PROMPT_TOKENS, seed), rng.u32(ANSWER_TOKENS))
        };
        let mut events = client.stream(request).await;
        while events.message().await?.is_some() {}
    }
}

/// Totals at one moment.
struct Progress {
    usage: Usage,
    totals: NodeTotals,
    running: u32,
}

/// Waits until the device has run so many steps.
async fn progress_at(steps: usize, device: &Simulated, client: &Client) -> Progress {
    while device.timeline().usage.steps < steps {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    // A status lags by less than a step.
    let node = client.nodes().await.remove(0);
    let totals = node.totals.unwrap_or_default();
    Progress { usage: device.timeline().usage, totals, running: node.running }
}

struct Figures {
    idle_percent: f64,
    tokens_per_second: f64,
    host_millis_per_step: f64,
    /// The part of the tokens that were drafted.
    drafted_percent: f64,
    /// Fewer than all, if the clients fall behind the node.
    running: f64,
}

async fn measure(
    options: &Options,
    models: &Models,
    draft: Draft<&Path>,
    has_grammar: bool,
    overlap: Overlap,
) -> anyhow::Result<Figures> {
    let step = Duration::from_micros(options.step_micros);
    let timeline = Timeline::new(options.host_clock);
    let device = Simulated::new(cpu(), step, Arc::clone(&models.scripts), timeline);
    let loaded = load_models(device.clone(), models.target.path(), draft).await;
    let cluster = Cluster::of(&loaded, Settings { overlap, ..SETTINGS }, &[Role::Decode]).await;
    let mut streams = JoinSet::new();
    for number in 0..STREAMS {
        streams.spawn(stream(Client::connect(&cluster.grpc).await, number, has_grammar));
    }
    let steps = options.overlap_steps;
    let window = async {
        let start = progress_at(steps / 2, &device, &cluster.client).await;
        let end = progress_at(start.usage.steps + steps, &device, &cluster.client).await;
        (start, end)
    };
    let (start, end) = tokio::select! {
        window = window => window,
        ended = streams.join_next() => {
            ended.context("there are streams")???;
            unreachable!("a stream ends only with an error")
        }
    };
    let idle = (end.usage.idle - start.usage.idle).as_secs_f64();
    let elapsed = idle + (end.usage.busy - start.usage.busy).as_secs_f64();
    let host = elapsed - (end.usage.waited - start.usage.waited).as_secs_f64();
    let tokens = (end.totals.generated_tokens - start.totals.generated_tokens) as f64;
    let accepted = (end.totals.accepted_tokens - start.totals.accepted_tokens) as f64;
    Ok(Figures {
        idle_percent: 100.0 * idle / elapsed,
        tokens_per_second: tokens / elapsed,
        host_millis_per_step: 1e3 * host / (end.usage.steps - start.usage.steps) as f64,
        drafted_percent: 100.0 * accepted / tokens,
        running: f64::from(start.running + end.running) / 2.0,
    })
}

pub async fn run(options: &Options, report: &mut Report) -> anyhow::Result<()> {
    let has_one_mask_thread = std::env::var("RAYON_NUM_THREADS").is_ok_and(|count| count == "1");
    ensure!(
        options.host_clock == Clock::Wall || has_one_mask_thread,
        "--host-clock thread would miss the masks of other threads; set RAYON_NUM_THREADS=1"
    );
    let models = Models::new(options.tokenizer.as_deref()).await?;
    println!("{STREAMS} streams on a simulated device of {} µs a step", options.step_micros);
    let drafts = [
        ("no draft", Draft::None),
        ("n-grams", Draft::Ngram),
        ("a draft model", Draft::Model(models.draft.path())),
    ];
    for has_grammar in [false, true] {
        for (name, draft) in &drafts {
            let name = format!("{name}, {}", if has_grammar { "JSON schema" } else { "free text" });
            let mut cases = vec![("serial", Overlap::OFF), ("auto", Overlap::Auto)];
            if *draft != Draft::None {
                cases.push(("micro-batches", Overlap::Always(StepMode::MicroBatches)));
            }
            for (case, overlap) in cases {
                let title = format!("{name}, {case}");
                if !title.contains(&options.overlap_cases) {
                    continue;
                }
                println!("{title}");
                let figures =
                    measure(options, &models, draft.clone(), has_grammar, overlap).await?;
                let target = match overlap {
                    Overlap::Auto => Target::AtMost(MOST_IDLE_PERCENT),
                    Overlap::Always(_) => Target::None,
                };
                let mut line = |what: &str, value, target| report.line(what, [value], target);
                line("device idle, %", figures.idle_percent, target);
                line("thousand tokens/s", figures.tokens_per_second / 1e3, Target::None);
                line("engine thread, ms a step", figures.host_millis_per_step, Target::None);
                line("tokens from drafts, %", figures.drafted_percent, Target::None);
                line("streams in steps", figures.running, Target::AtLeast(FEWEST_RUNNING));
            }
        }
    }
    Ok(())
}
