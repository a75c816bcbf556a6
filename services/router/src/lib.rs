//! The gRPC front: validates and tokenizes requests, sends them to nodes, and turns their tokens
//! into text.
//!
//! Internal to Tandem. It holds no weights, and learns its models from the nodes.

mod answer;
mod directory;
mod follow;
mod grpc;
mod router;
mod session;
mod validate;

pub use router::{Disaggregate, Router};
