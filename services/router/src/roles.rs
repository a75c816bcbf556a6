//! Keeps the roles of nodes with `--role auto` as the cluster has agreed them, and proposes changes.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tandem_placement::{Placement, View};
use tandem_routing::{RoleChange, RoleController, RoutingPolicy};
use tandem_telemetry::Vitals;
use tokio::time::MissedTickBehavior;
use tokio_util::sync::CancellationToken;

use crate::directory::Directory;

pub struct RoleKeeper {
    directory: Arc<Directory>,
    placement: Placement,
    controller: RoleController,
    /// The changes that this router has made.
    changes: Arc<AtomicU64>,
}

impl RoleKeeper {
    pub fn new(
        directory: Arc<Directory>,
        placement: Placement,
        policy: RoutingPolicy,
        vitals: &Vitals,
    ) -> Self {
        let changes = Arc::<AtomicU64>::default();
        let counted = Arc::clone(&changes);
        vitals.consult(move |sheet| {
            let help = "Times that this router has changed the role of a node with --role auto.";
            sheet.add("tandem_router_role_changes_total", &[], counted.load(Relaxed) as f64, help);
        });
        Self { directory, placement, controller: RoleController::new(policy), changes }
    }

    /// Runs until this future is dropped. It proposes nothing until the router is `ready`, since nodes that it has not
    /// reached yet would seem to be missing.
    pub async fn run(mut self, ready: CancellationToken) {
        let mut views = self.placement.watch_roles();
        let mut looks = tokio::time::interval(Duration::from_secs_f64(self.controller.interval()));
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            // The census rests on these roles, so a proposal holds only while they do.
            let seen = View { roles: views.borrow_and_update().roles.clone(), ..View::default() };
            self.directory.set_auto_prefill(seen.auto_prefill());
            tokio::select! {
                biased;
                Ok(()) = views.changed() => {}
                _ = looks.tick() => if ready.is_cancelled() {
                    self.look(&seen).await;
                },
            }
        }
    }

    async fn look(&mut self, seen: &View) {
        let proposals = self.controller.decide(self.directory.now(), &self.directory.census());
        if !self.placement.is_in_touch() {
            return;
        }
        for RoleChange { revision, node, role } in proposals {
            match self.placement.change_role(seen, &revision, &node, role).await {
                Ok(true) => {
                    tracing::info!("{node} becomes a {role} node");
                    self.changes.fetch_add(1, Relaxed);
                }
                Ok(false) => {}
                Err(error) => tracing::warn!("{node} cannot become a {role} node: {error}"),
            }
        }
    }
}
