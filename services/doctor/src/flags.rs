//! The flags of `doctor`.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Args;
use tandem_launch::flags::{Hardware, Precision, Transport, size};

#[derive(Args)]
#[allow(missing_docs, reason = "clap would show doc comments as help")]
pub struct Doctor {
    /// Check and time small shapes and unquantized weights only, in place of an 8B model's
    #[arg(long)]
    pub quick: bool,
    /// Measure a link instead: wait here for the machine at its other end
    #[arg(long, value_name = "ADDR", conflicts_with = "link_to")]
    pub link_listen: Option<String>,
    /// Measure the link to the machine that waits there
    #[arg(long, value_name = "ADDR")]
    pub link_to: Option<String>,
    /// Time a model's steps instead, and write them to this file for `tandem plan`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["link_listen", "link_to"])]
    pub profile: Option<PathBuf>,
    /// Say from its config alone whether this model is served, and in how much memory; or, with --profile, time it
    #[arg(long)]
    pub model: Option<String>,
    /// For --profile, as on a node
    #[arg(long)]
    pub draft: Option<String>,
    /// For --profile, as on a node
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub kv_memory: Option<ByteSize>,
    #[command(flatten)]
    pub precision: Precision,
    #[command(flatten)]
    pub hardware: Hardware,
    #[command(flatten)]
    pub transport: Transport,
}
