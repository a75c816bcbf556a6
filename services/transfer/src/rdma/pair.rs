//! One end of a reliable connection. Dropping it stops all that the card does for it.

use std::net::Ipv6Addr;
use std::sync::Arc;

use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::AddressHandleAttribute;
use sideway::ibverbs::completion::WorkCompletionStatus;
use sideway::ibverbs::completion::{BasicCompletionQueue, PollCompletionQueueError};
use sideway::ibverbs::queue_pair::{BasicQueuePair, PostSendGuard, QueuePair, QueuePairAttribute};
use sideway::ibverbs::queue_pair::{QueuePairState, SetScatterGatherEntry, WorkRequestFlags};
use tandem_proto::internal;

use super::{Card, failed};
use crate::TransferError;
use crate::link::violation;
use crate::piece::MOST_PAGES;
use crate::pipeline::MOST_IN_FLIGHT;

/// Packet and pair numbers have 24 bits.
const NUMBERS: u32 = 1 << 24;

/// Bytes to write from one address to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Write {
    pub from: u64,
    pub to: u64,
    pub len: u32,
}

pub struct Pair {
    pair: BasicQueuePair,
    completions: Arc<BasicCompletionQueue>,
    first_packet: u32,
    pub(super) card: Card,
}

impl Pair {
    /// With room for so many writes that have not completed.
    pub(super) fn new(card: &Card, writes: usize) -> Result<Self, TransferError> {
        // A failure completes every write that was waiting.
        let completions = card.port.context.create_cq_builder().setup_cqe(writes as u32).build();
        let completions = completions.map_err(failed("making a completion queue"))?;
        let pair = card
            .domain
            .create_qp_builder()
            .setup_send_cq(Arc::clone(&completions))
            .setup_recv_cq(Arc::clone(&completions))
            .setup_max_send_wr(writes as u32)
            .setup_max_recv_wr(1)
            .setup_max_inline_data(0)
            .build()
            .map_err(failed("making a queue pair"))?;
        // At random, so that a packet for an earlier pair of the same number is not taken.
        Ok(Self { pair, completions, first_packet: fastrand::u32(..NUMBERS), card: card.clone() })
    }

    pub fn address(&self) -> internal::QueuePair {
        let port = &self.card.port;
        internal::QueuePair {
            number: self.pair.qp_number(),
            first_packet: self.first_packet,
            lid: port.lid.into(),
            gid: Ipv6Addr::from(port.gid.gid()).octets().into(),
            mtu: port.mtu,
            is_ethernet: port.is_ethernet,
        }
    }

    /// Connects to a peer, which may write here only if `takes_writes`.
    pub(super) fn connect(
        &mut self,
        peer: &internal::QueuePair,
        takes_writes: bool,
    ) -> Result<(), TransferError> {
        let port = &self.card.port;
        let is_sane = (1..=5).contains(&peer.mtu) && peer.number.max(peer.first_packet) < NUMBERS;
        let (Ok(gid), Ok(lid), true) =
            (<[u8; 16]>::try_from(&*peer.gid), peer.lid.try_into(), is_sane)
        else {
            return Err(violation("an impossible queue pair"));
        };
        if peer.is_ethernet != port.is_ethernet {
            return Err(TransferError::Rdma(
                "one node is on RoCE and the other on InfiniBand".into(),
            ));
        }
        let mut route = AddressHandleAttribute::new();
        let flow_label = 0;
        let hop_limit = if port.is_ethernet { 64 } else { 1 };
        // InfiniBand needs the global header only on virtual functions, and takes it everywhere.
        route.setup_port(port.number).setup_dest_lid(lid).setup_grh(
            &Ipv6Addr::from(gid).into(),
            flow_label,
            port.gid.gid_index() as u8,
            hop_limit,
            self.card.traffic_class,
        );
        let access = if takes_writes { AccessFlags::RemoteWrite } else { AccessFlags::none() };
        let mut states = [(); 3].map(|()| QueuePairAttribute::new());
        states[0]
            .setup_state(QueuePairState::Init)
            .setup_pkey_index(0)
            .setup_port(port.number)
            .setup_access_flags(access);
        states[1]
            .setup_state(QueuePairState::ReadyToReceive)
            .setup_path_mtu(port.mtu.min(peer.mtu).into())
            .setup_dest_qp_num(peer.number)
            .setup_rq_psn(peer.first_packet)
            .setup_max_dest_read_atomic(0)
            .setup_min_rnr_timer(12)
            .setup_address_vector(&route);
        // A packet is sent eight times, a quarter of a second apart.
        states[2]
            .setup_state(QueuePairState::ReadyToSend)
            .setup_sq_psn(self.first_packet)
            .setup_timeout(16)
            .setup_retry_cnt(7)
            .setup_rnr_retry(0)
            .setup_max_read_atomic(0);
        states.iter().try_for_each(|state| self.pair.modify(state)).map_err(failed("connecting"))
    }

    /// Starts writes, of which only the last reports its completion. `keys` are those of the local
    /// and the remote memory.
    pub(super) fn post(&mut self, writes: &[Write], keys: [u32; 2]) -> Result<(), TransferError> {
        let mut guard = self.pair.start_post_send();
        for (index, write) in writes.iter().enumerate() {
            let is_last = index + 1 == writes.len();
            let flags = if is_last { WorkRequestFlags::Signaled } else { WorkRequestFlags::none() };
            let request = guard.construct_wr(index as u64, flags).setup_write(keys[1], write.to);
            // SAFETY: the card only reads, and only within the region that the key stands for.
            unsafe { request.setup_sge(keys[0], write.from, write.len) };
        }
        guard.post().map_err(failed("posting a write"))
    }

    /// How many more calls of `post` have had all their writes reach the peer. They complete in order.
    pub(super) fn poll(&self) -> Result<usize, TransferError> {
        let completions = match self.completions.start_poll() {
            Ok(completions) => completions,
            Err(PollCompletionQueueError::CompletionQueueEmpty) => return Ok(0),
            Err(error) => return Err(failed("polling")(error)),
        };
        let mut count = 0;
        for completion in completions {
            if completion.status() != WorkCompletionStatus::Success as u32 {
                let status = WorkCompletionStatus::from(completion.status());
                return Err(TransferError::Rdma(format!("a write ended with {status:?}")));
            }
            count += 1;
        }
        Ok(count)
    }
}

impl Card {
    /// A new queue pair for a sender, not yet connected.
    pub fn pair(&self) -> Result<Pair, TransferError> {
        Pair::new(self, MOST_IN_FLIGHT * MOST_PAGES)
    }
}
