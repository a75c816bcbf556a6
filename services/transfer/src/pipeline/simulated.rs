//! A link with a rate and a delay, and the two ends of a transport on it, for tests on a paused clock.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::ErrorKind;
use std::time::Duration;

use tandem_proto::internal::Piece;
use tandem_proto::internal::kv_frame::Frame;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};

use super::protocol::Frames;
use super::{PieceReceiver, PieceSender, Protocol};
use crate::TransferError;

/// One end of a connection whose frames take `delay`.
pub struct DelayedFrames {
    delay: Duration,
    outgoing: mpsc::UnboundedSender<(Instant, Frame)>,
    incoming: mpsc::UnboundedReceiver<(Instant, Frame)>,
    next: Option<(Instant, Frame)>,
}

pub fn connection(delay: Duration) -> [DelayedFrames; 2] {
    let [(to_first, first), (to_second, second)] = [(); 2].map(|()| mpsc::unbounded_channel());
    [(to_second, first), (to_first, second)].map(|(outgoing, incoming)| DelayedFrames {
        delay,
        outgoing,
        incoming,
        next: None,
    })
}

impl Frames for DelayedFrames {
    async fn send(&mut self, frame: Frame) -> Result<(), TransferError> {
        let _ = self.outgoing.send((Instant::now() + self.delay, frame));
        Ok(())
    }

    async fn receive(&mut self) -> Result<Frame, TransferError> {
        self.readable().await?;
        match self.next.take() {
            Some((_, Frame::Refusal(reason))) => Err(TransferError::Refused(reason)),
            Some((_, frame)) => Ok(frame),
            None => Err(std::io::Error::from(ErrorKind::UnexpectedEof).into()),
        }
    }

    async fn readable(&mut self) -> Result<(), TransferError> {
        if self.next.is_none() {
            self.next = self.incoming.recv().await;
        }
        if let Some((due, _)) = self.next {
            sleep_until(due).await;
        }
        Ok(())
    }
}

/// What one piece takes.
#[derive(Clone, Copy)]
pub struct Times {
    /// At the link's rate.
    pub on_link: Duration,
    /// From one end to the other.
    pub delay: Duration,
    /// On the sender, with its checksum.
    pub gather: Duration,
    pub scatter: Duration,
    pub verify: Duration,
}

/// Carries one piece at a time. The sender learns of its arrival one delay later.
///
/// If the header is first, as with NCCL, pages leave only once the receiver's request for them has come back.
pub struct Fabric {
    protocol: Protocol,
    times: Times,
    /// When each piece that has been given its turn arrives.
    arrivals: watch::Sender<Vec<Instant>>,
    /// The receiver's buffers that are taken, by the numbers of their pieces.
    unscattered: RefCell<VecDeque<u32>>,
    pub verified: RefCell<Vec<u32>>,
}

impl Fabric {
    pub fn new(protocol: Protocol, times: Times) -> Self {
        let arrivals = watch::Sender::default();
        Self {
            protocol,
            times,
            arrivals,
            unscattered: RefCell::default(),
            verified: RefCell::default(),
        }
    }

    fn transmit(&self, earliest: Instant) {
        let Times { on_link, delay, .. } = self.times;
        self.arrivals.send_modify(|arrivals| {
            let free = arrivals.last().map_or(earliest, |last| *last - delay);
            arrivals.push(free.max(earliest) + on_link + delay);
        });
    }

    async fn arrival(&self, number: u32) -> Instant {
        let mut arrivals = self.arrivals.subscribe();
        let arrivals = arrivals.wait_for(|arrivals| arrivals.len() > number as usize).await;
        arrivals.unwrap()[number as usize]
    }
}

/// A piece is its number, which its header has as the layer.
impl PieceSender for &Fabric {
    type Piece = u32;
    type Flight = u32;

    fn protocol(&self) -> Protocol {
        self.protocol
    }

    async fn reserve(&self) -> Result<u32, TransferError> {
        Ok(0)
    }

    async fn start(&mut self, flight: &mut u32, number: &mut u32) -> Result<Piece, TransferError> {
        sleep(self.times.gather).await;
        if self.protocol.acknowledged_within.is_some() {
            let unscattered = &mut self.unscattered.borrow_mut();
            assert!(unscattered.len() < self.protocol.window, "a buffer is written twice");
            unscattered.push_back(*number);
        }
        if !self.protocol.is_header_first {
            self.transmit(Instant::now());
        }
        *flight = *number;
        Ok(Piece { layer: *number, ..Piece::default() })
    }

    async fn complete(&self, number: &mut u32) -> Result<(), TransferError> {
        sleep_until(self.arrival(*number).await + self.times.delay).await;
        Ok(())
    }
}

impl PieceReceiver for &Fabric {
    type Flight = u32;

    fn protocol(&self) -> Protocol {
        self.protocol
    }

    fn start(&mut self, header: &Piece) -> Result<u32, TransferError> {
        if self.protocol.is_header_first {
            self.transmit(Instant::now() + self.times.delay);
        }
        Ok(header.layer)
    }

    async fn complete(&self, number: &mut u32) -> Result<(), TransferError> {
        // One-sided writes tell the receiver nothing.
        if self.protocol.is_header_first {
            sleep_until(self.arrival(*number).await).await;
        }
        Ok(())
    }

    async fn scatter(&mut self, number: u32) -> Result<(), TransferError> {
        assert!(self.arrival(number).await <= Instant::now(), "pages are read before they arrive");
        if self.protocol.acknowledged_within.is_some() {
            sleep(self.times.scatter).await;
            assert_eq!(self.unscattered.borrow_mut().pop_front(), Some(number));
        }
        Ok(())
    }

    async fn verify(&self, header: &Piece) -> Result<(), TransferError> {
        sleep(self.times.verify).await;
        self.verified.borrow_mut().push(header.layer);
        Ok(())
    }
}
