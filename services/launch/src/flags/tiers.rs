//! The flags for the tiers below a node's KV pool.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Args;

use super::size;

#[derive(Args)]
#[command(next_help_heading = "KV tiers")]
pub struct KvTiers {
    /// Host memory that keeps KV beyond the pools, for all of the process's nodes together; 0 for none
    /// [default: on a GPU half of its share of the free memory, up to four times the pools; on a CPU 0]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub kv_host: Option<ByteSize>,
    /// A folder that keeps KV across restarts; each process needs its own [default: none]
    #[arg(long, value_name = "DIR")]
    pub kv_disk: Option<PathBuf>,
    /// The most that --kv-disk takes, for all of the process's nodes together [default: half of the free space]
    #[arg(long, value_name = "SIZE", value_parser = size, requires = "kv_disk")]
    pub kv_disk_size: Option<ByteSize>,
}
