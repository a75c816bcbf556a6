//! When a node changes its role, and which one.

use std::collections::BTreeMap;

use tandem_domain::{NodeId, Role};

use super::capacity::{Capacity, Split};
use super::census::{Census, CountedNode};
use super::mix::MixEstimator;
use crate::RoutingPolicy;

/// In each dwell time.
const LOOKS: f64 = 6.0;
/// The dwell times over which traffic is averaged.
const MEMORY: f64 = 2.0;
/// How many times as much the best split has to serve: on a full cluster, and on one with room to spare.
const LEAST_GAIN: f64 = 1.15;
const UNHURRIED_GAIN: f64 = 2.0;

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
    shortage: Option<Shortage>,
}

/// A role that has too few nodes.
#[derive(Clone, Copy)]
struct Shortage {
    role: Role,
    /// When it began, or when the roles last changed.
    since: f64,
    /// Whether the roles have changed since it began.
    is_being_met: bool,
}

impl RoleController {
    /// For a router with this `policy`.
    pub fn new(policy: RoutingPolicy) -> Self {
        Self { policy, looked_at: 0.0, revisions: BTreeMap::new() }
    }

    /// The seconds from one call of [`Self::decide`] to the next.
    pub fn interval(&self) -> f64 {
        self.policy.role_dwell / LOOKS
    }

    /// Proposes at most one change for each revision. It proposes that again until a census shows a change.
    pub fn decide(&mut self, now: f64, censuses: &[Census]) -> Vec<RoleChange> {
        let seconds = now - std::mem::replace(&mut self.looked_at, now);
        let mut earlier = std::mem::take(&mut self.revisions);
        let mut changes = Vec::new();
        for census in censuses {
            let mut state = earlier.remove(&census.revision).unwrap_or_default();
            state.traffic.update(census, seconds, MEMORY * self.policy.role_dwell);
            changes.extend(state.decide(now, census, self.policy));
            self.revisions.insert(census.revision.clone(), state);
        }
        changes
    }
}

impl RevisionState {
    fn decide(&mut self, now: f64, census: &Census, policy: RoutingPolicy) -> Option<RoleChange> {
        let change = |node: &NodeId, role| RoleChange {
            revision: census.revision.clone(),
            node: node.clone(),
            role,
        };
        self.note_roles(now, census);
        if let Some(node) = &census.stand_in {
            return Some(change(node, Role::Decode));
        }
        let capacity = self.traffic.mix().and_then(|mix| Capacity::new(census, mix, policy));
        self.shortage = capacity.and_then(|capacity| self.find_shortage(now, census, &capacity));
        let Shortage { role, since, .. } = self.shortage?;
        let node = *candidates(census, role).first()?;
        (now - since >= policy.role_dwell).then(|| change(&node.id, role))
    }

    /// Whoever made a change, the next one waits for a dwell time.
    fn note_roles(&mut self, now: f64, census: &Census) {
        let nodes = Vec::from_iter(census.having(Role::Prefill).map(|node| node.id.clone()));
        if nodes != self.prefill_nodes {
            self.prefill_nodes = nodes;
            let renewed = |shortage| Shortage { since: now, is_being_met: true, ..shortage };
            self.shortage = self.shortage.map(renewed);
        }
    }

    /// The role that has to gain nodes on the way to the best split, if that is clearly better than the present one.
    fn find_shortage(&self, now: f64, census: &Census, capacity: &Capacity) -> Option<Shortage> {
        let options = [Role::Prefill, Role::Decode]
            .map(|role| (role, best_with_more(role, census, capacity)));
        let (role, best) = options.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
        let ongoing = self.shortage.filter(|shortage| shortage.role == role);
        let shortage = ongoing.unwrap_or(Shortage { role, since: now, is_being_met: false });
        let present = capacity.of(Split::of(census));
        // The mix of light traffic is noisy, and nothing is lost by staying while there is room.
        let gain = match shortage.is_being_met {
            true => LEAST_GAIN,
            false => present.clamp(LEAST_GAIN, UNHURRIED_GAIN),
        };
        (best > gain * present).then_some(shortage)
    }
}

/// The most that any split serves in which a `role` has more nodes. One more is not enough to look at, since a lone
/// prefill node may be worse than both none and several.
fn best_with_more(role: Role, census: &Census, capacity: &Capacity) -> f64 {
    let mut split = Split::of(census);
    let capacities = candidates(census, role).into_iter().map(|node| {
        split = split.after_move(role, node.speed);
        capacity.of(split)
    });
    capacities.fold(0.0, f64::max)
}

/// The nodes that may take a `role`, beginning with the one that has the least of its old role's work to finish.
/// One decode node always stays.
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
