//! Ranks on emulated GPUs, with a stand-in for NCCL.

use std::ops::Range;
use std::sync::Arc;

use tandem_checkpoint::{Checkpoint, Quantize, Sharding, quiet};
use tandem_domain::{BlockId, Blocks, Request, Role, SeqId, TokenId};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::cuda::{self, Cuda, NcclStagingBuffers};
use tandem_kernels::{Device, Heads, KvDtype, KvShape, KvStore, Traffic, conformance};
use tandem_node::Settings;
use tandem_tests::client::{Client, HANG, bits, random_ids, sampled};
use tandem_tests::cluster::{self, Cluster, port};
use tandem_tests::eagle;
use tandem_tests::etcd::{free_addresses, run_etcd};
use tandem_tests::process::{Server, path, refuse};
use tandem_tests::tiny::Tiny;
use tandem_tests::widths::{Outcome, load};
use tandem_transfer::conformance::{MakePool, Suite};
use tandem_transfer::{Choice, Transport, Transports};
use tempfile::TempDir;

use crate::machine::{GPU, Machine, Trace, block_on, on, open};

const SETTINGS: Settings = Settings::untimed(Blocks(6), 16, 2);
const SMALL: Tiny = Tiny { layers: 1, heads: 12, kv_heads: 1, head_dim: 8, ..Tiny::DEFAULT };

fn machine(count: usize) -> Machine {
    Machine::new(&vec![GPU; count].join(","))
}

fn gpus(ordinals: Range<usize>) -> Vec<Cuda> {
    ordinals.map(open).collect()
}

fn checkpoint(folder: &TempDir, quantize: Option<Quantize>) -> Checkpoint {
    block_on(cluster::quantized(folder.path(), quantize))
}

/// A prompt of two steps, the first of which samples nothing.
fn requests() -> [Request; 1] {
    let prompt = (2..21).map(TokenId).collect();
    [Request { top_logprobs: 3, ignore_eos: true, ..Request::new(prompt, 4) }]
}

fn assert_same_bits(
    target: &Checkpoint,
    draft: Option<&Checkpoint>,
    kv: KvDtype,
    widths: &[usize],
) {
    let outcome = |width| {
        let ranks = gpus(0..width).into_iter().map(|gpu| gpu.with_kv_dtype(kv)).collect();
        Outcome::of(&load(ranks, target, draft), SETTINGS, &requests())
    };
    let want = outcome(1);
    for width in widths {
        assert!(outcome(*width) == want, "width {width}");
    }
}

#[test]
fn the_collectives_conform_over_nccl() {
    on(
        || machine(4),
        || {
            for width in [3, 4] {
                conformance::check_ranks(&gpus(0..width), cuda::TOLERANCE).unwrap();
            }
            let calls = Trace::here().calls();
            assert!(
                ["ncclAllGather", "ncclAllReduce", "ncclGroupEnd"]
                    .iter()
                    .all(|call| calls.count(call) > 0)
            );
        },
    );
}

#[test]
fn a_dense_model_and_its_draft_keep_their_bits_with_fewer_kv_heads_than_ranks() {
    on(
        || machine(4),
        || {
            let folder = Tiny { layers: 2, is_tied: true, ..SMALL }.write();
            let draft = eagle::random(&SMALL, &[0, 1]);
            let draft = checkpoint(&draft, Some(Quantize::Int8));
            assert_same_bits(&checkpoint(&folder, None), Some(&draft), KvDtype::Bf16, &[2, 3, 4]);
        },
    );
}

#[test]
fn an_mtp_layer_keeps_its_bits() {
    on(
        || machine(3),
        || {
            let folder = SMALL.write();
            tandem_tests::mtp::add_layer(folder.path());
            let target = checkpoint(&folder, None);
            let draft = tandem_tests::mtp::draft(&target, Some(Quantize::Int8));
            assert_same_bits(&target, Some(&draft), KvDtype::Bf16, &[3]);
        },
    );
}

#[test]
fn quantized_experts_keep_their_bits() {
    on(
        || machine(4),
        || {
            let folder = Tiny { kv_heads: 12, experts: Some(3), ..SMALL }.write();
            assert_same_bits(
                &checkpoint(&folder, Some(Quantize::Int4)),
                None,
                KvDtype::Int8,
                &[2, 3, 4],
            );
        },
    );
}

#[test]
#[ignore = "takes minutes"]
fn every_precision_keeps_its_bits() {
    use candle_core::DType::{BF16, F16, F32};
    on(
        || machine(4),
        || {
            for experts in [None, Some(3)] {
                let quantized = [Quantize::Int8, Quantize::Int4].map(|bits| (BF16, Some(bits)));
                for (dtype, quantize) in
                    [(BF16, None), (F16, None), (F32, None)].into_iter().chain(quantized)
                {
                    let folder =
                        Tiny { layers: 2, kv_heads: 12, window: Some(9), dtype, experts, ..SMALL }
                            .write();
                    assert_same_bits(
                        &checkpoint(&folder, quantize),
                        None,
                        KvDtype::Bf16,
                        &[2, 3, 4],
                    );
                }
            }
        },
    );
}

#[test]
fn a_rank_never_needs_more_than_its_share_of_memory_to_load() {
    on(
        || Machine::new(&["90:2:64"; 4].join(",")),
        || {
            let shape = Tiny {
                hidden_size: 256,
                intermediate_size: 1024,
                heads: 16,
                kv_heads: 16,
                ..SMALL
            };
            let dense = Tiny { layers: 2, head_dim: 16, ..shape };
            let experts = Tiny { experts: Some(3), ..shape };
            for (model, quantize) in [(dense, None), (experts, Some(Quantize::Int8))] {
                let folder = model.write();
                let model = checkpoint(&folder, quantize);
                let share = load(gpus(0..1), &model, None).weight_bytes(0) / 4;
                let loads_within = |percent: u64| {
                    let ranks = gpus(0..4);
                    let fill = |gpu: &Cuda| {
                        let spare = gpu.free_memory().unwrap().unwrap() - share * percent / 100;
                        gpu.rows(spare as usize / 1024, 256).unwrap()
                    };
                    let _filled = Vec::from_iter(ranks.iter().map(fill));
                    LoadedModels::load_on_ranks(ranks, model.clone(), Draft::None, &quiet()).is_ok()
                };
                assert!(loads_within(110) && !loads_within(90));
            }
        },
    );
}

/// The collectives of a prompt's one step, for each layer beyond the first.
fn layer_traffic(model: Tiny, width: usize, rows: usize) -> (Traffic, Traffic) {
    let of = |layers| {
        let folder = Tiny { layers, ..model }.write();
        let loaded = load(gpus(0..width), &checkpoint(&folder, None), None);
        let mut engine = Settings { max_step_tokens: rows, ..SETTINGS }.engine(&loaded).unwrap();
        engine.generate(SeqId(0), Request::new(vec![TokenId(5); rows], 1), None, false);
        let plan = engine.scheduler.schedule().unwrap();
        engine.run(plan).unwrap();
        (engine.executor.communicator().unwrap().traffic(), loaded.target.checkpoint.spec.clone())
    };
    let [(fewer, spec), (more, _)] = [1, 2].map(of);
    let counted = Traffic {
        collectives: more.collectives - fewer.collectives,
        bytes: more.bytes - fewer.bytes,
    };
    (counted, Sharding::on_gpus(&spec, width).layer_traffic(&spec, &spec.layers[0], rows))
}

#[test]
fn a_layer_moves_what_the_planner_counts_and_its_collectives_are_replayed_in_graphs() {
    on(
        || machine(2),
        || {
            let (counted, planned) =
                layer_traffic(Tiny { experts: Some(3), intermediate_size: 64, ..SMALL }, 2, 3);
            assert_eq!(counted, planned);

            let folder = SMALL.write();
            let loaded = load(gpus(0..2), &checkpoint(&folder, None), None);
            let mut engine = SETTINGS.engine(&loaded).unwrap();
            let mut trace = Trace::here();
            trace.calls();
            engine.generate(
                SeqId(0),
                Request { ignore_eos: true, ..Request::new(vec![TokenId(5); 7], 3) },
                None,
                false,
            );
            while let Some(plan) = engine.scheduler.schedule() {
                engine.run(plan).unwrap();
            }
            let calls = trace.calls();
            // A pass and its sampling, in three steps on two ranks.
            assert_eq!(calls.count("cuGraphLaunch"), 2 * 3 * 2);
            assert_eq!(
                calls.count("ncclAllGather")
                    + calls.count("cuLaunchKernelEx")
                    + calls.count("cuMemAlloc"),
                0
            );
        },
    );
}

/// The least model that has a tree of partial sums, and outputs enough that a shard's own shape would split
/// its sums otherwise than the whole does.
const SUMMED: Tiny = Tiny {
    layers: 1,
    hidden_size: 8192,
    intermediate_size: 512,
    heads: 8,
    kv_heads: 1,
    head_dim: 64,
    ..Tiny::DEFAULT
};

#[test]
#[ignore = "takes minutes"]
fn a_large_dense_model_keeps_its_bits_in_a_tree_of_partial_sums() {
    on(
        || machine(8),
        || {
            let folder = Tiny { embeddings: 4200, window: Some(9), ..SUMMED }.write();
            for (quantize, widths) in [(None, &[2, 8][..]), (Some(Quantize::Int4), &[4])] {
                let target = checkpoint(&folder, quantize);
                assert!(target.target_sharding(1, true).unwrap().sums_partials());
                assert_same_bits(&target, None, KvDtype::Bf16, widths);
            }
            let target = checkpoint(&folder, None);
            let summed = Outcome::of(&load(gpus(0..1), &target, None), SETTINGS, &requests());
            let on_cpu =
                Outcome::of(&load(vec![cluster::cpu()], &target, None), SETTINGS, &requests());
            let logprob = |outcome: &Outcome| f32::from_bits(outcome.answers[0][0].1);
            assert!((logprob(&summed) - logprob(&on_cpu)).abs() < 0.05);
            for rows in [3, 40] {
                let (counted, planned) = layer_traffic(SUMMED, 4, rows);
                assert_eq!(counted, planned);
            }
        },
    );
}

#[test]
fn every_transport_goes_from_rank_to_rank() {
    on(
        || machine(5),
        || {
            let gpus = gpus(0..5);
            gpus[3..]
                .iter()
                .for_each(|to| gpus[..3].iter().for_each(|from| to.link(from).unwrap()));
            let makers =
                gpus.iter().map(|gpu| |shape| Ok(Arc::new(gpu.kv(shape)?) as Arc<dyn KvStore>));
            let makers = Vec::from_iter(makers);
            let makers = Vec::from_iter(makers.iter().map(|make| make as MakePool<'_>));
            for (choice, transport) in [
                (Choice::Tcp, Transport::Tcp),
                (Choice::Auto, Transport::Device),
                (Choice::Nccl, Transport::Nccl),
            ] {
                let transports =
                    &Transports { choice, is_one_process: true, ..Transports::default() };
                let suite = Suite { transports, pools: [&makers[..3], &makers[3..]], transport };
                block_on(suite.check()).unwrap_or_else(|failure| panic!("{transport}: {failure}"));
            }
        },
    );
}

#[test]
fn a_piece_of_one_head_may_have_more_pages_than_a_piece_of_all() {
    on(
        || machine(1),
        || {
            // The pool stages 16 of its pages of 512 KiB at once.
            let heads = Heads { query: 64, kv: 64, dim: 128 };
            let pool = open(0).kv(KvShape { layers: 1, heads, blocks: Blocks(20) }).unwrap();
            let [from, to] = [1..2, 5..6].map(|heads| pool.view(heads).unwrap());
            let blocks = Vec::from_iter((0..20).map(BlockId));
            let mut sent = vec![0; blocks.len() * from.page_bytes()];
            fastrand::Rng::with_seed(1).fill(&mut sent);
            from.write(0, &blocks, &sent).unwrap();
            let staging = NcclStagingBuffers::new(&pool, 2, sent.len()).unwrap();
            staging.gather(1, &*from, 0, &blocks).unwrap();
            staging.scatter(1, &*to, 0, &blocks).unwrap();
            let mut received = vec![0; sent.len()];
            to.read(0, &blocks, &mut received).unwrap();
            assert!(received == sent);
        },
    );
}

#[test]
fn a_handoff_between_widths_runs_beside_the_ranks_collectives() {
    on(
        || machine(6),
        || {
            let folder = Tiny { layers: 2, heads: 4, kv_heads: 4, ..SMALL }.write();
            let model = checkpoint(&folder, None);
            let [one, two, four] =
                [4..5, 4..6, 0..4].map(|ordinals| load(gpus(ordinals), &model, None));
            let request = sampled(random_ids(20, 1), 4, 1);
            block_on(async {
                let alone = Cluster::of(&one, SETTINGS, &[Role::Decode]).await;
                let want = bits(&alone.client.generate(request.clone()).await.tokens);
                let pairs: [[&Arc<LoadedModels<Cuda>>; 2]; 2] = [[&four, &two], [&one, &four]];
                for [from, to] in pairs {
                    let mut cluster = Cluster::empty().await;
                    cluster.transports.choice = Choice::Nccl;
                    cluster.add(from, SETTINGS, Role::Prefill, port().await).await;
                    cluster.add(to, SETTINGS, Role::Decode, port().await).await;
                    let answer = cluster.client.generate(request.clone()).await;
                    assert_eq!(bits(&answer.tokens), want);
                    // Two blocks in two layers, of four heads.
                    assert_eq!(answer.finished.unwrap().figures.unwrap().kv_bytes, 2 * 2 * 4 * 512);
                }
            });
            let calls = Trace::here().calls();
            assert_eq!(calls.gpus("ncclSend"), [0, 1, 2, 3, 4]);
            assert_eq!(calls.gpus("ncclRecv"), [0, 1, 2, 3, 4, 5]);
        },
    );
}

/// The stand-in for the driver ends the process if a GPU ever has collectives of two groups.
#[test]
fn two_groups_on_the_same_gpus_take_turns_as_one() {
    on(
        || machine(2),
        || {
            let folder = Tiny { layers: 3, ..SMALL }.write();
            let loaded = load(gpus(0..2), &checkpoint(&folder, None), None);
            let requests =
                Vec::from_iter((0..4).map(|seed| sampled(random_ids(20, seed), 6, seed)));
            block_on(async {
                let settings = Settings { blocks: Blocks(16), ..SETTINGS };
                let cluster =
                    Cluster::of(&loaded, settings, &[Role::Prefill, Role::Decode, Role::Decode])
                        .await;
                let answers = cluster.client.generate_all(&requests).await;
                assert!(answers.iter().all(|answer| answer.tokens.len() == 6));
                let nodes = cluster.client.wait_until_idle(4).await;
                assert!(nodes.iter().all(|node| node.totals.unwrap().collectives > 0));
            });
        },
    );
}

#[tokio::test]
async fn a_rank_that_fails_or_hangs_takes_its_node_out_and_the_answer_goes_on_at_another_width() {
    let urls = free_addresses().map(|address| format!("http://{address}"));
    let data = TempDir::new().unwrap();
    let _etcd = run_etcd(&urls, &data).await;
    let machine = machine(6);
    let model = SMALL.write();
    let node = |devices: &str, width: &str| {
        let node =
            ["node", "--role=decode", "--etcd", &urls[0], "--model", path(&model), "--draft=none"];
        let flags = [
            "--max-step-tokens=4",
            "--kv-memory=1MiB",
            "--device",
            devices,
            "--tensor-parallel",
            width,
        ];
        let mut command = machine.tandem(&[&node[..], &flags].concat());
        command.stderr(std::process::Stdio::piped());
        Server::start(command)
    };
    let router =
        Server::start(machine.tandem(&["router", "--etcd", &urls[0], "--grpc=127.0.0.1:0"])).await;
    let client = Client::connect(&router.address).await;
    let _survivor = node("cuda:5", "1").await;
    client.wait_until("it has joined", |nodes| nodes.len() == 1).await;
    let request = sampled(random_ids(5, 1), 8, 1);
    let want = bits(&client.generate(request.clone()).await.tokens);

    // The router tries a new node first.
    let lose_a_rank = async |devices: &str, mark: &str| {
        let width = devices.split(',').count();
        let server = node(devices, &width.to_string()).await;
        let variables = std::fs::read(format!("/proc/{}/environ", server.child.id().unwrap()));
        assert!(variables.unwrap().split(|byte| *byte == 0).any(|v| v == b"NCCL_SOCKET_IFNAME=lo"));
        let nodes = client.wait_until("it has joined", |nodes| nodes.len() == 2).await;
        let ranks = &nodes.iter().find(|node| node.ranks.len() == width).unwrap().ranks;
        assert_eq!(Vec::from_iter(ranks.iter().map(|rank| &rank.device[..6])).join(","), devices);
        assert_ne!(ranks[0].device_id, ranks[1].device_id);
        std::fs::write(machine.folder.path().join(mark), "").unwrap();
        assert_eq!(bits(&client.generate(request.clone()).await.tokens), want);
        client.wait_until("it is out", |nodes| nodes.len() == 1 && nodes[0].ranks.len() == 1).await;
        server
    };
    let failing = lose_a_rank("cuda:0,cuda:1", "fault-1").await;
    let _hung = lose_a_rank("cuda:2,cuda:3,cuda:4", "hang-3").await;
    let output =
        tokio::time::timeout(HANG, failing.child.wait_with_output()).await.unwrap().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{log}");
    assert!(
        log.lines().last().unwrap().contains("cuda:1 failed: uncorrectable ECC error"),
        "{log}"
    );
}

#[tokio::test]
async fn too_few_or_unlike_gpus_are_refused_with_the_widths_that_would_work() {
    let model = Tiny::default().write();
    let mixed = || Machine::new("90:2:4096,80:2:4096,90:2:4096,90:2:4096");
    for (machine, flags, cause, remedy) in [
        (
            machine(3),
            &["--tensor-parallel=4"][..],
            "needs 4 GPUs of one architecture",
            "--tensor-parallel 1 or 2",
        ),
        (mixed(), &["--tensor-parallel=4"], "cuda:1 (Stand-in, sm_80", "--tensor-parallel 1 or 2"),
        (
            mixed(),
            &["--tensor-parallel=2", "--device=cuda:0,cuda:1"],
            "would give different tokens",
            "--tensor-parallel 1, if --device lists as many alike",
        ),
        (
            machine(3),
            &["--tensor-parallel=4", "--device=cuda"],
            "--device gives 3",
            "--tensor-parallel 1 or 2",
        ),
        (machine(3), &["--tensor-parallel=3"], "does not divide", "use 1, 2 or 4"),
    ] {
        let up = ["up", "--model", path(&model), "--grpc=127.0.0.1:0"];
        refuse(machine.tandem(&[&up[..], flags].concat()), cause, remedy).await;
        assert_eq!(machine.trace().calls().count("cuLaunchKernelEx"), 0);
    }
    let generate =
        ["generate", "Hi", "--model", path(&model), "--tensor-parallel=2", "--max-step-tokens=4"];
    refuse(
        machine(2).without("nccl").tandem(&generate),
        "--tensor-parallel needs NCCL",
        "nvidia-nccl-cu13",
    )
    .await;
}
