//! Starting and stopping a router.

use std::sync::Arc;
use std::time::Duration;

use tandem_placement::Placement;
use tandem_routing::Steering;
use tandem_telemetry::Vitals;
use tandem_trust::{Access, Certificate, Door, Membership};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::closing::Closing;
use crate::directory::Directory;
use crate::follow::follow_all;
use crate::service::Service;
use crate::{grpc, http};

/// How long a router that has drained waits for clients to read the ends of their answers.
const LAST_WORDS: Duration = Duration::from_secs(5);
/// How long an idle one waits for requests whose bodies are still on their way.
const STRAGGLERS: Duration = Duration::from_secs(2);

/// Where a router takes requests.
pub struct Fronts {
    /// For `tandem.v1`.
    pub grpc: TcpListener,
    /// For the OpenAI-style API, if it is wanted.
    pub http: Option<TcpListener>,
    /// An HTTP stream that has nothing to send says so this often.
    pub keep_alive: Duration,
    /// With it, both take only TLS.
    pub certificate: Option<Certificate>,
    /// Who may do what.
    pub access: Access,
}

impl Fronts {
    /// Open to all, with keep-alives well inside the idle limits of common proxies.
    pub fn new(grpc: TcpListener, http: Option<TcpListener>) -> Self {
        let (keep_alive, access) = (Duration::from_secs(5), Access::default());
        Self { grpc, http, keep_alive, certificate: None, access }
    }
}

/// A running router. Dropping it stops it from taking connections.
pub struct Router {
    directory: Arc<Directory>,
    closing: Closing,
    vitals: Vitals,
    fronts: JoinSet<()>,
    _follower: AbortOnDropHandle<()>,
}

impl Router {
    /// Serves on `fronts`, with the nodes that `placement` lists, and that share any `membership`.
    pub fn start(
        fronts: Fronts,
        (placement, membership): (&Placement, Option<Membership>),
        steering: Steering,
    ) -> Self {
        let (directory, mut tasks) = (Arc::new(Directory::new(steering)), JoinSet::new());
        let service = Service::new(Arc::clone(&directory));
        let follower =
            tokio::spawn(follow_all(Arc::clone(&directory), placement.watch_members(), membership));
        let (closing, vitals) = (service.closing.clone(), service.vitals.clone());
        let Fronts { keep_alive, certificate, access, .. } = fronts;
        let [http_tls, grpc_tls] = certificate.map_or([None, None], |c| c.acceptors().map(Some));
        if let Some(listener) = fronts.http {
            let door = (Door::new(listener, http_tls), access.clone());
            tasks.spawn(http::serve(door, service.clone(), keep_alive));
        }
        let (door, placement) = ((Door::new(fronts.grpc, grpc_tls), access), placement.clone());
        tasks.spawn(async {
            if let Err(error) = grpc::serve(door, service, placement).await {
                tracing::error!("the gRPC server failed: {error}");
            }
        });
        Self {
            directory,
            closing,
            vitals,
            fronts: tasks,
            _follower: AbortOnDropHandle::new(follower),
        }
    }

    /// What its `/metrics` and `/live` say. Others in its process may add to them.
    pub fn vitals(&self) -> &Vitals {
        &self.vitals
    }

    /// Fails its health checks and serves on for `delay`. Then it takes no more connections, and stops once
    /// its requests have ended, or after `limit`.
    pub async fn drain(mut self, delay: Duration, limit: Duration) {
        self.closing.began.cancel();
        sleep(delay).await;
        self.closing.shut.cancel();
        let mut closed = async || while self.fronts.join_next().await.is_some() {};
        let finish = async {
            self.closing.idle().await;
            let _ = timeout(STRAGGLERS, closed()).await;
            self.closing.idle().await;
        };
        let _ = timeout(limit, finish).await;
        self.closing.ended.cancel();
        let _ = timeout(LAST_WORDS, closed()).await;
    }

    /// Waits until the router is connected to exactly `count` nodes.
    pub async fn wait_for_nodes(&self, count: usize) {
        let _ = self.directory.size.subscribe().wait_for(|size| *size == count).await;
    }
}
