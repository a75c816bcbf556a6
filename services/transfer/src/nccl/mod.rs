//! NCCL's send and receive, between the GPUs of two nodes.
//!
//! All transfers from one rank to another share a communicator, which the receiver names in its
//! grant. NCCL matches calls by their order alone, while each transfer's headers have a connection of their
//! own. So pieces take the communicator's staging buffers in turn, a header names its buffer, and both ends
//! make their calls in the order of the buffers. If a transfer ends with pieces in flight, the ends may disagree on
//! that order, and the communicator is aborted. The next transfer makes another.

#![allow(unsafe_code, reason = "calls into NCCL")]

mod channel;
mod ends;
mod worker;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use tandem_domain::{GroupId, PerGroup};
use tandem_kernels::cuda::NcclStagingBuffers;
use tandem_kernels::cuda::nccl::{Id, Nccl};
use tandem_kernels::{DeviceError, KvStore};
use tandem_proto::internal::NcclOffer;

pub use self::channel::Channel;
pub use self::ends::{Receiver, Sender};
use self::worker::BUFFERS;
use crate::TransferError;
use crate::link::violation;
use crate::piece::LARGE_PIECE_BYTES;

/// The nodes that a rank has communicators with. It has one with each of their ranks that shares heads with
/// it, and each takes some 130 MB of device memory.
const MOST_NODES: usize = 8;
/// Peers whose last communicator is remembered after it has gone.
const MOST_PEERS: usize = 256;

/// NCCL's version, such as 22703, or why it cannot be used.
pub fn version() -> Result<i32, String> {
    Nccl::get().map(|nccl| nccl.version)
}

/// Names one rank of a node among all that it may have communicators with.
pub fn end_name(node: &str, rank: usize) -> String {
    format!("{node}/{rank}")
}

/// The node in an [`end_name`].
fn node_of(end: &str) -> &str {
    end.rsplit_once('/').map_or(end, |(node, _)| node)
}

struct Entry {
    peer: String,
    rank: usize,
    id: Id,
    channel: Option<Arc<Channel>>,
}

/// The communicators of one of a node's ranks.
pub struct Communicators {
    nccl: &'static Nccl,
    piece_bytes: usize,
    gpu_uuid: String,
    /// The variable `NCCL_HOSTID`, or nothing.
    host_id: String,
    /// The most recently used last.
    entries: Mutex<VecDeque<Entry>>,
    /// Its own [`end_name`].
    name: String,
    /// A pool on the GPU that the staging buffers go to.
    store: Arc<dyn KvStore>,
    /// The latest ids that it has joined as a sender. An id serves only once.
    spent: Mutex<VecDeque<Id>>,
}

impl Communicators {
    pub fn open(name: String, stores: &PerGroup<Arc<dyn KvStore>>) -> Result<Self, TransferError> {
        let store = Arc::clone(&stores[GroupId::PRIMARY]);
        let Some(gpu) = store.region().and_then(|region| region.gpu) else {
            return Err(TransferError::Nccl(
                "it needs a GPU; use --device cuda:N, or another --transport".into(),
            ));
        };
        let piece_bytes =
            stores.0.iter().map(|store| store.page_bytes()).fold(LARGE_PIECE_BYTES, usize::max);
        Ok(Self {
            nccl: Nccl::get().map_err(TransferError::Nccl)?,
            name,
            store,
            piece_bytes,
            gpu_uuid: gpu.uuid,
            host_id: std::env::var("NCCL_HOSTID").unwrap_or_default(),
            entries: Mutex::default(),
            spent: Mutex::default(),
        })
    }

    /// Takes a peer's entry out, after letting go of the channels that have died.
    fn take(entries: &mut VecDeque<Entry>, peer: &str, rank: usize) -> Option<Entry> {
        for entry in &mut *entries {
            entry.channel.take_if(|channel| channel.dead.is_cancelled());
        }
        let at = entries.iter().position(|entry| entry.peer == peer && entry.rank == rank)?;
        entries.remove(at)
    }

    /// What a sender says of itself, unless its communicators are in use with too many other nodes.
    pub fn offer(&self, peer: &str) -> Option<NcclOffer> {
        let entries = &mut *self.entries.lock();
        let own = Self::take(entries, peer, 0);
        let lost = own.as_ref().filter(|own| own.channel.is_none()).map(|own| own.id.into());
        entries.extend(own);
        Self::make_room(entries, peer).then(|| NcclOffer {
            node: self.name.clone(),
            lost: lost.unwrap_or_default(),
            gpu_uuid: self.gpu_uuid.clone(),
            host_id: self.host_id.clone(),
        })
    }

    /// Whether NCCL would take the sender and this node for two ranks on one GPU.
    pub fn shares_gpu(&self, offer: &NcclOffer) -> bool {
        offer.gpu_uuid == self.gpu_uuid && offer.host_id == self.host_id
    }

    /// The receiver's channel for an offer.
    pub fn accept(&self, offer: &NcclOffer) -> Result<Arc<Channel>, TransferError> {
        if self.shares_gpu(offer) {
            return Err(TransferError::Nccl(
                "both nodes are on one GPU; give each its own, or use another --transport".into(),
            ));
        }
        let entries = &mut *self.entries.lock();
        let kept = Self::take(entries, &offer.node, 1).filter(|own| own.id[..] != offer.lost);
        let channel = match kept.and_then(|own| own.channel) {
            Some(channel) => channel,
            None => self.start(entries, &offer.node, None, 1)?,
        };
        Ok(Self::keep(entries, &offer.node, 1, channel))
    }

    /// The sender's channel for the id in a grant.
    pub fn join(&self, peer: &str, id: &[u8]) -> Result<Arc<Channel>, TransferError> {
        let id = Id::try_from(id).map_err(|_| violation("an impossible communicator"))?;
        let entries = &mut *self.entries.lock();
        let spent = &mut *self.spent.lock();
        let channel = match Self::take(entries, peer, 0) {
            Some(Entry { id: own, channel: Some(channel), .. }) if own == id => channel,
            // It died after the offer, or a later grant has overtaken this one.
            own if spent.contains(&id) || own.as_ref().is_some_and(|own| own.id == id) => {
                entries.extend(own);
                return Err(TransferError::Aborted);
            }
            _ => {
                let channel = self.start(entries, peer, Some(id), 0)?;
                spent.truncate(MOST_PEERS);
                spent.push_front(id);
                channel
            }
        };
        Ok(Self::keep(entries, peer, 0, channel))
    }

    /// If there is no room for the node of `peer`, closes the channels of the idle node that was used longest ago.
    fn make_room(entries: &mut VecDeque<Entry>, peer: &str) -> bool {
        // For each node, the place of its latest channel and whether all are idle.
        let mut nodes = HashMap::new();
        for (place, entry) in entries.iter().enumerate() {
            let Some(channel) = &entry.channel else { continue };
            let (latest, is_idle) = nodes.entry(node_of(&entry.peer)).or_insert((place, true));
            *latest = place;
            *is_idle &= Arc::strong_count(channel) == 1;
        }
        if nodes.len() < MOST_NODES || nodes.contains_key(node_of(peer)) {
            return true;
        }
        let idle = nodes.into_iter().filter(|(_, (_, is_idle))| *is_idle);
        let oldest = idle.min_by_key(|(_, (latest, _))| *latest).map(|(node, _)| node.to_owned());
        let Some(oldest) = oldest else { return false };
        for entry in entries.iter_mut().filter(|entry| node_of(&entry.peer) == oldest) {
            entry.channel = None;
        }
        true
    }

    fn start(
        &self,
        entries: &mut VecDeque<Entry>,
        peer: &str,
        id: Option<Id>,
        rank: usize,
    ) -> Result<Arc<Channel>, TransferError> {
        if !Self::make_room(entries, peer) {
            return Err(TransferError::Nccl(format!(
                "its communicators with {MOST_NODES} other nodes are all in use"
            )));
        }
        let staging = match NcclStagingBuffers::new(&*self.store, BUFFERS, self.piece_bytes) {
            Err(error @ DeviceError::OutOfMemory { .. }) => {
                return Err(TransferError::Nccl(error.to_string()));
            }
            made => made?,
        };
        let id = id.map_or_else(
            || staging.enter().map_err(|e| e.to_string()).and_then(|()| self.nccl.new_id()),
            Ok,
        );
        Channel::start(self.nccl, staging, id.map_err(TransferError::Nccl)?, rank)
    }

    fn keep(
        entries: &mut VecDeque<Entry>,
        peer: &str,
        rank: usize,
        channel: Arc<Channel>,
    ) -> Arc<Channel> {
        if entries.len() >= MOST_PEERS {
            entries.iter().position(|entry| entry.channel.is_none()).map(|at| entries.remove(at));
        }
        entries.push_back(Entry {
            peer: peer.into(),
            rank,
            id: channel.id,
            channel: Some(Arc::clone(&channel)),
        });
        channel
    }
}
