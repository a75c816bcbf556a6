//! Claims on a device, and the policy for drafts, against a real etcd.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tandem_domain::NodeId;
use tandem_placement::{Claim, ClaimLease, Memory, Placement, PlacementError, Rule, Scope, View};
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::{GenerateRequest, NodeStatus};
use tandem_tests::client::{Client, HANG, random_ids, sampled};
use tandem_tests::process::{Server, finish};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::etcd::{Site, answers, requests};
use crate::{path, refuse, succeed, tandem};
use tandem_tests::process::signal;

const FLAGS: [&str; 4] = ["--device-id", "shared", "--kv-memory", "1MiB"];

fn claim(bytes: u64) -> Claim {
    let memory = Memory { target: bytes, ..Memory::default() };
    Claim { device: "shared".into(), capacity: 1 << 30, memory, ..Claim::default() }
}

fn claimed(view: &View) -> u64 {
    view.claims.values().map(|claim| claim.memory.total()).sum()
}

impl Site {
    async fn placement(&self) -> Placement {
        Placement::etcd(&self.urls[..1], "default").await.unwrap()
    }

    async fn raw(&self) -> etcd_client::Client {
        etcd_client::Client::connect(&self.urls[..1], None).await.unwrap()
    }

    async fn cap(&self, bytes: u64) {
        let rule = Rule { memory: Some(bytes), ..Rule::default() };
        self.placement().await.set_rule(&Scope::Device("shared".into()), rule).await.unwrap();
    }

    async fn wait_for(&self, is_right: impl Fn(&View) -> bool) -> View {
        let placement = self.placement().await;
        let wait = async {
            loop {
                match placement.read().await {
                    Ok(view) if is_right(&view) => return view,
                    _ => tokio::time::sleep(Duration::from_millis(50)).await,
                }
            }
        };
        tokio::time::timeout(HANG, wait).await.unwrap()
    }

    /// Ends a node's lease while it is frozen, and claims all but `left` bytes of a device of `limit`.
    async fn usurp(&self, node: &Server, limit: u64, left: u64) -> ClaimLease {
        signal(&node.child, "STOP").await;
        let mut raw = self.raw().await;
        let prefix = etcd_client::GetOptions::new().with_prefix();
        let members = raw.get("/tandem/default/members/", Some(prefix)).await.unwrap();
        raw.lease_revoke(members.kvs()[0].lease()).await.unwrap();
        let placement = self.placement().await;
        let wanted = limit - left - claimed(&placement.read().await.unwrap());
        let claim_lease =
            placement.claim(NodeId(format!("usurper-{left}")), claim(wanted), None).await.unwrap();
        signal(&node.child, "CONT").await;
        claim_lease
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn claims_that_race_fill_a_device_and_never_pass_it() {
    let site = Site::start().await;
    let placements = join_all((0..32).map(|_| site.placement())).await;
    for seed in 0..4 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let sizes = [(); 32].map(|()| rng.u64(40 << 20..200 << 20));
        let race = placements.iter().zip(sizes).enumerate();
        let race = race.map(|(index, (placement, bytes))| {
            placement.claim(NodeId(format!("n{index}")), claim(bytes), None)
        });
        let outcomes = join_all(race).await;
        let view = placements[0].read().await.unwrap();
        assert!(claimed(&view) <= 1 << 30, "{view:?}");
        assert_eq!(outcomes.iter().flatten().count(), view.claims.len());
        for (outcome, bytes) in outcomes.into_iter().zip(sizes) {
            match outcome {
                Ok(claim_lease) => claim_lease.leave().await,
                Err(PlacementError::Oversubscribed(_)) => assert!(claimed(&view) + bytes > 1 << 30),
                Err(other) => panic!("{other}"),
            }
        }
        site.wait_for(|view| view.claims.is_empty()).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nodes_of_several_ranks_claim_all_their_devices_or_none() {
    let site = Site::start().await;
    let placements = join_all((0..6).map(|_| site.placement())).await;
    // Each node takes over half of two neighbours in a ring of six devices.
    let devices = |index: usize| [index, (index + 1) % 6].map(|gpu| format!("gpu{gpu}"));
    let race = placements.iter().enumerate().map(|(index, placement)| {
        let [device, other] = devices(index);
        let claim = Claim { device, other_devices: vec![other], ..claim(600 << 20) };
        placement.claim(NodeId(format!("n{index}")), claim, None)
    });
    let outcomes = join_all(race).await;
    let view = placements[0].read().await.unwrap();
    let taken = Vec::from_iter(view.claims.values().flat_map(Claim::devices));
    assert_eq!(BTreeSet::from_iter(&taken).len(), taken.len(), "{view:?}");
    assert_eq!(taken.len(), 2 * outcomes.iter().flatten().count());
    for (index, outcome) in outcomes.iter().enumerate() {
        match outcome {
            Ok(_) => {}
            Err(PlacementError::Oversubscribed(_)) => {
                assert!(devices(index).iter().any(|device| taken.contains(&device)));
            }
            Err(other) => panic!("{other}"),
        }
    }

    // A cap on any of its devices bounds a node's draft.
    let (id, claim) = view.claims.iter().next().unwrap();
    let cap = Rule { draft_time_share: Some(0.1), ..Rule::default() };
    placements[0].set_rule(&Scope::Device(claim.other_devices[0].clone()), cap).await.unwrap();
    site.wait_for(|view| view.claims[id].draft_time_share == 0.1).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn of_32_nodes_only_those_that_fit_start_and_a_killed_ones_claim_frees_itself() {
    let site = Site::start().await;
    let node = || {
        let mut node =
            tandem(&["node", "--role", "decode", "--etcd", &site.urls[0], "--threads", "1"]);
        node.args(["--model", path(&site.models[0])]).args(FLAGS);
        node
    };
    let mut first = Server::start(node()).await;
    let before = site.wait_for(|view| view.claims.len() == 1).await;
    site.cap(claimed(&before) * 13 / 2).await;

    let race = async |_| {
        let mut child = node().stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        match BufReader::new(child.stdout.take().unwrap()).lines().next_line().await.unwrap() {
            Some(_) => Ok(child),
            None => Err(String::from_utf8(child.wait_with_output().await.unwrap().stderr).unwrap()),
        }
    };
    let outcomes = tokio::time::timeout(HANG, join_all((0..32).map(race))).await.unwrap();
    let view = site.wait_for(|view| view.members.len() >= 6).await;
    assert_eq!((outcomes.iter().flatten().count(), view.claims.len()), (5, 6));
    for refusal in outcomes.iter().filter_map(|outcome| outcome.as_ref().err()) {
        assert!(view.claims.keys().all(|id| refusal.contains(&format!("{id} holds"))), "{refusal}");
    }

    first.child.kill().await.unwrap();
    site.wait_for(|view| before.claims.keys().all(|id| !view.claims.contains_key(id))).await;
    let _next = Server::start(node()).await;
    refuse(node(), "the device shared has no room for", "lower --kv-memory").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_draft_gives_way_first_at_the_start_and_after_a_lost_lease_and_then_the_node_drains() {
    let site = Site::start().await;
    let (_router, client) = site.router("default").await;
    let mut node = site.node_with("decode", &FLAGS).await;
    client.wait_until("it has joined", |nodes| nodes.len() == 1).await;
    let want = answers(&client.generate_all(&requests(0)).await);
    let memory =
        site.wait_for(|view| view.claims.len() == 1).await.claims.pop_first().unwrap().1.memory;
    let limit = 2 * memory.total() - memory.draft / 2;
    site.cap(limit).await;
    let second = site.node_with("decode", &FLAGS).await;
    let nodes = client.wait_until("both have joined", |nodes| nodes.len() == 2).await;
    let late = nodes.iter().find(|node| node.address == second.address).unwrap();
    assert_eq!((&*late.draft, late.claimed.unwrap().draft_bytes), ("lookup", 0));
    signal(&second.child, "TERM").await;
    site.wait_for(|view| view.claims.len() == 1).await;

    let _first = site.usurp(&node, limit, memory.total() - 1).await;
    let is_bare = |nodes: &[NodeStatus]| matches!(nodes, [node] if node.draft == "lookup" && node.used.unwrap().draft_bytes == 0);
    client.wait_until("it has dropped its draft", is_bare).await;
    assert_eq!(
        claimed(&site.wait_for(|view| view.members.len() == 1).await),
        limit + 1 - memory.draft
    );
    assert_eq!(answers(&client.generate_all(&requests(0)).await), want);

    let long = GenerateRequest { ignore_eos: true, ..sampled(random_ids(9, 1), 490, 1) };
    let mut events = client.stream(long).await;
    while !matches!(events.message().await.unwrap().unwrap().event, Some(Event::Delta(_))) {}
    let _second = site.usurp(&node, limit, 1).await;
    let mut last = None;
    while let Some(event) = events.message().await.unwrap() {
        last = event.event;
    }
    assert!(matches!(last, Some(Event::Finished(_))), "{last:?}");
    assert_eq!(
        tokio::time::timeout(HANG, node.child.wait()).await.unwrap().unwrap().code(),
        Some(1)
    );
}

async fn shares_become(client: &Client, want: [f64; 2]) -> Vec<NodeStatus> {
    let shares = |nodes: &[NodeStatus]| {
        nodes.iter().map(|node| node.claimed.unwrap().draft_time_share).eq(want)
    };
    client.wait_until(&format!("the shares are {want:?}"), shares).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn policy_applies_live_changes_no_answer_and_stays_when_a_change_is_refused() {
    let site = Site::start().await;
    let (router, client) = site.router("default").await;
    let flags = [&FLAGS[..], &["--served-model-name", "m", "--draft-tokens", "3"]].concat();
    let nodes = [
        site.node_with("decode", &flags).await,
        site.node_with("prefill", &[&flags[..], &["--draft-time-share", "0.5"]].concat()).await,
    ];
    let policy =
        |args: &[&str]| tandem(&[&["policy"], args, &["--router", &router.address]].concat());
    let decode = format!("node:{}", shares_become(&client, [0.35, 0.5]).await[0].id);
    let want = answers(&client.generate_all(&requests(0)).await);
    for (change, shares) in [
        (["set", "cluster", "1"], [1.0, 0.5]),
        (["set", "model:m", "0"], [0.0, 0.0]),
        (["set", "model:m", "0.3"], [0.3, 0.3]),
        (["set", &decode, "0.05"], [0.05, 0.3]),
        (["set", "device:shared", "0.15"], [0.05, 0.15]),
    ] {
        succeed(policy(&change)).await;
        shares_become(&client, shares).await;
        site.wait_for(|view| view.claims.values().map(|claim| claim.draft_time_share).eq(shares))
            .await;
        let responses = client.generate_all(&requests(0)).await;
        assert_eq!(answers(&responses), want);
        let has_drafted = responses
            .iter()
            .any(|r| r.finished.as_ref().unwrap().figures.unwrap().drafted_tokens > 0);
        // In between, it depends on what the draft has spent lately.
        assert!(
            ![0.0, 1.0].contains(&shares[0]) || has_drafted == (shares[0] == 1.0),
            "{change:?}"
        );
    }

    let listed =
        async || serde_json::from_str::<Value>(&succeed(policy(&["--json"])).await.0).unwrap();
    let before = listed().await;
    assert_eq!(
        before["rules"][3],
        json!({"scope": "device:shared", "draft_time_share": 0.15, "memory_bytes": null})
    );
    for (change, cause, remedy) in [
        (&["set", &decode, "0.2"][..], "does not fit under a cap of 0.15", "raise the cap"),
        (&["set", "device:shared", "0.01"], "a share of 0.05", "lower the node's share"),
        (&["set", "device:shared", "--memory", "1MiB"], " holds ", "stop a node"),
        (&["set", "device:shared", "--memory", "900TiB"], "has only", "no more than"),
        (&["set", "cluster", "--memory", "1GiB"], "only a device", "device:ID"),
        (&["set", "node:nobody", "0.1"], "no node nobody", "tandem status"),
    ] {
        refuse(policy(change), cause, remedy).await;
    }
    for (scope, share) in
        [("cluster", "1.01"), ("cluster", "-0.1"), ("cluster", "NaN"), ("rack:1", "0.1")]
    {
        let (code, _, error) = finish(policy(&["set", scope, share])).await;
        assert!(
            code == Some(2) && (error.contains("from 0 to 1") || error.contains("no scope")),
            "{error}"
        );
    }
    assert_eq!(listed().await, before);

    site.raw()
        .await
        .put("/tandem/default/policy/device:shared", b"\xff{".to_vec(), None)
        .await
        .unwrap();
    site.raw().await.put("/tandem/default/claims/ghost", "{}", None).await.unwrap();
    shares_become(&client, [0.05, 0.3]).await;
    let (table, warnings) = succeed(policy(&["clear", &decode])).await;
    assert!(table.contains("model:m  0.3") && !table.contains("node:"), "{table}");
    assert!(
        warnings.contains("policy/device:shared") && warnings.contains("claims/ghost"),
        "{warnings}"
    );
    shares_become(&client, [0.3, 0.3]).await;
    assert!(!warnings.contains("no node is in"), "{warnings}");
    let (_, warnings) = succeed(policy(&["set", "model:typo", "0.2"])).await;
    assert!(warnings.contains("no node is in \"model:typo\""), "{warnings}");
    succeed(policy(&["clear", "model:typo"])).await;
    let (status, _) = succeed(tandem(&["status", "--router", &router.address])).await;
    assert!(status.contains("USED / CLAIMED") && status.contains("% / 30%"), "{status}");

    succeed(policy(&["set", &decode, "0.1"])).await;
    shares_become(&client, [0.1, 0.3]).await;
    signal(&nodes[0].child, "TERM").await;
    site.wait_for(|view| view.claims.len() == 1 && view.policy.0.len() == 2).await;
}
