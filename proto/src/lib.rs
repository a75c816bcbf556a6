//! Tandem's gRPC API, as generated messages, clients and servers.
//!
//! [`v1`] is public, and later releases only add to it. Messages gain fields, so build them with
//! `..Default::default()`.

/// The package `tandem.v1`.
#[allow(missing_docs, clippy::all, reason = "generated")]
pub mod v1 {
    tonic::include_proto!("tandem.v1");

    /// The package as an encoded `FileDescriptorSet`, with its comments.
    pub const FILE_DESCRIPTOR_SET: &[u8] = tonic::include_file_descriptor_set!("tandem.v1");
}

/// The protocols between Tandem's own processes. They may change with any release.
#[doc(hidden)]
#[allow(missing_docs, clippy::all, reason = "generated")]
pub mod internal {
    tonic::include_proto!("tandem.internal");

    /// The largest message between a router and a node. A tokenizer has to fit.
    pub const MAX_MESSAGE_BYTES: usize = 256 << 20;
}
