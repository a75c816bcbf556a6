//! Whole transfers with no model and no scheduler, for checks and measurements.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use tandem_domain::{BlockId, Blocks, GroupId, NodeId, PerGroup};
use tandem_kernels::{DeviceError, KvShard, KvStore};
use tandem_kv_cache::Handoff;
use tandem_proto::internal::Ticket;
use tokio::net::TcpListener;

use crate::link::violation;
use crate::{
    Inbound, LayerBlocks, Outbound, Pool, RecvLease, TransferEngine, TransferError, Transport,
    Transports,
};

/// The seed of every end that receives.
pub const RECEIVER: u64 = 1;

/// The id of an end with this seed, so that no ticket has to be exchanged.
fn id(seed: u64) -> String {
    format!("probe-{seed}")
}

/// One end of a link, with a request that fills half of each of its pools.
pub struct End {
    pub(crate) transfer_engine: Arc<TransferEngine>,
    pub(crate) tables: PerGroup<Vec<BlockId>>,
    /// The transfers that it has opened. Each has a ticket of its own.
    opened: AtomicU64,
}

impl End {
    /// Fills the pools with bytes that follow from `seed`, and scatters the request over them in
    /// short runs, as in a pool that has been in use.
    pub fn new(
        pools: PerGroup<Pool>,
        transports: &Transports,
        seed: u64,
    ) -> Result<Self, TransferError> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut tables = PerGroup::<Vec<_>>::default();
        for pool in &pools.0 {
            let blocks = all_blocks(&*pool.shards[0].store);
            for layer in 0..pool.layers() {
                let seed = rng.u64(..);
                pool.shards.iter().try_for_each(|shard| fill(shard, layer, seed))?;
            }
            let mut runs: Vec<_> = blocks.chunks(3).collect();
            rng.shuffle(&mut runs);
            tables.0.push(runs.concat()[..blocks.len() / 2].into());
        }
        Ok(Self {
            transfer_engine: TransferEngine::new(NodeId(id(seed)), pools, transports)?,
            tables,
            opened: AtomicU64::new(0),
        })
    }

    /// The KV of the request.
    pub fn bytes(&self) -> usize {
        let layer_bytes = |(group, _)| {
            let shards = &self.transfer_engine.pools[group].shards;
            self.tables[group].len()
                * shards.iter().map(|shard| shard.store.page_bytes()).sum::<usize>()
        };
        self.layers().into_iter().map(layer_bytes).sum()
    }

    fn goal(&self) -> PerGroup<usize> {
        self.tables.map(|_, table| Blocks(table.len()).tokens())
    }

    /// Reserves the request's blocks, of which the first `held` are there already.
    pub(crate) fn recv_lease(&self, held: Blocks) -> Arc<RecvLease> {
        let blocks = self.tables.clone();
        let goal = self.goal();
        let computed = goal.map(|_, goal| held.tokens().min(*goal));
        self.transfer_engine.recv_lease(Handoff { blocks, computed, goal })
    }

    pub(crate) async fn open(&self, address: &str) -> Result<Outbound, TransferError> {
        let seq = self.opened.fetch_add(1, Ordering::Relaxed);
        let ticket = Ticket { node: id(RECEIVER), seq };
        Outbound::open(&self.transfer_engine, address, ticket, self.goal()[GroupId::PRIMARY] + 1)
            .await
    }

    /// Each group's layers, in the order in which they are sent.
    pub(crate) fn layers(&self) -> Vec<(GroupId, usize)> {
        let layers =
            |group| (0..self.transfer_engine.layers()[group]).map(move |layer| (group, layer));
        self.tables.ids().flat_map(layers).collect()
    }

    /// Sends what the peer lacks of these layers.
    pub(crate) async fn send_layers(
        &self,
        outbound: &mut Outbound,
        layers: &[(GroupId, usize)],
    ) -> Result<(), TransferError> {
        let held = outbound.held();
        let missing = |&(group, layer): &(GroupId, usize)| {
            let first = Blocks::filled_by(held[group].unwrap_or(0)).0;
            LayerBlocks { group, layer, first, blocks: self.tables[group][first..].into() }
        };
        let layers = Vec::from_iter(layers.iter().map(missing));
        outbound.send(stream::iter(layers).boxed()).await.map(drop)
    }

    /// Sends the request's KV. Returns what carried it, and the time from connecting to the
    /// confirmation.
    pub async fn send(&self, address: &str) -> Result<(Transport, Duration), TransferError> {
        let start = Instant::now();
        let mut outbound = self.open(address).await?;
        self.send_layers(&mut outbound, &self.layers()).await?;
        let transport = outbound.transport();
        outbound.finish(0).await.map(|()| (transport, start.elapsed()))
    }

    /// Takes one transfer.
    pub async fn receive(&self, listener: &TcpListener) -> Result<(), TransferError> {
        self.receive_into(listener, &self.recv_lease(Blocks(0))).await
    }

    /// Waits for a transfer, and meanwhile hands on the connections that join one.
    pub(crate) async fn accept(&self, listener: &TcpListener) -> Result<Inbound, TransferError> {
        loop {
            if let Some(inbound) =
                Inbound::accept(&self.transfer_engine, listener.accept().await?.0.into()).await?
            {
                return Ok(inbound);
            }
        }
    }

    pub(crate) async fn serve(
        &self,
        listener: &TcpListener,
        inbound: &mut Inbound,
        recv_lease: &Arc<RecvLease>,
    ) -> Result<(), TransferError> {
        tokio::select! {
            // First, so that the sender's next transfer is left for the next call.
            biased;
            outcome = inbound.receive(recv_lease) => outcome,
            other = self.accept(listener) => Err(other.err().unwrap_or_else(|| violation("two transfers at once"))),
        }
    }

    /// As a node does it.
    pub(crate) async fn receive_into(
        &self,
        listener: &TcpListener,
        recv_lease: &Arc<RecvLease>,
    ) -> Result<(), TransferError> {
        let mut inbound = self.accept(listener).await?;
        let outcome = self.serve(listener, &mut inbound, recv_lease).await;
        recv_lease.revoke();
        if let Err(error) = &outcome {
            inbound.refuse(error).await;
        }
        outcome
    }
}

/// Fills a layer with bytes that follow from the seed and the head, so that copies of a head are equal.
fn fill(shard: &KvShard, layer: usize, seed: u64) -> Result<(), DeviceError> {
    let blocks = all_blocks(&*shard.store);
    let mut pages = vec![0; blocks.len() * shard.store.page_bytes()];
    let mut of_heads =
        Vec::from_iter(shard.heads().map(|head| fastrand::Rng::with_seed(seed ^ head as u64)));
    for page in pages.chunks_mut(shard.store.page_bytes()) {
        let heads = page.chunks_mut(shard.store.page_bytes() / of_heads.len());
        heads.zip(&mut of_heads).for_each(|(head, rng)| rng.fill(head));
    }
    shard.store.write(layer, &blocks, &pages)
}

pub(crate) fn all_blocks(store: &dyn KvStore) -> Vec<BlockId> {
    (0..store.shape().blocks.0 as u32).map(BlockId).collect()
}
