//! A copy of what decides the roles, so that a decision does not hold up the table.

use tandem_domain::{Forecast, LatencyModel, NodeId, Role};

use crate::Table;

/// The nodes of one revision that take new work, if any of them has `--role auto`.
pub struct Census {
    pub(super) revision: String,
    /// The costs that they have in common.
    pub(super) latency: LatencyModel,
    pub(super) nodes: Vec<CountedNode>,
    /// The node that decodes only because no other does.
    pub(super) stand_in: Option<NodeId>,
}

pub(super) struct CountedNode {
    pub id: NodeId,
    /// Prefill or decode.
    pub role: Role,
    pub is_auto: bool,
    /// 1 for a node with the common costs.
    pub speed: f64,
    pub pool_tokens: usize,
    pub forecast: Forecast,
}

impl Census {
    pub(super) fn having(&self, role: Role) -> impl Iterator<Item = &CountedNode> {
        self.nodes.iter().filter(move |node| node.role == role)
    }
}

impl Table {
    /// For the [`RoleController`](super::RoleController).
    pub fn census(&self) -> Vec<Census> {
        let mut censuses = Vec::new();
        for (revision, fleet) in &self.fleets {
            let count = |slot: &usize, role| {
                let entry = self.entry(*slot);
                CountedNode {
                    id: entry.id.clone(),
                    role,
                    is_auto: entry.info.role == Role::Auto,
                    speed: fleet.usual.slowness(entry.forecast()).recip(),
                    pool_tokens: entry.info.limits.pool_tokens,
                    forecast: entry.forecast().clone(),
                }
            };
            let mut slots = fleet.decode.iter().chain(&fleet.prefill);
            if !slots.any(|slot| self.entry(*slot).info.role == Role::Auto) {
                continue;
            }
            let decode = fleet.decode.iter().map(|slot| count(slot, Role::Decode));
            let prefill = fleet.prefill.iter().map(|slot| count(slot, Role::Prefill));
            censuses.push(Census {
                revision: revision.clone(),
                latency: fleet.usual.latency().clone(),
                nodes: decode.chain(prefill).collect(),
                stand_in: fleet.stand_in.clone(),
            });
        }
        censuses
    }
}
