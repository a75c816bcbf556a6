//! The router alone on one core, in front of a node that costs nothing. The node and the clients
//! share another core.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};
use tandem_proto::internal::DecodeRequest;
use tandem_proto::internal::node_client::NodeClient;
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::{FinishReason, GenerateRequest};
use tandem_tests::client::{Client, chat, sampled};
use tandem_tests::http::{Http, with};
use tandem_tests::process::Server;
use tandem_tests::scripted::{Scripted, Steps, assets, step};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::report::{Report, Target};
use crate::site::Site;

const CHAT: &str = "/v1/chat/completions";
const QUESTION: &str = "Explain in three sentences why the sky is blue.";
const STREAMS: usize = 1000;
const SHORT_REQUESTS: usize = 2000;
const WINDOW: Duration = Duration::from_secs(1);

/// The seed is the pause between two steps, in milliseconds.
fn script(request: DecodeRequest) -> Steps {
    paced(request.max_tokens, Duration::from_millis(request.seed))
}

/// One token a step, which is the most work for a token.
pub fn paced(tokens: u32, pause: Duration) -> Steps {
    let start = tokio::time::Instant::now();
    let steps = stream::iter(0..tokens).then(move |number| async move {
        if !pause.is_zero() {
            tokio::time::sleep_until(start + pause * number).await;
        }
        let finish =
            if number + 1 == tokens { FinishReason::Length } else { FinishReason::Unspecified };
        Ok(step(&[1000 + number % 1000], finish))
    });
    steps.boxed()
}

fn body(max_tokens: u32, pause: u64) -> Value {
    json!({"messages": [{"role": "user", "content": QUESTION}], "max_tokens": max_tokens, "seed": pause})
}

/// Milliseconds for each of many calls, in order of size.
async fn time(mut call: impl AsyncFnMut()) -> Vec<f64> {
    let mut times = Vec::new();
    for _ in 0..SHORT_REQUESTS {
        let start = Instant::now();
        call().await;
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    times
}

/// Sends a request for a stream, on a connection of its own.
async fn open(address: &str, body: &Value) -> TcpStream {
    let mut socket = TcpStream::connect(address).await.unwrap();
    let body = with(body, &json!({"stream": true})).to_string();
    let request = format!(
        "POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    socket.write_all(request.as_bytes()).await.unwrap();
    socket
}

struct Bench {
    router: Server,
    client: Client,
    http: Http,
    rounds: u32,
}

pub async fn run(rounds: u32, report: &mut Report) -> anyhow::Result<()> {
    println!("The router on one core, with a node that costs nothing");
    let site = Site::start().await?;
    let _node = Scripted::start(&site.placement().await?, assets(None).await, script).await;
    let router = site.serve("0", "router --grpc 127.0.0.1:0").await;
    let client = Client::connect(&router.address).await;
    let http = Http::new(&router.http);
    let node = client.wait_until("the node has joined", |nodes| nodes.len() == 1).await.remove(0);

    let bench = Bench { router, client, http, rounds };
    bench.short_requests(&node.address, report).await?;
    bench.streams(report).await;
    bench.neighbours(report).await;
    Ok(())
}

impl Bench {
    async fn short_over_http(&self) -> Vec<f64> {
        let body = body(1, 0);
        time(async || drop(self.http.post(CHAT, &body).await)).await
    }

    async fn short_requests(&self, node: &str, report: &mut Report) -> anyhow::Result<()> {
        let mut node = NodeClient::connect(format!("http://{node}")).await?;
        let direct = time(async || {
            let request =
                DecodeRequest { prompt: vec![7; 40], max_tokens: 1, ..Default::default() };
            let mut replies = node.decode(request).await.unwrap().into_inner();
            while replies.message().await.unwrap().is_some() {}
        });
        let direct = direct.await[SHORT_REQUESTS / 2];
        let grpc =
            time(async || drop(self.client.generate(sampled(chat(QUESTION), 1, 0)).await)).await;
        report.line("short request straight to the node, ms", [direct], Target::None);
        for (front, times) in [("HTTP", self.short_over_http().await), ("gRPC", grpc)] {
            let added = times.into_iter().map(|time| time - direct);
            report.line(
                &format!("added by the router over {front}, ms"),
                added,
                Target::AtMost(1.0),
            );
        }
        Ok(())
    }

    async fn streams(&self, report: &mut Report) {
        for (pause, pace) in [(0, "flat out"), (16, "offered 62.5")] {
            for front in ["HTTP", "gRPC"] {
                let tokens = Arc::new(AtomicU64::new(0));
                let mut readers = JoinSet::new();
                for _ in 0..STREAMS {
                    let tokens = Arc::clone(&tokens);
                    match front {
                        "HTTP" => readers.spawn(count_events(
                            open(&self.router.http, &body(100_000, pause)).await,
                            tokens,
                        )),
                        _ => readers.spawn(count_deltas(
                            self.client.clone(),
                            sampled(chat(QUESTION), 100_000, pause),
                            tokens,
                        )),
                    };
                }
                let mut rates = Vec::new();
                // The first windows fill the buffers.
                for _ in 0..2 + self.rounds {
                    let before = tokens.load(Ordering::Relaxed);
                    let start = Instant::now();
                    tokio::time::sleep(WINDOW).await;
                    rates.push(
                        (tokens.load(Ordering::Relaxed) - before) as f64
                            / start.elapsed().as_secs_f64()
                            / 1e3,
                    );
                }
                assert!(readers.try_join_next().is_none(), "a stream ended");
                report.line(
                    &format!("thousand tokens/s, {front}, {pace}"),
                    rates.split_off(2),
                    Target::AtLeast(50.0),
                );
                readers.shutdown().await;
                tokio::time::sleep(2 * WINDOW).await;
            }
        }
    }

    /// Short requests beside a client that keeps sending prompts of 100,000 tokens and of 15 MiB,
    /// and beside a hundred that never read.
    async fn neighbours(&self, report: &mut Report) {
        let http = self.http.clone();
        let bodies = [(100_000, 200), (3_000_000, 400)].map(|(words, status)| {
            (
                json!({"prompt": " tide".repeat(words), "max_tokens": 1, "seed": 0})
                    .to_string()
                    .leak() as &str,
                status,
            )
        });
        let long = tokio::spawn(async move {
            for (body, status) in bodies.into_iter().cycle() {
                assert_eq!(http.send("/v1/completions", body).await.status(), status);
            }
        });
        let mut beside = |name: &str, times: Vec<f64>| {
            report.line(&format!("short request beside {name}, ms"), times.clone(), Target::None);
            report.line(
                "  its 99th percentile",
                [times[SHORT_REQUESTS * 99 / 100]],
                Target::AtMost(20.0),
            );
        };
        beside("long prompts", self.short_over_http().await);
        assert!(!long.is_finished(), "a long prompt got the wrong status");
        long.abort();

        let mut stalled = Vec::new();
        for _ in 0..100 {
            stalled.push(open(&self.router.http, &body(100_000, 0)).await);
        }
        // Their buffers fill.
        tokio::time::sleep(10 * WINDOW).await;
        beside("stalled readers", self.short_over_http().await);
    }
}

/// Every event but a stream's last has one token, and ends in a brace and an empty line.
async fn count_events(mut socket: TcpStream, tokens: Arc<AtomicU64>) {
    let mut buffer = vec![0; 16 << 10];
    while let Ok(len @ 1..) = socket.read(&mut buffer).await {
        let ends = buffer[..len].windows(2).filter(|pair| pair == b"}\n");
        tokens.fetch_add(ends.count() as u64, Ordering::Relaxed);
    }
}

async fn count_deltas(client: Client, request: GenerateRequest, tokens: Arc<AtomicU64>) {
    let mut events = client.stream(request).await;
    while let Ok(Some(event)) = events.message().await {
        if let Some(Event::Delta(delta)) = event.event {
            tokens.fetch_add(delta.tokens.len() as u64, Ordering::Relaxed);
        }
    }
}
