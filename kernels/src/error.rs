//! Why a device could not do its work.

/// A device could not do its work.
#[derive(Clone, Debug, thiserror::Error)]
pub enum DeviceError {
    /// An allocation failed.
    #[error(
        "{device} ran out of memory while allocating {bytes} bytes; lower --kv-memory or \
         --max-step-tokens, or choose a smaller model"
    )]
    OutOfMemory {
        /// Whose memory.
        device: String,
        /// The size asked for.
        bytes: usize,
    },
    /// The device cannot be used as asked.
    #[error("{0}")]
    Unavailable(String),
    /// The device failed. Nothing that it holds can be trusted, and every later call fails too.
    #[error("{device} failed: {cause}; restart the node, and run `tandem doctor` if it recurs")]
    Fault {
        /// Which device.
        device: String,
        /// What its driver said.
        cause: String,
    },
}
