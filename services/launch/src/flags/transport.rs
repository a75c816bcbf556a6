//! The flags for moving KV.

use clap::Args;
use tandem_transfer::{Choice, MOST_CONNECTIONS, MOST_IN_FLIGHT, Transports};

use super::count;

#[derive(Args)]
#[command(next_help_heading = "Moving KV")]
pub struct Transport {
    /// How KV goes from prefill to decode nodes; one that is named has to work
    #[arg(long, value_name = "auto|tcp|rdma|nccl", default_value = "auto")]
    pub transport: Choice,
    /// The RDMA card, such as mlx5_0 [default: the active one nearest the GPU]
    #[arg(long, value_name = "NAME")]
    pub rdma_device: Option<String>,
    /// Its GID index [default: on RoCE, that of version 2 with an IPv4 address]
    #[arg(long, value_name = "N")]
    pub rdma_gid: Option<u8>,
    /// The traffic class of its packets, from 0 to 255; on RoCE, four times the DSCP plus the ECN bits
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub rdma_traffic_class: u8,
    /// The most pieces of KV that RDMA or NCCL has in flight for one transfer between two ranks [default: 8]
    #[arg(long, value_name = "N", value_parser = count(1..=MOST_IN_FLIGHT as u64))]
    pub pieces_in_flight: Option<usize>,
    /// TCP connections for one transfer [default: 4 for 32 MiB or more to another machine, else 1]
    #[arg(long, value_name = "N", value_parser = count(1..=MOST_CONNECTIONS as u64))]
    pub tcp_connections: Option<usize>,
}

impl From<&Transport> for Transports {
    fn from(args: &Transport) -> Self {
        let card = args.rdma_device.clone();
        let gid = args.rdma_gid;
        Self {
            choice: args.transport,
            card,
            gid,
            traffic_class: args.rdma_traffic_class,
            pieces_in_flight: args.pieces_in_flight,
            connections: args.tcp_connections,
            ..Self::default()
        }
    }
}
