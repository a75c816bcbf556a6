//! What dividing a model among ranks costs on a CPU, in speed and in memory.

use std::time::Instant;

use anyhow::{Context, ensure};
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::{Rank, Token};
use tandem_tests::client::{Client, bits, chat, greedy};
use tandem_tests::process::{Server, command};

use crate::report::{Report, Target};
use crate::site::megabytes;
use crate::{EXPERTS_TARGET, TARGET};

const ANSWER_TOKENS: u32 = 48;

/// A `tandem up` with all of the machine's threads.
struct Node {
    server: Server,
    client: Client,
}

/// In bytes.
struct Memory {
    /// Of the whole process, up to the end of loading.
    peak: f64,
    /// Of the rank that has most.
    weights: f64,
    kv: f64,
}

impl Node {
    async fn start(model: &str, quantize: &str, width: usize) -> Self {
        let line = format!(
            "up --device cpu --model {model} --quantize {quantize} --tensor-parallel {width} \
             --draft none --prefill 0 --kv-memory 256MiB --grpc 127.0.0.1:0"
        );
        let args = Vec::from_iter(line.split_whitespace());
        let server = Server::start(command(env!("CARGO_BIN_EXE_tandem"), &args)).await;
        Self { client: Client::connect(&server.address).await, server }
    }

    async fn memory(&self) -> anyhow::Result<Memory> {
        let ranks = self.client.nodes().await.remove(0).ranks;
        let most = |bytes: fn(&Rank) -> u64| ranks.iter().map(bytes).max().context("no ranks");
        Ok(Memory {
            peak: megabytes(&self.server.child, "VmHWM")? * 1e6,
            weights: most(|rank| rank.weight_bytes)? as f64,
            kv: most(|rank| rank.kv_bytes)? as f64,
        })
    }

    /// An answer, and its tokens a second after the first.
    async fn decode(&self, prompt: &str) -> anyhow::Result<(Vec<Token>, f64)> {
        let mut events = self.client.stream(greedy(chat(prompt), ANSWER_TOKENS)).await;
        let mut tokens = Vec::new();
        let mut first = None;
        while let Some(event) = events.message().await? {
            if let Some(Event::Delta(delta)) = event.event {
                tokens.extend(delta.tokens);
                first.get_or_insert((Instant::now(), tokens.len()));
            }
        }
        let (began, before) = first.context("the answer is empty")?;
        let rate = (tokens.len() - before) as f64 / began.elapsed().as_secs_f64();
        Ok((tokens, rate))
    }
}

fn compare_memory(whole: &Memory, divided: &Memory, width: usize, report: &mut Report) {
    for (name, ratio) in [
        ("a rank's weights / its share", divided.weights * width as f64 / whole.weights),
        ("a rank's KV / its share", divided.kv * width as f64 / whole.kv),
        ("peak while loading / one rank's", divided.peak / whole.peak),
    ] {
        report.line(&format!("width {width}: {name}"), [ratio], Target::AtMost(1.1));
    }
}

pub async fn run(prompts: &[String], rounds: u32, report: &mut Report) -> anyhow::Result<()> {
    for (model, quantize) in [(TARGET, "none"), (TARGET, "int4"), (EXPERTS_TARGET, "none")] {
        println!("{model} with --quantize {quantize}, divided among ranks");
        let one = Node::start(model, quantize, 1).await;
        let whole = one.memory().await?;
        let four = Node::start(model, quantize, 4).await.memory().await?;
        let two = Node::start(model, quantize, 2).await;
        compare_memory(&whole, &two.memory().await?, 2, report);
        compare_memory(&whole, &four, 4, report);

        let mut rates = Vec::new();
        for prompt in prompts.iter().cycle().take(rounds as usize) {
            let (want, one_rank) = one.decode(prompt).await?;
            let (got, two_ranks) = two.decode(prompt).await?;
            ensure!(bits(&got) == bits(&want), "the width changed an answer");
            rates.push([one_rank, two_ranks]);
        }
        report.line("one rank, tokens/s", rates.iter().map(|[one, _]| *one), Target::None);
        let ratios = rates.iter().map(|[one, two]| two / one);
        report.line("two ranks / one rank", ratios, Target::AtLeast(0.9));
    }
    Ok(())
}
