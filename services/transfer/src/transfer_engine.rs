//! A node's end of all its transfers: its pools, its card, and what it knows of its peers.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tandem_domain::{GroupId, NodeId, PerGroup};
use tandem_kernels::KvStore;
use tandem_proto::internal::{Group, Layout, Ticket};
use tandem_proto::v1;
use tandem_security::Membership;

use crate::nccl::Exchange;
use crate::rdma::Card;
use crate::tcp::Joins;
use crate::{RecvLease, TransferError};

/// Peers that are remembered.
const PEERS: usize = 256;
/// How long `auto` does without a transport that has failed with a peer.
const PAUSE: Duration = Duration::from_secs(300);

/// What `--transport` asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    /// The best that works for each pair of nodes.
    #[default]
    Auto,
    /// TCP alone.
    Tcp,
    /// RDMA alone.
    Rdma,
    /// NCCL alone.
    Nccl,
}

impl Choice {
    /// The one transport that it allows, if it names one.
    pub fn required(self) -> Option<Transport> {
        match self {
            Self::Auto => None,
            Self::Tcp => Some(Transport::Tcp),
            Self::Rdma => Some(Transport::Rdma),
            Self::Nccl => Some(Transport::Nccl),
        }
    }
}

impl std::str::FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "tcp" => Ok(Self::Tcp),
            "rdma" => Ok(Self::Rdma),
            "nccl" => Ok(Self::Nccl),
            _ => Err("use auto, tcp, rdma or nccl"),
        }
    }
}

/// What carries a transfer's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// The connection that has its frames.
    Tcp,
    /// One-sided writes.
    Rdma,
    /// NCCL's send and receive.
    Nccl,
    /// Copies between GPUs of one process.
    Device,
}

impl std::fmt::Display for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// How the nodes of a process move KV.
#[derive(Clone, Default)]
pub struct Transports {
    /// Which transports they may use.
    pub choice: Choice,
    /// The RDMA card, if not the nearest.
    pub card: Option<String>,
    /// Its GID index, if not the likeliest.
    pub gid: Option<u8>,
    /// TCP connections for one transfer, if not as its size and its peer suggest.
    pub connections: Option<usize>,
    /// Whether all their peers are in this process, so that `auto` has no use for a card.
    pub is_one_process: bool,
    /// Whether they listen on loopback alone, so that `auto` may open no port or queue pair on a network.
    pub is_loopback_only: bool,
    /// Shared by all that are made from clones of this.
    pub neighbours: Neighbours,
    /// With it, every connection to or from them has mutual TLS.
    pub membership: Option<Membership>,
}

/// The open receive leases of a process, by ticket.
#[derive(Clone, Default)]
pub struct Neighbours(Arc<Mutex<HashMap<Ticket, Arc<RecvLease>>>>);

/// Keeps a receive lease open to the neighbours.
pub(crate) struct Opening(Neighbours, Ticket);

impl Neighbours {
    pub(crate) fn open(&self, ticket: &Ticket, recv_lease: &Arc<RecvLease>) -> Opening {
        self.0.lock().insert(ticket.clone(), Arc::clone(recv_lease));
        Opening(self.clone(), ticket.clone())
    }

    pub(crate) fn find(&self, ticket: &Ticket) -> Option<Arc<RecvLease>> {
        self.0.lock().get(ticket).cloned()
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

/// The pages of one cache group.
#[derive(Clone)]
pub struct Pool {
    /// KV moves only between pools of one revision.
    pub revision: String,
    /// The pages.
    pub store: Arc<dyn KvStore>,
    /// Whether a transfer is of no use without this group.
    pub is_required: bool,
}

impl Pool {
    /// The pool as a peer is told of it.
    pub(crate) fn describe(&self) -> Group {
        let shape = self.store.shape();
        let page_bytes = self.store.page_bytes() as u64;
        let [layers, kv_heads, head_dim] =
            [shape.layers, shape.heads.kv, shape.heads.dim].map(|n| n as u32);
        Group {
            revision: self.revision.clone(),
            layout: Some(Layout { layers, kv_heads, head_dim, page_bytes }),
        }
    }
}

struct Peer {
    link: v1::Link,
    failures: Vec<(Transport, Instant)>,
}

/// A node's end of all its transfers.
pub struct TransferEngine {
    /// First, so that the pools are deregistered before they are freed.
    pub(crate) card: Option<Card>,
    pub(crate) exchange: Option<Exchange>,
    pub(crate) id: NodeId,
    pub(crate) choice: Choice,
    pub(crate) connections: Option<usize>,
    pub(crate) joins: Joins,
    pub(crate) neighbours: Neighbours,
    pub(crate) membership: Option<Membership>,
    pub(crate) pools: PerGroup<Pool>,
    bytes: AtomicU64,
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
        let stores = &PerGroup::from_iter(pools.0.iter().map(|pool| &*pool.store));
        let names_a_card = transports.card.is_some() || transports.gid.is_some();
        let is_auto = transports.choice == Choice::Auto;
        let mut passed_over = Vec::new();
        // Only a transport that was named has to work.
        fn ready<T>(
            [is_named, may_serve]: [bool; 2],
            open: impl FnOnce() -> Result<T, TransferError>,
            passed_over: &mut Vec<String>,
        ) -> Result<Option<T>, TransferError> {
            match (is_named || may_serve).then(open).transpose() {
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
        let card =
            ready([wants_rdma, may_serve], || Card::open(transports, stores), &mut passed_over)?;
        let wants_nccl = transports.choice == Choice::Nccl;
        let exchange = ready([wants_nccl, may_serve], || Exchange::open(stores), &mut passed_over)?;

        let mut chosen = Vec::from_iter(card.as_ref().map(|card| format!("RDMA on {card}")));
        chosen.extend(exchange.as_ref().map(|_| "NCCL".into()));
        chosen.extend(
            (is_auto && transports.is_one_process)
                .then(|| "device copy where GPUs share this process".into()),
        );
        chosen.extend((is_auto || chosen.is_empty()).then(|| "TCP".into()));
        if has_tls && (card.is_some() || exchange.is_some()) {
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
        let (bytes, peers, joins) = Default::default();
        Ok(Arc::new(Self {
            card,
            exchange,
            id,
            choice,
            connections,
            joins,
            neighbours,
            membership: transports.membership.clone(),
            pools,
            bytes,
            peers,
        }))
    }

    /// How many layers each cache group has.
    pub fn layers(&self) -> PerGroup<usize> {
        self.pools.map(|_, pool| pool.store.shape().layers)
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

    /// The pages of a cache group.
    pub fn store(&self, group: GroupId) -> &dyn KvStore {
        &*self.pools[group].store
    }

    pub(crate) fn count(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    pub(crate) fn count_sent(&self, peer: &str, transport: Transport, bytes: u64) {
        self.count(bytes);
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
