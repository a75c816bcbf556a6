//! The decode node's end.

use std::ops::Range;

use tandem_domain::{ModelKind, PerModel};
use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{Done, Grant, Open, Ticket};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::TransferError;
use crate::link::{Link, PATIENCE, PREAMBLE, checksum, pages_in_piece, violation};

/// Pages that arrived intact.
#[derive(Debug)]
pub struct Pages<'a> {
    /// Whose they are.
    pub model: ModelKind,
    /// Their layer.
    pub layer: usize,
    /// Their places in the request's block table.
    pub places: Range<usize>,
    /// The pages, end to end.
    pub bytes: &'a [u8],
}

/// Receives one request's KV.
pub struct Inbound {
    link: Link,
    ticket: Option<Ticket>,
    page_bytes: PerModel<Option<usize>>,
    pages: Vec<u8>,
}

impl Inbound {
    /// Reads what a new connection asks for. `page_bytes` is this node's own, for each model that
    /// it has, so that the peer never sets the size of a buffer.
    pub async fn accept(
        stream: TcpStream,
        page_bytes: PerModel<Option<usize>>,
    ) -> Result<(Self, Open), TransferError> {
        let mut link = Link::new(stream)?;
        let mut preamble = [0; PREAMBLE.len()];
        link.read(&mut preamble).await?;
        if preamble != PREAMBLE {
            return Err(violation("another protocol or version"));
        }
        let Frame::Open(open) = timeout(PATIENCE, link.receive()).await?? else {
            return Err(violation("no opening frame"));
        };
        Ok((Self { link, ticket: open.ticket.clone(), page_bytes, pages: Vec::new() }, open))
    }

    /// Completes if the sender gives up before the grant.
    pub async fn interrupted(&self) -> TransferError {
        self.link.interrupted().await
    }

    /// Tells the sender to start.
    pub async fn grant(&mut self, grant: Grant) -> Result<(), TransferError> {
        self.link.send(Frame::Grant(grant)).await
    }

    /// The next piece, or `None` once the sender says that there are no more.
    pub async fn next(&mut self) -> Result<Option<Pages<'_>>, TransferError> {
        let piece = match self.link.receive().await? {
            Frame::Piece(piece) if piece.ticket == self.ticket => piece,
            Frame::End(_) => return Ok(None),
            _ => return Err(violation("a frame that is no piece of this request")),
        };
        let model = if piece.is_draft { ModelKind::Draft } else { ModelKind::Target };
        let (first, blocks) = (piece.first_block as usize, piece.blocks as usize);
        let page_bytes = self.page_bytes[model].filter(|bytes| blocks <= pages_in_piece(*bytes));
        self.pages.resize(blocks * page_bytes.ok_or_else(|| violation("an oversized piece"))?, 0);
        self.link.read(&mut self.pages).await?;
        if checksum(&piece, &self.pages) != piece.checksum {
            return Err(TransferError::Checksum);
        }
        let (layer, places) = (piece.layer as usize, first..first + blocks);
        Ok(Some(Pages { model, layer, places, bytes: &self.pages }))
    }

    /// Confirms that everything arrived.
    pub async fn confirm(&mut self) -> Result<(), TransferError> {
        self.link.send(Frame::End(Done {})).await
    }

    /// Tells the sender why the transfer ends here, if it is still there to hear it.
    pub async fn refuse(mut self, reason: String) {
        let _ = self.link.send(Frame::Refusal(reason)).await;
    }
}
