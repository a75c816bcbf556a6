//! What every transport has to do, between two ends on loopback.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tandem_domain::{BlockId, Blocks, GroupId, PerGroup};
use tandem_kernels::{DeviceError, Heads, KvShape, KvShard, KvStore, Partition, Region};
use tokio::net::TcpListener;

use crate::probe::{End, all_blocks};
use crate::transfer_engine::describe_cards;
use crate::{LayerBlocks, Pool, TransferError, Transport, Transports};

/// Makes a pool.
pub type MakePool<'a> = &'a (dyn Fn(KvShape) -> Result<Arc<dyn KvStore>, DeviceError> + Sync);

/// Why a transport failed the suite.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Failure {
    #[error("it is not so that {0}")]
    Wrong(&'static str),
    /// It could not be set up at all.
    #[error(transparent)]
    Unavailable(TransferError),
    #[error(transparent)]
    Transfer(#[from] TransferError),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

fn ensure(holds: bool, what: &'static str) -> Result<(), Failure> {
    holds.then_some(()).ok_or(Failure::Wrong(what))
}

/// The sender's pools and the receiver's, and the transport that has to result.
pub struct Suite<'a> {
    /// For both ends.
    pub transports: &'a Transports,
    /// For each rank of the sender, then for each of the receiver.
    pub pools: [&'a [MakePool<'a>]; 2],
    /// What has to carry the pages.
    pub transport: Transport,
}

struct Pair {
    sender: End,
    receiver: End,
    listener: TcpListener,
    address: String,
}

/// One head of one layer on one rank.
#[derive(PartialEq)]
struct HeadPages {
    group: GroupId,
    layer: usize,
    head: usize,
    /// Its bytes in each block.
    blocks: Vec<Vec<u8>>,
}

/// All of an end's pools.
fn snapshot(end: &End) -> Result<Vec<HeadPages>, DeviceError> {
    let mut all = Vec::new();
    for (group, layer) in end.layers() {
        for shard in &end.transfer_engine.pools[group].shards {
            let page_bytes = shard.store.page_bytes();
            let head_bytes = page_bytes / shard.heads().len();
            let mut pages = vec![0; shard.store.shape().blocks.0 * page_bytes];
            shard.store.read(layer, &all_blocks(&*shard.store), &mut pages)?;
            for (index, head) in shard.heads().enumerate() {
                let of_page = |page: &[u8]| page[index * head_bytes..][..head_bytes].into();
                all.push(HeadPages {
                    group,
                    layer,
                    head,
                    blocks: pages.chunks(page_bytes).map(of_page).collect(),
                });
            }
        }
    }
    Ok(all)
}

/// The heads of each of `width` ranks. With too few heads, ranks have copies.
fn divide(heads: usize, width: usize) -> Vec<Range<usize>> {
    match heads >= width {
        true => Partition::new(heads, 1, width).parts().collect(),
        false => (0..width).map(|rank| rank * heads / width).map(|head| head..head + 1).collect(),
    }
}

impl Suite<'_> {
    /// Runs every case.
    pub async fn check(&self) -> Result<(), Failure> {
        self.pages_arrive_in_their_blocks_and_nowhere_else().await?;
        self.a_lost_layer_is_noticed().await?;
        self.a_sender_that_vanishes_is_noticed().await?;
        self.nothing_is_written_after_a_revocation().await?;
        // Device copies are not checked piece by piece. Their link is, once.
        if self.transport != Transport::Device {
            self.a_flipped_bit_is_noticed().await?;
        }
        Ok(())
    }

    /// The sender's RDMA cards, and how they reach its pools.
    pub async fn cards(&self) -> Result<Option<String>, Failure> {
        Ok(describe_cards(&self.pair(1, false).await?.sender.transfer_engine.ranks))
    }

    /// The request has `blocks` blocks. The ends' pools differ in size, and the groups' pages too.
    async fn pair(&self, blocks: usize, spoils: bool) -> Result<Pair, Failure> {
        let end = |side: usize| -> Result<End, Failure> {
            let makers = self.pools[side];
            let pool = |layers, kv, is_required| {
                let shard = |(make, own): (&MakePool<'_>, Range<usize>)| {
                    let heads = Heads { query: own.len(), kv: own.len(), dim: 16 };
                    let store = make(KvShape { layers, heads, blocks: Blocks(2 * blocks + side) })?;
                    let is_last = own.end == kv;
                    let store = if spoils && side == 1 && is_last {
                        Arc::new(CorruptingPool(store))
                    } else {
                        store
                    };
                    Ok(KvShard { store, first_head: own.start })
                };
                let shards = makers.iter().zip(divide(kv, makers.len())).map(shard);
                let shards = shards.collect::<Result<_, DeviceError>>()?;
                Ok::<_, DeviceError>(Pool { revision: "probe".into(), shards, is_required })
            };
            let pools = PerGroup(vec![pool(2, 5, true)?, pool(1, 1, false)?]);
            End::new(pools, self.transports, side as u64).map_err(Failure::Unavailable)
        };
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?.to_string();
        Ok(Pair { sender: end(0)?, receiver: end(1)?, listener, address })
    }

    async fn pages_arrive_in_their_blocks_and_nowhere_else(&self) -> Result<(), Failure> {
        // One block, and then several pieces in a layer, and more in all than there are staging buffers.
        for (blocks, held) in [(1, 0), (600, 2)] {
            let Pair { sender, receiver, listener, address } = self.pair(blocks, false).await?;
            let sent = snapshot(&sender)?;
            let mut want = snapshot(&receiver)?;
            for want in &mut want {
                let place = |pages: &HeadPages| (pages.group, pages.layer, pages.head);
                let sent = sent.iter().find(|sent| place(sent) == place(want));
                let sent = sent.ok_or(Failure::Wrong("the sender has every head"))?;
                let tables = sender.tables[want.group].iter().zip(&receiver.tables[want.group]);
                for (from, to) in tables.skip(held) {
                    want.blocks[to.index()].clone_from(&sent.blocks[from.index()]);
                }
            }
            let recv_lease = receiver.recv_lease(Blocks(held));
            let ((transport, _), ()) = tokio::try_join!(
                sender.send(&address),
                receiver.receive_into(&listener, &recv_lease)
            )?;
            ensure(transport == self.transport, "the expected transport carries the pages")?;
            ensure(snapshot(&receiver)? == want, "pages arrive in their blocks and nowhere else")?;
            let (tokens, bytes) = recv_lease.revoke();
            let is_whole =
                tokens == recv_lease.handoff.goal && bytes == sender.transfer_engine.bytes();
            ensure(is_whole, "both ends count all that was sent")?;
        }
        Ok(())
    }

    async fn a_lost_layer_is_noticed(&self) -> Result<(), Failure> {
        let Pair { sender, receiver, listener, address } = self.pair(5, false).await?;
        let recv_lease = receiver.recv_lease(Blocks(1));
        let send = async {
            let mut outbound = sender.open(&address).await?;
            sender.send_layers(&mut outbound, &sender.layers()[1..]).await?;
            outbound.finish(0).await
        };
        let (sent, received) = tokio::join!(send, receiver.receive_into(&listener, &recv_lease));
        let is_told = matches!(sent, Err(TransferError::Refused(why)) if why.contains("missing"));
        ensure(is_told && received.is_err(), "an end with a layer missing is refused")?;
        ensure(
            recv_lease.revoke().0[GroupId::PRIMARY] == Blocks(1).tokens(),
            "a token counts only in all layers",
        )
    }

    async fn a_sender_that_vanishes_is_noticed(&self) -> Result<(), Failure> {
        let Pair { sender, receiver, listener, address } = self.pair(5, false).await?;
        let recv_lease = receiver.recv_lease(Blocks(0));
        let table = &sender.tables[GroupId::PRIMARY];
        let send = async {
            let mut outbound = sender.open(&address).await?;
            let leading = |layer, blocks: usize| LayerBlocks {
                group: GroupId::PRIMARY,
                layer,
                first: 0,
                blocks: table[..blocks].into(),
            };
            outbound.send(stream::iter([leading(0, 5), leading(1, 3)]).boxed()).await
        };
        let (sent, received) = tokio::join!(send, receiver.receive_into(&listener, &recv_lease));
        sent?;
        ensure(received.is_err(), "the receiver stops waiting for a sender that is gone")?;
        // The first route that ends stops the others, which may have had pieces left to read.
        let arrived = recv_lease.revoke().0[GroupId::PRIMARY];
        let has_routes = self.pools.iter().any(|ranks| ranks.len() > 1);
        ensure(
            arrived == Blocks(3).tokens() || has_routes && arrived == 0,
            "what arrived before still counts",
        )
    }

    /// The receiver's task never learns of it here, so the revocation alone has to stop the sender.
    async fn nothing_is_written_after_a_revocation(&self) -> Result<(), Failure> {
        let Pair { sender, receiver, listener, address } = self.pair(5, false).await?;
        let recv_lease = receiver.recv_lease(Blocks(0));
        let accept = receiver.accept(&listener);
        let mut opening = std::pin::pin!(sender.open(&address));
        let mut inbound = tokio::select! {
            inbound = accept => inbound?,
            opened = &mut opening => return Err(opened.err().map_or(Failure::Wrong("a grant waits for blocks"), Into::into)),
        };
        let mut receiving = std::pin::pin!(receiver.serve(&listener, &mut inbound, &recv_lease));
        let mut outbound = tokio::select! {
            opened = opening => opened?,
            ended = &mut receiving => return Err(ended.err().map_or(Failure::Wrong("it waits for pages"), Into::into)),
        };
        recv_lease.revoke();
        let before = snapshot(&receiver)?;
        // Whether this fails, waits or leaves its bytes in a buffer depends on the transport.
        let patience = Duration::from_secs(1);
        let layers = sender.layers();
        let _ =
            tokio::time::timeout(patience, sender.send_layers(&mut outbound, &layers[..1])).await;
        ensure(matches!(receiving.await, Err(TransferError::Revoked)), "a revocation ends it")?;
        ensure(snapshot(&receiver)? == before, "nothing is written after a revocation")
    }

    async fn a_flipped_bit_is_noticed(&self) -> Result<(), Failure> {
        let Pair { sender, receiver, listener, address } = self.pair(5, true).await?;
        let recv_lease = receiver.recv_lease(Blocks(0));
        let (sent, received) =
            tokio::join!(sender.send(&address), receiver.receive_into(&listener, &recv_lease));
        let is_noticed = sent.is_err() && matches!(received, Err(TransferError::Checksum));
        ensure(
            is_noticed && recv_lease.revoke().0[GroupId::PRIMARY] == 0,
            "a flipped bit fails its piece",
        )
    }
}

/// A pool in which one bit of each piece turns over between its arrival and its check.
struct CorruptingPool(Arc<dyn KvStore>);

impl KvStore for CorruptingPool {
    fn shape(&self) -> KvShape {
        self.0.shape()
    }

    fn page_bytes(&self) -> usize {
        self.0.page_bytes()
    }

    fn read(&self, layer: usize, blocks: &[BlockId], into: &mut [u8]) -> Result<(), DeviceError> {
        self.0.read(layer, blocks, into)
    }

    fn write(&self, layer: usize, blocks: &[BlockId], from: &[u8]) -> Result<(), DeviceError> {
        self.0.write(layer, blocks, from)
    }

    fn poison(&self, block: BlockId, slot: usize) -> Result<(), DeviceError> {
        self.0.poison(block, slot)
    }

    fn checksum(&self, layer: usize, blocks: &[BlockId]) -> Result<u32, DeviceError> {
        let last = &blocks[blocks.len() - 1..];
        let mut page = vec![0; self.page_bytes()];
        self.read(layer, last, &mut page)?;
        page[self.page_bytes() - 3] ^= 0x10;
        self.write(layer, last, &page)?;
        self.0.checksum(layer, blocks)
    }

    fn region(&self) -> Option<Region> {
        self.0.region()
    }

    fn view(&self, heads: Range<usize>) -> Option<Arc<dyn KvStore>> {
        Some(Arc::new(Self(self.0.view(heads)?)))
    }

    fn inner(&self) -> Option<&dyn KvStore> {
        Some(&*self.0)
    }

    fn lend_mut(&self, layer: usize, blocks: &[BlockId], write: &mut dyn FnMut(&mut [&mut [u8]])) {
        self.0.lend_mut(layer, blocks, write);
    }
}
