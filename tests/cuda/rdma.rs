//! KV by RDMA between pools in GPU memory, with a stand-in for libibverbs.

use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, OnceLock};

use tandem_domain::{Blocks, Role};
use tandem_engine::Draft;
use tandem_kernels::cuda::DmaBuf;
use tandem_kernels::{Device, Heads, KvShape, KvStore};
use tandem_proto::v1::NodeStatus;
use tandem_tests::client::{bits, random_ids, sampled};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models, port};
use tandem_tests::tiny::Tiny;
use tandem_transfer::conformance::Suite;
use tandem_transfer::probe::RECEIVER;
use tandem_transfer::{Choice, MOST_IN_FLIGHT, Transport, Transports};

use crate::doctor::doctor;
use crate::machine::{
    GPU, Machine, Trace, block_on, folder_here, libraries, on, open, repository, toolkit,
};
use crate::transfers::{end_of_many_layers, until_called};

/// The headers of rdma-core that the bindings were made from.
fn verbs_headers() -> &'static PathBuf {
    static FOUND: OnceLock<PathBuf> = OnceLock::new();
    FOUND.get_or_init(|| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["metadata", "--format-version=1", "--frozen", "--features=tandem/rdma"]);
        let output = cargo.arg("--filter-platform=host-tuple").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let metadata: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        let mut packages = metadata["packages"].as_array().unwrap().iter();
        let bindings = packages.find(|package| package["name"] == "rdma-mummy-sys").unwrap();
        let manifest = PathBuf::from(bindings["manifest_path"].as_str().unwrap());
        manifest.with_file_name("rdma-core-mummy/include")
    })
}

/// Two GPUs and a card, whose library is built with these options.
fn machine(options: &[&str]) -> Machine {
    let machine = Machine::new(&[GPU; 2].join(","));
    let mut build = Command::new("c++");
    build.args(["-std=c++17", "-Wall", "-Wextra", "-Werror", "-fPIC", "-shared", "-Wl,-Bsymbolic"]);
    build.arg("-isystem").arg(verbs_headers()).arg("-isystem").arg(toolkit().join("include"));
    build.arg(repository().join("tests/cuda/stand_in/verbs.cpp"));
    build.arg(libraries().join("cuda/libcuda.so")).args(options);
    build.arg("-o").arg(machine.folder.path().join("libibverbs.so.1"));
    assert!(build.status().unwrap().success());
    machine
}

fn with_card() -> Machine {
    machine(&[])
}

fn rdma() -> Transports {
    Transports { choice: Choice::Rdma, ..Transports::default() }
}

/// Runs `body` while these files tell the stand-ins how to behave.
fn while_marked<T>(marks: &[&str], body: impl FnOnce() -> T) -> T {
    marks.iter().for_each(|mark| std::fs::write(folder_here().join(mark), "").unwrap());
    let result = body();
    marks.iter().for_each(|mark| std::fs::remove_file(folder_here().join(mark)).unwrap());
    result
}

fn with_suite<T>(body: impl FnOnce(&Suite<'_>) -> T) -> T {
    let gpus = [open(0), open(1)];
    let [from, to] =
        gpus.each_ref().map(|gpu| |shape| Ok(Arc::new(gpu.kv(shape)?) as Arc<dyn KvStore>));
    body(&Suite { transports: &rdma(), pools: [&[&from], &[&to]], transport: Transport::Rdma })
}

/// How the card says that it reaches the pools, and the calls with which it tried, each once.
fn registration(suite: &Suite<'_>) -> (String, Vec<String>) {
    let mut trace = Trace::here();
    trace.calls();
    let card = block_on(suite.cards()).unwrap().unwrap();
    let mut attempts = Vec::new();
    for (call, _) in trace.calls().0 {
        if (call.starts_with("ibv_reg") || call == EXPORT) && !attempts.contains(&call) {
            attempts.push(call);
        }
    }
    (card, attempts)
}

const EXPORT: &str = "cuMemGetHandleForAddressRange";
const DMA_BUF: &str = "ibv_reg_dmabuf_mr";
const PEERMEM: &str = "ibv_reg_mr_on_gpu";
const HOST: &str = "ibv_reg_mr_on_host";

#[test]
fn gpu_memory_is_registered_by_dma_buf_then_by_peermem_and_else_staged() {
    on(with_card, || {
        let cases: [(&[&str], &str, &[&str]); 6] = [
            (&[], "by DMA-BUF", &[EXPORT, DMA_BUF]),
            (&["peermem"], "by DMA-BUF", &[EXPORT, DMA_BUF]),
            (
                &["peermem", "no-dma-buf-0", "no-dma-buf-1"],
                "by nvidia-peermem (cuda:0 exports no DMA-BUF",
                &[PEERMEM],
            ),
            (
                &["peermem", "export-fails-0", "export-fails-1"],
                "by nvidia-peermem (cuda:0 exports no DMA-BUF",
                &[EXPORT, PEERMEM],
            ),
            (
                &["peermem", "card-no-dma-buf"],
                "by nvidia-peermem (libibverbs or the card",
                &[EXPORT, DMA_BUF, PEERMEM],
            ),
            (&["card-no-dma-buf"], "through the host's memory", &[EXPORT, DMA_BUF, PEERMEM, HOST]),
        ];
        with_suite(|suite| {
            for (marks, words, calls) in cases {
                let (card, attempts) = while_marked(marks, || registration(suite));
                assert!(
                    card.contains(words) && attempts == calls,
                    "{marks:?}: {card}, {attempts:?}"
                );
            }
        });
    });
}

#[test]
fn a_libibverbs_without_dma_buf_leaves_peermem() {
    on(
        || machine(&["-DWITHOUT_DMA_BUF"]),
        || {
            let (card, attempts) = while_marked(&["peermem"], || with_suite(registration));
            assert!(card.contains("by nvidia-peermem (libibverbs or the card"), "{card}");
            assert_eq!(attempts, [EXPORT, PEERMEM]);
        },
    );
}

#[test]
fn pages_that_start_and_end_within_a_host_page_are_exported() {
    on(
        || Machine::new(GPU),
        || {
            let heads = Heads { query: 3, kv: 3, dim: 8 };
            let pool = open(0).kv(KvShape { layers: 1, heads, blocks: Blocks(5) }).unwrap();
            assert_eq!(DmaBuf::export(&pool).unwrap().offset, 0);
            let later_heads = pool.view(1..3).unwrap();
            assert_eq!(DmaBuf::export(&*later_heads).unwrap().offset, pool.page_bytes() / 3);
        },
    );
}

#[test]
fn it_passes_the_conformance_suite_whichever_ends_are_staged() {
    on(with_card, || {
        let staged_ends: [&[&str]; 4] =
            [&[], &["no-dma-buf-0"], &["no-dma-buf-1"], &["no-dma-buf-0", "no-dma-buf-1"]];
        for marks in staged_ends {
            let outcome = while_marked(marks, || with_suite(|suite| block_on(suite.check())));
            outcome.unwrap_or_else(|failure| panic!("{marks:?}: {failure}"));
        }
    });
}

#[test]
fn a_window_of_pieces_from_several_layers_is_posted_before_any_completes() {
    on(with_card, || {
        let cases: [(&[&str], Option<usize>, usize); 4] = [
            (&[], None, MOST_IN_FLIGHT),
            (&[], Some(1), 1),
            (&["no-dma-buf-0"], None, 4),
            (&["no-dma-buf-1"], None, 4),
        ];
        let stall = folder_here().join("verbs-stall");
        for (marks, pieces_in_flight, window) in cases {
            let transports = &Transports { pieces_in_flight, ..rdma() };
            let [sender, receiver] = while_marked(marks, || {
                [(0, 0), (1, RECEIVER)]
                    .map(|(gpu, seed)| end_of_many_layers(&open(gpu), transports, seed))
            });
            let before = Trace::here().calls().count("ibv_post_send");
            std::fs::write(&stall, "").unwrap();
            block_on(async {
                let (listener, address) = port().await;
                let release = async {
                    assert_eq!(
                        until_called("ibv_post_send", before + window).await,
                        before + window
                    );
                    std::fs::remove_file(&stall).unwrap();
                    Ok(())
                };
                tokio::try_join!(sender.send(&address), receiver.receive(&listener), release)
                    .unwrap();
            });
        }
    });
}

#[test]
fn the_engine_goes_on_while_a_queue_pair_is_destroyed_and_the_blocks_stay_reserved() {
    on(with_card, || {
        let model = Tiny::default().write();
        let slow_close = folder_here().join("verbs-slow-close");
        block_on(async {
            let loaded = load_models(cpu(), model.path(), Draft::None).await;
            let mut cluster = Cluster::empty().await;
            cluster.transports = rdma();
            for role in [Role::Prefill, Role::Decode] {
                cluster.add(&loaded, SETTINGS, role, port().await).await;
            }
            let client = &cluster.client;
            let handed_off = sampled(random_ids(100, 1), 5, 1);
            // A prompt of one token has no KV to hand off.
            let local = sampled(random_ids(1, 2), 5, 1);

            std::fs::write(&slow_close, "").unwrap();
            tokio::select! {
                _ = client.generate(handed_off.clone()) => panic!("it decodes while the peer may write"),
                _ = until_called("ibv_destroy_qp_of_receiver", 1) => {}
            }
            // The client has left, so only the queue pair keeps the blocks from the next request.
            assert_eq!(client.generate(local).await.tokens.len(), 5);
            let holds_the_prompt = |nodes: &[NodeStatus]| {
                let used = nodes.iter().map(|node| node.target_kv.unwrap().used as usize);
                used.eq([Blocks::covering(100).0, 0])
            };
            client.wait_until("only the prompt's blocks are held", holds_the_prompt).await;
            std::fs::remove_file(&slow_close).unwrap();
            client.wait_until_idle(0).await;

            let alone = Cluster::of(&loaded, SETTINGS, &[Role::Decode]).await;
            let want = alone.client.generate(handed_off.clone()).await;
            assert_eq!(bits(&client.generate(handed_off).await.tokens), bits(&want.tokens));
        });
    });
}

#[tokio::test]
async fn the_doctor_says_how_memory_is_registered_and_both_ends_take_the_traffic_class() {
    let machine = with_card();
    let mut command = machine.tandem(&["doctor", "--quick", "--device", "cuda:0"]);
    command.env("TANDEM_RDMA_TRAFFIC_CLASS", "106");
    let (code, report) = doctor(command).await;
    let card = "on stand_in0 (port 1, GID 0, traffic class 106), with GPUDirect by DMA-BUF";
    assert!(code == Some(0) && report.contains(card), "{report}");
    assert!(report.contains("ok: cuda:0 exports a KV pool"), "{report}");
    assert_eq!(machine.trace().calls().gpus("traffic_class"), [106]);
}
