//! Two `tandem up` processes, with and without the draft, that answer the same prompts in turn.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, ensure};
use tandem_kernels::Backend;
use tandem_kernels::cpu::probe::BandwidthProbe;
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_model::{Checkpoint, Quantize};
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::{Figures, GenerateRequest, KvPool, Token};
use tandem_tests::REAL_MODEL as DRAFT;
use tandem_tests::client::{Client, bits, chat, greedy};
use tandem_tests::cluster::{open, quantized};
use tandem_tests::llama::gguf;
use tandem_tests::process::{Server, command};

use crate::TARGET;
use crate::report::{Report, Target};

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

struct Pair {
    plain: Answer,
    drafted: Answer,
    bandwidth: f64,
}

impl Setup {
    pub async fn run(&self, prompts: &[String], report: &mut Report) -> anyhow::Result<()> {
        let models = [open(Path::new(TARGET)).await?, open(Path::new(DRAFT)).await?];
        let began = Instant::now();
        let (server, drafted) = self.start(TARGET, &["--draft", DRAFT]).await;
        let start_seconds = began.elapsed().as_secs_f64();
        let at_start = self.memory(&server, &drafted, &models).await?;
        let (_plain_server, plain) = self.start(TARGET, &["--draft", "none"]).await;

        let (mut pairs, mut at_worst) = (Vec::new(), at_start);
        for prompt in prompts {
            let (plain, bandwidth) =
                (self.ask(&plain, prompt).await?, self.probe.measure(&self.cpu));
            let pair = Pair { plain, bandwidth, drafted: self.ask(&drafted, prompt).await? };
            ensure!(
                bits(&pair.plain.tokens) == bits(&pair.drafted.tokens),
                "the draft changed an answer"
            );
            at_worst = at_worst.max(self.memory(&server, &drafted, &models).await?);
            pairs.push(pair);
        }
        self.fill_a_step(&drafted).await?;
        at_worst = at_worst.max(self.memory(&server, &drafted, &models).await?);

        let sum = |figure: fn(&Pair) -> f64| pairs.iter().map(figure).sum::<f64>();
        let plain_rate = sum(|p| p.plain.decoded) / sum(|p| p.plain.decoding);
        let drafted_rate = sum(|p| p.drafted.decoded) / sum(|p| p.drafted.decoding);
        let tokens = sum(|p| p.plain.tokens.len() as f64);
        let steps = sum(|p| p.drafted.tokens.len() as f64 / p.drafted.figures.accept_length);
        let read = |p: &Pair| {
            models[0].weight_bytes as f64 * p.plain.decoded / p.plain.decoding / p.bandwidth
        };
        let decoded = pairs.iter().filter(|pair| pair.plain.decoded > 0.0);
        ensure!(decoded.clone().next().is_some(), "the answers are too short to time");

        println!(
            "Through `tandem up`, {} prompts, {tokens} tokens, greedy, equal bits with and without the draft",
            pairs.len()
        );
        report.line("plain decoding, tokens/s", [plain_rate], Target::None);
        report.line("with the draft, tokens/s", [drafted_rate], Target::None);
        report.line("accept length", [tokens / steps], Target::None);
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
        report.line(
            "decoding with the draft / without",
            [drafted_rate / plain_rate],
            Target::AtLeast(1.7),
        );
        report.line(
            "the same, prefill included",
            [sum(|p| p.plain.seconds) / sum(|p| p.drafted.seconds)],
            Target::None,
        );
        report.line("peak resident memory / bound, at start", [at_start], Target::AtMost(1.0));
        report.line("peak resident memory / bound, at worst", [at_worst], Target::AtMost(1.0));
        report.line("start from downloaded files, s", [start_seconds], Target::AtMost(15.0));
        Ok(())
    }

    /// The peak memory of quantized models with the default draft, from their loading on.
    pub async fn run_quantized(&self, report: &mut Report) -> anyhow::Result<()> {
        println!("Through `tandem up`: peak resident memory / bound");
        let file = gguf(TARGET, "Q4_K_M").await?.display().to_string();
        for (name, model, quantize) in [
            ("int8", TARGET, Some(Quantize::Int8)),
            ("int4", TARGET, Some(Quantize::Int4)),
            ("Q4_K_M", &file, None),
        ] {
            let models = [
                quantized(Path::new(model), quantize).await,
                quantized(Path::new(DRAFT), quantize).await,
            ];
            let flags = ["--draft", DRAFT, "--quantize", name];
            let began = Instant::now();
            let (server, client) =
                self.start(model, &flags[..if quantize.is_some() { 4 } else { 2 }]).await;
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
        self.ask(client, &"Count these words. ".repeat(400)).await.map(drop)
    }

    async fn start(&self, model: &str, flags: &[&str]) -> (Server, Client) {
        let isa = self.isa.to_string();
        let args =
            [&["up", "--model", model, "--cpu-isa", &isa, "--grpc", "127.0.0.1:0"], flags].concat();
        let server = Server::start(command(env!("CARGO_BIN_EXE_tandem"), &args)).await;
        let client = Client::connect(&server.address).await;
        (server, client)
    }

    async fn ask(&self, client: &Client, prompt: &str) -> anyhow::Result<Answer> {
        let request =
            GenerateRequest { ignore_eos: false, ..greedy(chat(prompt), self.max_tokens) };
        let (sent, mut first, mut answer) = (Instant::now(), None::<Instant>, Answer::default());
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
        models: &[Checkpoint; 2],
    ) -> anyhow::Result<f64> {
        let kv_bytes = |pool: Option<KvPool>, model: &Checkpoint| {
            let block = self.cpu.page_bytes(model.config.heads) * model.config.layers;
            pool.map_or(0, |pool| pool.used + pool.cached) * block as u64
        };
        let nodes = client.wait_until_idle(0).await;
        let kv: u64 = nodes
            .iter()
            .map(|n| kv_bytes(n.target_kv, &models[0]) + kv_bytes(n.draft_kv, &models[1]))
            .sum();
        let bound =
            1.15 * (models[0].weight_bytes + models[1].weight_bytes) as f64 + kv as f64 + 300e6;
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", server.child.id().unwrap_or(0)));
        let status = status.context("measuring memory needs Linux")?;
        let peak = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
        Ok(peak.context("no VmHWM")?.parse::<f64>()? * 1024.0 / bound)
    }
}
