//! The prefill node's end.

use std::ops::Range;

use tandem_domain::{BlockId, ModelKind};
use tandem_kernels::KvStore;
use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{Done, Grant, Open, Piece, Ticket};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::TransferError;
use crate::link::{Link, PATIENCE, PREAMBLE, checksum, pages_in_piece, violation};

/// Sends one request's KV.
pub struct Outbound {
    link: Link,
    ticket: Option<Ticket>,
    pages: Vec<u8>,
}

impl Outbound {
    /// Connects to a decode node, and waits until it has reserved the blocks.
    pub async fn open(address: &str, open: Open) -> Result<(Self, Grant), TransferError> {
        let mut link = Link::new(timeout(PATIENCE / 3, TcpStream::connect(address)).await??)?;
        let ticket = open.ticket.clone();
        link.write(&PREAMBLE).await?;
        link.send(Frame::Open(open)).await?;
        match link.receive().await? {
            Frame::Grant(grant) => Ok((Self { link, ticket, pages: Vec::new() }, grant)),
            _ => Err(violation("no grant")),
        }
    }

    /// Sends the blocks at `places` in `table` for one layer, and returns the bytes of their
    /// pages. A slow link slows this call and nothing else.
    pub async fn send(
        &mut self,
        (model, layer): (ModelKind, usize),
        store: &dyn KvStore,
        table: &[BlockId],
        places: Range<usize>,
    ) -> Result<u64, TransferError> {
        let page_bytes = store.page_bytes();
        let step = pages_in_piece(page_bytes);
        for first in places.clone().step_by(step) {
            let blocks = &table[first..places.end.min(first + step)];
            self.pages.resize(blocks.len() * page_bytes, 0);
            store.read(layer, blocks, &mut self.pages)?;
            let mut piece = Piece {
                ticket: self.ticket.clone(),
                is_draft: model == ModelKind::Draft,
                layer: layer as u32,
                first_block: first as u32,
                blocks: blocks.len() as u32,
                checksum: 0,
            };
            piece.checksum = checksum(&piece, &self.pages);
            self.link.send(Frame::Piece(piece)).await?;
            self.link.write(&self.pages).await?;
        }
        Ok((places.len() * page_bytes) as u64)
    }

    /// Completes if the decode node gives up while there is nothing to send.
    pub async fn interrupted(&self) -> TransferError {
        self.link.interrupted().await
    }

    /// Says that all is sent, and waits for the decode node to confirm that all arrived.
    pub async fn finish(mut self) -> Result<(), TransferError> {
        self.link.send(Frame::End(Done {})).await?;
        match timeout(PATIENCE, self.link.receive()).await?? {
            Frame::End(_) => Ok(()),
            _ => Err(violation("no confirmation")),
        }
    }
}
