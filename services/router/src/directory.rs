//! The nodes that this router can reach, and its connections to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tandem_domain::NodeId;
use tandem_proto::internal::node_client::NodeClient;
use tandem_proto::v1::{self, NodeStatus};
use tandem_routing::{NodeInfo, Report, RouteError, Serving, Table};
use tandem_text::Tokenizer;
use tokio::sync::watch;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::refusal::{invalid, refuse, with_reason};

/// What all nodes of one revision have in common.
pub struct Model {
    pub tokenizer: Arc<Tokenizer>,
    /// For the settings that a request leaves unset.
    pub default_sampling: v1::Sampling,
    pub default_max_tokens: Option<u32>,
}

/// How to talk to a node, and what it last said.
pub struct Link {
    pub client: NodeClient<Channel>,
    pub model: Arc<Model>,
    pub status: NodeStatus,
}

#[derive(Default)]
struct State {
    table: Table,
    /// For exactly the nodes in `table`.
    links: BTreeMap<NodeId, Link>,
}

#[derive(Default)]
pub struct Directory {
    state: Mutex<State>,
    /// How many nodes there are.
    pub size: watch::Sender<usize>,
}

/// One request's place on one node. The node counts as that much busier until this is dropped.
pub struct Booking {
    pub id: NodeId,
    pub address: String,
    pub client: NodeClient<Channel>,
    directory: Arc<Directory>,
}

impl Drop for Booking {
    fn drop(&mut self) {
        self.directory.state.lock().table.release(&self.id);
    }
}

fn refusal(error: RouteError) -> Status {
    match error {
        RouteError::NoDecodeNode => Status::unavailable(error.to_string()),
        RouteError::UnknownModel { .. } => {
            with_reason(refuse(Code::NotFound, "model", error), "model_not_found")
        }
        RouteError::Ambiguous { .. } => invalid("model", error),
    }
}

fn report(status: &NodeStatus) -> Report {
    let requests = status.running as usize + status.waiting as usize;
    let [limit, used] =
        [status.claimed, status.used].map(|of| of.unwrap_or_default().draft_time_share);
    Report {
        requests,
        draft_share: limit,
        draft_share_used: used,
        accept_length: status.expected_accept_length,
    }
}

impl Directory {
    pub fn insert(&self, id: &NodeId, info: NodeInfo, link: Link) {
        let mut state = self.state.lock();
        let mut known = state.links.values().map(|link| &link.status);
        if let Some(other) =
            known.find(|s| s.model == info.names[0] && s.system_fingerprint != info.revision)
        {
            tracing::warn!(
                "{id} and {} have different revisions, so no KV moves between them",
                other.id
            );
        }
        state.table.insert(id.clone(), info);
        state.table.report(id, report(&link.status));
        state.links.insert(id.clone(), link);
        self.size.send_replace(state.links.len());
    }

    pub fn report(&self, id: &NodeId, status: NodeStatus) {
        let mut state = self.state.lock();
        state.table.report(id, report(&status));
        if let Some(link) = state.links.get_mut(id) {
            link.status = status;
        }
    }

    /// Returns whether the node was there.
    pub fn remove(&self, id: &NodeId) -> bool {
        let mut state = self.state.lock();
        state.table.remove(id);
        let link = state.links.remove(id);
        self.size.send_replace(state.links.len());
        link.is_some()
    }

    pub fn statuses(&self) -> Vec<NodeStatus> {
        self.state.lock().links.values().map(|link| link.status.clone()).collect()
    }

    /// Each name that can be served, with its context.
    pub fn models(&self) -> Vec<v1::Model> {
        let model = |(name, context): (&str, usize)| v1::Model {
            name: name.into(),
            context: context as u32,
        };
        self.state.lock().table.models().into_iter().map(model).collect()
    }

    /// What some node of `revision` has already described.
    pub fn model(&self, revision: &str) -> Option<Arc<Model>> {
        let state = self.state.lock();
        let link = state.links.values().find(|link| link.status.system_fingerprint == revision)?;
        Some(Arc::clone(&link.model))
    }

    /// The revision on which a request to `model` will run.
    pub fn serving(&self, model: &str) -> Result<(Serving, Arc<Model>), Status> {
        let state = self.state.lock();
        let serving = state.table.serving(model).map_err(refusal)?;
        let model = Arc::clone(&state.links[&serving.node].model);
        Ok((serving, model))
    }

    /// Books a decode node, and a prefill node if there is to be one. See [`Table::route`].
    pub fn book(
        self: &Arc<Self>,
        revision: &str,
        lengths: (usize, usize),
        disaggregate: bool,
        avoid: &[NodeId],
    ) -> Result<(Booking, Option<Booking>), Status> {
        let mut state = self.state.lock();
        let route = state.table.route(revision, lengths, disaggregate, avoid).map_err(refusal)?;
        let book = |id| self.booking(&state, id);
        Ok((book(route.decode), route.prefill.map(book)))
    }

    /// Books this node, if it is still there.
    pub fn book_on(self: &Arc<Self>, id: &NodeId) -> Option<Booking> {
        let mut state = self.state.lock();
        state.table.claim(id).then(|| self.booking(&state, id.clone()))
    }

    fn booking(self: &Arc<Self>, state: &State, id: NodeId) -> Booking {
        let Link { client, status, .. } = &state.links[&id];
        let (address, client) = (status.address.clone(), client.clone());
        Booking { id, address, client, directory: Arc::clone(self) }
    }
}
