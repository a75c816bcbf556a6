//! One-sided writes over InfiniBand or RoCE.
//!
//! Each transfer has a reliable connection of its own, so that destroying the receiver's queue pair
//! stops that sender and no other. A piece's header goes over TCP once its writes have completed, and
//! later pieces are written meanwhile.

#![allow(unsafe_code, reason = "memory that a network card reads and writes")]

mod card;
mod pair;
mod port;
mod reader;
mod registration;
mod staging;
mod writer;

pub use card::Card;
pub use reader::Reader;
pub use writer::Writer;

use prost::Message;
use tandem_proto::internal::RdmaGrant;

use crate::TransferError;

/// The checksum of a grant and its tables. A damaged address would land on another request's blocks,
/// where no piece's checksum looks.
fn seal(grant: &RdmaGrant, tables: &[u8]) -> u32 {
    crc32fast::hash(&[&RdmaGrant { checksum: 0, ..grant.clone() }.encode_to_vec(), tables].concat())
}

/// The cause that has the system's own words.
fn deepest_cause(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.last().unwrap_or(error).to_string()
}

/// Names what failed, and why.
fn failed<E: std::error::Error>(what: &str) -> impl FnOnce(E) -> TransferError {
    move |error| TransferError::Rdma(format!("{what}: {}", deepest_cause(&error)))
}
