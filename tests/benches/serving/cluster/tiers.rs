//! Agents whose conversations are four times a real node's pool: without tiers, with each, and after a restart.

use anyhow::{Context, ensure};
use tandem_checkpoint::{Outline, quiet};
use tandem_loadtest::figures::{Figures, Times};
use tandem_loadtest::plan::{Model, Storage};
use tandem_loadtest::record::{Record, Targets};
use tandem_loadtest::stored;
use tandem_tests::client::Client;
use tandem_tests::process::{Server, signal};

use super::traffic::NO_TARGETS;
use crate::report::{Report, Target};
use crate::site::Site;

const CORES: &str = "0,1";
const AGENTS: &str = "--agent --chats 5 --concurrency 5 --prefix-tokens 16 --output-tokens 4";
const TURNS: &str = "--turns 6 --tool-tokens 6-18 --think-time 2s~2s";
/// What a task leaves of the pool, for the system prompt, the chat template and those turns.
const GROWTH_TOKENS: u64 = 240;
/// What the turns before and after a restart leave of it.
const RESTART_ROOM: [u64; 2] = [128, 104];
/// Each tier holds so many pools.
const TIER_POOLS: u64 = 8;
const NO_REUSE: &str = "--prompt-tokens 256 --output-tokens 4 --requests 2";

#[derive(clap::Args)]
#[group(id = "tiers")]
pub struct Options {
    /// The model of `tiers`
    #[arg(long, default_value = crate::TARGET)]
    tiers_model: String,
    /// Its pool, which one conversation almost fills. Lower it on a CPU that prefills under 150 tokens a second
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u64).range(416..=8192))]
    tiers_pool_tokens: u64,
}

/// A router and one node.
struct Cluster<'a> {
    site: &'a Site,
    node: Server,
    router: Server,
    client: Client,
}

impl<'a> Cluster<'a> {
    async fn start(site: &'a Site, node_flags: &str) -> anyhow::Result<Self> {
        let node = site.serve(CORES, &format!("node --role decode {node_flags}")).await;
        let (router, client) = super::router(site, CORES, "", 1).await;
        let cluster = Self { site, node, router, client };
        // The node's first steps read the weights from the disk.
        cluster.test("--prompt-tokens 32 --output-tokens 4 --requests 1 --seed 99").await?;
        Ok(cluster)
    }

    /// A load test's requests, none of which may fail.
    async fn test(&self, flags: &str) -> anyhow::Result<Vec<Record>> {
        let line = format!("loadtest --url {} {flags} --output result.json", self.router.http);
        self.site.json(CORES, &line).await?;
        let path = self.site.folder.path().join("result.json");
        let run = stored::read::<tandem_loadtest::report::Report>(&path)?.runs.remove(0);
        ensure!(run.figures.failures.is_empty(), "requests failed: {:?}", run.figures.failures);
        Ok(run.requests)
    }

    async fn pool_tokens(&self) -> anyhow::Result<u64> {
        let pool = self.client.nodes().await[0].target_kv.context("the node has no pool")?;
        Ok((pool.used + pool.cached + pool.free) * u64::from(pool.tokens_per_block))
    }

    /// Stops the node as Kubernetes does.
    async fn stop(mut self) -> anyhow::Result<()> {
        signal(&self.node.child, "TERM").await;
        ensure!(self.node.child.wait().await?.success(), "the node failed");
        Ok(())
    }
}

pub async fn run(options: &Options, rounds: u32, report: &mut Report) -> anyhow::Result<()> {
    let name = &options.tiers_model;
    let model = Model::new(name, &Outline::open(name, &quiet()).await?, Storage::default())?;
    let pool = options.tiers_pool_tokens;
    let pool_bytes = pool * model.kv_bytes_per_token;
    let node = &format!("--model {name} --draft none --kv-memory {pool_bytes}");
    let host = &format!("--kv-host {}", TIER_POOLS * pool_bytes);
    let disk = &format!("--kv-disk kv --kv-disk-size {}", TIER_POOLS * pool_bytes);
    let agents_leaving =
        |room: u64| format!("{AGENTS} --context-tokens {pool} --prompt-tokens {}", pool - room);
    let agents = &format!("{} {TURNS}", agents_leaving(GROWTH_TOKENS));
    println!("{name} with a pool of {pool} tokens, and {agents}");
    let [plain_site, site] = [&Site::start().await?, &Site::start().await?];

    let plain = Cluster::start(plain_site, node).await?;
    let baseline = plain.test(agents).await?;
    let times_pool = distinct_tokens(&baseline) as f64 / plain.pool_tokens().await? as f64;
    report.line("the conversations' tokens / the pool", [times_pool], Target::AtLeast(4.0));
    for tier in [host, disk] {
        println!("  With {tier}");
        let tiered = Cluster::start(site, &format!("{node} {tier}")).await?;
        compare(&tiered.test(agents).await?, &baseline, report);
        tiered.stop().await?;
    }

    println!(
        "  The first turn of each conversation after a restart, against computing the turn before"
    );
    let with_disk = &format!("{node} {disk}");
    // A longer message of the same seed begins with the shorter one. Without a salt, one run continues another.
    let [turn, next_turn] =
        RESTART_ROOM.map(|room| agents_leaving(room) + " --turns 1 --plain-api --seed 1");
    let before = Cluster::start(site, with_disk).await?;
    let computed = before.test(&turn).await?;
    before.stop().await?;
    let after = Cluster::start(site, with_disk).await?;
    let mut restored = after.test(&next_turn).await?;
    after.stop().await?;
    for (record, earlier) in restored.iter_mut().zip(&computed) {
        record.reusable_tokens = earlier.prompt_tokens;
    }
    compare(&restored, &computed, report);

    println!("  With both tiers, and {NO_REUSE}");
    let tiered = Cluster::start(site, &format!("{with_disk} {host}")).await?;
    let mut ratios = Vec::new();
    for round in 0..rounds as usize {
        let mut seconds = [0.0; 2];
        for side in [round % 2, 1 - round % 2] {
            let records = [&plain, &tiered][side].test(NO_REUSE).await?;
            seconds[side] = Figures::of(&records, &Times::default(), &NO_TARGETS).seconds;
        }
        ratios.push(seconds[1] / seconds[0]);
    }
    report.line("time / that without tiers", ratios, Target::AtMost(1.03));
    Ok(())
}

/// The tokens of all conversations at their ends, with what they share counted once.
fn distinct_tokens(records: &[Record]) -> u64 {
    let is_last = |record: &&Record| {
        !records.iter().any(|other| other.session == record.session && other.turn > record.turn)
    };
    let at_ends = records.iter().filter(is_last).filter_map(|record| record.prompt_tokens);
    let first_turns = records.iter().filter(|record| record.turn == 0);
    at_ends.sum::<u64>() - first_turns.filter_map(|record| record.reusable_tokens).sum::<u64>()
}

/// The target for the first token is what nine in ten of the `baseline`'s requests meet.
fn compare(tiered: &[Record], baseline: &[Record], report: &mut Report) {
    let mut waits = Vec::from_iter(baseline.iter().filter_map(Record::ttft));
    waits.sort_by(f64::total_cmp);
    let targets = Targets { ttft: Some(waits[NO_TARGETS.needed(waits.len()) - 1]), ..NO_TARGETS };
    let [with, without] =
        [tiered, baseline].map(|records| Figures::of(records, &Times::default(), &targets));
    let [short, long] = [&with, &without].map(|all| all.ttft.clone().expect("none has failed"));
    println!(
        "    good if {targets}; with and without: median first token {:.2} s and {:.2} s, \
         {:.3} and {:.3} good a second, {:.2} and {:.2} of the prompt tokens cached",
        short.p50,
        long.p50,
        with.goodput,
        without.goodput,
        with.cached_share.unwrap_or(0.0),
        without.cached_share.unwrap_or(0.0),
    );
    let hits = with.reusable_cached_share.unwrap_or(0.0);
    report.line("reusable tokens cached", [hits], Target::AtLeast(0.9));
    report.line("median first token, times shorter", [long.p50 / short.p50], Target::AtLeast(5.0));
    report.line("mean first token, times shorter", [long.mean / short.mean], Target::None);
    report.line("goodput / that without", [with.goodput / without.goodput], Target::AtLeast(2.5));
    report.line("throughput / that without", [with.throughput / without.throughput], Target::None);
}
