//! Who is in the cluster: kept in etcd, or in memory for a cluster in one process.
//!
//! Internal to Tandem. It holds only what changes slowly, and no request waits on it.

mod etcd;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tandem_domain::{NodeId, Role};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

/// A node, as others need to know it before they have talked to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Its incarnation.
    pub id: NodeId,
    /// What it does.
    pub role: Role,
    /// Where routers and peers reach it, as `host:port`.
    pub address: String,
}

/// All members at one moment.
pub type Members = BTreeMap<NodeId, Member>;

/// The cluster could not be joined.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum PlacementError {
    #[error(
        "cannot reach etcd at {urls}: {cause}; start etcd or correct --etcd, or use `tandem up`, \
         which needs none"
    )]
    Unreachable { urls: String, cause: String },
    #[error(
        "the cluster name {0:?} is not usable; give --cluster letters, digits, '-', '_' and '.'"
    )]
    ClusterName(String),
}

/// A handle on the cluster's membership.
#[derive(Clone)]
pub struct Placement(Store);

#[derive(Clone)]
enum Store {
    Memory(watch::Sender<Members>),
    Etcd(Box<etcd::Etcd>),
}

impl Placement {
    /// A cluster of those who share this handle.
    pub fn in_memory() -> Self {
        Self(Store::Memory(watch::Sender::default()))
    }

    /// The cluster called `cluster` on the etcd at `urls`, which has to answer now.
    pub async fn etcd(urls: &[String], cluster: &str) -> Result<Self, PlacementError> {
        Ok(Self(Store::Etcd(Box::new(etcd::Etcd::connect(urls, cluster).await?))))
    }

    /// Lists `member` until the membership is dropped or the process dies.
    pub async fn join(&self, member: Member) -> Result<Membership, PlacementError> {
        let leaving = CancellationToken::new();
        let left = leaving.clone().cancelled_owned();
        let task = match self.0.clone() {
            Store::Etcd(mut etcd) => {
                let lease = etcd.register_first(&member).await?;
                tokio::spawn(etcd.stay(member, lease, left))
            }
            Store::Memory(members) => {
                let id = member.id.clone();
                members.send_modify(|members| drop(members.insert(id.clone(), member)));
                tokio::spawn(async move {
                    left.await;
                    members.send_modify(|members| drop(members.remove(&id)));
                })
            }
        };
        Ok(Membership { guard: leaving.drop_guard(), task })
    }

    /// The members, kept up to date. While etcd is away they stay as they were.
    pub fn watch(&self) -> watch::Receiver<Members> {
        match self.0.clone() {
            Store::Memory(members) => members.subscribe(),
            Store::Etcd(etcd) => {
                let (sender, receiver) = watch::channel(Members::new());
                tokio::spawn(etcd.follow(sender));
                receiver
            }
        }
    }
}

/// A place in the cluster.
pub struct Membership {
    guard: DropGuard,
    task: JoinHandle<()>,
}

impl Membership {
    /// Leaves, and waits a short while for that to be recorded.
    pub async fn leave(self) {
        drop(self.guard);
        let _ = self.task.await;
    }
}
