//! A real router and real nodes inside the test's process, each with settings of its own.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tandem_checkpoint::{Checkpoint, ModelError, Overrides, Quantize, quiet};
use tandem_domain::{Blocks, NodeId, Role};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::Ops;
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_node::{Endpoint, Node, Settings, Tiers};
use tandem_placement::{Claim, ClaimLease, Placement};
use tandem_router::{Disaggregate, Fronts, Router, RoutingPolicy};
use tandem_transfer::Transports;
use tokio::net::TcpListener;

use crate::client::{Client, HANG};
use crate::http::Http;
use crate::tiny::Tiny;

/// Roomy for a tiny model, and with every dead KV slot poisoned.
pub const SETTINGS: Settings =
    Settings { poison_kv: true, draft_branches: 4, ..Settings::untimed(Blocks(64), 64, 4) };

/// The same with chains, of which a model that drafts for itself has every token accepted.
pub const CHAINS: Settings = Settings { draft_branches: 1, ..SETTINGS };

/// The transport under test: `TEST_TRANSPORT`, or else TCP.
pub fn transport() -> String {
    std::env::var("TEST_TRANSPORT").unwrap_or_else(|_| "tcp".into())
}

/// Opens a folder or a Hub id.
pub async fn open(model: &Path) -> Result<Checkpoint, ModelError> {
    Checkpoint::open(model.to_str().unwrap(), &quiet()).await
}

/// Opens a checkpoint, with a precision to load it in.
pub async fn quantized(model: &Path, quantize: Option<Quantize>) -> Checkpoint {
    let overrides = Overrides { quantize, ..Overrides::default() };
    Checkpoint::open_with(model.to_str().unwrap(), &overrides, &quiet()).await.unwrap()
}

/// Loads a target and a draft on `backend`.
pub async fn load_models<B: Ops>(
    backend: B,
    target: &Path,
    draft: Draft<&Path>,
) -> Arc<LoadedModels<B>> {
    let draft = match draft {
        Draft::None => Draft::None,
        Draft::Ngram => Draft::Ngram,
        Draft::Model(draft) => Draft::Model(open(draft).await.unwrap()),
    };
    LoadedModels::load(backend, open(target).await.unwrap(), draft, &quiet()).unwrap()
}

/// One thread with the best instruction set.
pub fn cpu() -> Cpu {
    Cpu::new(1, Isa::best()).unwrap()
}

/// A free port on loopback.
pub async fn port() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// A place for a node that claims no memory.
pub async fn claim_lease(placement: &Placement, role: Role, draft_share: f64) -> ClaimLease {
    placement
        .claim(NodeId::new(role, fastrand::u64(..)), Claim::default(), Some(draft_share))
        .await
        .unwrap()
}

/// A router with the nodes added so far.
pub struct Cluster {
    /// Connected to the router.
    pub client: Client,
    /// Its gRPC address.
    pub grpc: String,
    /// For its HTTP front.
    pub http: Http,
    /// In the order of their arrival.
    pub nodes: Vec<Node>,
    /// How the nodes that are added next move KV.
    pub transports: Transports,
    /// Where nodes announce themselves.
    pub placement: Placement,
    /// The router.
    pub router: Router,
}

impl Cluster {
    /// A router with no nodes, which hands every prompt off and never gives up on a link.
    pub async fn empty() -> Self {
        Self::steered(RoutingPolicy { link_pause: 0.0, ..Disaggregate::Always.into() }).await
    }

    /// A router with no nodes, which chooses otherwise.
    pub async fn steered(policy: RoutingPolicy) -> Self {
        Self::fronted(policy, |fronts| fronts).await
    }

    /// A router with no nodes, whose fronts `change` sets up.
    pub async fn fronted(policy: RoutingPolicy, change: impl FnOnce(Fronts) -> Fronts) -> Self {
        let (listener, address) = port().await;
        let placement = Placement::in_memory();
        let (http_listener, http) = port().await;
        let keep_alive = Duration::from_millis(20);
        let fronts =
            change(Fronts { keep_alive, ..Fronts::new(vec![listener], vec![http_listener]) });
        let router = Router::start(fronts, &placement, None, policy);
        Self {
            client: Client::connect(&address).await,
            grpc: address,
            http: Http::new(&http),
            nodes: Vec::new(),
            placement,
            transports: Transports {
                choice: transport().parse().unwrap(),
                ..Transports::default()
            },
            router,
        }
    }

    /// A router with nodes of these roles, all alike.
    pub async fn of<B: Ops>(
        loaded: &Arc<LoadedModels<B>>,
        settings: Settings,
        roles: &[Role],
    ) -> Self {
        let mut cluster = Self::empty().await;
        for role in roles {
            cluster.add(loaded, settings, *role, port().await).await;
        }
        cluster
    }

    /// Starts a node that listens on a port and advertises an address, and waits for the router
    /// to know it.
    pub async fn add<B: Ops>(
        &mut self,
        loaded: &Arc<LoadedModels<B>>,
        settings: Settings,
        role: Role,
        port: (TcpListener, String),
    ) {
        self.add_with_tiers(loaded, settings, Tiers::default(), role, port).await;
    }

    /// As [`Self::add`], for a node with tiers below its pools. [`Node::finish_stores`] waits until they are filled.
    pub async fn add_with_tiers<B: Ops>(
        &mut self,
        loaded: &Arc<LoadedModels<B>>,
        settings: Settings,
        tiers: Tiers,
        role: Role,
        (listener, address): (TcpListener, String),
    ) {
        let claim_lease = claim_lease(&self.placement, role, settings.draft_share).await;
        let endpoint = Endpoint { listener, address };
        let node =
            Node::start(loaded, settings, tiers, role, endpoint, claim_lease, &self.transports);
        self.nodes.push(node.await.unwrap());
        tokio::time::timeout(HANG, self.router.wait_for_nodes(self.nodes.len())).await.unwrap();
    }

    /// A prefill and a decode node on the CPU, whose draft is the model itself, so that accepted
    /// runs are long.
    pub async fn drafting(model: &Path, settings: Settings) -> Self {
        let loaded = load_models(cpu(), model, Draft::Model(model)).await;
        Self::of(&loaded, settings, &[Role::Prefill, Role::Decode]).await
    }

    /// One decode node on the CPU, with no draft.
    pub async fn plain(model: &Path, settings: Settings) -> Self {
        Self::of(&load_models(cpu(), model, Draft::None).await, settings, &[Role::Decode]).await
    }

    /// A cluster on which a long request takes thousands of steps.
    pub async fn slow() -> Self {
        let model = Tiny { context: 30_000, ..Tiny::default() };
        let target = model.write();
        let draft = model.draft().write();
        let loaded = load_models(cpu(), target.path(), Draft::Model(draft.path())).await;
        let settings =
            Settings { blocks: Blocks(2000), max_step_tokens: 2, poison_kv: false, ..SETTINGS };
        Self::of(&loaded, settings, &[Role::Prefill, Role::Decode]).await
    }
}
