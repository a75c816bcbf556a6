//! What traces, logs and scrapes cost. A few percent are within the noise of any throughput, so the cost is
//! also taken as the processor time that they add to a model that needs almost none.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures_util::{StreamExt, stream};
use tandem_tests::client::{Client, greedy, random_ids};
use tandem_tests::otlp::Collector;
use tandem_tests::process::{Server, command, path};
use tandem_tests::tiny::Tiny;

use crate::report::{Report, Target};

const STREAMS: usize = 8;

struct Contender {
    server: Server,
    client: Client,
    is_scraped: bool,
}

impl Contender {
    /// With a `collector`, every request is traced and logged as JSON, and the metrics are read every second.
    async fn start(model: &str, collector: Option<&str>) -> anyhow::Result<Self> {
        let flags = ["up", "--draft", "none", "--kv-memory", "64MiB", "--model", model];
        let mut up = command(env!("CARGO_BIN_EXE_tandem"), &flags);
        up.env("TANDEM_LOG_FORMAT", "json");
        up.env("TANDEM_LOG", collector.map_or("off", |_| "tandem=info"))
            .env("no_proxy", "127.0.0.1");
        up.envs(collector.map(|url| ("OTEL_EXPORTER_OTLP_ENDPOINT", url)));
        up.stderr(tempfile::tempfile()?);
        let server = Server::start_unheard(up).await;
        Ok(Self {
            client: Client::connect(&server.address).await,
            server,
            is_scraped: collector.is_some(),
        })
    }

    /// Of all its threads, in seconds.
    fn processor_time(&self) -> anyhow::Result<f64> {
        let stat = std::io::read_to_string(File::open(format!(
            "/proc/{}/stat",
            self.server.child.id().unwrap_or(0)
        ))?)?;
        let fields = stat.rsplit_once(") ").context("it has ended")?.1.split(' ');
        Ok(fields.skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0)
    }

    /// Seconds of the clock and of the processor for each request.
    async fn serve(&self, requests: u64, round: u64) -> anyhow::Result<[f64; 2]> {
        let start = Instant::now();
        let before = self.processor_time()?;
        let load = stream::iter(0..requests).for_each_concurrent(STREAMS, async |number| {
            self.client.generate(greedy(random_ids(32, round * requests + number), 32)).await;
        });
        let scrape = async {
            let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
            loop {
                if self.is_scraped {
                    client
                        .get(format!("http://{}/metrics", self.server.http))
                        .send()
                        .await?
                        .error_for_status()?
                        .bytes()
                        .await?;
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! {
            () = load => Ok([start.elapsed().as_secs_f64(), self.processor_time()? - before].map(|time| time / requests as f64)),
            failure = scrape => failure,
        }
    }
}

/// For each round: with no telemetry, with a collector, and with one that never answers.
async fn take_turns(model: &str, requests: u64, rounds: u32) -> anyhow::Result<Vec<[[f64; 2]; 3]>> {
    let collector = Collector::start().await;
    let (_silent, dead) = tandem_tests::cluster::port().await;
    let mut contenders = Vec::new();
    let mut times = Vec::new();
    for url in [None, Some(&*collector.url), Some(&format!("http://{dead}"))] {
        contenders.push(Contender::start(model, url).await?);
    }
    for round in 0..=rounds as usize {
        let mut row = [[0.0; 2]; 3];
        for turn in (0..3).map(|turn| (turn + round) % 3) {
            row[turn] = contenders[turn].serve(requests, round as u64).await?;
        }
        times.push(row);
    }
    ensure!(
        collector.spans(|all| !all.is_empty()).await.len() as u64 > requests,
        "too few spans came"
    );
    Ok(times.split_off(1))
}

pub async fn run(rounds: u32, report: &mut Report) -> anyhow::Result<()> {
    println!("Telemetry, with {STREAMS} streams of 32 tokens in and 32 out");
    let real = take_turns(tandem_tests::REAL_MODEL, 16, rounds).await?;
    let bare = take_turns(path(&Tiny::default().write()), 1000, rounds).await?;
    let whole = report.line(
        "SmolLM2-135M: processor ms a request",
        real.iter().map(|row| row[0][1] * 1e3),
        Target::None,
    );
    report.line("a tiny model: the same", bare.iter().map(|row| row[0][1] * 1e3), Target::None);
    for (index, name) in [(1, "a collector"), (2, "a dead collector")] {
        let added = || bare.iter().map(|row| (row[index][1] - row[0][1]) * 1e3);
        report.line(
            &format!("{name}: throughput / without"),
            real.iter().map(|row| row[0][0] / row[index][0]),
            Target::None,
        );
        report.line(&format!("{name}: processor ms added"), added(), Target::None);
        report.line(
            &format!("{name}: % of SmolLM2-135M's"),
            added().map(|ms| 100.0 * ms / whole),
            Target::AtMost(1.0),
        );
    }
    Ok(())
}
