//! Request and response bodies, held to bounds in size, time and [memory](crate::buffers).

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes, HttpBody};
use futures_util::StreamExt;
use hyper::body::{Frame, SizeHint};
use tokio::time::{Instant, timeout, timeout_at};

use crate::buffers::{Buffer, Buffers};
use crate::error::{ErrorKind, RouterError, overloaded};

/// A whole body may take this many times the longest pause within it.
const PAUSES_IN_ALL: u32 = 10;
/// A larger frame of a response is passed on in pieces of this size.
const PIECE_BYTES: usize = 32 << 10;

/// Reads a body of up to `most` bytes, which may pause for up to `patience`.
pub async fn read(
    body: Body,
    most: usize,
    patience: Duration,
    buffers: &Buffers,
) -> Result<Vec<u8>, RouterError> {
    let declared = body.size_hint().lower();
    let mut chunks = body.into_data_stream();
    let outcome = match declared > most as u64 {
        true => Err(too_large(most)),
        false => collect(&mut chunks, most, patience, &buffers.hold(Vec::new())).await,
    };
    if outcome.is_err() {
        // Many clients read no answer until they have sent all, so the rest is discarded for a while.
        let discard = async move { while let Some(Ok(_)) = chunks.next().await {} };
        tokio::spawn(timeout(patience / 6, discard));
    }
    outcome
}

fn too_large(most: usize) -> RouterError {
    ErrorKind::TooLarge.error(format!("the request is larger than {} MiB; shorten it", most >> 20))
}

async fn collect(
    chunks: &mut BodyDataStream,
    most: usize,
    patience: Duration,
    buffer: &Buffer,
) -> Result<Vec<u8>, RouterError> {
    let evicted = || overloaded("the router has too many requests that are still arriving", 1000);
    let too_slow = |_| {
        let message = "the request took too long to arrive; send it again";
        ErrorKind::BodyTimeout.error(message)
    };
    let deadline = Instant::now() + patience * PAUSES_IN_ALL;
    loop {
        let next = timeout_at(deadline.min(Instant::now() + patience), chunks.next());
        let next = buffer.evicted.run_until_cancelled(next).await.ok_or_else(evicted)?;
        let Some(chunk) = next.map_err(too_slow)? else {
            return buffer.with(std::mem::take).ok_or_else(evicted);
        };
        let chunk = chunk
            .map_err(|_| ErrorKind::Invalid.error("the request was cut off; send it again"))?;
        let append = |bytes: &mut Vec<u8>| {
            let len = bytes.len() + chunk.len();
            if len > most {
                return Err(too_large(most));
            }
            bytes.reserve_exact(len.next_power_of_two().min(most) - bytes.len());
            bytes.extend_from_slice(&chunk);
            Ok(())
        };
        buffer.with(append).ok_or_else(evicted)??;
    }
}

/// A response's body whose large frames wait in a [`Buffer`] until the client has read them.
pub struct Paced {
    body: Body,
    buffers: Buffers,
    unsent: Option<Unsent>,
}

struct Unsent {
    buffer: Buffer,
    range: std::ops::Range<usize>,
}

impl Paced {
    pub fn new(body: Body, buffers: Buffers) -> Self {
        Self { body, buffers, unsent: None }
    }
}

impl HttpBody for Paced {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Unsent { buffer, range } = match self.unsent.take() {
            Some(unsent) => unsent,
            None => match ready!(Pin::new(&mut self.body).poll_frame(context)) {
                Some(Ok(frame))
                    if frame.data_ref().is_some_and(|data| data.len() > PIECE_BYTES) =>
                {
                    let bytes = Vec::from(frame.into_data().unwrap_or_default());
                    Unsent { range: 0..bytes.len(), buffer: self.buffers.hold(bytes) }
                }
                other => return Poll::Ready(other),
            },
        };
        let end = range.end.min(range.start + PIECE_BYTES);
        let piece = buffer.with(|bytes| Bytes::copy_from_slice(&bytes[range.start..end]));
        self.unsent = (end < range.end).then_some(Unsent { buffer, range: end..range.end });
        let dropped = || axum::Error::new("the client read its response too slowly");
        Poll::Ready(Some(piece.map(Frame::data).ok_or_else(dropped)))
    }

    fn is_end_stream(&self) -> bool {
        self.unsent.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let unsent = self.unsent.as_ref().map_or(0, |unsent| unsent.range.len() as u64);
        let rest = self.body.size_hint().exact();
        rest.map(|rest| SizeHint::with_exact(rest + unsent)).unwrap_or_default()
    }
}
