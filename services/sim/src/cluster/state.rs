//! The nodes, the requests on their way, and the events to come.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::convert::Infallible;

use tandem_core::Command;
use tandem_domain::{Limits, PerGroup, SeqId};
use tandem_kv_cache::PullReservation;
use tandem_scheduler::Imported;

use super::link::Link;
use crate::front::{Front, Placement};
use crate::node::Node;
use crate::{Load, Profile, Setup};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    Due {
        session: usize,
        turn: usize,
    },
    StepEnds {
        node: usize,
    },
    Transferred {
        seq: SeqId,
    },
    Pulled {
        seq: SeqId,
    },
    /// A node that is idle has mail, or a copy of its tiers has ended. It comes last, so that what is due together starts together.
    Wake {
        node: usize,
    },
}

/// A request on its way.
pub struct Flight {
    pub session: usize,
    pub turn: usize,
    pub decode: Placement,
    pub prefill: Option<Placement>,
    pub transfer: Transfer,
}

#[derive(Default)]
pub struct Transfer {
    pub reserved_at: f64,
    /// What the decode node has, and what it will have.
    pub held: PerGroup<usize>,
    pub goal: PerGroup<usize>,
    /// The tokens that the prefill node did not have to compute.
    pub sender_cached: usize,
    pub began_at: f64,
    pub bytes: u64,
}

/// A prefix on its way from a peer.
pub struct Pull {
    pub node: usize,
    pub peer: usize,
    pub reservation: Box<PullReservation>,
    pub asked_at: f64,
    /// What it brings, once the peer has answered.
    pub pulled: Imported,
}

pub struct Cluster<'a, O> {
    /// The decode nodes' profile. The prefill nodes' has the same layers and KV.
    pub profile: &'a Profile,
    pub setup: Setup,
    pub link: Link,
    pub load: Load<'a>,
    pub observer: &'a mut O,
    /// The prefill nodes come first. A node's id is its index.
    pub nodes: Vec<Node<'a>>,
    pub front: Front,
    pub limits: Limits,
    pub flights: HashMap<SeqId, Flight>,
    pub pulls: HashMap<SeqId, Pull>,
    pub requests: u64,
    pub sessions: usize,
    /// Times by their bits, which are in the same order.
    pub events: BinaryHeap<Reverse<(u64, Event)>>,
    pub now: f64,
    /// When the last request ended. Stores to the tiers may go on after it.
    pub last_end: f64,
    pub link_seconds: f64,
}

impl<O> Cluster<'_, O> {
    pub fn at(&mut self, time: f64, event: Event) {
        self.events.push(Reverse((time.max(self.now).abs().to_bits(), event)));
    }

    pub fn send(&mut self, node: usize, seq: SeqId, command: Command<Infallible>) {
        if self.nodes[node].mailbox.is_empty() && !self.nodes[node].engine.is_busy() {
            self.at(self.now, Event::Wake { node });
        }
        self.nodes[node].mailbox.push((seq, command));
    }

    pub fn flight(&mut self, seq: SeqId) -> &mut Flight {
        self.flights.get_mut(&seq).expect("nodes speak only of requests on their way")
    }
}
