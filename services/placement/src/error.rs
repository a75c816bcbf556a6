//! Why placement fails.

use crate::claiming::Oversubscribed;
use crate::policy::PolicyError;

/// The cluster could not be joined, or its policy not changed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum PlacementError {
    #[error(
        "cannot reach etcd at {urls}: {cause}; start etcd or correct --etcd, or use `tandem up`, \
         which needs none"
    )]
    Unreachable { urls: String, cause: String },
    #[error(
        "etcd at {urls} refuses access ({cause}); give --etcd-user and --etcd-password of a user \
         who may read and write the keys under {prefix}"
    )]
    Denied { urls: String, cause: String, prefix: String },
    #[error(
        "the cluster name {0:?} is not usable; give --cluster letters, digits, '-', '_' and '.'"
    )]
    ClusterName(String),
    #[error(transparent)]
    Oversubscribed(#[from] Oversubscribed),
    #[error(transparent)]
    Policy(#[from] PolicyError),
}
