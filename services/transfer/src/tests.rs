//! The conformance suite on each transport, peers that do not match, and damaged streams.

use std::sync::Arc;

use tandem_domain::{Blocks, GroupId, PerGroup};
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_kernels::{Device, DeviceError, Heads, KvShape, KvStore, Reference};
use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{Grant, Ticket};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::conformance::{MakePool, Suite};
use crate::link::Link;
use crate::probe::End;
use crate::{Choice, Outbound, Pool, TransferError, Transport, Transports, route};

/// Sockets and cards reach its pages.
fn open_pool(shape: KvShape) -> Result<Arc<dyn KvStore>, DeviceError> {
    Ok(Arc::new(Cpu::new(1, Isa::best())?.kv(shape)?))
}

/// They do not, as with a GPU's.
fn closed_pool(shape: KvShape) -> Result<Arc<dyn KvStore>, DeviceError> {
    Ok(Arc::new(Reference::default().kv(shape)?))
}

fn transports(choice: Choice) -> Transports {
    Transports { choice, ..Transports::default() }
}

async fn conforms(choice: Choice, transport: Transport) {
    let kinds: [MakePool; 2] = [&open_pool, &closed_pool];
    for (from, to) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let suite = Suite {
            transports: &transports(choice),
            pools: [&[kinds[from]], &[kinds[to]]],
            transport,
        };
        suite.check().await.unwrap_or_else(|failure| panic!("pools {from} and {to}: {failure}"));
    }
    // The main group has five heads, so eight ranks have copies. The other group's one head is on every rank.
    for widths in [[4, 2], [1, 4], [3, 2], [2, 8], [8, 3]] {
        let [from, to] = widths.map(|width| vec![kinds[0]; width]);
        let suite = Suite { transports: &transports(choice), pools: [&from, &to], transport };
        suite.check().await.unwrap_or_else(|failure| panic!("widths {widths:?}: {failure}"));
    }
}

#[tokio::test]
async fn tcp_passes_the_conformance_suite() {
    conforms(Choice::Tcp, Transport::Tcp).await;
}

#[tokio::test]
async fn so_it_does_over_three_connections() {
    let transports = &Transports { connections: Some(3), ..transports(Choice::Tcp) };
    let [open, closed]: [MakePool; 2] = [&open_pool, &closed_pool];
    for pools in [[&[open][..], &[closed]], [&[open; 2], &[open; 3]]] {
        Suite { transports, pools, transport: Transport::Tcp }.check().await.unwrap();
    }
}

/// A request of two blocks.
fn end(
    revision: &str,
    dim: usize,
    transports: &Transports,
    seed: u64,
) -> Result<End, TransferError> {
    let shape = KvShape { layers: 2, heads: Heads { query: 1, kv: 1, dim }, blocks: Blocks(4) };
    End::new(PerGroup(vec![Pool::whole(revision, open_pool(shape)?)]), transports, seed)
}

fn tcp_end(seed: u64) -> End {
    end("a", 2, &transports(Choice::Tcp), seed).unwrap()
}

async fn port() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// What the sender is told.
async fn outcome(sender: &End, receiver: &End) -> Result<Transport, String> {
    let (listener, address) = port().await;
    let (sent, _) = tokio::join!(sender.send(&address), receiver.receive(&listener));
    sent.map(|(transport, _)| transport).map_err(|error| error.to_string())
}

#[tokio::test]
async fn a_peer_that_does_not_match_is_told_the_difference() {
    let receiver = tcp_end(1);
    let tcp = &transports(Choice::Tcp);
    for (sender, difference) in [
        (end("b", 2, tcp, 0), "revision a, not b"),
        (end("b", 4, tcp, 0), "heads of 2 in pages of 576 bytes, not 2 layers of 1 heads of 4"),
    ] {
        let told = outcome(&sender.unwrap(), &receiver).await.unwrap_err();
        assert!(told.contains(difference), "{told}");
    }

    let (listener, address) = port().await;
    let sender = tcp_end(0);
    let ticket = Ticket { node: "the node that was here before".into(), seq: 0 };
    let (sent, _) = tokio::join!(
        Outbound::open(&sender.transfer_engine, &address, ticket, 33),
        receiver.receive(&listener)
    );
    assert!(sent.err().unwrap().to_string().contains("not the node that took the request"));

    let older = async {
        let mut link = Link(TcpStream::connect(&address).await.unwrap().into());
        link.write(b"TDKV\x01 and whatever that version sends next").await.unwrap();
        link.receive().await.unwrap_err().to_string()
    };
    let (told, _) = tokio::join!(older, receiver.receive(&listener));
    assert!(told.contains("version 5 of the KV protocol, not 1"), "{told}");
}

/// All that a sender writes in one transfer.
async fn record(sender: &End) -> Vec<u8> {
    let (listener, address) = port().await;
    let record = async {
        let mut link = Link(listener.accept().await.unwrap().0.into());
        let pools = &sender.transfer_engine.pools;
        let routes = route::plan(&route::rank_heads(pools), pools, |_| true).unwrap();
        link.send(Frame::Grant(Grant { routes, ..Grant::default() })).await.unwrap();
        link.send(Frame::End(Default::default())).await.unwrap();
        let mut bytes = Vec::new();
        link.0.read_to_end(&mut bytes).await.unwrap();
        bytes
    };
    tokio::join!(sender.send(&address), record).1
}

/// Plays bytes to a receiver. Every token that it then counts has to be the sender's.
async fn replay(bytes: &[u8], sender: &End, port: &(TcpListener, String)) -> usize {
    let receiver = tcp_end(1);
    let mut stream = TcpStream::connect(&port.1).await.unwrap();
    stream.write_all(bytes).await.unwrap();
    stream.shutdown().await.unwrap();
    let recv_lease = receiver.recv_lease(Blocks(0));
    let outcome = receiver.receive_into(&port.0, &recv_lease).await;
    let blocks = Blocks::filled_by(recv_lease.revoke().0[GroupId::PRIMARY]).0;
    assert!(outcome.is_err() || blocks == 2);
    for (group, layer) in sender.layers() {
        let [sent, arrived] = [sender, &receiver].map(|end| {
            let store = &end.transfer_engine.pools[group].shards[0].store;
            let mut pages = vec![0; blocks * store.page_bytes()];
            store.read(layer, &end.tables[group][..blocks], &mut pages).map(|()| pages).unwrap()
        });
        assert!(sent == arrived);
    }
    usize::from(outcome.is_ok())
}

#[tokio::test]
async fn no_flipped_bit_or_cut_passes_for_a_whole_transfer() {
    let sender = tcp_end(0);
    let port = port().await;
    let mut rng = fastrand::Rng::with_seed(1);
    let recording = record(&sender).await;
    assert_eq!(replay(&recording, &sender, &port).await, 1);
    for at in 0..recording.len() {
        assert_eq!(replay(&recording[..at], &sender, &port).await, 0, "cut at {at}");
        let mut flipped = recording.clone();
        flipped[at] ^= 1 << rng.u8(..8);
        assert_eq!(replay(&flipped, &sender, &port).await, 0, "flip at {at}");
    }
}

/// A buffer sized by one of the huge numbers here would end the process.
#[tokio::test]
async fn a_fuzzed_stream_causes_no_panic_and_no_wrong_page() {
    let sender = tcp_end(0);
    let port = port().await;
    let mut rng = fastrand::Rng::with_seed(2);
    let recording = record(&sender).await;
    let mut refused = 0;
    // Where the frames are, between the pages.
    let marks: Vec<_> =
        (0..recording.len()).filter(|at| recording[*at..].starts_with(b"probe")).collect();
    let extremes: [&[u8]; 4] = [&[0xff; 4], &[0xff, 0xff, 0xff, 0xff, 0x0f], &[0; 4], &[0x80; 11]];
    for _ in 0..3000 {
        let mut bytes = recording.clone();
        for _ in 0..rng.usize(1..4) {
            let at = (marks[rng.usize(..marks.len())] + rng.usize(..40))
                .saturating_sub(12)
                .min(bytes.len());
            let removed = at..bytes.len().min(at + rng.usize(..6));
            let from = rng.usize(..recording.len() - 30);
            let inserted = match rng.u8(..3) {
                0 => extremes[rng.usize(..4)].to_vec(),
                1 => recording[from..from + rng.usize(..30)].to_vec(),
                _ => removed.clone().map(|_| rng.u8(..)).collect(),
            };
            bytes.splice(removed, inserted);
        }
        refused += 1 - replay(&bytes, &sender, &port).await;
    }
    assert!(refused > 2000, "{refused}");
}

/// These need a card. `make test-rdma` runs them on Soft-RoCE in a virtual machine.
#[cfg(all(feature = "rdma", target_os = "linux"))]
mod rdma {
    use std::ops::Range;

    use tandem_domain::BlockId;

    use super::*;

    /// A pool that can be divided by heads, and that the card cannot reach.
    struct Staged(Arc<dyn KvStore>);

    impl KvStore for Staged {
        fn shape(&self) -> KvShape {
            self.0.shape()
        }

        fn page_bytes(&self) -> usize {
            self.0.page_bytes()
        }

        fn read(&self, layer: usize, ids: &[BlockId], into: &mut [u8]) -> Result<(), DeviceError> {
            self.0.read(layer, ids, into)
        }

        fn write(&self, layer: usize, ids: &[BlockId], from: &[u8]) -> Result<(), DeviceError> {
            self.0.write(layer, ids, from)
        }

        fn poison(&self, block: BlockId, slot: usize) -> Result<(), DeviceError> {
            self.0.poison(block, slot)
        }

        fn view(&self, heads: Range<usize>) -> Option<Arc<dyn KvStore>> {
            Some(Arc::new(Self(self.0.view(heads)?)))
        }
    }

    #[tokio::test]
    #[ignore = "needs an RDMA card"]
    async fn it_passes_the_conformance_suite() {
        conforms(Choice::Rdma, Transport::Rdma).await;
    }

    #[tokio::test]
    #[ignore = "needs an RDMA card"]
    async fn auto_takes_it_where_both_ends_have_it_and_a_named_transport_never_falls_back() {
        use Choice::{Auto, Rdma, Tcp};
        for (from, to, want) in [
            (Auto, Auto, Ok(Transport::Rdma)),
            (Auto, Rdma, Ok(Transport::Rdma)),
            (Auto, Tcp, Ok(Transport::Tcp)),
            (Tcp, Auto, Ok(Transport::Tcp)),
            (Rdma, Tcp, Err("it cannot use rdma")),
            (Tcp, Rdma, Err("it cannot use tcp")),
        ] {
            let [sender, receiver] = [(from, 0), (to, 1)]
                .map(|(choice, seed)| end("a", 2, &transports(choice), seed).unwrap());
            match (outcome(&sender, &receiver).await, want) {
                (Ok(got), Ok(want)) => assert_eq!(got, want),
                (Err(told), Err(want)) => assert!(told.contains(want), "{told}"),
                (got, _) => panic!("{from:?} to {to:?}: {got:?}"),
            }
        }
    }

    #[tokio::test]
    #[ignore = "needs an RDMA card"]
    async fn auto_turns_to_tcp_with_a_peer_that_its_writes_do_not_reach() {
        let [sender, receiver] =
            [0, 1].map(|seed| end("a", 2, &transports(Choice::Auto), seed).unwrap());
        let (listener, address) = port().await;
        let recv_lease = receiver.recv_lease(Blocks(0));
        let send = async {
            let mut outbound = sender.open(&address).await?;
            // This destroys the receiver's queue pair and leaves the link open.
            recv_lease.route(0).unwrap().hold(())?;
            sender.send_layers(&mut outbound, &sender.layers()).await
        };
        let (sent, _) = tokio::join!(send, receiver.receive_into(&listener, &recv_lease));
        assert!(matches!(sent, Err(TransferError::Rdma(_))), "{sent:?}");
        assert_eq!(outcome(&sender, &receiver).await, Ok(Transport::Tcp));
    }

    #[tokio::test]
    #[ignore = "needs an RDMA card"]
    async fn staged_transfers_to_and_from_eight_ranks_do_not_wait_for_each_other() {
        let staged = |width: usize, seed| {
            let kv = 8 / width;
            let heads = Heads { query: kv, kv, dim: 2 };
            let shape = KvShape { layers: 2, heads, blocks: Blocks(4) };
            let store = || Arc::new(Staged(open_pool(shape).unwrap()));
            let shard = |rank| tandem_kernels::KvShard { store: store(), first_head: rank * kv };
            let shards = (0..width).map(shard).collect();
            let pool = Pool { revision: "a".into(), shards, is_required: true };
            End::new(PerGroup(vec![pool]), &transports(Choice::Rdma), seed).unwrap()
        };
        for (from, to) in [(1, 8), (8, 1)] {
            let [sender, receiver] = [staged(from, 0), staged(to, 1)];
            let all = futures_util::future::join_all((0..3).map(|_| outcome(&sender, &receiver)));
            assert_eq!(all.await, vec![Ok(Transport::Rdma); 3]);
        }
    }

    #[test]
    #[ignore = "needs an RDMA card"]
    fn a_card_or_gid_that_is_not_there_is_refused_with_those_that_are() {
        for (named, remedy) in [
            (
                Transports { card: Some("none".into()), ..Default::default() },
                "--rdma-device one of ",
            ),
            (Transports { gid: Some(200), ..Default::default() }, "--rdma-gid one of [0"),
        ] {
            let error = end("a", 2, &named, 0).err().unwrap().to_string();
            assert!(error.contains(remedy), "{error}");
        }
    }
}
