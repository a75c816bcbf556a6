//! Nodes with `--role auto`, as separate processes whose routers agree on their roles in a real etcd.

use std::time::Instant;

use futures_util::future::join_all;
use tandem_domain::{NodeId, Role as FlagRole};
use tandem_placement::{Claim, Placement};
use tandem_proto::v1::{GenerateRequest, NodeStatus, Role};
use tandem_tests::client::{Client, HANG, random_ids, sampled};
use tandem_tests::process::Server;

use crate::etcd::{Site, answers};
use crate::{succeed, tandem};

async fn router(site: &Site) -> (Server, Client) {
    let flags = ["--grpc", "127.0.0.1:0", "--role-dwell", "300ms"];
    let server =
        Server::start(tandem(&[&["router", "--etcd", &site.urls[0]], &flags[..]].concat())).await;
    let client = Client::connect(&server.address).await;
    (server, client)
}

fn long_prompts(round: u64) -> Vec<GenerateRequest> {
    (0..8).map(|i| sampled(random_ids(300, 8 * round + i), 2, i)).collect()
}

fn long_answers(round: u64) -> Vec<GenerateRequest> {
    (0..16).map(|i| sampled(random_ids(2, 16 * round + i), 120, i)).collect()
}

fn prefilling(nodes: &[NodeStatus]) -> usize {
    nodes.iter().filter(|node| node.role() == Role::Prefill).count()
}

/// Sends rounds of requests through the routers in turn, until the number of prefill nodes `is_right`. Every request
/// has to succeed, with the tokens that the `reference` gives.
async fn send_until(
    routers: &[&Client],
    reference: &Client,
    requests: fn(u64) -> Vec<GenerateRequest>,
    is_right: fn(usize) -> bool,
) {
    let start = Instant::now();
    for (round, client) in (0..).zip(routers.iter().cycle()) {
        let requests = requests(round);
        let (ours, theirs) =
            tokio::join!(client.generate_all(&requests), reference.generate_all(&requests));
        assert_eq!(answers(&ours), answers(&theirs));
        let nodes = client.nodes().await;
        if is_right(prefilling(&nodes)) {
            return;
        }
        assert!(start.elapsed() < HANG, "the roles do not follow: {nodes:#?}");
    }
}

#[tokio::test]
async fn a_lone_node_decodes_and_computes_its_prompts() {
    let site = Site::start().await;
    let (_router, client) = router(&site).await;
    let _node = site.node_with("auto", &[]).await;
    client.wait_until("it has joined", |nodes| nodes.len() == 1).await;
    let responses = client.generate_all(&long_prompts(0)).await;
    assert!(responses.iter().all(|response| !response.tokens.is_empty()));
    let node = &client.nodes().await[0];
    assert!(node.is_auto && node.role() == Role::Decode);
}

#[tokio::test]
#[ignore = "the split follows measured step costs, which a busy machine distorts; `make test-full` runs it"]
async fn four_nodes_follow_a_swing_there_and_back_and_outlive_their_decode_nodes_and_etcd() {
    let mut site = Site::start().await;
    let (_lone_router, lone) = site.router("lone").await;
    let _lone_node = site.node_with("auto", &["--cluster", "lone"]).await;
    let (first_router, first) = router(&site).await;
    let (_second_router, second) = router(&site).await;
    let mut nodes = join_all((0..4).map(|_| site.node_with("auto", &[]))).await;
    for (client, count) in [(&lone, 1), (&first, 4), (&second, 4)] {
        let joined = client.wait_until("all have joined", |nodes| nodes.len() == count).await;
        assert!(joined.iter().all(|node| node.is_auto && node.role() == Role::Decode));
    }

    let routers = &[&first, &second];
    send_until(routers, &lone, long_prompts, |prefill| prefill >= 2).await;
    send_until(routers, &lone, long_answers, |prefill| prefill <= 1).await;
    send_until(routers, &lone, long_prompts, |prefill| prefill == 3).await;
    let (table, _) = succeed(tandem(&["status", "--router", &first_router.address])).await;
    assert!(table.contains("(prefill)") && table.contains("(decode)"), "{table}");
    let handed_off = first.generate_all(&long_prompts(1 << 20)).await;
    assert!(
        handed_off.iter().any(|answer| !answer.finished.as_ref().unwrap().prefill_node.is_empty())
    );

    // With etcd gone as well, nothing can be agreed, and a prefill node stands in all the same.
    site.etcd.kill().await.unwrap();
    for status in first.nodes().await.iter().filter(|node| node.role() == Role::Decode) {
        let node = nodes.iter_mut().find(|node| node.address == status.address).unwrap();
        node.child.kill().await.unwrap();
    }
    for client in routers {
        client
            .wait_until("another decodes", |nodes| {
                nodes.len() < 4 && prefilling(nodes) + 1 == nodes.len()
            })
            .await;
    }
    send_until(routers, &lone, long_answers, |_| true).await;
}

#[tokio::test]
async fn of_routers_that_answer_one_cause_only_one_changes_a_role() {
    let site = Site::start().await;
    let placement = Placement::etcd(&site.urls[..1], "default").await.unwrap();
    let ids = Vec::from_iter((1..=6).map(|node| NodeId::new(FlagRole::Auto, node << 16)));
    let mut leases = Vec::new();
    for id in &ids {
        let lease = placement.claim(id.clone(), Claim::default(), None).await.unwrap();
        lease.announce(FlagRole::Auto, "127.0.0.1:1".into()).await.unwrap();
        leases.push(lease);
    }
    for round in 1..=3 {
        let seen = placement.read().await.unwrap();
        assert!(seen.members.values().all(|member| member.role == FlagRole::Auto));
        let decoding = ids.iter().filter(|id| !seen.auto_prefill().contains(id));
        let proposals = decoding.map(|id| placement.change_role(&seen, "r", id, FlagRole::Prefill));
        let outcomes = join_all(proposals).await.into_iter().map(Result::unwrap);
        assert_eq!(outcomes.filter(|is_made| *is_made).count(), 1);
        assert_eq!(placement.read().await.unwrap().auto_prefill().len(), round);
    }

    // A reader that knows only the two fixed roles finds decode nodes.
    let mut etcd = etcd_client::Client::connect(&site.urls[..1], None).await.unwrap();
    let stored = etcd.get(format!("/tandem/default/members/{}", ids[0]), None).await.unwrap();
    let member: serde_json::Value = serde_json::from_slice(stored.kvs()[0].value()).unwrap();
    assert_eq!(member["role"], "decode");
}
