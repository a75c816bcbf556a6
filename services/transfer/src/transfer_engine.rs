//! A node's end of all its transfers: its pools, its cards, and what it knows of its peers.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tandem_domain::{GroupId, NodeId, PerGroup};
use tandem_kernels::KvStore;
use tandem_kv_cache::Handoff;
use tandem_proto::internal::Open;
use tandem_proto::v1;
use tandem_security::Membership;

use crate::arrivals::Arrivals;
use crate::link::Link;
use crate::nccl::{self, Communicators};
use crate::neighbours::Neighbours;
use crate::pipeline::MOST_IN_FLIGHT;
use crate::pool::Pool;
use crate::rdma::Card;
use crate::transports::{Choice, Transport, Transports};
use crate::{RecvLease, TransferError};

/// Peers that are remembered.
const PEERS: usize = 256;
/// How long `auto` does without a transport that has failed with a peer.
const PAUSE: Duration = Duration::from_secs(300);

struct Peer {
    link: v1::Link,
    failures: Vec<(Transport, Instant)>,
}

/// What one rank has beside TCP.
pub(crate) struct RankEnd {
    pub card: Option<Card>,
    pub communicators: Option<Communicators>,
}

/// The ranks' cards, and how each reaches the pools. Neighbours that agree are named once.
pub(crate) fn describe_cards(ranks: &[RankEnd]) -> Option<String> {
    let mut cards = Vec::from_iter(ranks.iter().flat_map(|rank| &rank.card).map(Card::to_string));
    cards.dedup();
    (!cards.is_empty()).then(|| cards.join(" and on "))
}

/// A node's end of all its transfers.
pub struct TransferEngine {
    /// First, so that the pools are deregistered before they are freed.
    pub(crate) ranks: Vec<RankEnd>,
    pub(crate) id: NodeId,
    pub(crate) choice: Choice,
    pub(crate) connections: Option<usize>,
    pub(crate) pieces_in_flight: usize,
    /// The first connections of further routes, and the further connections of a route with their turns.
    pub(crate) routes: Arrivals<(Open, Link)>,
    pub(crate) joins: Arrivals<(u32, Link)>,
    pub(crate) neighbours: Neighbours,
    pub(crate) membership: Option<Membership>,
    pub(crate) pools: PerGroup<Pool>,
    bytes: Arc<AtomicU64>,
    /// The latest last.
    peers: Mutex<VecDeque<Peer>>,
}

impl TransferEngine {
    /// Readies the transports. One that was named and cannot work is an error, and `auto` logs what
    /// it chose.
    pub fn new(
        id: NodeId,
        pools: PerGroup<Pool>,
        transports: &Transports,
    ) -> Result<Arc<Self>, TransferError> {
        let names_a_card = transports.card.is_some() || transports.gid.is_some();
        let is_auto = transports.choice == Choice::Auto;
        let mut passed_over = Vec::new();
        // Only a transport that was named has to work.
        fn ready<T>(
            is_named: bool,
            may_serve: bool,
            open: impl FnOnce() -> Result<T, TransferError>,
            passed_over: &mut Vec<String>,
        ) -> Result<Option<T>, TransferError> {
            match (is_named || may_serve).then(open).transpose() {
                Err(why) if !is_named && passed_over.contains(&why.to_string()) => {}
                Err(why) if !is_named => passed_over.push(why.to_string()),
                opened => return opened,
            }
            Ok(None)
        }
        // Their pages would pass TLS by.
        let has_tls = transports.membership.is_some();
        let would_serve = is_auto && !transports.is_one_process;
        let may_serve = would_serve && !has_tls && !transports.is_loopback_only;
        let wants_rdma = transports.choice == Choice::Rdma || (is_auto && names_a_card);
        let wants_nccl = transports.choice == Choice::Nccl;
        let mut ranks = Vec::new();
        for rank in 0..pools[GroupId::PRIMARY].shards.len() {
            let stores = pools.map(|_, pool| Arc::clone(&pool.shards[rank].store));
            let open_card = || Card::open(transports, &stores);
            let open_nccl = || Communicators::open(nccl::end_name(&id.0, rank), &stores);
            ranks.push(RankEnd {
                card: ready(wants_rdma, may_serve, open_card, &mut passed_over)?,
                communicators: ready(wants_nccl, may_serve, open_nccl, &mut passed_over)?,
            });
        }
        let RankEnd { card, communicators } = &ranks[0];

        let mut chosen =
            Vec::from_iter(describe_cards(&ranks).map(|cards| format!("RDMA on {cards}")));
        chosen.extend(communicators.as_ref().map(|_| "NCCL".into()));
        chosen.extend(
            (is_auto && transports.is_one_process)
                .then(|| "device copy where GPUs share this process".into()),
        );
        chosen.extend((is_auto || chosen.is_empty()).then(|| "TCP".into()));
        if has_tls && (card.is_some() || communicators.is_some()) {
            tracing::warn!("RDMA and NCCL do not encrypt KV; keep strangers off their network");
        } else if would_serve && has_tls {
            passed_over.push("RDMA and NCCL have no TLS, so they serve only if named".into());
        } else if would_serve && transports.is_loopback_only && card.is_none() {
            passed_over.push("RDMA and NCCL listen beyond loopback, so they serve only if named or with --insecure".into());
        }
        let reasons = String::from_iter(passed_over.iter().map(|why| format!(". {why}")));
        tracing::info!("{id} moves KV by {}{reasons}", chosen.join(", or else by "));

        let choice = transports.choice;
        let neighbours = transports.neighbours.clone();
        let connections = transports.connections;
        Ok(Arc::new(Self {
            ranks,
            id,
            choice,
            connections,
            pieces_in_flight: transports.pieces_in_flight.unwrap_or(MOST_IN_FLIGHT).max(1),
            routes: Default::default(),
            joins: Default::default(),
            neighbours,
            membership: transports.membership.clone(),
            pools,
            bytes: Default::default(),
            peers: Default::default(),
        }))
    }

    /// How many layers each cache group has.
    pub fn layers(&self) -> PerGroup<usize> {
        self.pools.map(|_, pool| pool.layers())
    }

    /// KV sent or received.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    /// The peers that it has sent to lately.
    pub fn links(&self) -> Vec<v1::Link> {
        let mut links: Vec<_> = self.peers.lock().iter().map(|peer| peer.link.clone()).collect();
        links.sort_by(|a, b| a.peer.cmp(&b.peer));
        links
    }

    /// Each rank's pages of each cache group.
    pub fn stores(&self) -> impl Iterator<Item = &dyn KvStore> {
        self.pools.0.iter().flat_map(|pool| &pool.shards).map(|shard| &*shard.store)
    }

    /// The right to write blocks that have been reserved in its pools.
    pub fn recv_lease(&self, handoff: Handoff) -> Arc<RecvLease> {
        Arc::new(RecvLease::new(self.pools.clone(), Arc::clone(&self.bytes), handoff))
    }

    pub(crate) fn count_sent(&self, peer: &str, transport: Transport, bytes: u64) {
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        self.update(peer, |peer| {
            peer.link.transport = transport.to_string();
            peer.link.bytes += bytes;
        });
    }

    /// Whether to offer a peer this transport.
    pub(crate) fn trusts(&self, peer: &str, transport: Transport) -> bool {
        let peers = self.peers.lock();
        let mut failures = peers.iter().filter(|p| p.link.peer == peer).flat_map(|p| &p.failures);
        !failures.any(|(failed, when)| *failed == transport && when.elapsed() < PAUSE)
    }

    /// A transport that works on both nodes may still have no sound path between them.
    pub(crate) fn note_failure(&self, peer: &str, transport: Transport, error: &TransferError) {
        let is_to_blame = match error {
            TransferError::Rdma(_) | TransferError::Nccl(_) => true,
            TransferError::Refused(why) => {
                why.starts_with("NCCL does not work") || *why == TransferError::Checksum.to_string()
            }
            _ => false,
        };
        let has_fallback = matches!(transport, Transport::Rdma | Transport::Nccl);
        if is_to_blame && has_fallback && self.choice == Choice::Auto {
            tracing::warn!("KV goes to {peer} another way for the next {PAUSE:?}: {error}");
            self.update(peer, |peer| {
                peer.failures.retain(|(failed, _)| *failed != transport);
                peer.failures.push((transport, Instant::now()));
            });
        }
    }

    /// Offers a peer everything again, since it may take nothing else.
    pub(crate) fn forgive(&self, peer: &str) {
        let mut peers = self.peers.lock();
        peers.iter_mut().filter(|known| known.link.peer == peer).for_each(|p| p.failures.clear());
    }

    fn update(&self, id: &str, change: impl FnOnce(&mut Peer)) {
        let mut peers = self.peers.lock();
        let known =
            peers.iter().rposition(|peer| peer.link.peer == id).and_then(|at| peers.remove(at));
        let link = || v1::Link { peer: id.into(), transport: Transport::Tcp.to_string(), bytes: 0 };
        let mut peer = known.unwrap_or_else(|| Peer { link: link(), failures: Vec::new() });
        change(&mut peer);
        if peers.len() == PEERS {
            peers.pop_front();
        }
        peers.push_back(peer);
    }
}
