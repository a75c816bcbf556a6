//! One port for gRPC and for KV transfers, told apart by a connection's first byte.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tandem_proto::internal::MAX_MESSAGE_BYTES;
use tandem_proto::internal::node_server::NodeServer;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;

use crate::import;
use crate::service::Service;
use crate::shared::Shared;

/// How long a new connection may stay silent.
const FIRST_BYTE: Duration = Duration::from_secs(10);

/// A router that misses a ping for this long has its requests released.
const ROUTER_SILENCE: Duration = Duration::from_secs(10);

/// Serves until `stop` is cancelled.
pub async fn serve(listener: TcpListener, service: Service, stop: CancellationToken) {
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
        while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, _)) => {
                    let sorted = sort(stream, Arc::clone(&shared), grpc.clone());
                    tokio::spawn(stop.clone().run_until_cancelled_owned(sorted));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            }
        }
        drop(listener);
    };
    if let (Err(error), ()) = tokio::join!(server, accept) {
        tracing::error!("the gRPC server failed: {error}");
    }
}

async fn sort(stream: TcpStream, shared: Arc<Shared>, grpc: mpsc::Sender<io::Result<TcpStream>>) {
    let mut first = [0];
    let Ok(Ok(1)) = tokio::time::timeout(FIRST_BYTE, stream.peek(&mut first)).await else { return };
    if tandem_transfer::is_transfer(first[0]) {
        import::serve(shared, stream).await;
    } else if stream.set_nodelay(true).is_ok() {
        let _ = grpc.send(Ok(stream)).await;
    }
}
