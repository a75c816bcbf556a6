//! A node pulls a prefix from the peer that has it, and no bit of the answer shows that.

use std::sync::Arc;
use std::time::Duration;

use tandem_checkpoint::tiny::TinyMixer;
use tandem_domain::{BLOCK_TOKENS, Blocks, Role};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::cpu::Cpu;
use tandem_node::{Node, PullTotals, Settings, Tiers};
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::{Figures, GenerateRequest, GenerateResponse, NodeStatus, NodeTotals, Token};
use tandem_router::Disaggregate;
use tandem_tests::client::{Client, HANG, bits, ids, sampled};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models, open, port};
use tandem_tests::fixtures::Family;
use tandem_tests::pulls::decode_with_peer;
use tandem_tests::scripted::{Scripted, assets};
use tandem_tests::tiny::{Tiny, VOCAB};
use tandem_tests::{eagle, widths};

type Models = Arc<LoadedModels<Cpu>>;

const CONTEXT: usize = 30_000;
const SMALL: Settings = Settings { blocks: Blocks(48), ..SETTINGS };
const LARGE: Settings = Settings { blocks: Blocks(200), ..SETTINGS };
/// For requests that do not end by themselves.
const ENDLESS: Settings = Settings { blocks: Blocks(2000), poison_kv: false, ..SETTINGS };

fn tiny(window: Option<usize>) -> Tiny {
    Tiny { context: CONTEXT, window, ..Tiny::default() }
}

async fn dense() -> Models {
    load_models(cpu(), tiny(None).write().path(), Draft::None).await
}

async fn windowed() -> Models {
    load_models(cpu(), tiny(Some(40)).write().path(), Draft::None).await
}

async fn hybrid() -> Models {
    let model = Tiny { mixer: TinyMixer::Hybrid, ..tiny(None) };
    load_models(cpu(), model.write().path(), Draft::None).await
}

fn tokens(len: usize, seed: u64) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(2..VOCAB as u32)).collect()
}

fn request(prompt: &[u32], max_tokens: usize) -> GenerateRequest {
    sampled(ids(prompt.iter().copied()), max_tokens as u32, 1)
}

/// A prompt, its answer, and so many new tokens.
fn next_turn(prompt: &[u32], answer: &GenerateResponse, new: usize) -> Vec<u32> {
    let answer = answer.tokens.iter().map(|token| token.id);
    prompt.iter().copied().chain(answer).chain(tokens(new, 2)).collect()
}

fn figures(response: &GenerateResponse) -> Figures {
    response.finished.as_ref().unwrap().figures.unwrap()
}

/// The tokens of the whole blocks that a cache has after a sequence of this length.
fn reusable(len: usize) -> usize {
    Blocks::filled_by(len - 1).tokens()
}

async fn assert_is_as_cold(loaded: &Models, request: GenerateRequest, got: &[Token]) {
    let cold = Cluster::of(loaded, ENDLESS, &[Role::Decode]).await;
    assert_eq!(bits(got), bits(&cold.client.generate(request).await.tokens));
}

/// Returns a node's totals once they satisfy `holds`.
async fn totals_when(
    client: &Client,
    node: &Node,
    holds: impl Fn(&NodeTotals) -> bool,
) -> NodeTotals {
    let own =
        |nodes: &[NodeStatus]| nodes.iter().find(|status| status.id == node.member().id.0)?.totals;
    let nodes = client.wait_until("it has got so far", |all| own(all).is_some_and(|it| holds(&it)));
    own(&nodes.await).unwrap()
}

async fn assert_moves_with_its_cache(from: &Models, to: &Models) -> u64 {
    assert_moves(from, to, 0).await
}

/// A conversation outgrows the pool of its first node. If that has a host tier, another prompt pushes it out of the
/// pool first. Returns the bytes that were pulled.
async fn assert_moves(from: &Models, to: &Models, host_bytes: u64) -> u64 {
    let mut cluster = Cluster::steered(Disaggregate::Never.into()).await;
    let tiers = Tiers { host_bytes, disk: None };
    cluster.add_with_tiers(from, SMALL, tiers, Role::Decode, port().await).await;
    let prompt = tokens(cluster.nodes[0].pool_tokens() - 70, 1);
    let first = cluster.client.generate(request(&prompt, 45)).await;
    let has_tier = host_bytes > 0;
    if has_tier {
        cluster.nodes[0].finish_stores().await;
        cluster.client.generate(request(&tokens(prompt.len(), 3), 45)).await;
        cluster.nodes[0].finish_stores().await;
    }
    let requests = 1 + u64::from(has_tier);
    cluster.client.wait_until_idle(requests).await;
    cluster.add(to, LARGE, Role::Decode, port().await).await;

    let longer = request(&next_turn(&prompt, &first, 30), 20);
    let second = cluster.client.generate(longer.clone()).await;
    assert_is_as_cold(to, longer, &second.tokens).await;
    let pulled = reusable(prompt.len() + 45);
    let Figures { cached_tokens, kv_bytes, .. } = figures(&second);
    assert_eq!(cached_tokens as usize, pulled);
    let want =
        PullTotals { completed: 1, tokens: pulled as u64, bytes: kv_bytes, ..Default::default() };
    assert_eq!(cluster.nodes[1].pull_totals(), want);
    let has_loaded = |node: &NodeStatus| node.kv_tiers.iter().any(|tier| tier.loaded_tokens > 0);
    cluster.client.wait_until("it has loaded", |all| all.iter().any(has_loaded) == has_tier).await;
    let nodes = cluster.client.wait_until_idle(requests + 1).await;
    let taken: u64 = nodes.iter().map(|node| node.totals.unwrap().requests).sum();
    assert_eq!(taken, requests + 1, "a pull is no request");
    kv_bytes
}

#[tokio::test]
async fn a_conversation_moves_with_its_kv_its_window_or_its_recurrent_state() {
    for loaded in [dense().await, windowed().await, hybrid().await] {
        assert_moves_with_its_cache(&loaded, &loaded).await;
    }
}

#[tokio::test]
async fn a_peer_serves_a_pull_from_its_tier() {
    for loaded in [dense().await, windowed().await, hybrid().await] {
        assert_moves(&loaded, &loaded, 64 << 20).await;
    }
}

#[tokio::test]
async fn a_pull_brings_what_a_draft_needs_if_both_nodes_have_that_draft() {
    let model = tiny(None);
    let target = model.write();
    let plain = dense().await;
    let target_bytes = assert_moves_with_its_cache(&plain, &plain).await;
    for draft in [model.draft().write(), eagle::random(&model, &[0, 1, 2])] {
        let drafting = load_models(cpu(), target.path(), Draft::Model(draft.path())).await;
        assert!(assert_moves_with_its_cache(&drafting, &drafting).await > target_bytes);
        assert_eq!(assert_moves_with_its_cache(&plain, &drafting).await, target_bytes);
        assert_eq!(assert_moves_with_its_cache(&drafting, &plain).await, target_bytes);
    }
}

#[tokio::test]
async fn a_conversation_moves_between_widths() {
    let folder = Family::read("qwen3_next-large").folder;
    let target = open(folder.path()).await.unwrap();
    let [narrow, wide] =
        [1, 2].map(|ranks| widths::load((0..ranks).map(|_| cpu()).collect(), &target, None));
    assert_moves_with_its_cache(&narrow, &wide).await;
    assert_moves_with_its_cache(&wide, &narrow).await;
}

#[tokio::test]
async fn a_prefill_node_gets_the_earlier_turns_from_the_decode_node_and_computes_only_the_new_one()
{
    // With three new tokens, the answer's last snapshot is too late for a handoff, so the prompt's is pulled.
    for (loaded, new, pulled) in [
        (dense().await, 100, 608),
        (windowed().await, 100, 608),
        (hybrid().await, 100, 608),
        (hybrid().await, 3, 560),
    ] {
        let mut cluster = Cluster::of(&loaded, LARGE, &[Role::Decode]).await;
        let prompt = tokens(570, 1);
        let first = cluster.client.generate(request(&prompt, 40)).await;
        cluster.client.wait_until_idle(1).await;
        cluster.add(&loaded, LARGE, Role::Prefill, port().await).await;

        let turns = next_turn(&prompt, &first, new);
        let second = cluster.client.generate(request(&turns, 20)).await;
        assert_is_as_cold(&loaded, request(&turns, 20), &second.tokens).await;
        assert_eq!(figures(&second).cached_tokens, 608);
        assert_eq!(cluster.nodes[1].pull_totals().tokens, pulled);
        let prefill = cluster.client.wait_until_idle(3).await[1].totals.unwrap();
        assert_eq!(prefill.computed_tokens, turns.len() as u64 - 1 - pulled);
    }
}

#[tokio::test]
async fn what_only_the_prefill_node_had_cached_counts_in_the_usage() {
    let loaded = dense().await;
    let mut cluster = Cluster::of(&loaded, LARGE, &[Role::Prefill, Role::Decode]).await;
    let same = request(&tokens(500, 1), 1);
    assert_eq!(figures(&cluster.client.generate(same.clone()).await).cached_tokens, 0);
    cluster.nodes.pop().unwrap().stop().await;
    cluster.router.wait_for_nodes(1).await;
    cluster.add(&loaded, LARGE, Role::Decode, port().await).await;
    assert_eq!(figures(&cluster.client.generate(same).await).cached_tokens, 496);
}

#[tokio::test]
async fn an_answer_that_a_drain_moves_computes_its_prompt_no_second_time() {
    // A hybrid's state may have passed a block's end with a token that was too late for the router.
    for (loaded, keeps_answer) in
        [(dense().await, true), (windowed().await, true), (hybrid().await, false)]
    {
        let mut cluster = Cluster::of(&loaded, ENDLESS, &[Role::Decode]).await;
        let prompt = tokens(300, 1);
        cluster.client.generate(request(&prompt, 1)).await;
        cluster.client.wait_until_idle(1).await;
        cluster.add(&loaded, ENDLESS, Role::Decode, port().await).await;
        let mut stream = cluster.client.stream(request(&prompt, CONTEXT - 300)).await;
        let mut answer = Vec::new();
        let mut read = async |len: usize| {
            while answer.len() < len {
                if let Some(Event::Delta(delta)) = stream.message().await.unwrap().unwrap().event {
                    answer.extend(delta.tokens);
                }
            }
        };
        read(40).await;
        cluster.nodes.remove(0).drain(Duration::ZERO).await;
        let next =
            totals_when(&cluster.client, &cluster.nodes[0], |it| it.generated_tokens > 0).await;
        assert!(next.cached_tokens as usize >= reusable(prompt.len()));
        let recomputed = (next.computed_tokens - next.generated_tokens) as usize;
        assert!(recomputed < BLOCK_TOKENS || !keeps_answer, "{next:?}");
        read(next.cached_tokens as usize + recomputed + 20 - prompt.len()).await;
        drop(stream);
        assert_is_as_cold(&loaded, request(&prompt, answer.len()), &answer).await;
    }
}

#[tokio::test]
async fn a_prompt_that_a_drain_moves_goes_on_from_where_it_was() {
    let settings = Settings { max_step_tokens: 8, ..ENDLESS };
    for loaded in [dense().await, windowed().await, hybrid().await] {
        for roles in [&[Role::Decode][..], &[Role::Prefill, Role::Decode]] {
            let mut cluster = Cluster::of(&loaded, settings, roles).await;
            let prompt = tokens(CONTEXT - 1, 1);
            let stream = cluster.client.stream(request(&prompt, 1)).await;
            let has_begun = |totals: &NodeTotals| totals.computed_tokens > 200;
            let done =
                totals_when(&cluster.client, &cluster.nodes[0], has_begun).await.computed_tokens;
            cluster.add(&loaded, settings, roles[0], port().await).await;
            cluster.nodes.remove(0).drain(Duration::ZERO).await;
            let next = cluster.nodes.last().unwrap();
            let cached =
                totals_when(&cluster.client, next, |it| it.computed_tokens > 0).await.cached_tokens;
            assert!(cached as usize >= reusable(done as usize), "{cached} of {done}");
            drop(stream);

            let start = request(&prompt[..cached as usize + 20], 5);
            let answer = cluster.client.generate(start.clone()).await;
            assert_is_as_cold(&loaded, start, &answer.tokens).await;
        }
    }
}

#[tokio::test]
async fn a_node_that_drains_serves_the_next_turns_of_its_conversations_but_only_under_their_salt() {
    let loaded = dense().await;
    let mut cluster = Cluster::of(&loaded, ENDLESS, &[Role::Decode]).await;
    let salted = |prompt: &[u32], salt: &str| GenerateRequest {
        cache_salt: salt.into(),
        ..request(prompt, 20)
    };
    let prompt = tokens(600, 1);
    let first = cluster.client.generate(salted(&prompt, "ours")).await;
    let _keeps_it_alive = cluster.client.stream(request(&[5], CONTEXT - 1)).await;
    cluster.client.wait_until("it has both", |nodes| nodes[0].totals.unwrap().requests == 2).await;
    cluster.add(&loaded, ENDLESS, Role::Decode, port().await).await;
    let draining = tokio::spawn(cluster.nodes.remove(0).drain(HANG));
    cluster.router.wait_for_nodes(1).await;
    let turns = next_turn(&prompt, &first, 30);
    for (salt, cached) in [("theirs", 0), ("ours", 608)] {
        assert_eq!(
            figures(&cluster.client.generate(salted(&turns, salt)).await).cached_tokens,
            cached
        );
    }
    cluster.nodes[0].report_to(cluster.router.vitals());
    let metrics = cluster.http.request("GET", "/metrics").send().await.unwrap();
    let metrics = metrics.text().await.unwrap();
    let counts_it =
        |line: &str| line.starts_with("tandem_kv_pulled_tokens_total") && line.ends_with(" 608");
    assert!(metrics.lines().any(counts_it), "{metrics}");
    draining.abort();
}

async fn ask(
    node: &Node,
    prompt: &[u32],
    salt: u8,
    peer: Option<(&str, &str)>,
) -> (u32, Vec<(u32, u32)>) {
    let channel = Client::connect(&node.member().address).await.0;
    decode_with_peer(channel, &node.member().id.0, prompt, salt, peer).await
}

#[tokio::test]
async fn a_peer_gives_nothing_under_another_salt_whatever_a_router_believes() {
    let cluster = Cluster::of(&dense().await, LARGE, &[Role::Decode; 2]).await;
    let [peer, node] = &cluster.nodes[..] else { unreachable!() };
    let prompt = tokens(100, 1);
    let (_, want) = ask(peer, &prompt, 1, None).await;
    let source = Some((&*peer.member().id.0, &*peer.member().address));
    assert_eq!(ask(node, &prompt, 2, source).await, (0, want.clone()));
    assert_eq!(ask(node, &prompt, 1, source).await, (96, want));
    let PullTotals { completed, missed, .. } = node.pull_totals();
    assert_eq!((completed, missed), (1, 1));
}

#[tokio::test]
async fn a_peer_that_is_dead_frozen_older_or_of_another_model_costs_no_request() {
    let cluster = Cluster::of(&dense().await, LARGE, &[Role::Decode]).await;
    let node = &cluster.nodes[0];
    let prompt = tokens(100, 1);
    let (_, want) = ask(node, &prompt, 0, None).await;

    let (listener, dead) = port().await;
    let hangs_up = tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    let (_silent, frozen) = port().await;
    let (older, _scripted) = Scripted::cluster(assets(None).await, |_| unreachable!()).await;
    let older = older.client.nodes().await.remove(0);
    let other_model =
        load_models(cpu(), Tiny { seed: 9, ..tiny(None) }.write().path(), Draft::None).await;
    let other = Cluster::of(&other_model, LARGE, &[Role::Decode]).await;
    let foreign = other.nodes[0].member();
    ask(&other.nodes[0], &prompt, 1, None).await;
    let peers = [
        (&*foreign.id.0, &*foreign.address),
        ("restarted", &*foreign.address),
        (&*older.id, &*older.address),
        ("dead", &*dead),
        ("frozen", &*frozen),
        ("frozen", &*frozen),
    ];
    for (peer, salt) in peers.into_iter().zip(1..) {
        assert_eq!(ask(node, &prompt, salt, Some(peer)).await, (0, want.clone()), "{peer:?}");
    }
    // The frozen one is not waited for again.
    assert_eq!(node.pull_totals(), PullTotals { failed: 5, declined: 1, ..PullTotals::default() });
    cluster.client.wait_until_idle(7).await;
    hangs_up.abort();
}
