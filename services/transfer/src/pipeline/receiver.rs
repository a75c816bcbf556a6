//! The receiving end of the pipeline.

use std::collections::VecDeque;
use std::future::pending;

use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{Done, End, Piece};

use super::protocol::{Frames, Protocol};
use crate::TransferError;
use crate::link::violation;

/// A transport's receiving end.
pub trait PieceReceiver {
    /// What a piece holds while it is in flight, such as a buffer. One that is dropped was interrupted.
    type Flight;

    fn protocol(&self) -> Protocol;
    /// Checks a header, and starts to receive its pages.
    fn start(&mut self, header: &Piece) -> Result<Self::Flight, TransferError>;
    /// Waits, with a deadline, until the pages are here. Its future may be dropped, and asked for again.
    async fn complete(&self, flight: &mut Self::Flight) -> Result<(), TransferError>;
    /// Brings the pages into their blocks if they are not there yet. Their buffer is then free, whatever the outcome.
    async fn scatter(&mut self, flight: Self::Flight) -> Result<(), TransferError>;
    /// Counts the pages as arrived if they are intact in their blocks.
    async fn verify(&self, header: &Piece) -> Result<(), TransferError>;
}

/// Receives pieces up to the sender's end.
pub async fn receive<R: PieceReceiver>(
    receiver: &mut R,
    link: &mut impl Frames,
) -> Result<End, TransferError> {
    let protocol = receiver.protocol();
    let mut in_flight = VecDeque::<(Piece, R::Flight)>::new();
    loop {
        // A header that follows its pages is dealt with at once, so that the piece counts whatever comes next.
        let reads = protocol.is_header_first || in_flight.is_empty();
        let completion = async {
            match in_flight.front_mut() {
                Some((_, flight)) => receiver.complete(flight).await,
                None => pending().await,
            }
        };
        let is_readable = tokio::select! {
            // Headers are first, so that later pages are on the link while earlier ones are scattered.
            biased;
            readable = link.readable(), if reads => readable.map(|()| true)?,
            completed = completion => completed.map(|()| false)?,
        };
        if is_readable {
            match link.receive().await? {
                Frame::Piece(header) if in_flight.len() < protocol.window => {
                    let flight = receiver.start(&header)?;
                    in_flight.push_back((header, flight));
                }
                Frame::End(end) if in_flight.is_empty() => return Ok(end),
                _ => return Err(violation("a frame out of turn")),
            }
            continue;
        }
        let (header, flight) = in_flight.pop_front().expect("it has completed");
        let scattered = receiver.scatter(flight).await;
        // Also after a failure, which then need not cost other transfers a communicator that they share.
        if protocol.acknowledged_within.is_some() {
            link.send(Frame::Consumed(Done {})).await?;
        }
        scattered?;
        receiver.verify(&header).await?;
    }
}
