//! Which transports a node may use.

use tandem_security::Membership;

use crate::neighbours::Neighbours;

/// What `--transport` asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    /// The best that works for each pair of nodes.
    #[default]
    Auto,
    /// TCP alone.
    Tcp,
    /// RDMA alone.
    Rdma,
    /// NCCL alone.
    Nccl,
}

impl Choice {
    /// The one transport that it allows, if it names one.
    pub fn required(self) -> Option<Transport> {
        match self {
            Self::Auto => None,
            Self::Tcp => Some(Transport::Tcp),
            Self::Rdma => Some(Transport::Rdma),
            Self::Nccl => Some(Transport::Nccl),
        }
    }
}

impl std::str::FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "tcp" => Ok(Self::Tcp),
            "rdma" => Ok(Self::Rdma),
            "nccl" => Ok(Self::Nccl),
            _ => Err("use auto, tcp, rdma or nccl"),
        }
    }
}

/// What carries a transfer's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// The connection that has its frames.
    Tcp,
    /// One-sided writes.
    Rdma,
    /// NCCL's send and receive.
    Nccl,
    /// Copies between GPUs of one process.
    Device,
}

impl std::fmt::Display for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// How the nodes of a process move KV.
#[derive(Clone, Default)]
pub struct Transports {
    /// Which transports they may use.
    pub choice: Choice,
    /// The RDMA card, if not the nearest.
    pub card: Option<String>,
    /// Its GID index, if not the likeliest.
    pub gid: Option<u8>,
    /// The traffic class of its packets. On RoCE version 2 that is the IP header's DSCP and ECN bits.
    pub traffic_class: u8,
    /// Pieces that RDMA or NCCL may have in flight on one route, if not as many as they can.
    pub pieces_in_flight: Option<usize>,
    /// TCP connections for one transfer, if not as its size and its peer suggest.
    pub connections: Option<usize>,
    /// Whether all their peers are in this process, so that `auto` has no use for a card.
    pub is_one_process: bool,
    /// Whether they listen on loopback alone, so that `auto` may open no port or queue pair on a network.
    pub is_loopback_only: bool,
    /// Shared by all that are made from clones of this.
    pub neighbours: Neighbours,
    /// With it, every connection to or from them has mutual TLS.
    pub membership: Option<Membership>,
}
