//! KV between pools in GPU memory, with a stand-in for NCCL.

use std::sync::Arc;
use std::time::Duration;

use tandem_domain::{Blocks, PerGroup};
use tandem_engine::Draft;
use tandem_kernels::cuda::Cuda;
use tandem_kernels::{Device, Heads, KvShape, KvShard, KvStore};
use tandem_tests::canary;
use tandem_tests::cluster::{load_models, port};
use tandem_tests::tiny::Tiny;
use tandem_transfer::conformance::Suite;
use tandem_transfer::probe::{End, RECEIVER};
use tandem_transfer::{Choice, MOST_IN_FLIGHT, Pool, Transport, Transports};

use crate::machine::{GPU, Machine, Trace, block_on, folder_here, on, open};

fn two_gpus() -> Machine {
    Machine::new(&[GPU; 2].join(","))
}

fn conforms(choice: Choice, transport: Transport) {
    let gpus = [open(0), open(1)];
    gpus[1].link(&gpus[0]).unwrap();
    let [from, to] =
        gpus.each_ref().map(|gpu| |shape| Ok(Arc::new(gpu.kv(shape)?) as Arc<dyn KvStore>));
    let transports = &Transports { choice, is_one_process: true, ..Transports::default() };
    block_on(Suite { transports, pools: [&[&from], &[&to]], transport }.check()).unwrap();
}

#[test]
fn tcp_passes_the_conformance_suite() {
    on(two_gpus, || conforms(Choice::Tcp, Transport::Tcp));
}

#[test]
fn device_copies_pass_it() {
    on(two_gpus, || conforms(Choice::Auto, Transport::Device));
}

#[test]
fn nccl_passes_it() {
    on(two_gpus, || conforms(Choice::Nccl, Transport::Nccl));
}

#[test]
fn no_byte_moves_that_the_request_did_not_write() {
    on(two_gpus, || {
        let model = Tiny { layers: 1, ..Tiny::default() }.write();
        let gpus = [open(0), open(1)];
        gpus[1].link(&gpus[0]).unwrap();
        block_on(async {
            let mut loaded_models = Vec::new();
            for gpu in gpus {
                loaded_models
                    .push(load_models(gpu, model.path(), Draft::Model(model.path())).await);
            }
            for (choice, name) in
                [(Choice::Tcp, "tcp"), (Choice::Auto, "device"), (Choice::Nccl, "nccl")]
            {
                let transports =
                    Transports { choice, is_one_process: true, ..Transports::default() };
                canary::assert_none_arrives(
                    &loaded_models[0],
                    &loaded_models[1],
                    &transports,
                    name,
                )
                .await;
            }
        });
    });
}

/// Its pieces are small enough for NCCL to send with no receiver, and differ in size by model.
fn end(gpu: &Cuda, choice: Choice, seed: u64) -> End {
    let pool = |kv, is_required| {
        let shape =
            KvShape { layers: 4, heads: Heads { query: kv, kv, dim: 8 }, blocks: Blocks(6) };
        Pool { is_required, ..Pool::whole("a", Arc::new(gpu.kv(shape).unwrap())) }
    };
    let transports = Transports { choice, ..Transports::default() };
    End::new(PerGroup(vec![pool(2, true), pool(1, false)]), &transports, seed).unwrap()
}

/// Its request is 20 pieces, one in each layer.
pub fn end_of_many_layers(gpu: &Cuda, transports: &Transports, seed: u64) -> End {
    let heads = Heads { query: 2, kv: 2, dim: 8 };
    let store = gpu.kv(KvShape { layers: 20, heads, blocks: Blocks(6) }).unwrap();
    End::new(PerGroup(vec![Pool::whole("a", Arc::new(store))]), transports, seed).unwrap()
}

/// Waits until there have been so many such calls, and a little longer in case there are more. Gives their count.
pub async fn until_called(call: &str, times: usize) -> usize {
    let count = || Trace::here().calls().count(call);
    let reached = async {
        while count() < times {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(tandem_tests::client::HANG, reached).await.unwrap();
    tokio::time::sleep(Duration::from_millis(200)).await;
    count()
}

async fn transfer(sender: &End, receiver: &End) -> Result<Transport, String> {
    let (listener, address) = port().await;
    let (sent, received) = tokio::join!(sender.send(&address), receiver.receive(&listener));
    assert_eq!(sent.is_ok(), received.is_ok());
    sent.map(|(transport, _)| transport).map_err(|error| error.to_string())
}

#[test]
fn two_nodes_on_one_gpu_take_tcp_at_once_or_are_told_why_nccl_cannot_join_them() {
    on(two_gpus, || {
        let gpu = open(0);
        let between =
            |ours, theirs| block_on(transfer(&end(&gpu, ours, 0), &end(&gpu, theirs, RECEIVER)));
        assert_eq!(between(Choice::Auto, Choice::Auto), Ok(Transport::Tcp));
        for (ours, theirs) in [(Choice::Nccl, Choice::Auto), (Choice::Auto, Choice::Nccl)] {
            let error = between(ours, theirs).unwrap_err();
            assert!(error.contains("both nodes are on one GPU; give each its own"), "{error}");
        }
        assert_eq!(Trace::here().calls().count("ncclCommInitRankConfig"), 0);
    });
}

#[test]
fn transfers_at_once_share_a_communicator_and_agree_on_their_order() {
    on(two_gpus, || {
        let ends =
            Arc::new([end(&open(0), Choice::Auto, 0), end(&open(1), Choice::Auto, RECEIVER)]);
        block_on(async {
            let mut all = tokio::task::JoinSet::new();
            for ends in std::iter::repeat_n(ends, 12) {
                all.spawn(async move { transfer(&ends[0], &ends[1]).await });
            }
            assert_eq!(all.join_all().await, vec![Ok(Transport::Nccl); 12]);
        });
        let calls = Trace::here().calls();
        assert_eq!((calls.count("ncclCommInitRankConfig"), calls.count("ncclRecv")), (2, 12 * 8));
    });
}

#[test]
fn a_window_of_pieces_from_several_layers_is_posted_at_both_ends_before_any_completes() {
    on(two_gpus, || {
        let stall = folder_here().join("nccl-stalls");
        for (pieces_in_flight, window) in [(None, MOST_IN_FLIGHT), (Some(1), 1)] {
            let transports =
                &Transports { choice: Choice::Nccl, pieces_in_flight, ..Transports::default() };
            let [sender, receiver] = [(0, 0), (1, RECEIVER)]
                .map(|(gpu, seed)| end_of_many_layers(&open(gpu), transports, seed));
            let wanted = Trace::here().calls().count("ncclSend") + window;
            std::fs::write(&stall, "").unwrap();
            let release = async {
                for call in ["ncclSend", "ncclRecv"] {
                    assert_eq!(until_called(call, wanted).await, wanted);
                }
                std::fs::remove_file(&stall).unwrap();
            };
            let (sent, ()) =
                block_on(async { tokio::join!(transfer(&sender, &receiver), release) });
            assert_eq!(sent, Ok(Transport::Nccl));
        }
    });
}

#[test]
fn a_cancel_in_the_middle_of_a_piece_aborts_the_communicator_and_the_next_transfer_makes_another() {
    on(two_gpus, || {
        let [sender, receiver] =
            [end(&open(0), Choice::Nccl, 0), end(&open(1), Choice::Nccl, RECEIVER)];
        let stall = folder_here().join("nccl-stalls");
        let mut trace = Trace::here();
        block_on(async {
            std::fs::write(&stall, "").unwrap();
            let (listener, address) = port().await;
            let cancelled = async {
                let receive_is_posted = async {
                    while trace.calls().count("ncclRecv") == 0 {
                        tokio::time::sleep(Duration::from_millis(5)).await;
                    }
                };
                tokio::select! {
                    sent = sender.send(&address) => panic!("{sent:?}"),
                    () = receive_is_posted => {}
                }
            };
            assert!(tokio::join!(cancelled, receiver.receive(&listener)).1.is_err());
            std::fs::remove_file(&stall).unwrap();
            assert_eq!(transfer(&sender, &receiver).await, Ok(Transport::Nccl));
        });
        assert_eq!(trace.calls().count("ncclCommInitRankConfig"), 2);
    });
}

#[test]
fn a_stall_meets_its_deadline_and_auto_then_takes_tcp() {
    on(two_gpus, || {
        let [sender, receiver] =
            [end(&open(0), Choice::Auto, 0), end(&open(1), Choice::Auto, RECEIVER)];
        std::fs::write(folder_here().join("nccl-stalls"), "").unwrap();
        block_on(async {
            let error = transfer(&sender, &receiver).await.unwrap_err();
            assert!(error.contains("did not take part in time"), "{error}");
            assert_eq!(transfer(&sender, &receiver).await, Ok(Transport::Tcp));
        });
    });
}

#[test]
fn a_node_keeps_communicators_with_eight_others_and_a_peer_that_lost_or_restarted_its_own_gets_another()
 {
    on(two_gpus, || {
        let gpu = open(0);
        let receiver = end(&open(1), Choice::Nccl, RECEIVER);
        let senders: Vec<_> = (10..21).map(|seed| end(&gpu, Choice::Nccl, seed)).collect();
        let restarted = end(&open(1), Choice::Nccl, RECEIVER);
        block_on(async {
            for sender in senders.iter().chain(&senders[..1]) {
                assert_eq!(transfer(sender, &receiver).await, Ok(Transport::Nccl));
            }
            // Twelve were made there. The threads of those that were closed abort them.
            let aborted_there = || {
                let calls = Trace::here().calls().0.into_iter();
                calls.filter(|(name, gpu)| name == "ncclCommAbort" && *gpu == 1).count()
            };
            let four_are = async {
                while aborted_there() != 12 - 8 {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
            };
            tokio::time::timeout(tandem_tests::client::HANG, four_are).await.unwrap();
            assert_eq!(transfer(&senders[0], &restarted).await, Ok(Transport::Nccl));
        });
    });
}

#[test]
fn a_narrow_node_keeps_a_communicator_with_every_rank_of_several_wide_ones() {
    on(two_gpus, || {
        const HEADS: usize = 4;
        let of_width = |gpu: &Cuda, width: usize, seed| {
            let heads = Heads { query: HEADS / width, kv: HEADS / width, dim: 8 };
            let shard = |rank: usize| KvShard {
                store: Arc::new(gpu.kv(KvShape { layers: 1, heads, blocks: Blocks(6) }).unwrap()),
                first_head: rank * heads.kv,
            };
            let shards = (0..width).map(shard).collect();
            let pool = Pool { revision: "a".into(), shards, is_required: true };
            let transports = Transports { choice: Choice::Nccl, ..Transports::default() };
            End::new(PerGroup(vec![pool]), &transports, seed).unwrap()
        };
        let gpu = open(0);
        let senders = [10, 11, 12].map(|seed| of_width(&gpu, HEADS, seed));
        let receiver = of_width(&open(1), 1, RECEIVER);
        for sender in senders.iter().chain(&senders) {
            assert_eq!(block_on(transfer(sender, &receiver)), Ok(Transport::Nccl));
        }
        assert_eq!(Trace::here().calls().count("ncclCommInitRankConfig"), 2 * 3 * HEADS);
    });
}
