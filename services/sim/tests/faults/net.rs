//! The clock and the network. A call keeps its order in each direction, and calls overtake each other.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use tandem_domain::{Handling, ModelKind, PerModel, Request, SeqId, TokenId};
use tandem_routing::{AttemptFailure, NodeInfo, Report};

use crate::model::Page;

/// Each start of a process has a number of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Party {
    Router(usize),
    Node(usize),
}

pub type Call = usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Done,
    AttemptFailure(AttemptFailure),
    LinkFailed,
}

pub const BROKEN: Ending = Ending::AttemptFailure(AttemptFailure::Failed);

pub enum Message {
    Watch,
    Report(Box<(NodeInfo, Report)>),
    Decode { request: Box<Request>, expects_kv: bool, serial: u64 },
    Prefill { prompt: Vec<TokenId>, handling: Handling, ticket: (usize, SeqId), serial: u64 },
    Accepted(SeqId),
    Tokens(Vec<TokenId>),
    EndHandoff,
    Open(SeqId),
    Grant { held: PerModel<usize>, with_draft: bool },
    Piece { model: ModelKind, layer: usize, places: Range<usize>, pages: Vec<Page> },
    End(Ending),
}

pub enum Event {
    Message(Call, Party, Message),
    StepEnds,
    GiveBack,
    Watch(usize),
    Arrive(usize),
    Cancel(usize),
    Retry(usize),
    Fault,
}

struct Wire {
    ends: [Party; 2],
    /// When the last message to each end arrives.
    clocks: [f64; 2],
    is_cut: bool,
}

pub struct Net {
    pub now: f64,
    pub rng: Rng,
    /// By the bits of their time, and then in the order of their making.
    events: BTreeMap<(u64, u64), (Party, Event)>,
    made: u64,
    wires: Vec<Wire>,
    /// Who cannot reach whom, or anybody, and until when.
    walls: Vec<(Party, Option<Party>, f64)>,
}

impl Net {
    pub fn new(seed: u64) -> Self {
        let (now, events, made, wires, walls) = Default::default();
        Self { now, rng: Rng::with_seed(seed), events, made, wires, walls }
    }

    pub fn at(&mut self, time: f64, party: Party, event: Event) {
        self.made += 1;
        self.events.insert((time.to_bits(), self.made), (party, event));
    }

    pub fn pop(&mut self) -> Option<(Party, Event)> {
        let ((time, _), event) = self.events.pop_first()?;
        self.now = f64::from_bits(time);
        Some(event)
    }

    pub fn open(&mut self, from: Party, to: Party, first: Message) -> Call {
        let call = self.wires.len();
        let ends = [from, to];
        self.wires.push(Wire { ends, clocks: [0.0; 2], is_cut: false });
        match self.walls.iter().any(|wall| wall.2 > self.now && divides(wall.0, wall.1, ends)) {
            true => self.cut(call, 1.0),
            false => self.send(call, from, first),
        }
        call
    }

    pub fn send(&mut self, call: Call, from: Party, message: Message) {
        let scale = if self.rng.u8(..50) == 0 { 0.5 } else { 0.005 };
        let delay = scale * self.rng.f64();
        let wire = &self.wires[call];
        if !wire.is_cut {
            self.deliver(call, usize::from(wire.ends[0] == from), delay, message);
        }
    }

    fn deliver(&mut self, call: Call, end: usize, delay: f64, message: Message) {
        let wire = &mut self.wires[call];
        wire.clocks[end] = wire.clocks[end].max(self.now + delay);
        let time = wire.clocks[end];
        let to = wire.ends[end];
        let from = wire.ends[1 - end];
        self.at(time, to, Event::Message(call, from, message));
    }

    /// Each end finds out by itself, within `notice`.
    fn cut(&mut self, call: Call, notice: f64) {
        if !std::mem::replace(&mut self.wires[call].is_cut, true) {
            for end in 0..2 {
                let delay = notice * self.rng.f64();
                self.deliver(call, end, delay, Message::End(BROKEN));
            }
        }
    }

    pub fn wall_off(&mut self, parties: (Party, Option<Party>), seconds: f64, notice: f64) {
        self.walls.push((parties.0, parties.1, self.now + seconds));
        for call in 0..self.wires.len() {
            if divides(parties.0, parties.1, self.wires[call].ends) {
                self.cut(call, notice);
            }
        }
    }
}

fn divides(one: Party, other: Option<Party>, ends: [Party; 2]) -> bool {
    ends.contains(&one) && other.is_none_or(|other| ends.contains(&other))
}
