//! Why a tier cannot be set up.

use std::io;
use std::path::PathBuf;

use bytesize::ByteSize;

/// A node does not start with a tier that it cannot use.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum OffloadError {
    #[error("--kv-disk cannot write to {}: {cause}; name a folder that this user may write", path.display())]
    Unwritable { path: PathBuf, cause: io::Error },
    #[error("another node holds --kv-disk {}; give each process a folder of its own", .0.display())]
    Held(PathBuf),
    #[error("{flag} gives a node {given}, which leaves no room for a block of {block}; raise it")]
    TooSmall { flag: &'static str, given: ByteSize, block: ByteSize },
    #[error("cannot reserve {bytes} of memory for the KV tiers: {cause}; lower --kv-host")]
    Memory { bytes: ByteSize, cause: io::Error },
    #[error("cannot start a thread for the KV tiers: {0}")]
    Thread(io::Error),
}
