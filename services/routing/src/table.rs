//! Sends each request to the nodes that can serve it soonest.

use std::collections::{BTreeMap, BTreeSet};

use tandem_domain::{Limits, NodeId, Role};

/// What a node serves. It never changes while the node lives.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeInfo {
    /// What it does.
    pub role: Role,
    /// What clients call its model. Answers name the first.
    pub names: Vec<String>,
    /// Its revision. KV and tokens move only within one.
    pub revision: String,
    /// What it has room for.
    pub limits: Limits,
}

/// The revision on which a request will run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Serving {
    /// One of its decode nodes, the one with the largest pool.
    pub node: NodeId,
    /// What that node serves.
    pub info: NodeInfo,
    /// The tokens that each of its decode nodes' pools holds.
    pools: Vec<usize>,
}

impl Serving {
    /// The limit on an answer whose request sets none: the rest of the context. If no pool holds
    /// that, it is what every pool with room for the prompt holds, so that such requests do not
    /// all go to the largest.
    pub fn default_answer(&self, prompt: usize) -> usize {
        let Limits { context, pool_tokens, .. } = self.info.limits;
        let smallest = self.pools.iter().copied().filter(|pool| *pool > prompt).min();
        let room = if pool_tokens >= context { context } else { smallest.unwrap_or(0) };
        room.saturating_sub(prompt).max(1)
    }
}

/// Where a request goes. Each node counts it until [`Table::release`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// Generates the answer.
    pub decode: NodeId,
    /// Computes the prompt, unless the decode node is to.
    pub prefill: Option<NodeId>,
}

/// No node can be chosen.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum RouteError {
    #[error(
        "no decode node is available; start one with `tandem node --role decode`, or try again"
    )]
    NoDecodeNode,
    #[error("the model {asked:?} is not served here; set model to one of: {served}")]
    UnknownModel { asked: String, served: String },
    #[error("this cluster serves several models; set model to one of: {served}")]
    Ambiguous { served: String },
}

/// What a node says of itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    /// From all routers.
    pub requests: usize,
    /// The most that its draft may take of its time.
    pub draft_share: f64,
    /// What that took lately.
    pub draft_share_used: f64,
    /// Tokens for each step, for a request that has the node to itself. 0 while unknown.
    pub accept_length: f64,
}

/// The share that a draft needs for a request to get all that it can give.
const AMPLE_SHARE: f64 = 0.25;

/// A node whose draft is untried counts as better than any other, so that it is tried.
const UNTRIED: f64 = 6.0;

/// Speed-ups count in steps of this size, so that nodes that are nearly alike take turns.
const SPEED_STEP: f64 = 0.5;

struct Entry {
    info: NodeInfo,
    /// Requests that this router has there now, which it knows sooner than the node can report.
    ours: usize,
    /// Requests from other routers, at the last report.
    others: usize,
    report: Report,
    last_chosen: u64,
}

impl Entry {
    /// Lower is better: the requests that would share the node, over the speed-up that its draft has budget
    /// for. That fades as the node fills. Nodes of equal cost take turns.
    fn cost(&self) -> (u64, u64) {
        let (requests, Report { draft_share, draft_share_used, accept_length, .. }) =
            (self.ours + self.others, self.report);
        let spare = draft_share - if requests > 0 { draft_share_used } else { 0.0 };
        let accept_length = if accept_length == 0.0 { UNTRIED } else { accept_length };
        let is_decode = self.info.role == Role::Decode;
        let gain = if is_decode {
            (accept_length - 1.0).max(0.0) * (spare / AMPLE_SHARE).clamp(0.0, 1.0)
        } else {
            0.0
        };
        let sharing = (requests + 1) as f64;
        let speed = 1.0 + (gain / sharing / SPEED_STEP).floor() * SPEED_STEP;
        // Positive floats are in the order of their bits.
        ((sharing / speed).to_bits(), self.last_chosen)
    }
}

/// The nodes that one router can reach.
#[derive(Default)]
pub struct Table {
    nodes: BTreeMap<NodeId, Entry>,
    choices: u64,
}

impl Table {
    /// Adds a node, unless it is known.
    pub fn insert(&mut self, id: NodeId, info: NodeInfo) {
        self.nodes.entry(id).or_insert(Entry {
            info,
            ours: 0,
            others: 0,
            report: Report::default(),
            last_chosen: 0,
        });
    }

    /// Drops a node that failed or left.
    pub fn remove(&mut self, id: &NodeId) {
        self.nodes.remove(id);
    }

    /// Takes a node's latest report.
    pub fn report(&mut self, id: &NodeId, report: Report) {
        if let Some(entry) = self.nodes.get_mut(id) {
            (entry.others, entry.report) = (report.requests.saturating_sub(entry.ours), report);
        }
    }

    /// A request that [`Self::route`] sent to this node has left it.
    pub fn release(&mut self, id: &NodeId) {
        if let Some(entry) = self.nodes.get_mut(id) {
            entry.ours = entry.ours.saturating_sub(1);
        }
    }

    /// Each name that some decode node serves, with the shortest context among those.
    pub fn models(&self) -> BTreeMap<&str, usize> {
        let mut models = BTreeMap::new();
        for Entry { info, .. } in
            self.nodes.values().filter(|entry| entry.info.role == Role::Decode)
        {
            for name in &info.names {
                let context = models.entry(name.as_str()).or_insert(usize::MAX);
                *context = info.limits.context.min(*context);
            }
        }
        models
    }

    /// Counts one more request on this node, as [`Self::route`] does. Returns whether it is there.
    pub fn claim(&mut self, id: &NodeId) -> bool {
        self.nodes.get_mut(id).map(|entry| entry.ours += 1).is_some()
    }

    /// Picks the revision for a request to `model`, which may be empty if there is only one.
    pub fn serving(&self, model: &str) -> Result<Serving, RouteError> {
        let decoders = || self.nodes.iter().filter(|(_, entry)| entry.info.role == Role::Decode);
        let names: BTreeSet<_> = self.models().into_keys().collect();
        let served = || Vec::from_iter(names.iter().copied()).join(", ");
        // One checkpoint under two paths is still one model.
        let revisions: BTreeSet<_> = decoders().map(|(_, entry)| &entry.info.revision).collect();
        if model.is_empty() && names.len() > 1 && revisions.len() > 1 {
            return Err(RouteError::Ambiguous { served: served() });
        }
        let candidates = decoders().filter(|(_, entry)| {
            model.is_empty() || entry.info.names.iter().any(|name| name == model)
        });
        let Some(best) = candidates.min_by_key(|(_, entry)| entry.cost()) else {
            return Err(match names.is_empty() {
                true => RouteError::NoDecodeNode,
                false => RouteError::UnknownModel {
                    asked: model.chars().take(200).collect(),
                    served: served(),
                },
            });
        };
        let peers = decoders().filter(|(_, entry)| entry.info.revision == best.1.info.revision);
        let pools = peers.clone().map(|(_, entry)| entry.info.limits.pool_tokens).collect();
        let (node, roomiest) = peers.max_by_key(|(_, e)| e.info.limits.pool_tokens).unwrap_or(best);
        let info = NodeInfo { names: best.1.info.names.clone(), ..roomiest.info.clone() };
        Ok(Serving { node: node.clone(), info, pools })
    }

    /// Chooses among the nodes of `revision` that are not in `avoid`, for a prompt and an answer
    /// of these lengths. With no prefill node to be had, the decode node computes the prompt.
    pub fn route(
        &mut self,
        revision: &str,
        (prompt, answer): (usize, usize),
        disaggregate: bool,
        avoid: &[NodeId],
    ) -> Result<Route, RouteError> {
        let mut choose = |role: Role, tokens: usize| {
            let fits = |info: &NodeInfo| {
                info.role == role && info.revision == revision && info.limits.pool_tokens >= tokens
            };
            let candidates =
                self.nodes.iter_mut().filter(|(id, e)| fits(&e.info) && !avoid.contains(id));
            let (id, entry) = candidates.min_by_key(|(_, entry)| entry.cost())?;
            self.choices += 1;
            (entry.ours, entry.last_chosen) = (entry.ours + 1, self.choices);
            Some(id.clone())
        };
        let decode = choose(Role::Decode, prompt + answer).ok_or(RouteError::NoDecodeNode)?;
        // The decode node computes the last token, so a prompt of one has no KV to move.
        let prefill = (disaggregate && prompt > 1).then(|| choose(Role::Prefill, prompt)).flatten();
        Ok(Route { decode, prefill })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(name: &str) -> NodeId {
        NodeId(name.into())
    }

    /// Nodes as (id, revision, pool). The first letter of an id is its role.
    fn table(nodes: &[(&str, &str, usize)]) -> Table {
        let mut table = Table::default();
        for (name, revision, pool_tokens) in nodes.iter().copied() {
            let role = if name.starts_with('p') { Role::Prefill } else { Role::Decode };
            let limits = Limits { vocab: 9, context: 999, pool_tokens };
            let names = vec![format!("model-{revision}")];
            table.insert(id(name), NodeInfo { role, names, revision: revision.into(), limits });
        }
        table
    }

    fn decode(table: &mut Table) -> String {
        table.route("a", (5, 5), true, &[]).unwrap().decode.0
    }

    #[test]
    fn equal_nodes_take_turns_and_busy_ones_are_passed_over() {
        let mut table = table(&[("d1", "a", 99), ("d2", "a", 99)]);
        assert_eq!([(); 3].map(|()| decode(&mut table)), ["d1", "d2", "d1"]);
        table.release(&id("d1"));
        table.report(&id("d2"), Report { requests: 4, ..Report::default() });
        assert_eq!([(); 4].map(|()| decode(&mut table)), ["d1", "d1", "d1", "d2"]);
    }

    #[test]
    fn a_good_draft_with_budget_to_spare_draws_requests_until_the_node_fills() {
        let good =
            Report { requests: 0, draft_share: 0.35, draft_share_used: 0.0, accept_length: 3.2 };
        for worse in [Report { accept_length: 1.2, ..good }, Report { draft_share: 0.02, ..good }] {
            let mut table = table(&[("d1", "a", 99), ("d2", "a", 99)]);
            table.report(&id("d1"), worse);
            table.report(&id("d2"), good);
            assert_eq!([(); 3].map(|()| decode(&mut table)), ["d2", "d1", "d2"]);
            let later = Vec::from_iter((0..37).map(|_| decode(&mut table)));
            assert_eq!(later.iter().filter(|node| *node == "d1").count(), 19);
        }
        let mut table = table(&[("d1", "a", 99), ("d2", "a", 99)]);
        table.report(&id("d1"), Report { requests: 1, draft_share_used: 0.33, ..good });
        table.report(&id("d2"), Report { requests: 1, draft_share_used: 0.1, ..good });
        assert_eq!(decode(&mut table), "d2");
    }

    #[test]
    fn nodes_must_have_the_revision_and_the_room() {
        let mut table =
            table(&[("d1", "a", 20), ("d2", "a", 99), ("p1", "b", 99), ("p2", "a", 30)]);
        assert_eq!(table.serving("").unwrap().info.limits.pool_tokens, 99);
        let mut route = |prompt, avoid: &[NodeId]| table.route("a", (prompt, 1), true, avoid);
        assert_eq!(route(30, &[]), Ok(Route { decode: id("d2"), prefill: Some(id("p2")) }));
        assert_eq!(route(31, &[]), Ok(Route { decode: id("d2"), prefill: None }));
        assert_eq!(route(1, &[]), Ok(Route { decode: id("d1"), prefill: None }));
        assert_eq!(route(31, &[id("d2")]), Err(RouteError::NoDecodeNode));
    }

    #[test]
    fn an_answer_with_no_limit_gets_the_context_or_else_what_every_pool_holds() {
        let small = table(&[("d1", "a", 64), ("d2", "a", 80)]).serving("").unwrap();
        assert_eq!([10, 70, 90].map(|prompt| small.default_answer(prompt)), [54, 10, 1]);
        let mixed = table(&[("d1", "a", 64), ("d2", "a", 2000)]).serving("").unwrap();
        assert_eq!(mixed.default_answer(10), 989);
    }

    #[test]
    fn a_model_must_be_named_where_there_are_several() {
        let table = table(&[("d1", "a", 9), ("d2", "b", 9)]);
        assert_eq!(table.serving("model-b").unwrap().node, id("d2"));
        assert!(matches!(table.serving(""), Err(RouteError::Ambiguous { .. })));
        assert!(table.serving("x").unwrap_err().to_string().ends_with("model-a, model-b"));
        assert_eq!(Table::default().serving("x"), Err(RouteError::NoDecodeNode));
    }
}
