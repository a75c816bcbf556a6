//! Keeps several pieces in flight on a transport whose pages travel beside the frames: RDMA or NCCL.
//!
//! The sender gathers one piece while others are on the link and the receiver scatters another. The window
//! slides across layers, since a layer of a prefill chunk is often a single piece. Nothing here knows a card, a
//! GPU or a socket, so the tests run it on a simulated link.

mod protocol;
mod receiver;
mod sender;
#[cfg(test)]
mod simulated;
#[cfg(test)]
mod tests;

#[cfg(all(feature = "rdma", target_os = "linux"))]
pub use protocol::STAGED_IN_FLIGHT;
pub use protocol::{MOST_IN_FLIGHT, Protocol};
pub use receiver::{PieceReceiver, receive};
pub use sender::{PieceSender, send};
