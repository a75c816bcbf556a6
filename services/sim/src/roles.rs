//! Nodes with `--role auto`: each router's controller, and the store in which they agree.

use std::collections::BTreeSet;

use tandem_domain::{NodeId, Role};
use tandem_routing::{RoleChange, RoleController, RoutingPolicy, Table};

pub struct AutoRoles {
    /// By router.
    controllers: Vec<RoleController>,
    next_look: f64,
    prefill_nodes: BTreeSet<NodeId>,
    pub changes: u64,
}

impl AutoRoles {
    pub fn new(
        policy: RoutingPolicy,
        prefill_nodes: BTreeSet<NodeId>,
        tables: &mut [Table],
    ) -> Self {
        let controllers = tables.iter().map(|_| RoleController::new(policy)).collect();
        let roles = Self { controllers, next_look: 0.0, prefill_nodes, changes: 0 };
        roles.publish(tables);
        roles
    }

    /// Lets the controllers look, if it is time. Of those that propose a change at once, the first wins.
    pub fn advance(&mut self, now: f64, tables: &mut [Table]) {
        if now < self.next_look {
            return;
        }
        self.next_look = now + self.controllers[0].interval();
        let routers = self.controllers.iter_mut().zip(&*tables);
        let proposals =
            routers.flat_map(|(controller, table)| controller.decide(now, &table.census()));
        let Some(RoleChange { node, role, .. }) = proposals.reduce(|first, _| first) else {
            return;
        };
        match role {
            Role::Prefill => self.prefill_nodes.insert(node),
            _ => self.prefill_nodes.remove(&node),
        };
        self.changes += 1;
        self.publish(tables);
    }

    fn publish(&self, tables: &mut [Table]) {
        tables.iter_mut().for_each(|table| table.set_auto_prefill(self.prefill_nodes.clone()));
    }
}
