//! Starting and stopping a router.

use std::sync::Arc;
use std::time::Duration;

use tandem_placement::Placement;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::closing::Closing;
use crate::directory::Directory;
use crate::follow::follow_all;
use crate::service::Service;
use crate::{grpc, http};

/// How long a router that has drained waits for clients to read the ends of their answers.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// Where a router takes requests.
pub struct Fronts {
    /// For `tandem.v1`.
    pub grpc: TcpListener,
    /// For the OpenAI-style API, if it is wanted.
    pub http: Option<TcpListener>,
    /// An HTTP stream that has nothing to send says so this often.
    pub keep_alive: Duration,
}

impl Fronts {
    /// With keep-alives well inside the idle limits of common proxies.
    pub fn new(grpc: TcpListener, http: Option<TcpListener>) -> Self {
        Self { grpc, http, keep_alive: Duration::from_secs(5) }
    }
}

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
    closing: Closing,
    fronts: JoinSet<()>,
    _follower: AbortOnDropHandle<()>,
}

impl Router {
    /// Serves on `fronts`, with the nodes that `placement` lists.
    pub fn start(fronts: Fronts, placement: &Placement, disaggregate: Disaggregate) -> Self {
        let (directory, mut tasks) = (Arc::new(Directory::default()), JoinSet::new());
        let service = Service::new(Arc::clone(&directory), disaggregate);
        let follower = tokio::spawn(follow_all(Arc::clone(&directory), placement.watch_members()));
        let closing = service.closing.clone();
        if let Some(listener) = fronts.http {
            tasks.spawn(http::serve(listener, service.clone(), fronts.keep_alive));
        }
        let placement = placement.clone();
        tasks.spawn(async {
            if let Err(error) = grpc::serve(fronts.grpc, service, placement).await {
                tracing::error!("the gRPC server failed: {error}");
            }
        });
        Self { directory, closing, fronts: tasks, _follower: AbortOnDropHandle::new(follower) }
    }

    /// Turns new requests away, and stops once the others have ended, or after `limit`.
    pub async fn drain(self, limit: Duration) {
        self.closing.close(limit).await;
        let _ = tokio::time::timeout(LAST_WORDS, self.fronts.join_all()).await;
    }

    /// Waits until the router is connected to exactly `count` nodes.
    pub async fn wait_for_nodes(&self, count: usize) {
        let _ = self.directory.size.subscribe().wait_for(|size| *size == count).await;
    }
}
