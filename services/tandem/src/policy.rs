//! `policy`.

use std::io::Write;
use std::num::NonZero;

use bytesize::ByteSize;
use clap::{ArgGroup, Args, Subcommand};
use serde_json::{Value, json};
use tandem_domain::{DEFAULT_DRAFT_SHARE, Weight};
use tandem_launch::flags::{share, size};
use tandem_placement::Scope;
use tandem_proto::v1::cluster_client::ClusterClient;
use tandem_proto::v1::{GetPolicyRequest, Rule};
use tandem_security::{Credentials, resend_until_taken};

use crate::client::{DEFAULT_GRPC, connect, explain};
use crate::status::columns;

#[derive(Args)]
#[command(
    after_help = "A node's share is that of its own rule, else its model's, else the cluster's. It is \
                        never above its device's, nor above its own --draft-time-share.\n\nExamples:\n  \
                        tandem policy\n  tandem policy set cluster 0.2\n  \
                        tandem policy set key:team-a --weight 3 --tokens-per-minute 100000"
)]
pub struct Policy {
    /// A router's gRPC address
    #[arg(long, value_name = "URL", default_value = DEFAULT_GRPC, global = true)]
    router: String,
    /// Print JSON instead of a table
    #[arg(long, global = true)]
    json: bool,
    /// Sent in place of --api-key; a router with keys asks for it to change a rule
    #[arg(long, value_name = "KEY", hide_env_values = true, global = true)]
    admin_key: Option<String>,
    #[command(flatten)]
    credentials: Credentials,
    #[command(subcommand)]
    change: Option<Change>,
}

#[derive(Subcommand)]
enum Change {
    /// Set a rule, which takes effect at once
    #[command(allow_negative_numbers = true, group = ArgGroup::new("values").required(true).multiple(true))]
    Set {
        /// cluster, model:NAME, node:ID or device:ID, with ids as `tandem status` shows them, or key:NAME for the API keys with that name
        scope: Scope,
        /// The most of a node's busy time that its draft takes, from 0 to 1
        #[arg(value_parser = share, group = "values")]
        share: Option<f64>,
        /// For a device, what its nodes may claim together, such as 64GiB
        #[arg(long, value_name = "SIZE", value_parser = size, group = "values")]
        memory: Option<ByteSize>,
        /// For a key, its share of the tokens under load, relative to other keys, which have 1 unless set
        #[arg(long, value_parser = weight, group = "values")]
        weight: Option<Weight>,
        /// For a key, the uncached prompt tokens and generated tokens that each router allows it
        #[arg(long, value_name = "N", value_parser = rate_limit, group = "values")]
        tokens_per_minute: Option<NonZero<u64>>,
        /// For a key, the requests that each router allows it
        #[arg(long, value_name = "N", value_parser = rate_limit, group = "values")]
        requests_per_minute: Option<NonZero<u64>>,
    },
    /// Remove a rule
    Clear {
        /// As for `set`
        scope: Scope,
    },
}

fn weight(text: &str) -> anyhow::Result<Weight> {
    Ok(text.parse::<f64>()?.try_into()?)
}

fn rate_limit(text: &str) -> Result<NonZero<u64>, &'static str> {
    text.parse().map_err(|_| "give a whole number from 1, or clear the rule to lift the limit")
}

fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn is_of_key(scope: &str) -> bool {
    matches!(scope.parse(), Ok(Scope::Key(_)))
}

/// With the values that its scope can have.
fn rule_json(rule: &Rule) -> Value {
    let Rule { scope, weight, tokens_per_minute, requests_per_minute, .. } = rule;
    match is_of_key(scope) {
        true => {
            json!({"scope": scope, "weight": weight, "tokens_per_minute": tokens_per_minute, "requests_per_minute": requests_per_minute})
        }
        false => {
            json!({"scope": scope, "draft_time_share": rule.draft_time_share, "memory_bytes": rule.memory_bytes})
        }
    }
}

/// A table of the rules for nodes and one of those for keys, where there are any.
fn tables(rules: &[Rule]) -> String {
    let (of_keys, of_nodes): (Vec<_>, Vec<_>) =
        rules.iter().partition(|rule| is_of_key(&rule.scope));
    let mut tables = Vec::new();
    if !of_nodes.is_empty() {
        let row = |rule: &Rule| {
            [rule.scope.clone(), cell(rule.draft_time_share), cell(rule.memory_bytes.map(ByteSize))]
        };
        tables.push(columns(["SCOPE", "DRAFT SHARE", "MEMORY"], of_nodes.into_iter().map(row)));
    }
    if !of_keys.is_empty() {
        let row = |rule: &Rule| {
            let Rule { scope, weight, tokens_per_minute, requests_per_minute, .. } = rule.clone();
            [scope, cell(weight), cell(tokens_per_minute), cell(requests_per_minute)]
        };
        let headings = ["SCOPE", "WEIGHT", "TOKENS/MIN", "REQUESTS/MIN"];
        tables.push(columns(headings, of_keys.into_iter().map(row)));
    }
    tables.join("\n\n")
}

pub async fn run(args: Policy) -> anyhow::Result<()> {
    let api_key = args.admin_key.or(args.credentials.api_key);
    let credentials = Credentials { api_key, ..args.credentials };
    let client = ClusterClient::new(connect(&args.router, &credentials).await?);
    let rule = args.change.map(|change| match change {
        Change::Clear { scope } => Rule { scope: scope.to_string(), ..Rule::default() },
        Change::Set { scope, share, memory, weight, tokens_per_minute, requests_per_minute } => {
            Rule {
                scope: scope.to_string(),
                draft_time_share: share,
                memory_bytes: memory.map(|size| size.0),
                weight: weight.map(Weight::get),
                tokens_per_minute: tokens_per_minute.map(NonZero::get),
                requests_per_minute: requests_per_minute.map(NonZero::get),
            }
        }
    });
    let call = || async {
        match rule.clone() {
            Some(rule) => client.clone().set_policy(rule).await,
            None => client.clone().get_policy(GetPolicyRequest {}).await,
        }
    };
    let answer = resend_until_taken(call).await;
    let policy = answer.map_err(|status| explain(&args.router, &status))?.into_inner();
    for (key, reason) in &policy.skipped {
        eprintln!("warning: the etcd key {key:?} is skipped: {reason}");
    }
    for scope in &policy.unmatched_scopes {
        if is_of_key(scope) {
            eprintln!(
                "warning: no API key of this router is in {scope:?}, so its rule has no effect there; add name=NAME to the key's line"
            );
            continue;
        }
        eprintln!(
            "warning: no node is in {scope:?} now, so its rule has no effect; `tandem status` lists models, nodes and devices"
        );
    }
    let text = if args.json {
        format!(
            "{:#}",
            json!({"rules": Vec::from_iter(policy.rules.iter().map(rule_json)), "skipped": policy.skipped, "unmatched_scopes": policy.unmatched_scopes})
        )
    } else if policy.rules.is_empty() {
        format!(
            "No rules. Each node's draft share is its --draft-time-share, or {DEFAULT_DRAFT_SHARE}."
        )
    } else {
        tables(&policy.rules)
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
