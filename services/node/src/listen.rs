//! One port for gRPC and for KV transfers, told apart by a connection's first byte.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tandem_proto::internal::MAX_MESSAGE_BYTES;
use tandem_proto::internal::node_server::NodeServer;
use tandem_security::{Stream, TlsListener};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;

use crate::import;
use crate::service::Service;
use crate::shared::Shared;

/// How long a new connection may stay silent.
const FIRST_BYTE: Duration = Duration::from_secs(10);

/// HTTP/2's opening. Pings find a silent peer only after it.
const PREFACE_BYTES: usize = 24;

/// A router that misses a ping for this long has its requests released.
const ROUTER_SILENCE: Duration = Duration::from_secs(10);

/// Serves until `stop` is cancelled.
pub async fn serve(mut listener: TlsListener, service: Service, stop: CancellationToken) {
    let (grpc, connections) = mpsc::channel(16);
    let shared = Arc::clone(&service.shared);
    let server = tonic::transport::Server::builder()
        .http2_keepalive_interval(Some(ROUTER_SILENCE / 2))
        .http2_keepalive_timeout(Some(ROUTER_SILENCE))
        // One connection carries all of a router's requests, and cancelling them is routine.
        .http2_max_pending_accept_reset_streams(Some(1 << 16))
        .add_service(NodeServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .serve_with_incoming_shutdown(ReceiverStream::new(connections), stop.cancelled());
    let accept = async {
        while let Some(stream) = stop.run_until_cancelled(listener.next()).await {
            let sorted = sort(stream, Arc::clone(&shared), grpc.clone());
            tokio::spawn(stop.clone().run_until_cancelled_owned(sorted));
        }
        drop(listener);
    };
    if let (Err(error), ()) = tokio::join!(server, accept) {
        tracing::error!("the gRPC server failed: {error}");
    }
}

async fn sort(mut stream: Stream, shared: Arc<Shared>, grpc: mpsc::Sender<io::Result<Stream>>) {
    let Ok(Ok(Some(first))) = tokio::time::timeout(FIRST_BYTE, stream.peek()).await else { return };
    if tandem_transfer::is_transfer(first) {
        import::serve(shared, stream).await;
    } else if let Ok(Ok(())) =
        tokio::time::timeout(FIRST_BYTE, stream.read_ahead(PREFACE_BYTES)).await
    {
        let _ = grpc.send(Ok(stream)).await;
    }
}
