//! What a call passes before its message is decoded: its deadline, and the limits on its size.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use prost::encoding::decode_varint;
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use crate::limits::{MAX_PARTS, MAX_REQUEST_BYTES, read_body, too_many_parts};

/// The flag and the length before a message.
const PREFIX_BYTES: usize = 5;
/// How deep the messages of a request nest.
const DEPTH: usize = 5;
/// tonic has a timer of its own, which reports a deadline as a cancellation. This one goes first.
const HEAD_START: Duration = Duration::from_millis(2);

/// When the client stops waiting.
#[derive(Clone, Copy, Default)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    fn of(request: &Request) -> Self {
        let read = || {
            let header = request.headers().get("grpc-timeout")?.to_str().ok()?;
            let (count, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
            let unit = match unit {
                "H" => Duration::from_secs(3600),
                "M" => Duration::from_secs(60),
                "S" => Duration::from_secs(1),
                "m" => Duration::from_millis(1),
                "u" => Duration::from_micros(1),
                "n" => Duration::from_nanos(1),
                _ => return None,
            };
            Instant::now()
                .checked_add(unit.checked_mul(count.parse().ok()?)?.saturating_sub(HEAD_START))
        };
        Self(read())
    }

    pub async fn bound<T>(self, work: impl Future<Output = T>) -> Result<T, Status> {
        let Some(deadline) = self.0 else { return Ok(work.await) };
        let late = || {
            Status::deadline_exceeded(
                "the deadline passed; allow more time, or ask for fewer tokens",
            )
        };
        // A timeout polls its work first, and a busy stream's is always ready.
        if Instant::now() >= deadline {
            return Err(late());
        }
        timeout_at(deadline, work).await.map_err(|_| late())
    }
}

pub async fn admit(request: Request, next: Next) -> Response {
    let deadline = Deadline::of(&request);
    let (mut head, body) = request.into_parts();
    head.extensions.insert(deadline);
    let call = async {
        let body = read_body(body, PREFIX_BYTES + MAX_REQUEST_BYTES).await?;
        let mut parts = 0;
        count_parts(body.get(PREFIX_BYTES..).unwrap_or_default(), DEPTH, &mut parts);
        if parts > MAX_PARTS {
            return Err(Status::out_of_range(format!("the request {}", too_many_parts())));
        }
        Ok(next.run(Request::from_parts(head, Body::from(body))).await)
    };
    deadline.bound(call).await.flatten().unwrap_or_else(Status::into_http)
}

/// Counts the strings and messages within a message. A string is looked into as if it were one,
/// which ends at its first byte that cannot be.
fn count_parts(mut message: &[u8], depth: usize, parts: &mut usize) -> Option<()> {
    while depth > 0 && *parts <= MAX_PARTS {
        let len = match decode_varint(&mut message).ok()? & 7 {
            0 => decode_varint(&mut message).ok().map(|_| 0)?,
            1 => 8,
            5 => 4,
            // The ends of a group, whose fields are counted with the rest.
            3 | 4 => 0,
            2 => {
                let len = decode_varint(&mut message).ok()? as usize;
                *parts += 1;
                count_parts(message.get(..len)?, depth - 1, parts);
                len
            }
            _ => return None,
        };
        message = message.get(len..)?;
    }
    None
}
