//! KV over TCP: its rate, how much of it hides behind the prefill, and what a neighbour notices.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tandem_domain::{Blocks, PerGroup, Role};
use tandem_engine::Draft;
use tandem_kernels::{Device, Heads, KvShape};
use tandem_node::Settings;
use tandem_proto::v1::{NodeStatus, NodeTotals};
use tandem_tests::REAL_MODEL;
use tandem_tests::client::{Client, greedy, ids};
use tandem_tests::cluster::{Cluster, cpu, load_models, port};
use tandem_transfer::probe::{End, RECEIVER};
use tandem_transfer::{Choice, Pool, Transports};
use tokio::net::TcpListener;

use crate::relay::{self, State};
use crate::report::{Report, Target};

const PROMPT: usize = 1025;

pub async fn run(rounds: u32, report: &mut Report) -> anyhow::Result<()> {
    println!("KV over TCP on loopback, {rounds} rounds");
    rates(rounds, report).await?;
    println!("{REAL_MODEL}, one thread a node, prompts of {PROMPT} tokens");
    overlap(rounds, report).await
}

/// An 8B model's KV, in so many blocks.
fn end(blocks: usize, connections: usize, seed: u64) -> anyhow::Result<Arc<End>> {
    let heads = Heads { query: 32, kv: 8, dim: 128 };
    let blocks = Blocks(2 * blocks);
    let store = Arc::new(cpu().kv(KvShape { layers: 32, heads, blocks })?);
    let pools = PerGroup(vec![Pool::whole("", store)]);
    let transports =
        Transports { choice: Choice::Tcp, connections: Some(connections), ..Default::default() };
    Ok(Arc::new(End::new(pools, &transports, seed)?))
}

/// Bytes a second, with each end in a task of its own.
async fn rate(
    [from, to]: [&Arc<End>; 2],
    listener: &Arc<TcpListener>,
    address: &str,
) -> anyhow::Result<f64> {
    let to = Arc::clone(to);
    let listener = Arc::clone(listener);
    let sender = Arc::clone(from);
    let address = address.to_owned();
    let received = tokio::spawn(async move { to.receive(&listener).await });
    let (_, time) = tokio::spawn(async move { sender.send(&address).await }).await??;
    received.await??;
    Ok(from.bytes() as f64 / time.as_secs_f64())
}

/// Bytes a second from one buffer to another, through a blocking socket with a thread at each end.
fn plain_rate(from: &[u8], to: &mut [u8]) -> anyhow::Result<f64> {
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    let start = Instant::now();
    let mut sender = std::net::TcpStream::connect(listener.local_addr()?)?;
    std::thread::scope(|scope| {
        scope.spawn(move || sender.write_all(from));
        listener.accept()?.0.read_exact(to)
    })?;
    Ok(from.len() as f64 / start.elapsed().as_secs_f64())
}

async fn rates(rounds: u32, report: &mut Report) -> anyhow::Result<()> {
    let (listener, address) = port().await;
    let listener = Arc::new(listener);
    let ends = [end(256, 1, 0)?, end(256, 1, RECEIVER)?];
    let [from, mut to] = [1, 2].map(|byte| vec![byte; ends[0].bytes()]);
    let mut all = Vec::new();
    for _ in 0..3 * rounds {
        let plain = tokio::task::block_in_place(|| plain_rate(&from, &mut to))?;
        all.push((plain, rate(ends.each_ref(), &listener, &address).await?));
    }
    report.line("a plain socket, GB/s", all.iter().map(|pair| pair.0 / 1e9), Target::None);
    report.line("KV, GB/s", all.iter().map(|pair| pair.1 / 1e9), Target::None);
    report.line("KV / plain socket", all.iter().map(|pair| pair.1 / pair.0), Target::AtLeast(0.8));

    let capped = Arc::new(Mutex::new(State { rate: Some(50e6), ..State::default() }));
    let address = relay::start(address, capped).await;
    let to = end(32, 1, RECEIVER)?;
    let one = rate([&end(32, 1, 0)?, &to], &listener, &address).await?;
    let four = rate([&end(32, 4, 0)?, &to], &listener, &address).await?;
    report.line("4 connections / 1, each capped at 50 MB/s", [four / one], Target::None);
    Ok(())
}

/// A prefill and a decode node, with a relay between them.
struct Bench {
    cluster: Cluster,
    link: Arc<Mutex<State>>,
    prompts: u32,
    prefill: NodeTotals,
}

struct FirstToken {
    seconds: f64,
    /// Less the time that this very prefill took, which varies by more than the transfer adds.
    beyond_prefill: f64,
    bytes: u64,
}

impl Bench {
    /// Asks for one token after a prompt that no cache has.
    async fn first_token(&mut self, rate: Option<f64>, holds_back: u64) -> FirstToken {
        *self.link.lock().unwrap() = State { rate, holds_back, ..State::default() };
        self.prompts += 1;
        let prompt = ids((0..PROMPT as u32).map(|i| 100 + (self.prompts * 7919 + i * 79) % 40_000));
        let start = Instant::now();
        let response = self.cluster.client.generate(greedy(prompt, 1)).await;
        let seconds = start.elapsed().as_secs_f64();
        let bytes = response.finished.unwrap().figures.unwrap().kv_bytes;
        let before = self.prefill;
        let is_counted = |nodes: &[NodeStatus]| {
            nodes[1].totals.unwrap().computed_tokens == before.computed_tokens + PROMPT as u64 - 1
        };
        let nodes = self.cluster.client.wait_until("the prefill is counted", is_counted).await;
        self.prefill = nodes[1].totals.unwrap();
        FirstToken {
            seconds,
            beyond_prefill: seconds - (self.prefill.busy_seconds - before.busy_seconds),
            bytes,
        }
    }

    /// A neighbour's mean gap while an import arrives, over that just before and after. The prefill
    /// is over by then, so its use of the shared memory bus does not count.
    async fn disturbance(&mut self, rate: f64, bytes: u64) -> f64 {
        const CALM: Duration = Duration::from_secs(1);
        let times = Arc::new(Mutex::new(Vec::new()));
        let neighbour = tokio::spawn(listen(self.cluster.client.clone(), Arc::clone(&times)));
        tokio::time::sleep(2 * CALM).await;
        let before = Instant::now();
        self.first_token(Some(rate), bytes).await;
        let after = Instant::now();
        let State { released, passed, .. } = *self.link.lock().unwrap();
        tokio::time::sleep(CALM).await;
        neighbour.abort();
        let gap = |from: Instant, to: Instant| {
            let times = times.lock().unwrap();
            let within: Vec<&Instant> =
                times.iter().filter(|time| (from..to).contains(*time)).collect();
            (*within[within.len() - 1] - *within[0]).as_secs_f64() / (within.len() - 1) as f64
        };
        2.0 * gap(released.unwrap(), passed.unwrap())
            / (gap(before - CALM, before) + gap(after, after + CALM))
    }
}

/// Notes when each token of a long answer comes.
async fn listen(client: Client, times: Arc<Mutex<Vec<Instant>>>) {
    let mut events = client.stream(greedy(ids([100]), 4000)).await;
    while let Ok(Some(_)) = events.message().await {
        times.lock().unwrap().push(Instant::now());
    }
}

async fn overlap(rounds: u32, report: &mut Report) -> anyhow::Result<()> {
    let settings = Settings::untimed(Blocks(400), 512, 1);
    let load = || load_models(cpu(), Path::new(REAL_MODEL), Draft::None);
    let mut cluster = Cluster::of(&load().await, settings, &[Role::Prefill]).await;
    let link = Arc::default();
    let (listener, address) = port().await;
    let address = relay::start(address, Arc::clone(&link)).await;
    cluster.add(&load().await, settings, Role::Decode, (listener, address)).await;
    let mut bench = Bench { cluster, link, prompts: 0, prefill: NodeTotals::default() };

    let mut all = Vec::new();
    for _ in 0..rounds {
        let fast = bench.first_token(None, 0).await;
        let transfer = (fast.seconds - fast.beyond_prefill) / 2.0;
        let bytes = fast.bytes;
        let rate = bytes as f64 / transfer;
        let on = bench.first_token(Some(rate), 0).await;
        let off = bench.first_token(Some(rate), bytes).await;
        let hidden =
            |slow: &FirstToken| 1.0 - (slow.beyond_prefill - fast.beyond_prefill) / transfer;
        let gaps = bench.disturbance(rate, bytes).await;
        all.push([fast.seconds, on.seconds, off.seconds, hidden(&on), hidden(&off), gaps]);
    }
    for (index, (name, target)) in [
        ("first token on a fast link, s", Target::None),
        ("on a link that takes half the prefill, s", Target::None),
        ("the same with overlap off, s", Target::None),
        ("part of the transfer that is hidden", Target::AtLeast(0.9)),
        ("the same with overlap off", Target::None),
        ("a neighbour's gaps in an import / otherwise", Target::AtMost(1.1)),
    ]
    .into_iter()
    .enumerate()
    {
        report.line(name, all.iter().map(|round| round[index]), target);
    }
    Ok(())
}
