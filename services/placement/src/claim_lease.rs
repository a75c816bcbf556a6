//! A node's place in the cluster: its claim and its listing, under one lease.

use std::convert::Infallible;
use std::sync::Arc;

use tandem_domain::{NodeId, Role};
use tokio::sync::{Mutex, watch};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::etcd::{PAUSE, patiently};
use crate::view::{CLAIMS, Change, MEMBERS, POLICY};
use crate::{
    Claim, Member, Memory, Oversubscribed, Placement, PlacementError, Rule, Scope, Store, View,
};

/// What is left of a node's claim. It only ever shrinks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClaimStatus {
    /// All of it.
    Whole,
    /// Others took the room while the lease was out, so the draft has to go.
    WithoutDraft,
    /// Even that is not enough, so the node has to.
    Evicted(Oversubscribed),
}

/// What a node has to keep to.
#[derive(Clone, Debug, PartialEq)]
pub struct Terms {
    /// With the share that the policy now gives.
    pub claim: Claim,
    /// How it came to be that.
    pub standing: ClaimStatus,
}

/// Lasts until it is dropped or the process dies.
pub struct ClaimLease {
    tenant: Arc<ClaimHolder>,
    guard: DropGuard,
    task: JoinHandle<()>,
}

struct ClaimHolder {
    placement: Placement,
    id: NodeId,
    /// The node's own ceiling on its draft's share.
    flag: Option<f64>,
    terms: watch::Sender<Terms>,
    /// The lease, and the listing once there is one. Whoever writes the node's keys holds this.
    entry: Mutex<(i64, Option<Member>)>,
}

impl Placement {
    /// Claims part of a node's devices, all or none, unless that would oversubscribe one. The claim's share follows
    /// from the policy and from the node's `flag`.
    pub async fn claim(
        &self,
        id: NodeId,
        claim: Claim,
        flag: Option<f64>,
    ) -> Result<ClaimLease, PlacementError> {
        let terms = watch::Sender::new(Terms { claim, standing: ClaimStatus::Whole });
        let tenant = Arc::new(ClaimHolder {
            placement: self.clone(),
            id,
            flag,
            terms,
            entry: Mutex::default(),
        });
        let view = patiently(|| tenant.enter()).await?;
        let leaving = CancellationToken::new();
        let policy = self.watch(POLICY, view);
        let staying = Arc::clone(&tenant);
        let left = leaving.clone();
        let task = tokio::spawn(async move {
            left.run_until_cancelled(async {
                tokio::join!(staying.keep_lease(), staying.follow(policy.clone()))
            })
            .await;
            let has_rule = policy.borrow().policy.0.contains_key(&Scope::Node(staying.id.clone()));
            staying.leave(has_rule).await;
        });
        Ok(ClaimLease { tenant, guard: leaving.drop_guard(), task })
    }
}

impl ClaimLease {
    /// The node's.
    pub fn id(&self) -> &NodeId {
        &self.tenant.id
    }

    /// Kept up to date. While etcd is away they stay as they were.
    pub fn terms(&self) -> watch::Receiver<Terms> {
        self.tenant.terms.subscribe()
    }

    /// Lists the node, so that routers find it.
    pub async fn announce(&self, role: Role, address: String) -> Result<Member, PlacementError> {
        let member = Member { id: self.id().clone(), role, address };
        self.tenant.entry.lock().await.1 = Some(member.clone());
        patiently(|| self.tenant.write()).await?;
        Ok(member)
    }

    /// Leaves, and waits a short while for that to be recorded.
    pub async fn leave(self) {
        drop(self.guard);
        let _ = self.task.await;
    }
}

impl ClaimHolder {
    /// Writes the node's keys under a new lease. One that goes unused runs out by itself.
    async fn enter(&self) -> Result<View, PlacementError> {
        if let Store::Etcd(etcd) = &self.placement.0 {
            self.entry.lock().await.0 = etcd.grant().await?;
        }
        self.write().await
    }

    /// Returns the policy that the claim was made under.
    async fn write(&self) -> Result<View, PlacementError> {
        let entry = self.entry.lock().await;
        let decide = |view: &View| {
            let mut claim = self.terms.borrow().claim.clone();
            view.admit(&self.id, &claim)?;
            claim.draft_time_share = view.policy.share(&self.id, &claim, self.flag);
            let mut change =
                Change { devices: claim.devices().cloned().collect(), ..Change::default() };
            change.put(format!("{CLAIMS}{}", self.id), &claim);
            entry.1.iter().for_each(|member| change.put(format!("{MEMBERS}{}", self.id), member));
            Ok((change, (claim.draft_time_share, view.policy.clone())))
        };
        let (share, policy) = self.placement.change(entry.0, decide).await?;
        self.terms.send_modify(|terms| terms.claim.draft_time_share = share);
        Ok(View { policy, ..View::default() })
    }

    /// Whenever the policy gives another share, applies it at once and then records it.
    async fn follow(&self, mut views: watch::Receiver<View>) {
        while views.changed().await.is_ok() {
            // So that a write that began under the old policy cannot undo this.
            let entry = self.entry.lock().await;
            let policy = views.borrow_and_update().policy.clone();
            let has_changed = self.terms.send_if_modified(|Terms { claim, .. }| {
                let share = policy.share(&self.id, claim, self.flag);
                std::mem::replace(&mut claim.draft_time_share, share) != share
            });
            drop(entry);
            if has_changed {
                let _ = patiently(|| self.write()).await;
            }
        }
    }

    /// Keeps the keys, under a new lease if need be, for as long as the device has room.
    async fn keep_lease(&self) {
        let Store::Etcd(etcd) = &self.placement.0 else { return };
        loop {
            let lease = self.entry.lock().await.0;
            let Err::<Infallible, _>(cause) = etcd.renew(lease).await;
            tracing::warn!("cannot renew the lease in etcd ({cause}); serving on meanwhile");
            while let Err(error) = self.enter().await {
                match error {
                    PlacementError::Oversubscribed(refusal) if !self.give_way(&refusal) => return,
                    PlacementError::Oversubscribed(_) => {}
                    _ => sleep(PAUSE).await,
                }
            }
            tracing::info!("registered in etcd again");
        }
    }

    /// Shrinks the claim after a refusal, and returns whether any is left.
    fn give_way(&self, refusal: &Oversubscribed) -> bool {
        let has_draft = self.terms.borrow().claim.memory.draft > 0;
        tracing::warn!(
            "{} {}, since {refusal}",
            self.id,
            if has_draft { "drops its draft model" } else { "drains" }
        );
        self.terms.send_modify(|Terms { claim, standing }| {
            claim.memory = Memory { draft: 0, ..claim.memory };
            *standing = if has_draft {
                ClaimStatus::WithoutDraft
            } else {
                ClaimStatus::Evicted(refusal.clone())
            };
        });
        has_draft
    }

    /// Only here does the node's own rule go, since a lease may lapse while its node lives.
    async fn leave(&self, has_rule: bool) {
        if has_rule {
            let _ = self.placement.set_rule(&Scope::Node(self.id.clone()), Rule::default()).await;
        }
        match &self.placement.0 {
            Store::Memory(view) => view.send_modify(|view| {
                view.members.remove(&self.id);
                view.claims.remove(&self.id);
            }),
            Store::Etcd(etcd) => etcd.revoke(self.entry.lock().await.0).await,
        }
    }
}
