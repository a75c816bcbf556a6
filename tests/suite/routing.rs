//! Which nodes a request goes to, and whether they take it.

use std::sync::Arc;

use serde_json::json;
use tandem_domain::{Blocks, Role, Targets};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::cpu::Cpu;
use tandem_node::Settings;
use tandem_proto::v1::{Batch, BatchItem, Finished, GenerateRequest, batch_item, generate_request};
use tandem_router::{Disaggregate, Router, RoutingPolicy};
use tandem_tests::client::{Client, bits, greedy, random_ids};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models, port};
use tandem_tests::tiny::Tiny;
use tonic::Code;

const ROOMY: Settings = Settings { blocks: Blocks(2000), poison_kv: false, ..SETTINGS };

async fn plain() -> Arc<LoadedModels<Cpu>> {
    load_models(cpu(), Tiny { context: 30_000, ..Tiny::default() }.write().path(), Draft::None)
        .await
}

async fn steered(policy: impl Into<RoutingPolicy>, settings: Settings, roles: &[Role]) -> Cluster {
    let loaded = plain().await;
    let mut cluster = Cluster::steered(policy.into()).await;
    for role in roles {
        cluster.add(&loaded, settings, *role, port().await).await;
    }
    cluster
}

async fn end(client: &Client, len: usize, salt: u64) -> Finished {
    client.generate(greedy(random_ids(len, salt), 1)).await.finished.unwrap()
}

#[tokio::test]
async fn a_prompt_goes_where_its_prefix_is_cached_even_from_a_router_that_came_later() {
    let cluster = steered(Disaggregate::Never, ROOMY, &[Role::Decode; 3]).await;
    let requests = Vec::from_iter((0..6).map(|salt| greedy(random_ids(1025, salt), 1)));
    let firsts = cluster.client.generate_all(&requests).await;
    cluster.client.wait_until_idle(6).await;
    let (listener, address) = port().await;
    let fronts = tandem_router::Fronts::new(vec![listener], Vec::new());
    let later = Router::start(fronts, &cluster.placement, None, Disaggregate::Never.into());
    later.wait_for_nodes(3).await;
    for client in [&cluster.client, &Client::connect(&address).await] {
        for (first, salt) in firsts.iter().zip(0..) {
            let again = end(client, 1025, salt).await;
            assert_eq!(again.decode_node, first.finished.as_ref().unwrap().decode_node);
            assert_eq!(again.figures.unwrap().cached_tokens, 1024);
        }
    }
}

#[tokio::test]
async fn auto_hands_a_long_prompt_off_unless_it_is_cached_or_no_prefill_node_is_left() {
    // Neither node has been timed yet, so the first choice does not depend on the machine.
    let mut cluster = steered(Disaggregate::Auto, ROOMY, &[Role::Decode, Role::Prefill]).await;
    assert!(!end(&cluster.client, 1025, 1).await.prefill_node.is_empty());
    cluster.client.wait_until_idle(2).await;
    assert_eq!(end(&cluster.client, 1025, 1).await.figures.unwrap().cached_tokens, 1024);
    assert_eq!(cluster.client.wait_until_idle(3).await[1].totals.unwrap().requests, 1);
    cluster.nodes.pop().unwrap().stop().await;
    assert!(end(&cluster.client, 1025, 2).await.prefill_node.is_empty());
}

#[tokio::test]
async fn the_stated_context_is_served_and_ends_an_answer_on_every_node() {
    let loaded = plain().await;
    let mut cluster = Cluster::steered(Disaggregate::Never.into()).await;
    for blocks in [17, 16, 4] {
        let settings = Settings { blocks: Blocks(blocks), ..ROOMY };
        cluster.add(&loaded, settings, Role::Decode, port().await).await;
    }
    assert_eq!(cluster.http.get("/v1/models").await.1["data"][0]["max_model_len"], 256);
    let unlimited = |salt| GenerateRequest { max_tokens: None, ..greedy(random_ids(20, salt), 0) };
    let responses = cluster.client.generate_all(&Vec::from_iter((0..8).map(unlimited))).await;
    assert!(responses.iter().all(|response| response.tokens.len() == 256 - 20));
    let refusal = cluster.client.try_generate(greedy(random_ids(20, 1), 237)).await.unwrap_err();
    assert!(refusal.message().contains("maximum context length is 256"), "{refusal}");
}

#[tokio::test]
async fn a_pair_whose_link_has_failed_is_not_tried_again() {
    let loaded = plain().await;
    let mut cluster = Cluster::steered(Disaggregate::Always.into()).await;
    // The way to the decode node lets calls through, but no KV.
    let (listener, address) = port().await;
    let (relay, outer) = port().await;
    tokio::spawn(async move {
        while let Ok((mut near, _)) = relay.accept().await {
            let mut first = [0];
            if near.peek(&mut first).await.is_ok() && !tandem_transfer::is_transfer(first[0]) {
                let mut far = tokio::net::TcpStream::connect(&address).await.unwrap();
                tokio::spawn(
                    async move { tokio::io::copy_bidirectional(&mut near, &mut far).await },
                );
            }
        }
    });
    cluster.add(&loaded, ROOMY, Role::Decode, (listener, outer)).await;
    cluster.add(&loaded, ROOMY, Role::Prefill, port().await).await;
    for salt in 0..3 {
        assert!(end(&cluster.client, 50, salt).await.prefill_node.is_empty());
    }
    assert_eq!(cluster.client.wait_until_idle(4).await[1].totals.unwrap().requests, 1);
}

#[tokio::test]
async fn a_full_cluster_says_when_to_come_back_and_still_takes_urgent_requests_whole() {
    let settings = Settings { max_queue: 1, max_step_tokens: 8, ..ROOMY };
    for roles in [&[Role::Decode; 2][..], &[Role::Decode, Role::Decode, Role::Prefill]] {
        let cluster = steered(Disaggregate::Always, settings, roles).await;
        let mut streams = Vec::new();
        for salt in 0..4 - roles.len() as u64 {
            streams.push(cluster.client.stream(greedy(random_ids(25_000, salt), 1)).await);
            streams.last_mut().unwrap().message().await.unwrap();
        }
        let short = greedy(random_ids(20, 9), 5);
        let status = cluster.client.try_generate(short.clone()).await.unwrap_err();
        assert_eq!(status.code(), Code::ResourceExhausted, "{status}");
        assert!(
            status.message().contains("queue is full")
                && status.metadata().contains_key("retry-after-ms")
        );
        let body = json!({"prompt": "Hi there", "stream": true}).to_string();
        let response = cluster.http.send("/v1/completions", body).await;
        let wait: u32 = response.headers()["retry-after"].to_str().unwrap().parse().unwrap();
        assert!(response.status() == 429 && (1..=60).contains(&wait));

        // Its other answers pass the limit, since the request has been admitted.
        let prompts =
            vec![BatchItem { prompt: Some(batch_item::Prompt::Text("Hi there".into())) }; 3];
        let prompt = Some(generate_request::Prompt::Batch(Batch { prompts }));
        let urgent = GenerateRequest { priority: -1, n: Some(2), prompt, ..short.clone() };
        let got = cluster.client.generate(urgent.clone()).await;
        drop(streams);
        cluster.client.wait_until_idle(7).await;
        let want = cluster.client.generate(GenerateRequest { priority: 0, ..urgent }).await;
        assert_eq!((got.others.len(), bits(&got.tokens)), (5, bits(&want.tokens)));
    }
}

#[tokio::test]
async fn a_busy_node_turns_away_what_would_miss_a_target_and_an_idle_one_takes_it() {
    let tiny = Some(1e-7);
    for (flag, targets) in [
        ("--ttft", Targets { ttft: tiny, gap: None }),
        ("--gap", Targets { ttft: None, gap: tiny }),
    ] {
        let policy = RoutingPolicy { targets, ..Disaggregate::Auto.into() };
        let cluster =
            steered(policy, Settings { max_step_tokens: 8, ..ROOMY }, &[Role::Decode]).await;
        end(&cluster.client, 20, 1).await;
        let mut long = cluster.client.stream(greedy(random_ids(25_000, 2), 1)).await;
        long.message().await.unwrap();
        let status = cluster.client.try_generate(greedy(random_ids(20, 3), 1)).await.unwrap_err();
        assert!(
            status.code() == Code::ResourceExhausted && status.message().contains(flag),
            "{status}"
        );
    }
}
