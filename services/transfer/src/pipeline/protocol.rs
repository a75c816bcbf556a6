//! The frames that go with a transport's pages.

use std::time::Duration;

use tandem_proto::internal::kv_frame::Frame;

use crate::TransferError;
use crate::link::{Link, PATIENCE};

/// The most pieces in flight on one route.
pub const MOST_IN_FLIGHT: usize = 8;
/// The most if RDMA stages them in the host's memory, where each route locks a buffer for each.
pub const STAGED_IN_FLIGHT: usize = 4;

/// How the two ends of a transport keep in step.
#[derive(Clone, Copy, Debug)]
pub struct Protocol {
    /// The most pieces in flight.
    pub window: usize,
    /// Whether a header goes before its pages, since the receiver has to ask for them. Otherwise it says
    /// that they have arrived.
    pub is_header_first: bool,
    /// If a piece holds one of the receiver's buffers until that says `consumed`: how long that may take.
    pub acknowledged_within: Option<Duration>,
}

#[cfg_attr(not(all(feature = "rdma", target_os = "linux")), allow(dead_code, reason = "no RDMA"))]
impl Protocol {
    /// It waits longer than the deadlines of the peer's communicator, whose errors say more.
    pub const NCCL: Self = Self {
        window: MOST_IN_FLIGHT,
        is_header_first: true,
        acknowledged_within: Some(PATIENCE.saturating_mul(6)),
    };
    /// From pool to pool.
    pub const RDMA: Self =
        Self { window: MOST_IN_FLIGHT, is_header_first: false, acknowledged_within: None };
    /// From staging buffers to a pool.
    pub const RDMA_FROM_STAGING: Self = Self { window: STAGED_IN_FLIGHT, ..Self::RDMA };
    /// From either to staging buffers.
    pub const RDMA_TO_STAGING: Self =
        Self { acknowledged_within: Some(PATIENCE), ..Self::RDMA_FROM_STAGING };
}

/// A route's connection.
pub trait Frames {
    async fn send(&mut self, frame: Frame) -> Result<(), TransferError>;
    /// A refusal is an error.
    async fn receive(&mut self) -> Result<Frame, TransferError>;
    /// Waits until a frame has begun to arrive or the connection has ended. Unlike `receive`, it may be dropped.
    async fn readable(&mut self) -> Result<(), TransferError>;
}

impl Frames for Link {
    async fn send(&mut self, frame: Frame) -> Result<(), TransferError> {
        Link::send(self, frame).await
    }

    /// With a deadline, since the pipeline calls it once a frame has begun, and does nothing else meanwhile.
    async fn receive(&mut self) -> Result<Frame, TransferError> {
        tokio::time::timeout(PATIENCE, Link::receive(self)).await?
    }

    async fn readable(&mut self) -> Result<(), TransferError> {
        Ok(self.0.peek().await.map(drop)?)
    }
}
