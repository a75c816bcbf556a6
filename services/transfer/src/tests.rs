//! Both ends over loopback, and the receiver against damaged recordings of a sender.

use tandem_domain::{BlockId, Blocks, ModelKind, PerModel};
use tandem_kernels::{Backend, Heads, KvShape, KvStore, Reference};
use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{Grant, Open, Ticket};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::link::Link;
use crate::{Inbound, Outbound, TransferError};

const TABLE: [BlockId; 4] = [BlockId(2), BlockId(0), BlockId(3), BlockId(1)];

/// A pool whose pages are filled with their block's id.
fn store(kv_heads: usize, dim: usize) -> impl KvStore {
    let heads = Heads { query: kv_heads, kv: kv_heads, dim };
    let store = Reference.kv(KvShape { layers: 2, heads, blocks: Blocks(4) }).unwrap();
    store
        .write(1, &TABLE, &TABLE.map(|block| vec![block.0 as u8; store.page_bytes()]).concat())
        .unwrap();
    store
}

async fn send(listener: &TcpListener, store: &dyn KvStore) -> Result<u64, TransferError> {
    let open = Open { ticket: Some(Ticket { node: "n".into(), seq: 7 }), ..Open::default() };
    let (mut outbound, _) = Outbound::open(&listener.local_addr()?.to_string(), open).await?;
    let bytes = outbound.send((ModelKind::Target, 1), store, &TABLE, 1..4).await?;
    outbound.finish().await.map(|()| bytes)
}

/// Each page that arrives, with its layer and place.
async fn receive(
    listener: &TcpListener,
    page: usize,
) -> Result<Vec<(usize, usize, Vec<u8>)>, TransferError> {
    let page_bytes = PerModel { target: Some(page), draft: None };
    let (mut inbound, _) = Inbound::accept(listener.accept().await?.0, page_bytes).await?;
    inbound.grant(Grant::default()).await?;
    let mut all = Vec::new();
    while let Some(pages) = inbound.next().await? {
        let placed = pages.places.zip(pages.bytes.chunks(page));
        all.extend(placed.map(|(place, page)| (pages.layer, place, page.to_vec())));
    }
    inbound.confirm().await.map(|()| all)
}

fn expected(page: usize) -> Vec<(usize, usize, Vec<u8>)> {
    (1..4).map(|place| (1, place, vec![TABLE[place].0 as u8; page])).collect()
}

#[tokio::test]
async fn pages_arrive_in_table_order_across_several_pieces() {
    let (listener, store) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), store(32, 256));
    let page = store.page_bytes();
    let (sent, received) = tokio::join!(send(&listener, &store), receive(&listener, page));
    assert_eq!(sent.unwrap(), 3 * page as u64);
    assert!(received.unwrap() == expected(page));
}

#[tokio::test]
async fn no_flipped_bit_or_cut_delivers_wrong_pages() {
    let (listener, store) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), store(1, 2));
    let record = async {
        let mut link = Link(listener.accept().await.unwrap().0);
        link.send(Frame::Grant(Grant::default())).await.unwrap();
        link.send(Frame::End(Default::default())).await.unwrap();
        let mut bytes = Vec::new();
        link.0.read_to_end(&mut bytes).await.unwrap();
        bytes
    };
    let (_, recording) = tokio::join!(send(&listener, &store), record);
    let replay = async |bytes: &[u8]| {
        let mut stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        stream.write_all(bytes).await.unwrap();
        stream.shutdown().await.unwrap();
        receive(&listener, store.page_bytes()).await
    };
    assert_eq!(replay(&recording).await.unwrap(), expected(store.page_bytes()));
    let mut rng = fastrand::Rng::with_seed(1);
    for at in 0..recording.len() {
        assert!(replay(&recording[..at]).await.is_err(), "cut at {at}");
        let mut flipped = recording.clone();
        flipped[at] ^= 1 << rng.u8(..8);
        // A flip can turn a piece into an early end, which delivers nothing.
        assert!(replay(&flipped).await.unwrap_or_default().is_empty(), "flip at {at}");
    }
}
