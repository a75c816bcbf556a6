//! Drives a stream of server-sent events, whatever their format.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName};
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, stream};
use tandem_proto::v1::GenerateEvent;
use tokio::time::{Instant, timeout_at};

use crate::error::RouterError;
use crate::service::Running;

/// Events that are ready together go out in one write, up to about this size.
const WRITE_BYTES: usize = 32 << 10;

/// Writes a request's events in the format of one API.
pub trait EventWriter: Send + 'static {
    /// Sent while there is nothing else.
    const KEEP_ALIVE: &str = ": keep-alive\n\n";

    /// Takes an event, or `None` after the last.
    fn write(&mut self, event: Option<GenerateEvent>) -> Result<(), RouterError>;

    /// Ends the stream with an error.
    fn fail(&mut self, error: &RouterError);

    /// What has been written and not yet sent.
    fn output(&mut self) -> &mut Vec<u8>;
}

struct Stream<W> {
    running: Running,
    writer: W,
    is_over: bool,
}

impl<W: EventWriter> Stream<W> {
    fn take(&mut self, event: Result<Option<GenerateEvent>, RouterError>) {
        self.is_over = !matches!(event, Ok(Some(_)));
        if let Err(error) = event.and_then(|event| self.writer.write(event)) {
            self.is_over = true;
            self.writer.fail(&error);
        }
    }

    /// Empty at the end.
    async fn next_write(&mut self, keep_alive: Duration) -> Vec<u8> {
        // Not every token gives output, so the wait counts from the last write.
        let deadline = Instant::now() + keep_alive;
        while self.writer.output().is_empty() && !self.is_over {
            match timeout_at(deadline, self.running.next()).await {
                Ok(event) => self.take(event),
                Err(_) => self.writer.output().extend(W::KEEP_ALIVE.as_bytes()),
            }
        }
        while !self.is_over && self.writer.output().len() < WRITE_BYTES {
            let Some(event) = self.running.next().now_or_never() else { break };
            self.take(event);
        }
        std::mem::take(self.writer.output())
    }
}

pub fn respond(running: Running, writer: impl EventWriter, keep_alive: Duration) -> Response {
    let events = Stream { running, writer, is_over: false };
    let body = stream::unfold(events, move |mut events| async move {
        let bytes = events.next_write(keep_alive).await;
        (!bytes.is_empty()).then_some((Ok::<_, Infallible>(bytes), events))
    });
    let headers = [
        (CONTENT_TYPE, "text/event-stream"),
        (CACHE_CONTROL, "no-cache"),
        // Keeps nginx from holding tokens back.
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, Body::from_stream(body)).into_response()
}
