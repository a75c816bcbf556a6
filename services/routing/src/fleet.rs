//! The nodes of one revision.

use std::collections::{BTreeMap, BTreeSet};

use tandem_domain::{NodeId, Role};

use crate::entry::{Entry, NodeInfo};
use crate::fleet_latency::FleetLatencyModel;

/// The revision on which a request will run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Serving {
    /// One of its decode nodes.
    pub node: NodeId,
    /// What that node serves. Its pool's size is the one that requests are held to.
    pub info: NodeInfo,
}

#[derive(Default)]
pub struct Fleet {
    /// Slots in the table.
    pub decode: Vec<usize>,
    pub prefill: Vec<usize>,
    /// Decode nodes that are in neither, and serve no name.
    pub draining: Vec<usize>,
    /// A node with `--role auto` that is to prefill, and is in `decode` since no other is.
    pub stand_in: Option<NodeId>,
    /// How each name of a decode node is served.
    pub names: BTreeMap<String, Serving>,
    pub usual: FleetLatencyModel,
}

impl Fleet {
    /// Makes it the fleet of these nodes, with their slots. One with `--role auto` decodes unless it is in
    /// `auto_prefill`.
    pub fn gather<'a>(
        &mut self,
        members: impl Iterator<Item = (usize, &'a Entry)>,
        auto_prefill: &BTreeSet<NodeId>,
    ) {
        let decodes = |entry: &Entry| match entry.info.role {
            Role::Prefill => false,
            Role::Decode => true,
            Role::Auto => entry.is_draining() || !auto_prefill.contains(&entry.id),
        };
        let (mut decode, mut prefill): (Vec<_>, Vec<_>) =
            members.partition(|(_, entry)| decodes(entry));
        let draining = Vec::from_iter(decode.extract_if(.., |(_, entry)| entry.is_draining()));
        prefill.retain(|(_, entry)| !entry.is_draining());
        self.stand_in = None;
        if decode.is_empty() {
            // Every router picks the same one, and none waits for etcd.
            let auto = prefill.iter().filter(|(_, entry)| entry.info.role == Role::Auto);
            self.stand_in = auto.map(|(_, entry)| &entry.id).min().cloned();
            let stands_in = |entry: &Entry| Some(&entry.id) == self.stand_in.as_ref();
            decode.extend(prefill.extract_if(.., |(_, entry)| stands_in(entry)));
        }
        [self.decode, self.prefill, self.draining] = [&decode, &prefill, &draining]
            .map(|nodes| nodes.iter().map(|(slot, _)| *slot).collect());
        self.names.clear();
        let decode = Vec::from_iter(decode.into_iter().map(|(_, entry)| entry));
        let Some(standard) = standard_node(&decode) else { return };
        for Entry { info, .. } in decode {
            for name in &info.names {
                self.names.entry(name.clone()).or_insert_with(|| Serving {
                    node: standard.id.clone(),
                    info: NodeInfo { names: info.names.clone(), ..standard.info.clone() },
                });
            }
        }
    }
}

/// The node whose limits are stated and served: one that holds the whole context, or else the roomiest.
/// Like machines differ a little in their free memory, and an answer with no limit needs a node that
/// holds all that is stated. So among pools within an eighth of the largest, the smallest counts.
fn standard_node<'a>(decode: &[&'a Entry]) -> Option<&'a Entry> {
    let served = |entry: &&Entry| entry.info.limits.served_context();
    let roomiest = decode.iter().copied().max_by_key(served)?;
    let most = served(&roomiest);
    let least = if most == roomiest.info.limits.context { most } else { most - most / 8 };
    decode.iter().copied().filter(|entry| served(entry) >= least).min_by_key(served)
}
