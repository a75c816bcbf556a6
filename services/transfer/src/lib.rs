//! Moves KV pages from one node's pool to another's, over TCP.
//!
//! Internal to Tandem. It checks that bytes arrive intact. Which blocks move, and whether they may
//! still be written, is for its caller to say.

mod inbound;
mod link;
mod outbound;
#[cfg(test)]
mod tests;

pub use inbound::{Inbound, Pages};
pub use link::is_transfer;
pub use outbound::Outbound;

/// Why a transfer ended early. The decode node then computes what is missing.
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
    #[error("a piece of KV failed its checksum")]
    Checksum,
    #[error(transparent)]
    Device(#[from] tandem_kernels::DeviceError),
}
