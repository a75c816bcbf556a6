//! `status`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{IsTerminal, Write};
use std::time::Duration;

use bytesize::ByteSize;
use clap::Args;
use serde_json::{Value, json};
use tandem_launch::flags::positive_seconds;
use tandem_proto::v1::cluster_client::ClusterClient;
use tandem_proto::v1::{KvPool, KvTier, Link, NodeStatus, Rank, Resources, Role, StatusRequest};
use tandem_security::{Credentials, resend_until_taken};

use crate::client::{DEFAULT_GRPC, connect, explain};

/// Moves the cursor to the top, and clears the screen.
const CLEAR: &str = "\x1b[H\x1b[J";

pub async fn run(args: Status) -> anyhow::Result<()> {
    let client = ClusterClient::new(connect(&args.router, &args.credentials).await?);
    let look = async || {
        let ask = || async { client.clone().status(StatusRequest {}).await };
        let response = resend_until_taken(ask).await;
        anyhow::Ok(response.map_err(|status| explain(&args.router, &status))?.into_inner().nodes)
    };
    let json =
        |nodes: &[NodeStatus]| json!({"nodes": Value::from_iter(nodes.iter().map(node_json))});
    let nodes = look().await?;
    let mut out = std::io::stdout();
    let Some(pause) = args.watch else {
        let text = if args.json { format!("{:#}", json(&nodes)) } else { table(&nodes) };
        return Ok(writeln!(out, "{text}")?);
    };
    // A router that has answered once may be away for a while, as in a rollout.
    let mut seen = anyhow::Ok(nodes);
    loop {
        if args.json {
            let line =
                seen.map_or_else(|error| json!({"error": error.to_string()}), |nodes| json(&nodes));
            writeln!(out, "{line}")?;
        } else {
            let text = seen.map_or_else(|error| error.to_string(), |nodes| table(&nodes));
            let clear = if out.is_terminal() { CLEAR } else { "" };
            let time = chrono::Local::now().format("%T");
            writeln!(out, "{clear}{} at {time}\n\n{text}\n", args.router)?;
        }
        tokio::time::sleep(Duration::from_secs_f64(pause)).await;
        seen = look().await;
    }
}

fn role(node: &NodeStatus) -> &'static str {
    match node.role() {
        Role::Prefill => "prefill",
        Role::Decode => "decode",
        Role::Unspecified => "unknown",
    }
}

/// The fields of `NodeStatus`, under the same names.
fn node_json(node: &NodeStatus) -> Value {
    let pool = |pool: Option<KvPool>| {
        let KvPool { tokens_per_block, used, cached, free } = pool.unwrap_or_default();
        json!({"tokens_per_block": tokens_per_block, "used": used, "cached": cached, "free": free})
    };
    let link =
        |link: &Link| json!({"peer": link.peer, "transport": link.transport, "bytes": link.bytes});
    let resources = |of: Option<Resources>| {
        let of = of.unwrap_or_default();
        json!({
            "target_bytes": of.target_bytes,
            "target_kv_bytes": of.target_kv_bytes,
            "draft_bytes": of.draft_bytes,
            "draft_kv_bytes": of.draft_kv_bytes,
            "draft_time_share": of.draft_time_share,
        })
    };
    let rank = |rank: &Rank| {
        json!({
            "device": rank.device,
            "device_id": rank.device_id,
            "weight_bytes": rank.weight_bytes,
            "kv_bytes": rank.kv_bytes,
        })
    };
    let tier = |tier: &KvTier| {
        json!({
            "name": tier.name,
            "size_bytes": tier.size_bytes,
            "used_bytes": tier.used_bytes,
            "loaded_tokens": tier.loaded_tokens,
            "failed_stores": tier.failed_stores,
            "damaged_blocks": tier.damaged_blocks,
        })
    };
    let totals = node.totals.unwrap_or_default();
    json!({
        "id": node.id,
        "role": role(node),
        "is_auto": node.is_auto,
        "address": node.address,
        "model": node.model,
        "system_fingerprint": node.system_fingerprint,
        "draft": node.draft,
        "draft_fingerprint": node.draft_fingerprint,
        "device": node.device,
        "device_id": node.device_id,
        "ranks": Vec::from_iter(node.ranks.iter().map(rank)),
        "claimed": resources(node.claimed),
        "used": resources(node.used),
        "expected_accept_length": node.expected_accept_length,
        "running": node.running,
        "waiting": node.waiting,
        "target_kv": pool(node.target_kv),
        "draft_kv": pool(node.draft_kv),
        "kv_tiers": Vec::from_iter(node.kv_tiers.iter().map(tier)),
        "links": Vec::from_iter(node.links.iter().map(link)),
        "totals": {
            "requests": totals.requests,
            "computed_tokens": totals.computed_tokens,
            "cached_tokens": totals.cached_tokens,
            "generated_tokens": totals.generated_tokens,
            "drafted_tokens": totals.drafted_tokens,
            "accepted_tokens": totals.accepted_tokens,
            "preemptions": totals.preemptions,
            "kv_bytes": totals.kv_bytes,
            "collectives": totals.collectives,
            "collective_bytes": totals.collective_bytes,
            "busy_seconds": totals.busy_seconds,
            "accept_length": totals.accept_length,
            "draft_time_share": totals.draft_time_share,
        },
    })
}

const COLUMNS: [&str; 9] = [
    "NODE",
    "ADDRESS",
    "RUNNING",
    "WAITING",
    "REQUESTS",
    "BLOCKS USED/CACHED/FREE",
    "KV MOVED",
    "ACCEPT",
    "DRAFT SHARE",
];

fn row(node: &NodeStatus) -> [String; 9] {
    let totals = node.totals.unwrap_or_default();
    let pool = node.target_kv.unwrap_or_default();
    [
        if node.is_auto { format!("{} ({})", node.id, role(node)) } else { node.id.clone() },
        node.address.clone(),
        node.running.to_string(),
        node.waiting.to_string(),
        totals.requests.to_string(),
        format!("{}/{}/{}", pool.used, pool.cached, pool.free),
        ByteSize(totals.kv_bytes).to_string(),
        if totals.generated_tokens > 0 {
            format!("{:.2}", totals.accept_length)
        } else {
            "-".into()
        },
        format!("{:.0}%", totals.draft_time_share * 100.0),
    ]
}

const CLAIM_COLUMNS: [&str; 6] =
    ["USED / CLAIMED", "DEVICE", "TARGET", "KV", "DRAFT", "DRAFT SHARE"];

fn claim_row(node: &NodeStatus) -> [String; 6] {
    let [used, claimed] = [node.used, node.claimed].map(Option::unwrap_or_default);
    let bytes =
        |of: fn(Resources) -> u64| format!("{} / {}", ByteSize(of(used)), ByteSize(of(claimed)));
    [
        node.id.clone(),
        node.device_id.clone(),
        bytes(|of| of.target_bytes),
        bytes(|of| of.target_kv_bytes),
        bytes(|of| of.draft_bytes + of.draft_kv_bytes),
        format!("{:.0}% / {:.0}%", used.draft_time_share * 100.0, claimed.draft_time_share * 100.0),
    ]
}

/// What each rank holds, if any node has several.
fn rank_table(nodes: &[NodeStatus]) -> Option<String> {
    let divided = Vec::from_iter(nodes.iter().filter(|node| node.ranks.len() > 1));
    let rows = divided.iter().flat_map(|node| {
        node.ranks.iter().enumerate().map(|(index, rank)| {
            let [weights, kv] =
                [rank.weight_bytes, rank.kv_bytes].map(|bytes| ByteSize(bytes).to_string());
            [node.id.clone(), index.to_string(), rank.device_id.clone(), weights, kv]
        })
    });
    (!divided.is_empty()).then(|| columns(["NODE", "RANK", "DEVICE", "WEIGHTS", "KV"], rows))
}

/// What each KV tier holds, if any node has one.
fn tier_table(nodes: &[NodeStatus]) -> Option<String> {
    let rows = Vec::from_iter(nodes.iter().flat_map(|node| {
        node.kv_tiers.iter().map(|tier| {
            let used = format!("{} / {}", ByteSize(tier.used_bytes), ByteSize(tier.size_bytes));
            [node.id.clone(), tier.name.clone(), used, tier.loaded_tokens.to_string()]
        })
    }));
    let header = ["NODE", "TIER", "USED / SIZE", "TOKENS LOADED"];
    (!rows.is_empty()).then(|| columns(header, rows.into_iter()))
}

/// With the start of its fingerprint, since a new draft may have its forerunner's path.
fn draft(node: &NodeStatus) -> String {
    match node.draft_fingerprint.get(..8) {
        Some(fingerprint) => format!("{} ({fingerprint})", node.draft),
        None => node.draft.clone(),
    }
}

/// What the decode nodes with one draft have done.
#[derive(Clone, Copy, Default)]
struct Record {
    nodes: usize,
    tokens: u64,
    steps: f64,
}

impl Record {
    fn accept_length(&self) -> Option<f64> {
        (self.steps > 0.0).then(|| self.tokens as f64 / self.steps)
    }
}

/// For each model whose decode nodes have different drafts, a table of those, the best first.
fn comparisons(nodes: &[NodeStatus]) -> impl Iterator<Item = String> {
    let mut models = BTreeMap::<_, BTreeMap<_, Record>>::new();
    for node in nodes.iter().filter(|node| node.role() == Role::Decode) {
        let drafts = models.entry((&node.model, &node.system_fingerprint)).or_default();
        let record = drafts.entry(draft(node)).or_default();
        let totals = node.totals.unwrap_or_default();
        record.nodes += 1;
        record.tokens += totals.generated_tokens;
        record.steps += totals.generated_tokens as f64 / totals.accept_length.max(1.0);
    }
    models.into_iter().filter(|(_, drafts)| drafts.len() > 1).map(
        |((model, fingerprint), drafts)| {
            let mut drafts = Vec::from_iter(drafts);
            let length = |of: &Record| of.accept_length().unwrap_or(0.0);
            drafts.sort_by(|a, b| length(&b.1).total_cmp(&length(&a.1)));
            let best = length(&drafts[0].1);
            let row = |(draft, record): (String, Record)| {
                let shown = |length: f64| {
                    [format!("{length:.2}"), format!("{:.0}%", 100.0 * length / best)]
                };
                let [length, share] =
                    record.accept_length().map_or(["-".into(), "-".into()], shown);
                [draft, record.nodes.to_string(), record.tokens.to_string(), length, share]
            };
            let headings = ["DRAFT", "DECODE NODES", "TOKENS", "ACCEPT", "OF THE BEST"];
            format!(
                "Drafts of {model} ({fingerprint})\n{}",
                columns(headings, drafts.into_iter().map(row))
            )
        },
    )
}

/// Aligns cells under their headings.
pub fn columns<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows = Vec::from_iter([headings.map(String::from)].into_iter().chain(rows));
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).fold(0, usize::max)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    Vec::from_iter(rows.iter().map(line)).join("\n")
}

/// One table for each group of nodes that serve alike, then those of drafts, of claims and of ranks.
fn table(nodes: &[NodeStatus]) -> String {
    if nodes.is_empty() {
        return "No nodes. Start one with `tandem node`.".into();
    }
    let title = |n: &NodeStatus| {
        format!("{} ({}), draft {}, on {}", n.model, n.system_fingerprint, draft(n), n.device)
    };
    let group = |heading: String| {
        let members = nodes.iter().filter(|node| title(node) == heading).map(row);
        format!("{heading}\n{}", columns(COLUMNS, members))
    };
    let link = |node: &NodeStatus, Link { peer, transport, bytes }: &Link| {
        format!("{} to {peer}: {} by {transport}", node.id, ByteSize(*bytes))
    };
    let is_present = |link: &&Link| nodes.iter().any(|node| node.id == link.peer);
    let links =
        nodes.iter().flat_map(|n| n.links.iter().filter(is_present).map(move |l| link(n, l)));
    let links = Some(Vec::from_iter(links).join("\n")).filter(|links| !links.is_empty());
    let groups = BTreeSet::from_iter(nodes.iter().map(title))
        .into_iter()
        .map(group)
        .chain(comparisons(nodes));
    let claims = columns(CLAIM_COLUMNS, nodes.iter().map(claim_row));
    Vec::from_iter(
        groups.chain([claims]).chain(tier_table(nodes)).chain(rank_table(nodes)).chain(links),
    )
    .join("\n\n")
}

#[derive(Args)]
pub struct Status {
    /// A router's gRPC address
    #[arg(long, value_name = "URL", default_value = DEFAULT_GRPC)]
    pub router: String,
    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,
    /// Show it again at this interval until interrupted, with --json on one line each time
    #[arg(long, value_name = "TIME", num_args = 0..=1, default_missing_value = "2s", value_parser = positive_seconds)]
    pub watch: Option<f64>,
    #[command(flatten)]
    pub credentials: Credentials,
}

#[cfg(test)]
mod tests {
    use tandem_proto::v1::NodeTotals;

    use super::*;

    #[test]
    fn drafts_are_compared_by_all_the_steps_of_their_decode_nodes() {
        let node = |role: Role, fingerprint: &str, generated_tokens, accept_length| NodeStatus {
            role: role.into(),
            draft: if fingerprint.is_empty() { "lookup" } else { "/draft" }.into(),
            draft_fingerprint: fingerprint.repeat(32),
            totals: Some(NodeTotals { generated_tokens, accept_length, ..Default::default() }),
            ..Default::default()
        };
        let nodes = [
            node(Role::Decode, "a", 100, 1.0),
            node(Role::Decode, "a", 500, 2.5),
            node(Role::Prefill, "c", 0, 0.0),
            node(Role::Decode, "", 0, 0.0),
            node(Role::Decode, "b", 50, 2.5),
        ];
        assert_eq!(comparisons(&nodes[..3]).count(), 0);
        let table = String::from_iter(comparisons(&nodes));
        let rows =
            table.lines().skip(2).map(|row| Vec::from_iter(row.split_whitespace()).join(" "));
        let wanted = [
            "/draft (bbbbbbbb) 1 50 2.50 100%",
            "/draft (aaaaaaaa) 2 600 2.00 80%",
            "lookup 1 0 - -",
        ];
        assert_eq!(Vec::from_iter(rows), wanted);
    }
}
