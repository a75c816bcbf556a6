//! Same request, same tokens, at every tensor-parallel width and between any two.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use candle_core::DType;
use fastrand::Rng;
use futures_util::future::OptionFuture;
use tandem_checkpoint::{Checkpoint, Overrides, Quantize, Sharding, quiet};
use tandem_domain::{BlockId, Blocks, GroupId, Request, Role, SeqId, TokenId};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_kernels::{Device, KvDtype, Traffic};
use tandem_node::Settings;
use tandem_node::invariance_check::{Evidence, embellish, plain, tiny_requests};
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::{GenerateRequest, Token};
use tandem_tests::client::{bits, chat, random_ids, sampled};
use tandem_tests::cluster::{Cluster, SETTINGS, open, port, quantized};
use tandem_tests::fixtures::{self, FAMILIES, Family, PUBLISHED};
use tandem_tests::process::path;
use tandem_tests::tiny::Tiny;
use tandem_tests::widths::{Outcome, load};
use tandem_tests::{REAL_MODEL, canary, eagle};
use tandem_transfer::Transports;

use crate::failover::fused_port;
use crate::invariance_check::disaggregated;

/// Every width from 1 to 4 divides its heads, three ranks its sizes only unevenly.
const TWELVE_HEADS: Tiny =
    Tiny { heads: 12, kv_heads: 12, head_dim: 8, hidden_size: 50, ..Tiny::DEFAULT };

fn ranks(width: usize) -> Vec<Cpu> {
    Cpu::new(1, Isa::best()).unwrap().into_ranks(width).unwrap()
}

fn requests(seed: u64, count: usize) -> Vec<Request> {
    let rng = &mut Rng::with_seed(seed);
    let mut requests = tiny_requests(rng);
    requests.iter_mut().step_by(2).for_each(|request| embellish(rng, request));
    requests.truncate(count);
    requests
}

fn widths_of(model: &Checkpoint) -> Vec<usize> {
    Sharding::gathered(1).widths(&model.spec)
}

#[tokio::test]
async fn every_width_gives_the_bits_of_one_rank_at_every_precision() {
    let shapes = [
        (TWELVE_HEADS, &[2, 3, 4][..]),
        // Fewer KV heads than ranks.
        (Tiny { heads: 24, kv_heads: 1, head_dim: 8, is_tied: true, ..Tiny::DEFAULT }, &[3, 4, 8]),
        (Tiny { heads: 8, kv_heads: 2, window: Some(20), ..Tiny::DEFAULT }, &[2, 4]),
        (Tiny { heads: 6, kv_heads: 3, experts: Some(5), ..Tiny::DEFAULT }, &[3, 6]),
        (Tiny { experts: Some(4), window: Some(33), ..Tiny::DEFAULT }, &[2, 4]),
    ];
    let precisions = [
        (DType::BF16, None, KvDtype::Bf16),
        (DType::F16, None, KvDtype::Int8),
        (DType::F32, None, KvDtype::Bf16),
        (DType::BF16, Some(Quantize::Int8), KvDtype::Bf16),
        (DType::BF16, Some(Quantize::Int5), KvDtype::Bf16),
        (DType::BF16, Some(Quantize::Int4), KvDtype::Int8),
    ];
    let cases = shapes.into_iter().flat_map(|shape| precisions.map(|precision| (shape, precision)));
    for (((shape, widths), (dtype, quantize, kv)), seed) in cases.zip(0..) {
        let model = Tiny { seed, dtype, layers: 2, ..shape };
        let folders = [model.write(), model.draft().write()];
        let target = quantized(folders[0].path(), quantize).await;
        let draft = quantized(folders[1].path(), Some(Quantize::Int8)).await;
        let requests = requests(seed, 3);
        let outcome = |width| {
            let cpu = Cpu::new(1 + seed as usize % 2 * 4, Isa::best()).unwrap().with_kv_dtype(kv);
            let loaded = load(cpu.into_ranks(width).unwrap(), &target, Some(&draft));
            Outcome::of(&loaded, Settings { blocks: Blocks(16), ..SETTINGS }, &requests)
        };
        let want = outcome(1);
        for width in widths {
            assert!(outcome(*width) == want, "width {width}, {model:?}, {quantize:?}, {kv:?}");
        }
    }
}

#[tokio::test]
async fn so_does_every_family_in_every_stored_format() {
    let large = FAMILIES.map(|name| format!("families/{name}-large"));
    let mut folders =
        Vec::from_iter(large.into_iter().filter(|name| fixtures::path(name).exists()));
    folders.extend(FAMILIES.map(|name| format!("families/{name}")));
    folders.extend(PUBLISHED.map(|name| format!("quantized/{name}")));
    let copies = Vec::from_iter(folders.iter().map(|name| Family::in_folder(name).folder));
    let mut models = Vec::from_iter(copies.iter().map(|copy| copy.path().to_owned()));
    let files = std::fs::read_dir(fixtures::path("gguf")).unwrap().map(|file| file.unwrap().path());
    models.extend(files.filter(|file| file.extension().is_some_and(|end| end == "gguf")));

    let prompt = (2..12).chain(6..16).map(TokenId).collect();
    let requests = [Request { scores_prompt: true, top_logprobs: 3, ..Request::new(prompt, 3) }];
    let mut seen = BTreeSet::new();
    for (index, model) in models.iter().enumerate() {
        let name = folders.get(index).map_or(model.to_str().unwrap(), String::as_str);
        let model = open(model).await.unwrap();
        let outcome = |width| Outcome::of(&load(ranks(width), &model, None), SETTINGS, &requests);
        let want = outcome(1);
        let widths = widths_of(&model);
        assert!(widths.len() > 1 || model.spec.heads().query == 1, "no width divides {name}");
        for width in &widths[1..] {
            assert!(outcome(*width) == want, "{name} at width {width}");
            seen.insert(*width);
        }
    }
    assert!(seen.is_superset(&[2, 4, 6].into()), "{seen:?}");
}

#[tokio::test]
async fn a_draft_keeps_its_logits_where_its_heads_or_states_divide_unevenly() {
    // Three of the target's ranks share the two parts of its states, unless each keeps them whole.
    let model = Tiny { hidden_size: 300, layers: 2, ..TWELVE_HEADS };
    let target = model.write();
    let target = open(target.path()).await.unwrap();
    let small = Tiny { heads: 9, kv_heads: 3, is_tied: true, ..model.draft() }.write();
    let eagle = eagle::random(&model, &[0, 2]);
    for (draft, logits) in [(&small, None), (&small, Some(41)), (&eagle, None)] {
        let overrides = Overrides { logits, ..Overrides::default() };
        let draft = Checkpoint::open_with(path(draft), &overrides, &quiet()).await.unwrap();
        let outcome = |width| {
            Outcome::of(&load(ranks(width), &target, Some(&draft)), SETTINGS, &requests(1, 1))
        };
        let want = outcome(1);
        assert!([2, 3, 4].into_iter().all(|width| outcome(width) == want), "{logits:?}");
    }
}

/// The draft tokens that were accepted in each of some answers. Nothing else shows what the draft received.
async fn accepted_after_a_handoff(
    from: &Arc<LoadedModels<Cpu>>,
    to: &Arc<LoadedModels<Cpu>>,
) -> Vec<u32> {
    let mut cluster = Cluster::of(to, SETTINGS, &[Role::Decode]).await;
    cluster.add(from, SETTINGS, Role::Prefill, port().await).await;
    let mut accepted = Vec::new();
    for seed in 0..3 {
        let answer = cluster.client.generate(sampled(random_ids(65, seed), 60, seed)).await;
        let figures = answer.finished.unwrap().figures.unwrap();
        assert!(figures.kv_bytes > 0);
        accepted.push(figures.accepted_tokens);
    }
    accepted
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn kv_goes_from_any_width_to_any_other() {
    let windowed = Tiny { heads: 12, kv_heads: 1, head_dim: 8, window: Some(40), ..Tiny::DEFAULT };
    let wide = Tiny { hidden_size: 300, layers: 2, ..TWELVE_HEADS };
    let uneven = Tiny { heads: 9, kv_heads: 3, ..TWELVE_HEADS.draft() };
    for (model, draft, widths) in [
        (TWELVE_HEADS, uneven.write(), &[[4, 2], [1, 4], [3, 4]][..]),
        (windowed, windowed.draft().write(), &[[4, 2], [1, 4]]),
        (wide, eagle::random(&wide, &[0, 2]), &[[3, 2], [1, 4], [4, 2]]),
    ] {
        let target = model.write();
        let target = open(target.path()).await.unwrap();
        let draft = open(draft.path()).await.unwrap();
        let requests = requests(2, 4);
        let want = plain(&load(ranks(1), &target, None), &requests).unwrap();
        let whole = load(ranks(1), &target, Some(&draft));
        let want_accepted = accepted_after_a_handoff(&whole, &whole).await;
        assert!(want_accepted.iter().all(|tokens| *tokens > 0), "{model:?}");
        for widths in widths {
            let [from, to] = widths.map(|width| load(ranks(width), &target, Some(&draft)));
            let mut seen = Evidence::default();
            let got =
                disaggregated([(&from, SETTINGS), (&to, SETTINGS)], &requests, &mut seen).await;
            assert!(got == want, "{widths:?}, {model:?}");
            assert!(seen.has("KV crossed TCP"), "{widths:?}, {model:?}");
            let accepted = accepted_after_a_handoff(&from, &to).await;
            assert_eq!(accepted, want_accepted, "{widths:?}, {model:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_rank_sends_a_byte_that_the_request_did_not_write() {
    let model = Tiny { layers: 1, ..TWELVE_HEADS }.write();
    let model = open(model.path()).await.unwrap();
    let [from, to] = [4, 3].map(|width| load(ranks(width), &model, Some(&model)));
    canary::assert_none_arrives(&from, &to, &Transports::default(), "tcp").await;
}

/// An answer whose connection to a node of one width breaks midway, while there is a node of another.
async fn failed_over(nodes: [&Arc<LoadedModels<Cpu>>; 2], request: &GenerateRequest) -> Vec<Token> {
    let fuse = Arc::new(AtomicUsize::new(usize::MAX));
    let mut cluster = Cluster::empty().await;
    for loaded in nodes {
        cluster.add(loaded, SETTINGS, Role::Decode, fused_port(&fuse).await).await;
    }
    // On a busy machine a short answer can be over before its first token is read here.
    for _ in 0..20 {
        cluster.router.wait_for_nodes(2).await;
        let mut events = cluster.client.stream(request.clone()).await;
        let mut tokens = Vec::new();
        while let Some(event) = events.message().await.unwrap() {
            match event.event {
                Some(Event::Delta(delta)) => {
                    if tokens.is_empty() && !delta.tokens.is_empty() {
                        fuse.store(1, SeqCst);
                    }
                    tokens.extend(delta.tokens);
                }
                Some(Event::Finished(finished)) if finished.resumptions > 0 => return tokens,
                _ => {}
            }
        }
        fuse.store(usize::MAX, SeqCst);
    }
    panic!("no answer was cut midway");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_answer_goes_on_at_another_width() {
    let model = Tiny { experts: Some(4), ..TWELVE_HEADS }.write();
    let model = open(model.path()).await.unwrap();
    let [one, three, four] = [1, 3, 4].map(|width| load(ranks(width), &model, None));
    let request = sampled(random_ids(40, 1), 90, 1);
    let alone = Cluster::of(&one, SETTINGS, &[Role::Decode]).await;
    let want = bits(&alone.client.generate(request.clone()).await.tokens);
    assert_eq!(bits(&failed_over([&four, &three], &request).await), want);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "downloads 6 GB"]
async fn published_weights_keep_their_bits_across_widths_handoffs_and_a_failover() {
    for (model, draft, widths) in [
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", Some(REAL_MODEL), &[2, 3, 4][..]),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", None, &[2, 4]),
    ] {
        let target = open(Path::new(model)).await.unwrap();
        let draft = OptionFuture::from(draft.map(|draft| open(Path::new(draft)))).await;
        let draft = draft.map(Result::unwrap);
        let at = |width| load(ranks(width), &target, draft.as_ref());
        let request = sampled(chat("Why do rivers meander? Explain it to a child."), 32, 1);
        let answer = async |decode: &Arc<LoadedModels<Cpu>>, prefill: Option<&Arc<_>>| {
            let mut cluster = Cluster::of(decode, SETTINGS, &[Role::Decode]).await;
            if let Some(prefill) = prefill {
                cluster.add(prefill, SETTINGS, Role::Prefill, port().await).await;
            }
            let answer = cluster.client.generate(request.clone()).await;
            assert_eq!(answer.finished.unwrap().figures.unwrap().kv_bytes > 0, prefill.is_some());
            bits(&answer.tokens)
        };
        let want = answer(&at(1), None).await;
        for width in widths {
            assert_eq!(answer(&at(*width), None).await, want, "{model} at width {width}");
        }
        let four = at(4);
        assert_eq!(answer(&four, Some(&at(1))).await, want, "{model} from width 1 to 4");
        let two = at(2);
        assert_eq!(answer(&two, Some(&four)).await, want, "{model} from width 4 to 2");
        assert_eq!(bits(&failed_over([&four, &two], &request).await), want, "{model}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_rank_that_hangs_takes_its_node_out_until_it_goes_on() {
    let model = Tiny::default().write();
    let model = open(model.path()).await.unwrap();
    let request = sampled(random_ids(40, 1), 30, 1);
    let watched =
        Settings { stall_timeout: Some(Duration::from_millis(300)), poison_kv: false, ..SETTINGS };
    let mut cluster = Cluster::of(&load(ranks(2), &model, None), watched, &[Role::Decode]).await;
    let want = bits(&cluster.client.generate(request.clone()).await.tokens);
    let wider = load(ranks(4), &model, None);

    // The second rank stops at its next write to layer 1, while the first goes on to a collective.
    let transfer_engine = Arc::clone(cluster.nodes[0].transfer_engine());
    let (held, is_held) = tokio::sync::oneshot::channel();
    let (release, is_released) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || {
        let store = transfer_engine.stores().nth(1).unwrap();
        let blocks = Vec::from_iter((0..store.shape().blocks.0 as u32).map(BlockId));
        let mut held = Some(held);
        store.lend_mut(1, &blocks, &mut |_| {
            held.take().map(|held| held.send(()));
            let _ = is_released.recv();
        });
    });
    is_held.await.unwrap();
    // The other node joins only once the request has met the hung rank.
    let client = cluster.client.clone();
    let answer = async {
        assert_eq!(bits(&client.generate(request.clone()).await.tokens), want);
        drop(release);
    };
    let join = async {
        client.wait_until("it is out", |nodes| nodes.is_empty()).await;
        // This returns once the first node is back too.
        cluster.add(&wider, SETTINGS, Role::Decode, port().await).await;
    };
    tokio::join!(answer, join);
    cluster.client.wait_until("it is back", |nodes| nodes.len() == 2).await;
    let apart =
        ["a", "b"].map(|salt| GenerateRequest { cache_salt: salt.into(), ..request.clone() });
    for answer in cluster.client.generate_all(&apart).await {
        assert_eq!(bits(&answer.tokens), want);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nodes_whose_ranks_share_their_threads_take_turns() {
    let model = TWELVE_HEADS.write();
    let model = open(model.path()).await.unwrap();
    let requests = Vec::from_iter(
        (0..12).map(|seed| sampled(random_ids(30 + 9 * seed as usize, seed), 20, seed)),
    );
    let alone = Cluster::of(&load(ranks(1), &model, None), SETTINGS, &[Role::Decode]).await;
    let roles = [Role::Prefill, Role::Decode, Role::Decode];
    let shared = Cluster::of(&load(ranks(3), &model, Some(&model)), SETTINGS, &roles).await;
    let [want, got] =
        [alone.client.generate_all(&requests).await, shared.client.generate_all(&requests).await];
    assert!(got.iter().zip(&want).all(|(got, want)| bits(&got.tokens) == bits(&want.tokens)));
    let nodes = shared.client.wait_until_idle(12).await;
    assert!(nodes.iter().all(|node| node.totals.unwrap().collectives > 0), "{nodes:?}");
}

#[tokio::test]
async fn a_rank_holds_its_share_of_the_weights_and_of_the_kv() {
    let dense = Tiny {
        hidden_size: 384,
        intermediate_size: 1000,
        heads: 32,
        kv_heads: 32,
        layers: 1,
        ..Tiny::DEFAULT
    };
    for (model, quantize) in
        [(dense, None), (Tiny { experts: Some(4), ..dense }, Some(Quantize::Int4))]
    {
        let folder = model.write();
        let model = quantized(folder.path(), quantize).await;
        let held = |width| {
            let loaded = load(ranks(width), &model, None);
            let engine = SETTINGS.engine(&loaded).unwrap();
            let kv = engine.executor.pools(GroupId::PRIMARY).iter().map(|shard| shard.bytes());
            [loaded.target.weight_bytes.iter().copied().max(), kv.max()].map(Option::unwrap)
        };
        let whole = held(1);
        assert_eq!(whole[0], model.weight_bytes);
        for width in [2, 3, 4, 8] {
            let most = held(width);
            let is_within = |part: usize| 10 * most[part] * width as u64 <= 11 * whole[part];
            assert!(is_within(0) && is_within(1), "{most:?} of {whole:?} at width {width}");
        }
    }
}

#[tokio::test]
async fn a_layer_has_four_gathers() {
    let model = Tiny { hidden_size: 64, intermediate_size: 128, ..Tiny::DEFAULT };
    let traffic = async |layers| {
        let folder = Tiny { layers, ..model }.write();
        let loaded = load(ranks(2), &open(folder.path()).await.unwrap(), None);
        let mut engine = SETTINGS.engine(&loaded).unwrap();
        engine.generate(SeqId(0), Request::new(vec![TokenId(5); 10], 1), None, false);
        let plan = engine.scheduler.schedule().unwrap();
        engine.run(plan).unwrap();
        engine.executor.communicator().unwrap().traffic()
    };
    let [fewer, more] = [traffic(2).await, traffic(3).await];
    // Half of four rows of fp32 values, for each of ten tokens.
    let bytes = 10 * (64 + 64 + 128 + 64) / 2 * 4;
    assert_eq!(more, Traffic { collectives: fewer.collectives + 4, bytes: fewer.bytes + bytes });
}

#[tokio::test]
async fn a_width_that_does_not_divide_a_model_is_refused_with_those_that_do() {
    let [target, draft] = [Tiny { heads: 8, kv_heads: 8, ..Tiny::DEFAULT }, Tiny::default()]
        .map(|model| model.write());
    let [target, draft] = [open(target.path()).await.unwrap(), open(draft.path()).await.unwrap()];
    for (width, cause, widths) in [
        (3, "which has 8 query and 8 KV heads", "use 1, 2, 4 or 8"),
        (8, "does not divide the draft", "use 1, 2, 3 or 4"),
    ] {
        let loaded = LoadedModels::load_on_ranks(
            ranks(width),
            target.clone(),
            Draft::Model(draft.clone()),
            &quiet(),
        );
        let error = loaded.err().unwrap().to_string();
        assert!(error.contains(cause) && error.ends_with(widths), "{error}");
    }
}
