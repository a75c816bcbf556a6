//! The receiving end of one route.

use std::sync::Arc;

use tandem_domain::PerGroup;
use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{Grant, Open, Piece, Ticket};

use crate::link::{Link, violation};
use crate::nccl::{self, Channel};
use crate::piece::{Part, pages_in_piece};
use crate::rdma::Reader;
use crate::recv_lease::RouteLease;
use crate::{Choice, TransferEngine, TransferError, tcp};

enum Carrier {
    Tcp(tcp::Connections),
    Rdma(Reader),
    Nccl(Arc<Channel>),
}

pub struct RouteReceiver {
    pub transfer_engine: Arc<TransferEngine>,
    /// The one that receives.
    pub rank: usize,
    pub lease: Arc<RouteLease>,
    pub ticket: Ticket,
    /// For each cache group that was asked for, the leading tokens that are here already.
    pub held: PerGroup<Option<usize>>,
}

impl RouteReceiver {
    /// Completes the `grant` with a transport, sends it, and receives pieces up to the sender's end.
    pub async fn receive(
        self,
        link: &mut Link,
        open: &Open,
        mut grant: Grant,
    ) -> Result<(), TransferError> {
        let lease = &*self.lease;
        let mut tables = Vec::new();
        let mut carrier = self.choose(open, &mut grant, &mut tables).await?;
        let connections = open.connections as usize;
        let awaited = self.transfer_engine.joins.expect((self.ticket.seq, open.route), connections);
        link.send(Frame::Grant(grant)).await?;
        link.write(&tables).await?;
        if let Carrier::Tcp(tcp_connections) = &mut carrier {
            *tcp_connections = tcp::Connections::accept(awaited, connections).await?;
        }

        while let Some(piece) = self.next_piece(link, &mut carrier).await? {
            let part = Part::of(&piece);
            if self.held.get(part.group).is_none_or(Option::is_none) {
                let what = format!("it did not ask for cache group {}", part.group.0);
                return Err(TransferError::Mismatch(what));
            }
            // Nothing is sized by the piece before this has passed.
            let page_bytes = lease.access(&part, |store, _| Ok(store.page_bytes()))?;
            if !(1..=pages_in_piece(page_bytes, true)).contains(&part.places.len()) {
                return Err(violation("an empty or oversized piece"));
            }
            match &mut carrier {
                Carrier::Rdma(reader) => reader.land(link, lease, &part).await?,
                Carrier::Nccl(channel) => nccl::receive(channel, link, lease, &part).await?,
                Carrier::Tcp(tcp_connections) => {
                    let (link, buffer) = tcp_connections.current(link);
                    tcp::receive(link, lease, &part, buffer).await?;
                    tcp_connections.advance();
                }
            }
            lease.complete(&part, |store, blocks| {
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
        open: &Open,
        grant: &mut Grant,
        tables: &mut Vec<u8>,
    ) -> Result<Carrier, TransferError> {
        let end = &self.transfer_engine.ranks[self.rank];
        let is_auto = self.transfer_engine.choice == Choice::Auto && open.required.is_empty();
        let pass_over = |error: TransferError| {
            if !is_auto || matches!(error, TransferError::Revoked | TransferError::Protocol(_)) {
                return Err(error);
            }
            tracing::warn!("this KV comes another way, since {error}");
            Ok(())
        };
        if let (Some(card), Some(theirs)) = (&end.card, &open.rdma) {
            match Reader::start(card, theirs, open.route as usize, &self.lease, tables).await {
                Ok((reader, granted)) => {
                    grant.rdma = Some(granted);
                    return Ok(Carrier::Rdma(reader));
                }
                Err(error) => pass_over(error)?,
            }
        }
        if let (Some(communicators), Some(offer)) = (&end.communicators, &open.nccl)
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

    async fn next_piece(
        &self,
        link: &mut Link,
        carrier: &mut Carrier,
    ) -> Result<Option<Piece>, TransferError> {
        let link = match carrier {
            Carrier::Tcp(tcp_connections) => tcp_connections.current(link).0,
            _ => link,
        };
        match link.receive().await? {
            Frame::Piece(piece) if piece.ticket.as_ref() == Some(&self.ticket) => Ok(Some(piece)),
            Frame::End(_) => Ok(None),
            _ => Err(violation("a frame that is no piece of this request")),
        }
    }
}
