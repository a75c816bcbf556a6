//! Changes of role at random, which each router hears of late and in its own order.

use std::collections::BTreeSet;

use tandem_domain::NodeId;

use crate::ACTION;
use crate::net::{Event, Net, Party};

/// More than a run starts with, so that successors change their roles too.
const NODES: usize = 8;
const CHANGES: usize = 40;
const LONGEST_DELAY: f64 = 0.5;

/// Unlike a controller, this may leave no decode node, and may move a node straight back.
pub fn schedule_changes(routers: usize, net: &mut Net) {
    let mut prefill = BTreeSet::new();
    for change in 0..CHANGES {
        let node = NodeId(net.rng.usize(..NODES).to_string());
        if !prefill.remove(&node) {
            prefill.insert(node);
        }
        let agreed_at = ACTION.start + (ACTION.end - ACTION.start) * change as f64 / CHANGES as f64;
        for router in 0..routers {
            let heard_at = agreed_at + LONGEST_DELAY * net.rng.f64();
            net.at(heard_at, Party::Router(router), Event::Roles(prefill.clone()));
        }
    }
}
