//! Which nodes with `--role auto` prefill. Routers propose changes, and each is a compare-and-swap.

use std::collections::BTreeSet;

use tandem_domain::{NodeId, Role};
use tokio::sync::watch;

use crate::view::{Change, ROLES};
use crate::{Placement, PlacementError, View};

impl View {
    /// The nodes with `--role auto` that prefill, of all revisions. Some may have left.
    pub fn auto_prefill(&self) -> BTreeSet<NodeId> {
        self.roles.values().flat_map(|roles| &roles.prefill).cloned().collect()
    }
}

impl Placement {
    /// A view whose roles are kept up to date. While etcd is away they stay as they were.
    pub fn watch_roles(&self) -> watch::Receiver<View> {
        self.watch(ROLES, View::default())
    }

    /// Gives a `node` of a `revision` a `role`, unless that revision's roles have changed since the view `seen`.
    /// Returns whether it did, so of several routers that answer one cause only one does.
    pub async fn change_role(
        &self,
        seen: &View,
        revision: &str,
        node: &NodeId,
        role: Role,
    ) -> Result<bool, PlacementError> {
        let decide = |view: &View| {
            let present = view.roles.get(revision);
            if present != seen.roles.get(revision) || !view.members.contains_key(node) {
                return Ok((Change::default(), false));
            }
            let mut roles = present.cloned().unwrap_or_default();
            roles.prefill.retain(|id| id != node && view.members.contains_key(id));
            if role == Role::Prefill {
                roles.prefill.insert(node.clone());
            }
            // The key is never deleted. If it could vanish, a change in between would go unseen.
            let key = format!("{ROLES}{revision}");
            let mut change = Change { unchanged: vec![key.clone()], ..Change::default() };
            change.put(key, &roles);
            Ok((change, true))
        };
        self.change(0, decide).await
    }
}
