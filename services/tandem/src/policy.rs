//! `policy`.

use std::io::Write;

use bytesize::ByteSize;
use clap::{Args, Subcommand};
use serde_json::json;
use tandem_domain::DEFAULT_DRAFT_SHARE;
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
                        tandem policy\n  tandem policy set cluster 0.2"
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
    /// Set a rule, which nodes apply at once
    #[command(allow_negative_numbers = true)]
    Set {
        /// cluster, model:NAME, node:ID or device:ID, with ids as `tandem status` shows them
        scope: Scope,
        /// The most of a node's busy time that its draft takes, from 0 to 1
        #[arg(value_parser = share, required_unless_present = "memory")]
        share: Option<f64>,
        /// For a device, what its nodes may claim together, such as 64GiB
        #[arg(long, value_name = "SIZE", value_parser = size)]
        memory: Option<ByteSize>,
    },
    /// Remove a rule
    Clear {
        /// As for `set`
        scope: Scope,
    },
}

pub async fn run(args: Policy) -> anyhow::Result<()> {
    let api_key = args.admin_key.or(args.credentials.api_key);
    let credentials = Credentials { api_key, ..args.credentials };
    let client = ClusterClient::new(connect(&args.router, &credentials).await?);
    let rule = args.change.map(|change| match change {
        Change::Clear { scope } => Rule { scope: scope.to_string(), ..Rule::default() },
        Change::Set { scope, share, memory } => Rule {
            scope: scope.to_string(),
            draft_time_share: share,
            memory_bytes: memory.map(|size| size.0),
        },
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
        eprintln!(
            "warning: no node is in {scope:?} now, so its rule has no effect; `tandem status` lists models, nodes and devices"
        );
    }
    let text = if args.json {
        let rule = |rule: &Rule| json!({"scope": rule.scope, "draft_time_share": rule.draft_time_share, "memory_bytes": rule.memory_bytes});
        format!(
            "{:#}",
            json!({"rules": Vec::from_iter(policy.rules.iter().map(rule)), "skipped": policy.skipped, "unmatched_scopes": policy.unmatched_scopes})
        )
    } else if policy.rules.is_empty() {
        format!(
            "No rules. Each node's draft share is its --draft-time-share, or {DEFAULT_DRAFT_SHARE}."
        )
    } else {
        let row = |rule: &Rule| {
            let share = rule.draft_time_share.map_or("-".into(), |share| share.to_string());
            [
                rule.scope.clone(),
                share,
                rule.memory_bytes.map_or("-".into(), |bytes| ByteSize(bytes).to_string()),
            ]
        };
        columns(["SCOPE", "DRAFT SHARE", "MEMORY"], policy.rules.iter().map(row))
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
