//! What the nodes did in a whole run.

use tandem_domain::Tier;
use tandem_scheduler::Scheduler;

use super::state::Cluster;
use crate::node::Node;

/// How the nodes spent their time.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Usage {
    /// The part of the run in which a prefill node was in a step.
    pub prefill_busy: f64,
    /// The part of the run in which a decode node was in a step.
    pub decode_busy: f64,
    /// The part of the run in which a prefill node's link was sending.
    pub link_busy: f64,
    /// The draft's part of the decode nodes' steps.
    pub draft_share: f64,
    /// Tokens of prompts, and of preempted answers, that all nodes computed.
    pub computed_tokens: u64,
    /// Tokens that they loaded from their host tiers.
    pub host_loaded_tokens: u64,
    /// Tokens that they loaded from their disks.
    pub disk_loaded_tokens: u64,
    /// Tokens that a tier had, and that were computed since that was faster.
    pub declined_tokens: u64,
    /// Times that an answer lost its blocks.
    pub preemptions: u64,
    /// Times that a node with `--role auto` changed its role. The other figures go by the role that it started in.
    #[serde(skip)]
    pub role_changes: u64,
}

impl<O> Cluster<'_, O> {
    pub(super) fn usage(&self) -> Usage {
        let (prefill, decode) = self.nodes.split_at(self.setup.prefill_nodes);
        let seconds = |nodes: &[Node]| {
            let times = nodes.iter().map(|node| node.engine.scheduler.totals().times);
            times.fold([0.0; 2], |[all, draft], t| {
                [all + (t.draft + t.target).as_secs_f64(), draft + t.draft.as_secs_f64()]
            })
        };
        let share = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        let [busy, drafting] = seconds(decode);
        let total = |count: fn(&Scheduler) -> u64| {
            self.nodes.iter().map(|node| count(&node.engine.scheduler)).sum()
        };
        Usage {
            computed_tokens: total(|node| node.totals().computed_tokens),
            host_loaded_tokens: total(|node| node.load().tiers[Tier::Host].loaded_tokens),
            disk_loaded_tokens: total(|node| node.load().tiers[Tier::Disk].loaded_tokens),
            declined_tokens: total(|node| {
                node.load().tiers.0.iter().map(|tier| tier.declined_tokens).sum()
            }),
            prefill_busy: share(seconds(prefill)[0], self.last_end * prefill.len() as f64),
            decode_busy: share(busy, self.last_end * decode.len() as f64),
            link_busy: share(self.link_seconds, self.last_end * prefill.len() as f64),
            draft_share: share(drafting, busy),
            preemptions: decode.iter().map(|node| node.engine.scheduler.totals().preemptions).sum(),
            role_changes: self.front.auto_roles.as_ref().map_or(0, |roles| roles.changes),
        }
    }
}
