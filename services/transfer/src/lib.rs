//! Moves KV pages from one node's pool to another's: over TCP, by RDMA, by NCCL, or from device to
//! device.
//!
//! Internal to Tandem. Which blocks move is for its caller to say. They go from rank to rank,
//! and each such route has a TCP connection for its frames, whatever carries the pages. Pages count only once the receiver has
//! checked them where they lie, and nothing is written after a [`RecvLease`] is revoked.

mod arrivals;
pub mod conformance;
mod inbound;
mod link;
mod nccl;
mod neighbours;
mod outbound;
mod piece;
mod piece_checker;
mod pipeline;
mod pool;
pub mod probe;
#[cfg_attr(not(all(feature = "rdma", target_os = "linux")), path = "rdma/absent.rs")]
mod rdma;
mod recv_lease;
mod route;
mod route_receiver;
mod route_sender;
mod route_task;
mod tcp;
#[cfg(test)]
mod tests;
mod transfer_engine;
mod transports;

pub use inbound::Inbound;
pub use link::is_transfer;
pub use nccl::version as nccl_version;
pub use neighbours::Neighbours;
pub use outbound::Outbound;
pub use piece::LayerBlocks;
pub use pipeline::MOST_IN_FLIGHT;
pub use pool::Pool;
pub use recv_lease::RecvLease;
pub use tcp::MOST_CONNECTIONS;
pub use transfer_engine::TransferEngine;
pub use transports::{Choice, Transport, Transports};

/// Why a transfer ended early, or cannot start. The decode node then computes what is missing.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum TransferError {
    #[error("the link failed: {0}")]
    Io(#[from] std::io::Error),
    #[error("the peer stopped answering")]
    Stalled(#[from] tokio::time::error::Elapsed),
    #[error("the decode node refused: {0}")]
    Refused(String),
    #[error("the peer broke the protocol: {0}")]
    Protocol(String),
    #[error("{0}")]
    Mismatch(String),
    #[error("a piece of KV failed its checksum")]
    Checksum,
    #[error("the request is no longer waiting for KV")]
    Revoked,
    #[error("RDMA does not work: {0}")]
    Rdma(String),
    #[error("NCCL does not work: {0}")]
    Nccl(String),
    #[error("the communicator was aborted along with another transfer")]
    Aborted,
    #[error(transparent)]
    Misplaced(#[from] tandem_kv_cache::Misplaced),
    #[error(transparent)]
    Device(#[from] tandem_kernels::DeviceError),
}
