//! Serves HTTP/1 and HTTP/2 on a listener's connections, and closes those that wait too long for their peer.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use hyper::body::{Frame, Incoming, SizeHint};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

use crate::activity::{Activity, Busy, Connections, Unsent};
use crate::{Stream, TlsListener};

/// How long a connection may wait for a request's head, or for its peer to read. Load balancers
/// commonly keep theirs for a minute, and should be the ones to close them.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// How long the peer of an idle connection gets to close it in good order.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// A peer that misses an HTTP/2 ping for this long has its requests cancelled.
const PING_TIMEOUT: Duration = Duration::from_secs(30);
/// A request's line and headers.
const MAX_HEAD_BYTES: usize = 32 << 10;
/// Routes keep count of a larger body themselves.
const MAX_FRAME_BYTES: usize = 32 << 10;
/// What an HTTP/2 peer may send of one request before it has been read.
const STREAM_WINDOW_BYTES: u32 = 256 << 10;
/// h2 counts an unread small frame as 256 bytes, and closes a connection once those fill half its window.
const CONNECTION_WINDOW_BYTES: u32 = 2 * 256 * MAX_STREAMS;
/// Requests on one HTTP/2 connection, and also those that a client may cancel at once.
const MAX_STREAMS: u32 = 16_384;

/// What a route learns of its connection, as an extension of the request.
#[derive(Clone, Copy)]
pub struct Visitor {
    /// Whether the peer has shown a certificate of the cluster.
    pub is_member: bool,
}

/// A response's body, which keeps its connection busy while it has nothing ready.
struct TrackedBody {
    body: Body,
    activity: Arc<Activity>,
    busy: Option<Busy>,
    /// Until the peer has room for the first frame.
    unread: Option<Unsent>,
}

/// A frame's bytes, which the connection drops once it has written them.
struct TrackedBytes {
    bytes: Bytes,
    _unsent: Unsent,
}

impl AsRef<[u8]> for TrackedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl HttpBody for TrackedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let busy = self.busy.take().unwrap_or_else(|| self.activity.busy());
        let frame = Pin::new(&mut self.body).poll_frame(context);
        self.busy = frame.is_pending().then_some(busy);
        self.unread = None;
        let track = |bytes: Bytes| {
            Bytes::from_owner(TrackedBytes { _unsent: self.activity.unsent(bytes.len()), bytes })
        };
        frame.map_ok(|frame| frame.map_data(track))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Serves until `shut` is cancelled. It then closes the ports, and returns once every request has ended.
pub async fn serve(
    mut listener: TlsListener,
    routes: axum::Router,
    idle_timeout: Duration,
    shut: CancellationToken,
) {
    let connections = Connections::default();
    let tasks = TaskTracker::new();
    while let Some(stream) = shut.run_until_cancelled(listener.next()).await {
        let listed = connections.add();
        let served = serve_connection(
            stream,
            routes.clone(),
            Arc::clone(&listed.activity),
            idle_timeout,
            shut.child_token(),
        );
        tasks.spawn(async move { listed.activity.evicted.run_until_cancelled(served).await });
    }
    drop(listener);
    tasks.close();
    tasks.wait().await;
}

async fn serve_connection(
    stream: Stream,
    routes: axum::Router,
    activity: Arc<Activity>,
    idle_timeout: Duration,
    shut: CancellationToken,
) {
    let visitor = Visitor { is_member: stream.is_member };
    let service = hyper::service::service_fn(|mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(visitor);
        let activity = Arc::clone(&activity);
        let busy = activity.busy();
        let response = routes.clone().oneshot(request);
        async move {
            let response = response.await;
            drop(busy);
            let track = |body: Body| {
                let ready_bytes = (body.size_hint().lower() as usize).min(MAX_FRAME_BYTES);
                TrackedBody {
                    unread: Some(activity.unsent(ready_bytes)),
                    body,
                    activity,
                    busy: None,
                }
            };
            response.map(|response| response.map(track))
        }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(MAX_HEAD_BYTES);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_TIMEOUT)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    let patience = tokio::select! {
        _ = &mut connection => return,
        () = shut.cancelled() => idle_timeout,
        () = activity.idle_for(idle_timeout) => CLOSE_TIMEOUT,
    };
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        _ = connection => {}
        () = activity.idle_for(patience) => {}
    }
}
