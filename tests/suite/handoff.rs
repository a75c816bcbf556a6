//! KV on its way from a prefill node to a decode node, over the transport under test.

use std::sync::Arc;

use tandem_domain::{Blocks, Role};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::cpu::Cpu;
use tandem_kernels::{Device, KvDtype};
use tandem_node::Settings;
use tandem_proto::v1::{Figures, GenerateRequest, GenerateResponse};
use tandem_tests::client::{bits, random_ids, sampled};
use tandem_tests::cluster::{CHAINS, Cluster, cpu, load_models, port, transport};
use tandem_tests::tiny::Tiny;
use tandem_tests::{canary, eagle};
use tandem_transfer::Transports;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

/// One block of the default tiny model: 3 layers, keys and values, 2 heads of 16, 16 tokens, bf16.
const BLOCK_BYTES: u64 = 3 * 2 * 2 * 16 * 16 * 2;

/// A model that drafts for itself, so that every drafted token is accepted if the draft's KV is right.
async fn twins(seed: u64) -> Arc<LoadedModels<Cpu>> {
    let folder = Tiny { seed, ..Tiny::default() }.write();
    load_models(cpu(), folder.path(), Draft::Model(folder.path())).await
}

fn figures(response: &GenerateResponse) -> Figures {
    response.finished.as_ref().unwrap().figures.unwrap()
}

async fn assert_as_if_local(
    loaded: &Arc<LoadedModels<Cpu>>,
    request: GenerateRequest,
    got: &GenerateResponse,
) {
    let local = Cluster::of(loaded, CHAINS, &[Role::Decode]).await.client.generate(request).await;
    assert_eq!(bits(&got.tokens), bits(&local.tokens));
    assert_eq!(
        figures(got).accepted_tokens,
        figures(got).drafted_tokens,
        "the draft's KV is wrong"
    );
}

#[tokio::test]
async fn all_but_the_last_token_moves_for_target_and_draft_and_nothing_moves_twice() {
    let loaded = twins(1).await;
    for (len, blocks, blocks_again) in
        [(1, 0, 0), (2, 1, 1), (16, 1, 1), (17, 1, 0), (33, 2, 0), (150, 10, 1)]
    {
        let cluster = Cluster::of(&loaded, CHAINS, &[Role::Prefill, Role::Decode]).await;
        let request = sampled(random_ids(len, 1), 20, 1);
        for blocks in [blocks, blocks_again] {
            let response = cluster.client.generate(request.clone()).await;
            assert_eq!(figures(&response).kv_bytes, 2 * blocks * BLOCK_BYTES, "{len} tokens");
            assert_eq!(response.finished.as_ref().unwrap().prefill_node.is_empty(), blocks == 0);
            assert_as_if_local(&loaded, request.clone(), &response).await;
        }
        // Twenty tokens take four steps of one known token each, and the prompt takes none.
        let nodes = cluster.client.wait_until_idle(if len == 1 { 2 } else { 4 }).await;
        assert_eq!(nodes[0].totals.unwrap().computed_tokens, 2 * 4, "{len} tokens");
    }
}

#[tokio::test]
async fn a_prompt_cached_on_the_prefill_node_is_sent_without_computing() {
    let loaded = twins(1).await;
    let mut cluster = Cluster::of(&loaded, CHAINS, &[Role::Prefill]).await;
    for round in 1..=2 {
        cluster.add(&loaded, CHAINS, Role::Decode, port().await).await;
        let response = cluster.client.generate(sampled(random_ids(65, 1), 20, 1)).await;
        assert_eq!(figures(&response).kv_bytes, 2 * 4 * BLOCK_BYTES);
        assert_as_if_local(&loaded, sampled(random_ids(65, 1), 20, 1), &response).await;
        let nodes = cluster.client.wait_until_idle(1 + round).await;
        assert_eq!(nodes[1].totals.unwrap().computed_tokens, 64);
        cluster.nodes.pop().unwrap().stop().await;
        cluster.router.wait_for_nodes(1).await;
    }
}

#[tokio::test]
async fn no_byte_moves_that_the_request_did_not_write() {
    // Heads of 12 leave padding in a page.
    let model = Tiny { head_dim: 12, ..Tiny::default() };
    let target = model.write();
    let transports = Transports { choice: transport().parse().unwrap(), ..Transports::default() };
    for (draft, dtype) in [
        (model.draft().write(), KvDtype::Bf16),
        (model.draft().write(), KvDtype::Int8),
        (eagle::random(&model, &[0, 1, 2]), KvDtype::Bf16),
    ] {
        let backend = cpu().with_kv_dtype(dtype);
        let loaded = load_models(backend, target.path(), Draft::Model(draft.path())).await;
        canary::assert_none_arrives(&loaded, &loaded, &transports, &transport()).await;
    }
    let windowed = Tiny { window: Some(9), ..model }.write();
    let loaded = load_models(cpu(), windowed.path(), Draft::Model(windowed.path())).await;
    canary::assert_none_arrives(&loaded, &loaded, &transports, &transport()).await;
}

#[tokio::test]
async fn kv_moves_only_between_equal_weights() {
    let ours = twins(1).await;
    let target = Tiny::default().write();
    let other = Tiny::default().draft().write();
    let other_draft = load_models(cpu(), target.path(), Draft::Model(other.path())).await;
    for (prefill, blocks) in [(other_draft, 4), (twins(2).await, 0)] {
        let mut cluster = Cluster::of(&ours, CHAINS, &[Role::Decode]).await;
        cluster.add(&prefill, CHAINS, Role::Prefill, port().await).await;
        let response = cluster.client.generate(sampled(random_ids(65, 1), 20, 1)).await;
        assert_eq!(figures(&response).kv_bytes, blocks * BLOCK_BYTES);
        assert_as_if_local(&ours, sampled(random_ids(65, 1), 20, 1), &response).await;
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn far_more_requests_than_the_pools_hold_all_finish() {
    let roles = [Role::Prefill, Role::Prefill, Role::Decode, Role::Decode];
    let cluster =
        Cluster::of(&twins(1).await, Settings { blocks: Blocks(10), ..CHAINS }, &roles).await;
    let requests: Vec<_> =
        (0..300).map(|i| sampled(random_ids(20 + i % 100, i as u64), 40, 1)).collect();
    for response in cluster.client.generate_all(&requests).await {
        assert_eq!(response.tokens.len(), 40);
        assert!(figures(&response).kv_bytes > 0);
    }
    cluster.client.wait_until_idle(600).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn clients_that_leave_at_any_moment_harm_nobody_and_leak_nothing() {
    let roles = [Role::Prefill, Role::Decode];
    let cluster =
        Cluster::of(&twins(1).await, Settings { blocks: Blocks(24), ..CHAINS }, &roles).await;
    // RDMA runs in a virtual machine, which is far slower.
    let slowness = if transport() == "tcp" { 1 } else { 10 };
    let requests: Vec<_> =
        (0..60 / slowness).map(|i| sampled(random_ids(20 + i, i as u64), 30, 1)).collect();
    let want = cluster.client.generate_all(&requests).await;

    let mut leavers = tokio::task::JoinSet::new();
    for mut rng in (0..20).map(fastrand::Rng::with_seed) {
        let client = cluster.client.clone();
        leavers.spawn(async move {
            let mut left = 0;
            for _ in 0..50 / slowness {
                let call =
                    client.generate(sampled(random_ids(rng.usize(2..150), rng.u64(..)), 200, 1));
                let patience = std::time::Duration::from_millis(rng.u64(..100 * slowness as u64));
                left += usize::from(tokio::time::timeout(patience, call).await.is_err());
            }
            left
        });
    }
    let mut left = 0;
    while !leavers.is_empty() {
        for (got, want) in cluster.client.generate_all(&requests).await.iter().zip(&want) {
            assert_eq!(bits(&got.tokens), bits(&want.tokens));
        }
        left += std::iter::from_fn(|| leavers.try_join_next()).map(Result::unwrap).sum::<usize>();
    }
    assert!(left > 0);
    assert_eq!(cluster.client.wait_until_idle(0).await.len(), 2);
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Flip,
    Cut,
    Stall,
}

/// Forwards connections to `to`, and spoils each transfer after `after` bytes. Returns its address.
async fn faulty_link(to: String, fault: Fault, after: u64) -> String {
    let (listener, address) = port().await;
    let relay = move |from: TcpStream, to: TcpStream| async move {
        let mut first = [0];
        from.peek(&mut first).await?;
        let (mut sent, mut back) = from.into_split();
        let (mut replies, mut onward) = to.into_split();
        let forward = async {
            if tandem_transfer::is_transfer(first[0]) {
                tokio::io::copy(&mut (&mut sent).take(after), &mut onward).await?;
                match fault {
                    Fault::Flip => onward.write_u8(sent.read_u8().await? ^ 4).await?,
                    Fault::Cut => return Ok(0),
                    Fault::Stall => std::future::pending().await,
                }
            }
            tokio::io::copy(&mut sent, &mut onward).await
        };
        tokio::select! {
            done = forward => done,
            done = tokio::io::copy(&mut replies, &mut back) => done,
        }
    };
    tokio::spawn(async move {
        while let (Ok((from, _)), Ok(to)) = (listener.accept().await, TcpStream::connect(&to).await)
        {
            tokio::spawn(relay(from, to));
        }
    });
    address
}

async fn cluster_with_fault(loaded: &Arc<LoadedModels<Cpu>>, fault: Fault, after: u64) -> Cluster {
    let mut cluster = Cluster::of(loaded, CHAINS, &[Role::Prefill]).await;
    let (listener, address) = port().await;
    cluster
        .add(loaded, CHAINS, Role::Decode, (listener, faulty_link(address, fault, after).await))
        .await;
    cluster
}

#[tokio::test]
async fn a_spoiled_transfer_ends_with_the_right_tokens_and_no_leak() {
    let loaded = twins(1).await;
    let whole = 2 * 13 * BLOCK_BYTES;
    for fault in [Fault::Flip, Fault::Cut] {
        // With RDMA the connection has only the opening and the pieces' headers.
        let is_tcp = transport() == "tcp";
        for after in
            if is_tcp { [2, 20, 3000, whole / 2, whole - 3000] } else { [2, 20, 250, 400, 700] }
        {
            let cluster = cluster_with_fault(&loaded, fault, after).await;
            let response = cluster.client.generate(sampled(random_ids(200, 1), 20, 1)).await;
            let most = if is_tcp { after } else { whole - 1 };
            assert!(figures(&response).kv_bytes <= most, "{fault:?} after {after} went unnoticed");
            assert_as_if_local(&loaded, sampled(random_ids(200, 1), 20, 1), &response).await;
            cluster.client.wait_until_idle(2).await;
        }
    }
}

#[tokio::test]
async fn a_stalled_transfer_is_given_up_and_computed_on_the_decode_node() {
    let loaded = twins(1).await;
    let after = if transport() == "tcp" { 60_000 } else { 300 };
    let cluster = cluster_with_fault(&loaded, Fault::Stall, after).await;
    let response = cluster.client.generate(sampled(random_ids(200, 1), 20, 1)).await;
    assert!((1..60_000).contains(&figures(&response).kv_bytes));
    assert_as_if_local(&loaded, sampled(random_ids(200, 1), 20, 1), &response).await;
    cluster.client.wait_until_idle(2).await;
}

#[tokio::test]
async fn the_transport_under_test_gives_the_tokens_that_tcp_gives_and_status_names_it() {
    let loaded = twins(1).await;
    let mut answers = Vec::new();
    for name in [transport(), "tcp".into()] {
        let mut cluster = Cluster::empty().await;
        cluster.transports.choice = name.parse().unwrap();
        cluster.transports.connections = Some(3 - 2 * answers.len());
        for role in [Role::Prefill, Role::Decode] {
            cluster.add(&loaded, CHAINS, role, port().await).await;
        }
        let response = cluster.client.generate(sampled(random_ids(100, 1), 20, 1)).await;
        let nodes = cluster.client.wait_until_idle(2).await;
        let links: Vec<_> =
            nodes[1].links.iter().map(|l| (&l.peer, &l.transport, l.bytes)).collect();
        assert_eq!(links, [(&nodes[0].id, &name, 2 * 7 * BLOCK_BYTES)]);
        answers.push(bits(&response.tokens));
    }
    assert_eq!(answers[0], answers[1]);
}

#[tokio::test]
async fn a_decode_node_that_restarts_at_the_same_address_gets_its_kv() {
    let loaded = twins(1).await;
    let mut cluster = Cluster::of(&loaded, CHAINS, &[Role::Prefill]).await;
    let address = port().await.1;
    for _ in 0..2 {
        let listener = loop {
            match TcpListener::bind(&address).await {
                Ok(listener) => break listener,
                Err(_) => tokio::time::sleep(std::time::Duration::from_millis(10)).await,
            }
        };
        cluster.add(&loaded, CHAINS, Role::Decode, (listener, address.clone())).await;
        let response = cluster.client.generate(sampled(random_ids(65, 1), 20, 1)).await;
        assert_eq!(figures(&response).kv_bytes, 2 * 4 * BLOCK_BYTES);
        assert_as_if_local(&loaded, sampled(random_ids(65, 1), 20, 1), &response).await;
        cluster.nodes.pop().unwrap().stop().await;
        cluster.client.wait_until("it has left", |nodes| nodes.len() == 1).await;
    }
}

#[test]
fn a_node_that_is_dropped_with_its_runtime_lets_go_of_its_device() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let folder = Tiny::default().write();
    let loaded = runtime.block_on(load_models(cpu(), folder.path(), Draft::None));
    drop(runtime.block_on(Cluster::of(&loaded, CHAINS, &[Role::Decode])));
    drop(runtime);
    let start = std::time::Instant::now();
    while std::sync::Arc::strong_count(&loaded) > 1 {
        assert!(start.elapsed() < tandem_tests::client::HANG, "the worker still runs");
        std::thread::yield_now();
    }
}
