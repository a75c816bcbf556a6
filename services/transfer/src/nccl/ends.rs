//! One transfer's use of a channel, at each end.

use std::sync::Arc;

use tandem_proto::internal::Piece;

use super::channel::{BufferLease, Channel};
use crate::TransferError;
use crate::piece::{OutgoingPiece, Part};
use crate::piece_checker::PieceChecker;
use crate::pipeline::{PieceReceiver, PieceSender, Protocol};

pub struct Sender {
    pub channel: Arc<Channel>,
}

impl PieceSender for Sender {
    type Piece = OutgoingPiece;
    type Flight = BufferLease;

    fn protocol(&self) -> Protocol {
        Protocol::NCCL
    }

    async fn reserve(&self) -> Result<BufferLease, TransferError> {
        self.channel.lease_next().await
    }

    async fn start(
        &mut self,
        lease: &mut BufferLease,
        piece: &mut OutgoingPiece,
    ) -> Result<Piece, TransferError> {
        piece.part.buffer = lease.buffer;
        self.channel.staging.gather(
            lease.buffer,
            &*piece.store,
            piece.part.layer,
            &piece.blocks,
        )?;
        // The send waits on the GPU for the peer, and the peer for the header. So no kernel, which might queue
        // behind the send, may lie between the two.
        let header = piece.header()?;
        lease.start(piece.bytes());
        Ok(header)
    }

    async fn complete(&self, lease: &mut BufferLease) -> Result<(), TransferError> {
        lease.complete().await
    }

    fn retire(&mut self, lease: BufferLease) {
        lease.finish();
    }
}

pub struct Receiver {
    pub channel: Arc<Channel>,
    pub checker: PieceChecker,
}

/// A piece on its way into a buffer.
pub struct Flight {
    part: Part,
    lease: BufferLease,
}

impl PieceReceiver for Receiver {
    type Flight = Flight;

    fn protocol(&self) -> Protocol {
        Protocol::NCCL
    }

    fn start(&mut self, header: &Piece) -> Result<Flight, TransferError> {
        let part = self.checker.admit(header)?;
        let bytes = part.places.len() * self.checker.lease.page_bytes(&part)?;
        let mut lease = self.channel.lease(part.buffer)?;
        lease.start(bytes);
        Ok(Flight { part, lease })
    }

    async fn complete(&self, flight: &mut Flight) -> Result<(), TransferError> {
        flight.lease.complete().await
    }

    async fn scatter(&mut self, Flight { part, lease }: Flight) -> Result<(), TransferError> {
        let scattered = self.checker.lease.access(&part, |store, blocks| {
            Ok(self.channel.staging.scatter(lease.buffer, store, part.layer, blocks)?)
        });
        lease.finish();
        scattered
    }

    async fn verify(&self, header: &Piece) -> Result<(), TransferError> {
        self.checker.verify(header)
    }
}
