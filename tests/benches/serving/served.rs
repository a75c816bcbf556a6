//! Two `tandem up` processes, with and without the draft, that answer the same prompts in turn.

use std::path::Path;
use std::time::Instant;

use anyhow::ensure;
use tandem_checkpoint::{Checkpoint, Quantize};
use tandem_kernels::Device;
use tandem_kernels::cpu::probe::BandwidthProbe;
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::{Figures, GenerateRequest, KvPool, Sampling, Token};
use tandem_tests::REAL_MODEL as DRAFT;
use tandem_tests::client::{Client, bits, chat, greedy};
use tandem_tests::cluster::quantized;
use tandem_tests::llama::gguf;
use tandem_tests::process::{Server, command};

use crate::bare::Bare;
use crate::report::{Report, Target};
use crate::rows::time_pass;
use crate::speculation::rival;
use crate::{EXPERTS_TARGET, TARGET};

/// Tokens before the rows of a pass that is timed.
const CONTEXT: usize = 128;

pub struct Setup {
    pub cpu: Cpu,
    pub isa: Isa,
    pub probe: BandwidthProbe,
    pub max_tokens: u32,
}

#[derive(Default)]
struct Answer {
    tokens: Vec<Token>,
    /// The tokens after the first delta, and the seconds that they took.
    decoded: f64,
    decoding: f64,
    seconds: f64,
    figures: Figures,
}

/// One prompt's answers.
struct Pair {
    plain: Answer,
    drafted: Answer,
    bandwidth: f64,
    /// The seconds of the target's passes, from one row up, and of the draft's for one.
    passes: (Vec<f64>, f64),
}

/// The speed-up that the draft has to give a greedy answer, with AVX2 and with AVX-512, and with an int4 target.
const SPEED_UPS: [f64; 2] = [2.3, 2.8];
const INT4_SPEED_UP: f64 = 1.5;

/// The temperatures, each with the part of that speed-up that it has to keep.
const TEMPERATURES: [(f32, f64); 2] = [(0.0, 1.0), (0.8, 0.9)];

/// llama.cpp answers one prompt in so many, at each of its settings.
const RIVAL_EVERY: usize = 3;

impl Pair {
    /// What the drafted answer's steps would take if they computed only the draft tokens that were accepted.
    fn least_seconds(&self) -> f64 {
        let length = self.drafted.figures.accept_length;
        let (target, draft) = &self.passes;
        let below = (length as usize).min(target.len() - 1);
        let verifying =
            target[below - 1] + (length - below as f64) * (target[below] - target[below - 1]);
        self.drafted.decoded / length * (verifying + (length - 1.0) * draft)
    }
}

fn rate<'a>(answers: impl Iterator<Item = &'a Answer> + Clone) -> f64 {
    answers.clone().map(|answer| answer.decoded).sum::<f64>()
        / answers.map(|answer| answer.decoding).sum::<f64>()
}

fn compare(
    pairs: &[Pair],
    target: f64,
    weight_bytes: u64,
    report: &mut Report,
) -> anyhow::Result<()> {
    let sum = |figure: fn(&Pair) -> f64| pairs.iter().map(figure).sum::<f64>();
    let plain = rate(pairs.iter().map(|p| &p.plain));
    let drafted = rate(pairs.iter().map(|p| &p.drafted));
    let steps = sum(|p| p.drafted.tokens.len() as f64 / p.drafted.figures.accept_length);
    let read = |p: &Pair| weight_bytes as f64 * p.plain.decoded / p.plain.decoding / p.bandwidth;
    let decoded = pairs.iter().filter(|pair| pair.plain.decoded > 0.0);
    ensure!(decoded.clone().next().is_some(), "the answers are too short to time");
    report.line("plain decoding, tokens/s", [plain], Target::None);
    report.line("with the draft, tokens/s", [drafted], Target::None);
    let rows = sum(|p| f64::from(p.drafted.figures.drafted_tokens)) / steps + 1.0;
    report.line("rows a step", [rows], Target::None);
    report.line("accept length", [sum(|p| p.plain.tokens.len() as f64) / steps], Target::None);
    report.line(
        "draft share",
        pairs.iter().map(|p| p.drafted.figures.draft_time_share),
        Target::None,
    );
    report.line(
        "plain decoding: weights read / bandwidth",
        decoded.map(read),
        Target::AtLeast(0.8),
    );
    report.line("decoding with the draft / without", [drafted / plain], Target::AtLeast(target));
    let ceiling = sum(|p| p.drafted.decoded * p.passes.0[0]) / sum(Pair::least_seconds);
    report.line("  its ceiling, with no draft token wasted", [ceiling], Target::None);
    report.line(
        "  prefill included",
        [sum(|p| p.plain.seconds) / sum(|p| p.drafted.seconds)],
        Target::None,
    );
    Ok(())
}

impl Setup {
    pub async fn run(
        &self,
        prompts: &[String],
        with_rival: bool,
        report: &mut Report,
    ) -> anyhow::Result<()> {
        let mut bare = [
            Bare::load(&self.cpu, Path::new(TARGET), None, 2 * CONTEXT).await?,
            Bare::load(&self.cpu, Path::new(DRAFT), Some(Quantize::Int5), 2 * CONTEXT).await?,
        ];
        let models = bare.each_ref().map(|bare| bare.checkpoint.clone());
        let began = Instant::now();
        let (server, drafted) = self.start(&[]).await;
        let start_seconds = began.elapsed().as_secs_f64();
        let at_start = self.memory(&server, &drafted, &models).await?;
        let (plain_server, plain) = self.start(&["--draft", "none"]).await;

        let mut at_worst = at_start;
        let mut rivals = [[0.0; 2]; rival::SETTINGS.len()];
        let speed_up = SPEED_UPS[usize::from(matches!(self.isa, Isa::Avx512 | Isa::Avx512Bf16))];
        for (temperature, part) in TEMPERATURES {
            let mut pairs = Vec::new();
            let with_rival = with_rival && temperature == 0.0;
            for (index, prompt) in prompts.iter().enumerate() {
                pairs
                    .push(self.ask_both([&plain, &drafted], &mut bare, prompt, temperature).await?);
                at_worst = at_worst.max(self.memory(&server, &drafted, &models).await?);
                for (sums, settings) in rivals
                    .iter_mut()
                    .zip(rival::SETTINGS)
                    .filter(|_| with_rival && index % RIVAL_EVERY == 0)
                {
                    let [tokens, seconds] = rival::ask(prompt, self.max_tokens, settings).await?;
                    *sums = [sums[0] + tokens, sums[1] + seconds];
                }
            }
            let tokens: usize = pairs.iter().map(|pair| pair.plain.tokens.len()).sum();
            println!(
                "Through `tandem up` at temperature {temperature}: {} prompts, {tokens} tokens, equal bits with and without the draft",
                pairs.len()
            );
            compare(&pairs, speed_up * part, models[0].weight_bytes, report)?;
            if with_rival {
                let rates =
                    rivals.iter().zip(rival::SETTINGS).map(|([tokens, seconds], settings)| {
                        report.line(
                            &format!("llama.cpp at {settings:?}, tokens/s"),
                            [tokens / seconds],
                            Target::None,
                        )
                    });
                let best = rates.fold(0.0, f64::max);
                let ours = rate(pairs.iter().step_by(RIVAL_EVERY).map(|p| &p.drafted));
                report.line(
                    "Tandem / the best of them, on their prompts",
                    [ours / best],
                    Target::AtLeast(1.5),
                );
            }
        }
        self.fill_a_step(&drafted).await?;
        at_worst = at_worst.max(self.memory(&server, &drafted, &models).await?);
        report.line("peak resident memory / bound, at start", [at_start], Target::AtMost(1.0));
        report.line("peak resident memory / bound, at worst", [at_worst], Target::AtMost(1.0));
        report.line("start from downloaded files, s", [start_seconds], Target::AtMost(15.0));
        drop((server, plain_server));

        bare[0] =
            Bare::load(&self.cpu, Path::new(TARGET), Some(Quantize::Int4), 2 * CONTEXT).await?;
        let (_server, drafted) = self.start(&["--quantize", "int4"]).await;
        let (_plain_server, plain) = self.start(&["--quantize", "int4", "--draft", "none"]).await;
        let mut pairs = Vec::new();
        for prompt in prompts {
            pairs.push(self.ask_both([&plain, &drafted], &mut bare, prompt, 0.0).await?);
        }
        println!("Through `tandem up --quantize int4` at temperature 0");
        compare(&pairs, INT4_SPEED_UP, bare[0].checkpoint.weight_bytes, report)
    }

    /// Asks the server with no draft and then the one with it, and times the target's and the draft's passes.
    async fn ask_both(
        &self,
        [plain, drafted]: [&Client; 2],
        [target, draft]: &mut [Bare; 2],
        prompt: &str,
        temperature: f32,
    ) -> anyhow::Result<Pair> {
        let plain = self.ask(plain, prompt, temperature).await?;
        let bandwidth = self.probe.measure(&self.cpu);
        let drafted = self.ask(drafted, prompt, temperature).await?;
        ensure!(bits(&plain.tokens) == bits(&drafted.tokens), "the draft changed an answer");
        let of_target = (1..=8).map(|rows| time_pass(target, rows)).collect::<Result<_, _>>()?;
        Ok(Pair { plain, bandwidth, drafted, passes: (of_target, time_pass(draft, 1)?) })
    }

    /// The peak memory of quantized models and of a mixture of experts, from their loading on.
    pub async fn run_quantized(&self, report: &mut Report) -> anyhow::Result<()> {
        println!("Through `tandem up`: peak resident memory / bound");
        let file = gguf(TARGET, "Q4_K_M").await?.display().to_string();
        let experts_file = gguf(EXPERTS_TARGET, "Q4_K_M").await?.display().to_string();
        for (name, model, quantize, draft) in [
            ("int8", TARGET, Some(Quantize::Int8), Some(DRAFT)),
            ("int4", TARGET, Some(Quantize::Int4), Some(DRAFT)),
            ("Q4_K_M", &file, None, Some(DRAFT)),
            ("experts, bf16", EXPERTS_TARGET, None, None),
            ("experts, int8", EXPERTS_TARGET, Some(Quantize::Int8), None),
            ("experts, int4", EXPERTS_TARGET, Some(Quantize::Int4), None),
            ("experts, Q4_K_M", &experts_file, None, None),
        ] {
            let mut models = vec![quantized(Path::new(model), quantize).await];
            if let Some(draft) = draft {
                models.push(quantized(Path::new(draft), Some(Quantize::Int5)).await);
            }
            let bits = quantize.map_or("none".into(), |bits| format!("{bits:?}").to_lowercase());
            let flags = ["--model", model, "--draft", draft.unwrap_or("none"), "--quantize", &bits];
            let began = Instant::now();
            let (server, client) = self.start(&flags).await;
            let seconds = began.elapsed().as_secs_f64();
            let at_start = self.memory(&server, &client, &models).await?;
            self.fill_a_step(&client).await?;
            let in_use = self.memory(&server, &client, &models).await?;
            report.line(&format!("{name}: after loading"), [at_start], Target::AtMost(1.0));
            report.line("  after a long prompt", [in_use], Target::AtMost(1.0));
            report.line("  start from downloaded files, s", [seconds], Target::None);
        }
        Ok(())
    }

    /// A long prompt touches all the buffers of a step.
    async fn fill_a_step(&self, client: &Client) -> anyhow::Result<()> {
        self.ask(client, &"Count these words. ".repeat(400), 0.0).await.map(drop)
    }

    async fn start(&self, flags: &[&str]) -> (Server, Client) {
        let isa = self.isa.to_string();
        let args = [&["up", "--cpu-isa", &isa, "--grpc", "127.0.0.1:0"], flags].concat();
        let server = Server::start(command(env!("CARGO_BIN_EXE_tandem"), &args)).await;
        let client = Client::connect(&server.address).await;
        (server, client)
    }

    async fn ask(&self, client: &Client, prompt: &str, temperature: f32) -> anyhow::Result<Answer> {
        let sampling = Some(Sampling { temperature: Some(temperature), ..Sampling::default() });
        let seed = Some(1);
        let request = GenerateRequest {
            ignore_eos: false,
            sampling,
            seed,
            // Else the greedy answer would draft the sampled one.
            cache_salt: temperature.to_string(),
            ..greedy(chat(prompt), self.max_tokens)
        };
        let sent = Instant::now();
        let mut first = None::<Instant>;
        let mut answer = Answer::default();
        let mut events = client.stream(request).await;
        while let Some(event) = events.message().await? {
            match event.event {
                Some(Event::Delta(delta)) => {
                    answer.decoded += first.map_or(0.0, |_| delta.tokens.len() as f64);
                    answer.decoding =
                        first.get_or_insert_with(Instant::now).elapsed().as_secs_f64();
                    answer.tokens.extend(delta.tokens);
                }
                Some(Event::Finished(finished)) => {
                    answer.figures = finished.figures.unwrap_or_default()
                }
                _ => {}
            }
        }
        answer.seconds = sent.elapsed().as_secs_f64();
        Ok(answer)
    }

    /// The process's peak resident memory over 1.15 × weights + KV that holds tokens + 300 MB.
    async fn memory(
        &self,
        server: &Server,
        client: &Client,
        models: &[Checkpoint],
    ) -> anyhow::Result<f64> {
        let kv_bytes = |pool: Option<KvPool>, model: &Checkpoint| {
            let block = self.cpu.page_bytes(model.spec.heads()) * model.spec.layers.len();
            pool.map_or(0, |pool| pool.used + pool.cached) * block as u64
        };
        let nodes = client.wait_until_idle(0).await;
        let pools =
            nodes.iter().flat_map(|node| [node.target_kv, node.draft_kv].into_iter().zip(models));
        let kv: u64 = pools.map(|(pool, model)| kv_bytes(pool, model)).sum();
        let weights: u64 = models.iter().map(|model| model.weight_bytes).sum();
        let bound = 1.15 * weights as f64 + kv as f64 + 300e6;
        Ok(crate::site::megabytes(&server.child, "VmHWM")? * 1e6 / bound)
    }
}
