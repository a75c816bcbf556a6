//! The flags that several commands take.

#![allow(missing_docs, reason = "clap would show doc comments as help")]

mod models;
mod parsers;
mod tiers;
mod transport;

pub use self::models::{DeviceArg, Hardware, Models, Precision};
pub use self::parsers::{count, positive_seconds, share, size, time};
pub use self::tiers::KvTiers;
pub use self::transport::Transport;
