//! The decode node's end.

use std::sync::Arc;

use tandem_domain::{GroupId, SeqId};
use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{Done, Grant, Join, Layout, Open, Piece, Ticket};
use tandem_security::Stream;
use tokio::time::timeout;

use crate::link::{Link, PATIENCE, PREAMBLE, printable, violation};
use crate::nccl::{self, Channel};
use crate::piece::{Part, pages_in_piece};
use crate::rdma::Reader;
use crate::{Choice, RecvLease, TransferEngine, TransferError, Transport, tcp};

enum Carrier {
    Tcp(tcp::Connections),
    Rdma(Reader),
    Nccl(Arc<Channel>),
}

/// Receives one request's KV.
pub struct Inbound {
    transfer_engine: Arc<TransferEngine>,
    link: Link,
    open: Open,
    ticket: Ticket,
}

fn mismatch<T>(difference: String) -> Result<T, TransferError> {
    Err(TransferError::Mismatch(difference))
}

fn describe(Layout { layers, kv_heads, head_dim, page_bytes }: Layout) -> String {
    format!("{layers} layers of {kv_heads} heads of {head_dim} in pages of {page_bytes} bytes")
}

/// The first frame. An `open` or a `join` has to suit this transfer engine.
async fn read_opening(
    transfer_engine: &TransferEngine,
    link: &mut Link,
) -> Result<Frame, TransferError> {
    let mut preamble = [0; PREAMBLE.len()];
    link.read(&mut preamble).await?;
    let [name @ .., theirs] = preamble;
    let [expected @ .., ours] = PREAMBLE;
    if name != expected {
        return Err(violation("another protocol"));
    }
    if theirs != ours {
        return mismatch(format!("it speaks version {ours} of the KV protocol, not {theirs}"));
    }
    let frame = timeout(PATIENCE, link.receive()).await??;
    let (Frame::Open(Open { ticket, .. }) | Frame::Join(Join { ticket, .. })) = &frame else {
        return Ok(frame);
    };
    if ticket.as_ref().is_none_or(|ticket| ticket.node != transfer_engine.id.0) {
        return mismatch(format!(
            "this is {}, not the node that took the request",
            transfer_engine.id
        ));
    }
    let Frame::Open(open) = &frame else { return Ok(frame) };
    if !(1..=tcp::MOST_CONNECTIONS).contains(&(open.connections as usize)) {
        return Err(violation("an impossible number of connections"));
    }
    for (group, pool) in transfer_engine.pools.iter().filter(|(_, pool)| pool.is_required) {
        let ours = pool.describe();
        let theirs = open.groups.get(group.0).cloned().unwrap_or_default();
        if theirs.layout != ours.layout {
            let [ours, theirs] = [ours, theirs].map(|end| describe(end.layout.unwrap_or_default()));
            return mismatch(format!("its KV has {ours}, not {theirs}"));
        }
        if theirs.revision != ours.revision {
            let theirs = printable(&theirs.revision);
            return mismatch(format!("it has revision {}, not {theirs}", ours.revision));
        }
    }
    let theirs = printable(&open.required);
    let ours = transfer_engine.choice.required();
    let is_possible = |transport: &str| match transport {
        "rdma" => open.rdma.is_some() && transfer_engine.card.is_some(),
        "nccl" => open.nccl.is_some() && transfer_engine.communicators.is_some(),
        "tcp" => ours.is_none_or(|ours| ours == Transport::Tcp),
        other => other.is_empty(),
    };
    if !is_possible(&theirs) {
        return mismatch(format!(
            "it cannot use {theirs}, which the prefill node's --transport names"
        ));
    }
    if let Some(ours) = ours.filter(|ours| !is_possible(&ours.to_string())) {
        return mismatch(format!(
            "its --transport is {ours}, which the prefill node does not offer"
        ));
    }
    Ok(frame)
}

impl Inbound {
    /// Reads what a new connection asks for. A peer that does not match is told the difference.
    /// One that only joins a transfer is handed to that, and gives nothing.
    pub async fn accept(
        transfer_engine: &Arc<TransferEngine>,
        stream: Stream,
    ) -> Result<Option<Self>, TransferError> {
        let mut link = Link::new(stream)?;
        match read_opening(transfer_engine, &mut link).await {
            Ok(Frame::Open(mut open)) => {
                let transfer_engine = Arc::clone(transfer_engine);
                Ok(Some(Self {
                    transfer_engine,
                    link,
                    ticket: open.ticket.take().unwrap_or_default(),
                    open,
                }))
            }
            Ok(Frame::Join(Join { ticket, turn })) => {
                transfer_engine.joins.deliver(ticket.unwrap_or_default().seq, turn, link);
                Ok(None)
            }
            Ok(_) => Err(violation("no opening frame")),
            Err(error) => {
                link.refuse(error.to_string()).await;
                Err(error)
            }
        }
    }

    /// The request on this node whose KV it brings.
    pub fn seq(&self) -> SeqId {
        SeqId(self.ticket.seq)
    }

    /// Completes if the sender gives up before the grant.
    pub async fn interrupted(&mut self) -> TransferError {
        self.link.interrupted().await
    }

    /// Tells the sender to start, and receives until all is there or the receive lease is revoked. The
    /// caller revokes it afterwards, whatever the outcome.
    pub async fn receive(&mut self, recv_lease: &Arc<RecvLease>) -> Result<(), TransferError> {
        let all = recv_lease.revoked.run_until_cancelled(self.receive_all(recv_lease));
        all.await.ok_or(TransferError::Revoked)??;
        if !recv_lease.is_complete() {
            return mismatch("the transfer ended with blocks missing".into());
        }
        self.link.send(Frame::End(Done {})).await
    }

    async fn receive_all(&mut self, recv_lease: &Arc<RecvLease>) -> Result<(), TransferError> {
        let transfer_engine = &Arc::clone(&self.transfer_engine);
        let handoff = &recv_lease.handoff;
        if self.open.prompt_tokens != handoff.goal[GroupId::PRIMARY] as u64 + 1 {
            return mismatch("its prompt has another length".into());
        }
        let held = handoff.held(|group| {
            self.open.groups.get(group.0) == Some(&transfer_engine.pools[group].describe())
        });
        let wanted =
            held.iter().filter_map(|(group, held)| Some((group.0 as u32, (*held)? as u64)));
        let mut grant = Grant { held: wanted.collect(), ..Grant::default() };
        let mut tables = Vec::new();
        let mut carrier = self.choose(recv_lease, &mut grant, &mut tables).await?;
        let _open = transfer_engine.neighbours.open(&self.ticket, recv_lease);
        let awaited = transfer_engine.joins.expect(self.ticket.seq);
        self.link.send(Frame::Grant(grant)).await?;
        self.link.write(&tables).await?;
        if let Carrier::Tcp(tcp_connections) = &mut carrier {
            *tcp_connections = awaited.tcp_connections(self.open.connections as usize).await?;
        }

        while let Some(piece) = self.next_piece(&mut carrier).await? {
            let part = Part::of(&piece);
            if held.get(part.group).is_none_or(Option::is_none) {
                return mismatch(format!("it did not ask for cache group {}", part.group.0));
            }
            // Nothing is sized by the piece before this has passed.
            let page_bytes = recv_lease.access(&part, |store, _| Ok(store.page_bytes()))?;
            if !(1..=pages_in_piece(page_bytes, true)).contains(&part.places.len()) {
                return Err(violation("an empty or oversized piece"));
            }
            let link = &mut self.link;
            match &mut carrier {
                Carrier::Rdma(reader) => reader.land(link, recv_lease, &part).await?,
                Carrier::Nccl(channel) => nccl::receive(channel, link, recv_lease, &part).await?,
                Carrier::Tcp(tcp_connections) => {
                    let (link, buffer) = tcp_connections.current(link);
                    tcp::receive(link, recv_lease, &part, buffer).await?;
                    tcp_connections.advance();
                }
            }
            recv_lease.complete(&part, |store, blocks| {
                let is_intact =
                    part.sealed(&self.ticket, store.checksum(part.layer, blocks)?) == piece;
                is_intact.then_some(()).ok_or(TransferError::Checksum)
            })?;
        }
        Ok(())
    }

    /// Takes the best transport that is offered and can be set up, and puts it in the grant.
    async fn choose(
        &self,
        recv_lease: &RecvLease,
        grant: &mut Grant,
        tables: &mut Vec<u8>,
    ) -> Result<Carrier, TransferError> {
        let transfer_engine = &Arc::clone(&self.transfer_engine);
        let is_auto = transfer_engine.choice == Choice::Auto && self.open.required.is_empty();
        let pass_over = |error: TransferError| {
            if !is_auto || matches!(error, TransferError::Revoked | TransferError::Protocol(_)) {
                return Err(error);
            }
            tracing::warn!("this KV comes another way, since {error}");
            Ok(())
        };
        if let (Some(card), Some(theirs)) = (&transfer_engine.card, &self.open.rdma) {
            match Reader::start(card, theirs, recv_lease, tables).await {
                Ok((reader, granted)) => {
                    grant.rdma = Some(granted);
                    return Ok(Carrier::Rdma(reader));
                }
                Err(error) => pass_over(error)?,
            }
        }
        if let (Some(communicators), Some(offer)) =
            (&transfer_engine.communicators, &self.open.nccl)
            && !(is_auto && communicators.shares_gpu(offer))
        {
            match communicators.accept(offer) {
                Ok(channel) => {
                    grant.nccl = channel.id.into();
                    return Ok(Carrier::Nccl(channel));
                }
                Err(error) => pass_over(error)?,
            }
        }
        Ok(Carrier::Tcp(tcp::Connections::default()))
    }

    async fn next_piece(&mut self, carrier: &mut Carrier) -> Result<Option<Piece>, TransferError> {
        let link = match carrier {
            Carrier::Tcp(tcp_connections) => tcp_connections.current(&mut self.link).0,
            _ => &mut self.link,
        };
        match link.receive().await? {
            Frame::Piece(piece) if piece.ticket.as_ref() == Some(&self.ticket) => Ok(Some(piece)),
            Frame::End(_) => Ok(None),
            _ => Err(violation("a frame that is no piece of this request")),
        }
    }

    /// Tells the sender why the transfer ends here, if it is still there to hear it.
    pub async fn refuse(mut self, reason: &TransferError) {
        self.link.refuse(reason.to_string()).await;
    }
}
