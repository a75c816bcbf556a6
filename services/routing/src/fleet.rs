//! The nodes of one revision.

use std::collections::{BTreeMap, BTreeSet};

use tandem_domain::{Limits, NodeId, Role};

use crate::entry::{Entry, NodeInfo};
use crate::usual::Usual;

/// The revision on which a request will run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Serving {
    /// One of its decode nodes, the one with the largest pool.
    pub node: NodeId,
    /// What that node serves.
    pub info: NodeInfo,
    /// The sizes of its decode nodes' pools, in tokens.
    pools: BTreeSet<usize>,
}

impl Serving {
    /// The limit on an answer whose request sets none: the rest of the context. If no pool holds
    /// that, it is what every pool with room for the prompt holds, so that such requests do not
    /// all go to the largest.
    pub fn default_answer(&self, prompt: usize) -> usize {
        let Limits { context, pool_tokens, .. } = self.info.limits;
        let smallest = self.pools.range(prompt + 1..).next().copied();
        let room = if pool_tokens >= context { context } else { smallest.unwrap_or(0) };
        room.saturating_sub(prompt).max(1)
    }
}

#[derive(Default)]
pub struct Fleet {
    /// Slots in the table.
    pub decode: Vec<usize>,
    pub prefill: Vec<usize>,
    /// Decode nodes that are in neither, and serve no name.
    pub draining: Vec<usize>,
    /// For each name of a decode node: the shortest context among those, and how it is served.
    pub names: BTreeMap<String, (usize, Serving)>,
    pub usual: Usual,
}

impl Fleet {
    /// Makes it the fleet of these nodes, with their slots.
    pub fn gather<'a>(&mut self, members: impl Iterator<Item = (usize, &'a Entry)>) {
        let (mut decode, mut prefill): (Vec<_>, Vec<_>) =
            members.partition(|(_, entry)| entry.info.role == Role::Decode);
        let draining = Vec::from_iter(decode.extract_if(.., |(_, entry)| entry.is_draining()));
        prefill.retain(|(_, entry)| !entry.is_draining());
        [self.decode, self.prefill, self.draining] = [&decode, &prefill, &draining]
            .map(|nodes| nodes.iter().map(|(slot, _)| *slot).collect());
        self.names.clear();
        let (decode, pool) =
            (decode.iter().map(|(_, e)| *e), |e: &Entry| e.info.limits.pool_tokens);
        let Some(roomiest) = decode.clone().max_by_key(|entry| pool(entry)) else { return };
        let pools = BTreeSet::from_iter(decode.clone().map(pool));
        for Entry { info, .. } in decode {
            for name in &info.names {
                let (context, _) = self.names.entry(name.clone()).or_insert_with(|| {
                    let info = NodeInfo { names: info.names.clone(), ..roomiest.info.clone() };
                    (usize::MAX, Serving { node: roomiest.id.clone(), info, pools: pools.clone() })
                });
                *context = info.limits.context.min(*context);
            }
        }
    }
}
