//! When a node changes its role, and which one.

use std::collections::BTreeMap;

use tandem_domain::{NodeId, Role};

use super::capacity::{Capacity, Split};
use super::census::{Census, CountedNode};
use super::mix::MixEstimator;
use crate::RoutingPolicy;


fn k(name: &str, default: f64) -> f64 { std::env::var(name).map_or(default, |v| v.parse().unwrap()) }

/// A move that a router proposes. It holds once the cluster has agreed on it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RoleChange {
    /// The node's revision.
    pub revision: String,
    /// A node with `--role auto`.
    pub node: NodeId,
    /// Prefill or decode.
    pub role: Role,
}

/// Proposes changes of role. Each router has one, and all see the same traffic.
pub struct RoleController {
    policy: RoutingPolicy,
    looked_at: f64,
    revisions: BTreeMap<String, RevisionState>,
}

#[derive(Default)]
struct RevisionState {
    traffic: MixEstimator,
    prefill_nodes: Vec<NodeId>,
    /// The role that has needed another node, and since when.
    shortage: Option<(Role, f64)>,
}

impl RoleController {
    /// For a router with this `policy`.
    pub fn new(policy: RoutingPolicy) -> Self {
        Self { policy, looked_at: 0.0, revisions: BTreeMap::new() }
    }

    /// The seconds from one call of [`Self::decide`] to the next.
    pub fn interval(&self) -> f64 {
        self.policy.role_dwell / 6.0
    }

    /// Proposes at most one change for each revision. It proposes that again until a census shows a change.
    pub fn decide(&mut self, now: f64, censuses: &[Census]) -> Vec<RoleChange> {
        let seconds = now - std::mem::replace(&mut self.looked_at, now);
        let mut earlier = std::mem::take(&mut self.revisions);
        let mut changes = Vec::new();
        for census in censuses {
            let revision = census.revision.clone();
            let mut state = earlier.remove(&revision).unwrap_or_default();
            state.traffic.update(census, seconds, k("MEM", 2.0) * self.policy.role_dwell);
            let chosen = state.decide(now, census, self.policy);
            let change = |(node, role)| RoleChange { revision: revision.clone(), node, role };
            changes.extend(chosen.map(change));
            self.revisions.insert(revision, state);
        }
        changes
    }
}

impl RevisionState {
    fn decide(&mut self, now: f64, census: &Census, policy: RoutingPolicy) -> Option<(NodeId, Role)> {
        let prefill_nodes = Vec::from_iter(census.having(Role::Prefill).map(|node| node.id.clone()));
        if prefill_nodes != self.prefill_nodes {
            self.prefill_nodes = prefill_nodes;
            self.shortage = None;
        }
        if let Some(node) = &census.stand_in {
            return Some((node.clone(), Role::Decode));
        }
        let capacity = self.traffic.mix().and_then(|mix| Capacity::new(census, mix, policy));
        if k("TRACE", 0.0) > 0.0 && let Some(c) = &capacity {
            let n = census.nodes.len();
            eprintln!("{now:.1} p={} {:.2?} {:.0?}", self.prefill_nodes.len(), Vec::from_iter((0..n).map(|p| c.of(Split{prefill: p as f64, decode: (n-p) as f64}))), self.traffic.mix().map(|m| (m.requests, m.prompt.rows, m.answer_tokens, m.context)).unwrap());
        }
        let role = capacity.and_then(|capacity| lacking_role(census, &capacity));
        self.shortage = role.map(|role| match self.shortage {
            Some((earlier, since)) if earlier == role => (role, since),
            _ => (role, now),
        });
        let (role, since) = self.shortage?;
        let node = candidates(census, role).into_iter().next()?;
        (now - since >= policy.role_dwell).then(|| (node.id.clone(), role))
    }
}

/// The role that has to gain nodes on the way to the best split, if that is clearly better than the present one.
///
/// All splits are compared, since a lone prefill node may be worse than both none and several.
fn lacking_role(census: &Census, capacity: &Capacity) -> Option<Role> {
    let present = Split::of(census);
    let best_with_more = |role| {
        let mut split = present;
        let capacities = candidates(census, role).into_iter().map(|node| {
            split = split.after_move(role, node.speed);
            capacity.of(split)
        });
        (role, capacities.fold(0.0, f64::max))
    };
    let options = [Role::Prefill, Role::Decode].map(best_with_more);
    let (role, best) = options.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    (best > k("GAIN", 1.15) * capacity.of(present)).then_some(role)
}

/// The nodes that may take a `role`, beginning with the one that has the least of its old role's work to finish.
fn candidates(census: &Census, role: Role) -> Vec<&CountedNode> {
    let movable = census.nodes.iter().filter(|node| node.is_auto && node.role != role);
    let mut nodes = Vec::from_iter(movable);
    let unfinished = |node: &CountedNode| match node.role {
        Role::Prefill => node.forecast.work.rows,
        _ => node.forecast.work.context,
    };
    nodes.sort_by(|a, b| unfinished(a).total_cmp(&unfinished(b)).then(a.id.cmp(&b.id)));
    if role == Role::Prefill {
        nodes.truncate(census.having(Role::Decode).count().saturating_sub(1));
    }
    nodes
}
