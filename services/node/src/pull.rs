//! Asks a peer for a prefix. Its KV then arrives as any import's does.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use tandem_core::PullAsk;
use tandem_proto::internal::node_client::NodeClient;
use tandem_proto::internal::{Handling, PullRequest, Source, Ticket};
use tandem_security::Membership;
use tandem_telemetry::{Kind, Origin};
use tonic::Status;
use tonic::transport::Endpoint;

/// A peer that leaves a ping unanswered, or takes as long to connect to, counts as lost.
const PING: Duration = Duration::from_secs(1);
const PING_ANSWER: Duration = Duration::from_secs(3);

/// What the node core calls the node with this id.
pub fn peer_number(id: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    hasher.finish()
}

/// How peers reach this node, and it them.
#[derive(Clone)]
pub struct Contact {
    pub address: String,
    pub membership: Option<Membership>,
}

/// The call that a sequence makes if it comes to pull.
pub struct PullCall {
    source: Source,
    handling: Handling,
    origin: Origin,
    contact: Contact,
}

impl PullCall {
    /// If the router has named a peer.
    pub fn new(handling: &Handling, origin: &Origin, contact: &Contact) -> Option<Box<Self>> {
        Some(Box::new(Self {
            source: handling.source.clone()?,
            handling: Handling { source: None, ..handling.clone() },
            origin: origin.clone(),
            contact: contact.clone(),
        }))
    }

    /// Returns whether the peer has sent what it has, or has nothing of use.
    pub async fn run(self, ticket: Ticket, ask: PullAsk) -> bool {
        let PullAsk { prompt, cached, patience } = ask;
        let Self { source, handling, origin, contact } = self;
        let origin = origin.child("pull", Kind::Client);
        origin.span.text("tandem.node", &ticket.node).text("tandem.peer_node", &source.node);
        let message = PullRequest {
            node: source.node.clone(),
            prompt: prompt.into_iter().map(|token| token.0).collect(),
            address: contact.address,
            ticket: Some(ticket),
            handling: Some(Handling { cached: cached as u32, ..handling }),
        };
        let call = async {
            let unreachable = |error: tonic::transport::Error| Status::from_error(error.into());
            let endpoint = Endpoint::from_shared(format!("http://{}", source.address))
                .map_err(unreachable)?
                .connect_timeout(PING_ANSWER)
                .http2_keep_alive_interval(PING)
                .keep_alive_timeout(PING_ANSWER);
            let channel = tandem_security::channel(endpoint, contact.membership).await;
            NodeClient::new(channel.map_err(unreachable)?).pull(origin.call(message)).await
        };
        let late = |_| Err(Status::deadline_exceeded("it is slower than computing"));
        let Err(status) = tokio::time::timeout(patience, call).await.unwrap_or_else(late) else {
            return true;
        };
        origin.span.fail("pull", status.code().description());
        let request_id = &*origin.id;
        let cause = status.message();
        tracing::warn!(
            request_id,
            "could not pull from {}, so the prompt is computed: {cause}",
            source.node
        );
        false
    }
}
