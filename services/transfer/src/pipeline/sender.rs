//! The sending end of the pipeline.

use std::collections::VecDeque;
use std::future::pending;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use tandem_proto::internal::Piece;
use tandem_proto::internal::kv_frame::Frame;
use tokio::time::{Instant, timeout};

use super::protocol::{Frames, Protocol};
use crate::TransferError;
use crate::link::violation;

/// A transport's sending end. The futures of `reserve` and `complete` may be dropped, and asked for again.
pub trait PieceSender {
    /// What there is to send.
    type Piece;
    /// What a piece holds while it is in flight, such as a buffer.
    type Flight;

    fn protocol(&self) -> Protocol;
    /// Waits until there is room for one more piece. `start` follows at once.
    async fn reserve(&self) -> Result<Self::Flight, TransferError>;
    /// Gathers a piece's pages and starts to send them. Gives its header.
    async fn start(
        &mut self,
        flight: &mut Self::Flight,
        piece: &mut Self::Piece,
    ) -> Result<Piece, TransferError>;
    /// Waits, with a deadline, until a piece's pages have left. It is called in the order of `start`.
    async fn complete(&self, flight: &mut Self::Flight) -> Result<(), TransferError>;
    /// Both ends are done with a piece. A flight that is dropped instead was interrupted.
    fn retire(&mut self, _flight: Self::Flight) {}
}

struct InFlight<S: PieceSender> {
    piece: S::Piece,
    flight: S::Flight,
    /// Until it is sent.
    header: Option<Piece>,
    is_consumed: bool,
}

enum Event<S: PieceSender> {
    Readable,
    Completed,
    Next(Option<S::Piece>),
    Reserved(S::Flight),
}

struct Pipeline<'a, S: PieceSender, L> {
    sender: &'a mut S,
    link: &'a mut L,
    protocol: Protocol,
    /// The piece that waits for room.
    next: Option<S::Piece>,
    has_ended: bool,
    /// The oldest first.
    in_flight: VecDeque<InFlight<S>>,
    /// How many of those have completed.
    completed: usize,
}

/// Sends `pieces` as they come, with at most `window` in flight, until both ends are done with all. Gives the
/// time for which there was something to send.
pub async fn send<S: PieceSender>(
    sender: &mut S,
    link: &mut impl Frames,
    mut pieces: impl Stream<Item = S::Piece> + Unpin,
    window: usize,
    on_sent: impl Fn(&S::Piece),
) -> Result<Duration, TransferError> {
    let protocol = sender.protocol();
    let mut pipeline = Pipeline {
        sender,
        link,
        protocol: Protocol { window: window.min(protocol.window), ..protocol },
        next: None,
        has_ended: false,
        in_flight: VecDeque::new(),
        completed: 0,
    };
    let mut busy = Duration::ZERO;
    while !(pipeline.has_ended && pipeline.is_idle()) {
        let since = (!pipeline.is_idle()).then(Instant::now);
        let event = pipeline.next_event(&mut pieces).await?;
        pipeline.handle(event).await?;
        while let Some(piece) = pipeline.retire_oldest() {
            on_sent(&piece);
        }
        busy += since.map_or(Duration::ZERO, |since| since.elapsed());
    }
    Ok(busy)
}

impl<S: PieceSender, L: Frames> Pipeline<'_, S, L> {
    fn is_idle(&self) -> bool {
        self.next.is_none() && self.in_flight.is_empty()
    }

    async fn next_event(
        &mut self,
        pieces: &mut (impl Stream<Item = S::Piece> + Unpin),
    ) -> Result<Event<S>, TransferError> {
        let wants_piece = self.next.is_none() && !self.has_ended;
        let wants_room = self.next.is_some() && self.in_flight.len() < self.protocol.window;
        // A piece that has completed and is still here waits for the receiver alone.
        let patience = self.protocol.acknowledged_within.filter(|_| self.completed > 0);
        let sender = &*self.sender;
        let moving = self.in_flight.get_mut(self.completed);
        let completion = async {
            match moving {
                Some(moving) => sender.complete(&mut moving.flight).await,
                None => pending().await,
            }
        };
        let event = async {
            tokio::select! {
                // The link is first, since a refusal says more than the failures that follow from it, and no
                // piece should start for a receiver that has given up.
                biased;
                readable = self.link.readable() => readable.map(|()| Event::Readable),
                completed = completion => completed.map(|()| Event::Completed),
                piece = pieces.next(), if wants_piece => Ok(Event::Next(piece)),
                flight = sender.reserve(), if wants_room => flight.map(Event::Reserved),
            }
        };
        match patience {
            Some(patience) => timeout(patience, event).await?,
            None => event.await,
        }
    }

    async fn handle(&mut self, event: Event<S>) -> Result<(), TransferError> {
        match event {
            Event::Readable => {
                let frame = self.link.receive().await?;
                self.acknowledge(&frame)?;
            }
            Event::Completed => {
                self.send_header(self.completed).await?;
                self.completed += 1;
            }
            Event::Next(piece) => {
                self.has_ended = piece.is_none();
                self.next = piece;
            }
            Event::Reserved(mut flight) => {
                let mut piece = self.next.take().expect("room is reserved for a piece");
                let header = Some(self.sender.start(&mut flight, &mut piece).await?);
                self.in_flight.push_back(InFlight { piece, flight, header, is_consumed: false });
                if self.protocol.is_header_first {
                    self.send_header(self.in_flight.len() - 1).await?;
                }
                // Gathering and checksums hold the thread.
                tokio::task::yield_now().await;
            }
        }
        Ok(())
    }

    /// Sends the header of the piece at this place in flight, unless that has been done.
    async fn send_header(&mut self, place: usize) -> Result<(), TransferError> {
        match self.in_flight[place].header.take() {
            Some(header) => self.link.send(Frame::Piece(header)).await,
            None => Ok(()),
        }
    }

    /// The receiver consumes pieces in order, and may say so before this end has seen them complete.
    fn acknowledge(&mut self, frame: &Frame) -> Result<(), TransferError> {
        let is_acknowledged = self.protocol.acknowledged_within.is_some();
        let oldest = self.in_flight.iter_mut().find(|piece| !piece.is_consumed);
        match (frame, oldest) {
            (Frame::Consumed(_), Some(oldest)) if is_acknowledged && oldest.header.is_none() => {
                oldest.is_consumed = true;
                Ok(())
            }
            _ => Err(violation("a frame out of turn")),
        }
    }

    fn retire_oldest(&mut self) -> Option<S::Piece> {
        let is_acknowledged = self.protocol.acknowledged_within.is_some();
        let is_done = |oldest: &mut InFlight<S>| {
            self.completed > 0 && (oldest.is_consumed || !is_acknowledged)
        };
        let InFlight { piece, flight, .. } = self.in_flight.pop_front_if(is_done)?;
        self.completed -= 1;
        self.sender.retire(flight);
        Some(piece)
    }
}
