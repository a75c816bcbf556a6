//! The receiving end of one route.

use std::sync::Arc;

use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{End, Grant, Open};

use crate::link::{Link, violation};
use crate::nccl::{self, Channel};
use crate::piece_checker::PieceChecker;
use crate::rdma::Reader;
use crate::{Choice, TransferEngine, TransferError, pipeline, tcp};

enum Carrier {
    Tcp,
    Rdma(Reader),
    Nccl(Arc<Channel>),
}

pub struct RouteReceiver {
    pub transfer_engine: Arc<TransferEngine>,
    /// The one that receives.
    pub rank: usize,
    pub checker: PieceChecker,
}

impl RouteReceiver {
    /// Completes the `grant` with a transport, sends it, and receives pieces up to the sender's end.
    pub async fn receive(
        self,
        link: &mut Link,
        open: &Open,
        mut grant: Grant,
    ) -> Result<End, TransferError> {
        let mut tables = Vec::new();
        let carrier = self.choose(open, &mut grant, &mut tables).await?;
        let connections = open.connections as usize;
        let key = (self.checker.ticket.seq, open.route);
        let awaited = self.transfer_engine.joins.expect(key, connections);
        link.send(Frame::Grant(grant)).await?;
        link.write(&tables).await?;
        match carrier {
            Carrier::Rdma(mut reader) => pipeline::receive(&mut reader, link).await,
            Carrier::Nccl(channel) => {
                pipeline::receive(&mut nccl::Receiver { channel, checker: self.checker }, link)
                    .await
            }
            Carrier::Tcp => {
                self.receive_by_tcp(link, tcp::Connections::accept(awaited, connections).await?)
                    .await
            }
        }
    }

    async fn receive_by_tcp(
        &self,
        first: &mut Link,
        mut connections: tcp::Connections,
    ) -> Result<End, TransferError> {
        loop {
            let (link, buffer) = connections.current(first);
            let header = match link.receive().await? {
                Frame::Piece(header) => header,
                Frame::End(end) => return Ok(end),
                _ => return Err(violation("a frame that is no piece of this request")),
            };
            let part = self.checker.admit(&header)?;
            tcp::receive(link, &self.checker.lease, &part, buffer).await?;
            self.checker.verify(&header)?;
            connections.advance();
        }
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
            match Reader::accept(card, theirs, open.route as usize, &self.checker, tables).await {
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
        Ok(Carrier::Tcp)
    }
}
