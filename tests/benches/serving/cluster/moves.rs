//! What a conversation keeps of its cache when its node drains: for its next turn, and for an answer under way.

use std::time::Instant;

use anyhow::{Context, ensure};
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::{GenerateRequest, Token};
use tandem_tests::client::{Client, bits, greedy, ids};
use tandem_tests::process::signal;

use crate::report::{Report, Target};
use crate::site::Site;

const PROMPT: usize = 3000;
const ANSWER: u32 = 64;
const NEW_TOKENS: usize = 100;
/// An answer is moved after so many tokens.
const SAID: usize = 30;
const MOST_ROUNDS: u32 = 3;

#[derive(Default)]
struct Rounds {
    cached_share: Vec<f64>,
    moved_seconds: Vec<f64>,
    cold_seconds: Vec<f64>,
    recomputed: Vec<f64>,
    pauses: Vec<f64>,
}

pub async fn run(rounds: u32, report: &mut Report) -> anyhow::Result<()> {
    println!(
        "A conversation of {PROMPT} tokens that moves between nodes of SmolLM2-135M, one core each"
    );
    let mut all = Rounds::default();
    for round in 0..rounds.min(MOST_ROUNDS) {
        measure(&mut fastrand::Rng::with_seed(round.into()), &mut all).await?;
    }
    let speedups =
        all.cold_seconds.iter().zip(&all.moved_seconds).map(|(cold, moved)| cold / moved);
    report.line("next turn: reusable tokens cached, %", all.cached_share, Target::AtLeast(90.0));
    report.line("next turn: first token, s", all.moved_seconds.clone(), Target::None);
    report.line("the same without its cache, s", all.cold_seconds.clone(), Target::None);
    report.line("times sooner", speedups, Target::AtLeast(5.0));
    report.line(
        "drain: tokens computed again, at worst",
        all.recomputed.into_iter().reduce(f64::max),
        Target::AtMost(15.0),
    );
    report.line("drain: pause, s", all.pauses, Target::None);
    Ok(())
}

async fn measure(rng: &mut fastrand::Rng, all: &mut Rounds) -> anyhow::Result<()> {
    let site = Site::start().await?;
    let (_router, client) = super::router(&site, "0,1", "", 0).await;
    let start = async |core, timeout: &str| {
        let flags = format!("--kv-memory 256MiB --drain-timeout {timeout}");
        let node = super::node(&site, "decode", core, &flags).await;
        client
            .wait_until("it has joined", |all| all.iter().any(|it| it.address == node.address))
            .await;
        node
    };
    let mut random = |len| Vec::from_iter((0..len).map(|_| rng.u32(100..40_000)));

    let mut home = start(0, "600s").await;
    let mut turns = random(PROMPT);
    let first = client.generate(greedy(ids(turns.clone()), ANSWER)).await;
    turns.extend(first.tokens.iter().map(|token| token.id));
    let reusable = turns.len();
    turns.extend(random(NEW_TOKENS));
    // A node stops draining when it is idle, so it gets an answer that outlasts the next turn.
    let mut other = client.stream(greedy(ids(random(10)), 4000)).await;
    other.message().await?;
    let next = start(1, "0s").await;
    signal(&home.child, "TERM").await;
    client.wait_until("the first drains", |nodes| nodes.len() == 1).await;
    let next_turn = greedy(ids(turns.clone()), 1);
    let (seconds, cached, moved) = timed(&client, next_turn.clone()).await?;
    all.cached_share.push(100.0 * f64::from(cached) / reusable as f64);
    all.moved_seconds.push(seconds);
    drop(other);
    home.child.wait().await?;
    let (seconds, _, cold) =
        timed(&client, GenerateRequest { cache_salt: "cold".into(), ..next_turn }).await?;
    ensure!(bits(&moved) == bits(&cold), "the tokens differ");
    all.cold_seconds.push(seconds);

    let _last = start(0, "0s").await;
    let mut stream = client.stream(greedy(ids(turns), 3 * SAID as u32)).await;
    let mut said = 0;
    let mut latest = Instant::now();
    let mut pause = 0.0f64;
    while let Some(event) = stream.message().await? {
        let Some(Event::Delta(delta)) = event.event else { continue };
        if said >= SAID {
            pause = pause.max(latest.elapsed().as_secs_f64());
        } else if said + delta.tokens.len() >= SAID {
            signal(&next.child, "TERM").await;
        }
        said += delta.tokens.len();
        latest = Instant::now();
    }
    let totals = client.wait_until_idle(1).await[0].totals.context("no totals")?;
    ensure!(totals.generated_tokens < said as u64, "the answer did not move");
    all.recomputed.push((totals.computed_tokens - totals.generated_tokens) as f64);
    all.pauses.push(pause);
    Ok(())
}

/// The seconds that a request takes, its cached tokens and its answer.
async fn timed(
    client: &Client,
    request: GenerateRequest,
) -> anyhow::Result<(f64, u32, Vec<Token>)> {
    let start = Instant::now();
    let response = client.try_generate(request).await?;
    let seconds = start.elapsed().as_secs_f64();
    let figures = response.finished.and_then(|finished| finished.figures).context("no figures")?;
    Ok((seconds, figures.cached_tokens, response.tokens))
}
