//! `up`, `router` and `node`. Ports and etcd are tried before the slow loading of models.

use std::io::{ErrorKind, Write};
use std::net::SocketAddr;

use anyhow::{anyhow, bail, ensure};
use tandem_domain::Role;
use tandem_node::{Node, NodeError};
use tandem_placement::Placement;
use tandem_router::{Disaggregate, Router};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::args::{self, Models};
use crate::load::load;

/// Any free port on loopback.
pub const ANY_PORT: &str = "127.0.0.1:0";

pub async fn bind(address: &str, flag: &str) -> anyhow::Result<(TcpListener, SocketAddr)> {
    let listener = TcpListener::bind(address).await.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("{address} is already in use; stop what is listening there, or choose another {flag}")
        }
        _ => anyhow!("cannot listen on {address}: {error}; give {flag} a HOST:PORT of this machine"),
    })?;
    let address = listener.local_addr()?;
    Ok((listener, address))
}

impl From<args::Disaggregate> for Disaggregate {
    fn from(when: args::Disaggregate) -> Self {
        match when {
            args::Disaggregate::Always => Self::Always,
            args::Disaggregate::Never => Self::Never,
        }
    }
}

/// Starts nodes of these roles, which share one copy of the weights, and a router that is ready
/// to use them. They are the nodes and the router of any cluster, and talk over loopback.
pub async fn local_cluster(
    listener: TcpListener,
    models: &Models,
    roles: &[Role],
    disaggregate: Disaggregate,
) -> anyhow::Result<(Router, Vec<Node>)> {
    let (stack, settings) = load(models, roles.len()).await?;
    let placement = Placement::in_memory();
    let mut nodes = Vec::new();
    for role in roles {
        let (listener, address) = bind(ANY_PORT, "--listen").await?;
        let port = (listener, address.to_string());
        nodes.push(Node::start(&stack, settings, *role, port, &placement).await?);
    }
    let router = Router::start(listener, &placement, disaggregate);
    router.wait_for_nodes(nodes.len()).await;
    Ok((router, nodes))
}

pub async fn up(args: args::Up) -> anyhow::Result<()> {
    let (listener, address) = bind(&args.front.grpc, "--grpc").await?;
    let roles = [vec![Role::Prefill; args.prefill], vec![Role::Decode; args.decode]].concat();
    let cluster = local_cluster(listener, &args.models, &roles, args.front.disaggregate.into());
    let (_router, nodes) = cluster.await?;
    serve_until_stopped(nodes, &format!("Serving gRPC at {address}")).await
}

pub async fn router(args: args::Router) -> anyhow::Result<()> {
    let (listener, address) = bind(&args.front.grpc, "--grpc").await?;
    let placement = Placement::etcd(&args.etcd.etcd, &args.etcd.cluster).await?;
    let _router = Router::start(listener, &placement, args.front.disaggregate.into());
    serve_until_stopped(Vec::new(), &format!("Serving gRPC at {address}")).await
}

pub async fn node(args: args::Node) -> anyhow::Result<()> {
    let (listener, bound) = bind(&args.listen, "--listen").await?;
    let address = advertised(args.advertise, bound)?;
    let placement = Placement::etcd(&args.etcd.etcd, &args.etcd.cluster).await?;
    let (stack, settings) = load(&args.models, 1).await?;
    let role = match args.role {
        args::Role::Prefill => Role::Prefill,
        args::Role::Decode => Role::Decode,
    };
    let node = Node::start(&stack, settings, role, (listener, address), &placement).await?;
    let ready = format!("Serving as {} at {}", node.member().id, node.member().address);
    serve_until_stopped(vec![node], &ready).await
}

fn advertised(given: Option<String>, bound: SocketAddr) -> anyhow::Result<String> {
    let Some(given) = given else {
        let message = "is no address that others can connect to; add --advertise HOST:PORT";
        ensure!(!bound.ip().is_unspecified(), "--listen {bound} {message}");
        return Ok(bound.to_string());
    };
    match given.parse::<tonic::codegen::http::uri::Authority>() {
        Ok(parsed) if parsed.port_u16() > Some(0) && !parsed.host().is_empty() => Ok(given),
        _ => bail!("--advertise {given} is no address; give it as HOST:PORT"),
    }
}

/// Prints `ready`, and serves until SIGINT, SIGTERM or the failure of a node.
async fn serve_until_stopped(mut nodes: Vec<Node>, ready: &str) -> anyhow::Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // A server has no reason to stop because nobody reads its output.
    let _ = writeln!(std::io::stdout(), "{ready}");
    let failure = tokio::select! {
        _ = interrupt.recv() => None,
        _ = terminate.recv() => None,
        failure = first_failure(&mut nodes) => Some(failure),
    };
    for node in nodes {
        node.stop().await;
    }
    failure.map_or(Ok(()), |failure| Err(failure.into()))
}

async fn first_failure(nodes: &mut [Node]) -> NodeError {
    let mut failures: Vec<_> = nodes.iter_mut().map(|node| Box::pin(node.failure())).collect();
    std::future::poll_fn(|context| {
        let mut polls = failures.iter_mut().map(|failure| failure.as_mut().poll(context));
        polls.find(std::task::Poll::is_ready).unwrap_or(std::task::Poll::Pending)
    })
    .await
}
