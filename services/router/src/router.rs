//! Starting and stopping a router.

use std::sync::Arc;
use std::time::Duration;

use tandem_placement::Placement;
use tandem_proto::v1::cluster_server::ClusterServer;
use tandem_proto::v1::inference_server::InferenceServer;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tonic::transport::server::TcpIncoming;

use crate::directory::Directory;
use crate::follow::follow_all;
use crate::grpc::Front;

/// The largest request.
const MAX_REQUEST_BYTES: usize = 16 << 20;

/// A client that misses a ping for this long has its requests cancelled.
const CLIENT_SILENCE: Duration = Duration::from_secs(30);

/// When a prompt goes to a prefill node. With none alive, decode nodes prefill either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disaggregate {
    /// Whenever there is one.
    Always,
    /// Never.
    Never,
}

/// A running router. Dropping it stops it from taking connections.
pub struct Router {
    directory: Arc<Directory>,
    _tasks: JoinSet<()>,
}

impl Router {
    /// Serves `tandem.v1` on `listener`, with the nodes that `placement` lists.
    pub fn start(listener: TcpListener, placement: &Placement, disaggregate: Disaggregate) -> Self {
        let directory = Arc::new(Directory::default());
        let front = Front { directory: Arc::clone(&directory), disaggregate };
        let server = tonic::transport::Server::builder()
            .http2_keepalive_interval(Some(CLIENT_SILENCE))
            .http2_keepalive_timeout(Some(CLIENT_SILENCE))
            // A client may cancel many requests at once without losing its connection.
            .http2_max_pending_accept_reset_streams(Some(4096))
            .add_service(ClusterServer::new(front.clone()))
            .add_service(InferenceServer::new(front).max_decoding_message_size(MAX_REQUEST_BYTES))
            .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true)));
        let mut tasks = JoinSet::new();
        tasks.spawn(follow_all(Arc::clone(&directory), placement.watch()));
        tasks.spawn(async {
            if let Err(error) = server.await {
                tracing::error!("the gRPC server failed: {error}");
            }
        });
        Self { directory, _tasks: tasks }
    }

    /// Waits until the router is connected to exactly `count` nodes.
    pub async fn wait_for_nodes(&self, count: usize) {
        let _ = self.directory.size.subscribe().wait_for(|size| *size == count).await;
    }
}
