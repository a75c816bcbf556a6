//! The network: carries requests and messages between nodes, in the order of time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::convert::Infallible;
use std::ops::ControlFlow::{self, Continue};
use std::time::Duration;

use fastrand::Rng;
use tandem_core::Command;
use tandem_domain::TokenId;
use tandem_domain::{
    Blocks, GroupId, Limits, PerGroup, Request, RequestError, RequestStats, SeqId,
};
use tandem_kv_cache::Handoff;
use tandem_scheduler::{Imported, Output};

use crate::executor::OUTPUT_TOKEN;
use crate::front::{Front, Placement};
use crate::node::Node;
use crate::{Control, Load, Observer, Profile, Profiles, Segment, Setup, Usage};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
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
    /// A node that is idle has mail. It comes last, so that what is due together starts together.
    Wake {
        node: usize,
    },
}

/// A request on its way.
struct Flight {
    session: usize,
    turn: usize,
    decode: Placement,
    prefill: Option<Placement>,
    transfer: Transfer,
}

#[derive(Default)]
struct Transfer {
    reserved_at: f64,
    /// What the decode node has, and what it will have.
    held: PerGroup<usize>,
    goal: PerGroup<usize>,
    began_at: f64,
    bytes: u64,
}

/// Bytes of KV a second. A handoff goes from rank to rank, so it has a link for each rank of the narrower node.
#[derive(Clone, Copy)]
struct Link {
    /// In one handoff.
    handoff_rate: f64,
    /// In all handoffs from one prefill node.
    sending_rate: f64,
    /// In all handoffs to one decode node.
    receiving_rate: f64,
}

impl Link {
    fn new(Profiles { prefill, decode }: Profiles<'_>, bytes_per_second: f64) -> Self {
        // Ranks that share a KV head each receive it.
        let each = bytes_per_second / decode.ranks.kv_copies as f64;
        Self {
            handoff_rate: each * prefill.ranks.count.min(decode.ranks.count) as f64,
            sending_rate: each * prefill.ranks.count as f64,
            receiving_rate: each * decode.ranks.count as f64,
        }
    }
}

struct Cluster<'a, O> {
    /// The decode nodes' profile. The prefill nodes' has the same layers and KV.
    profile: &'a Profile,
    setup: Setup,
    link: Link,
    load: Load<'a>,
    observer: &'a mut O,
    /// The prefill nodes come first. A node's id is its index.
    nodes: Vec<Node<'a>>,
    front: Front,
    limits: Limits,
    flights: HashMap<SeqId, Flight>,
    requests: u64,
    sessions: usize,
    /// Times by their bits, which are in the same order.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    now: f64,
    link_seconds: f64,
}

/// Serves the whole load, unless the observer ends it sooner.
pub fn simulate<'a>(
    profiles: impl Into<Profiles<'a>>,
    setup: Setup,
    load: Load<'_>,
    observer: &mut impl Observer,
) -> Usage {
    simulate_with(profiles, setup, Control::default(), load, observer)
}

/// Simulates a cluster with other routing or admission than Tandem's.
pub fn simulate_with<'a>(
    profiles: impl Into<Profiles<'a>>,
    setup: Setup,
    control: Control,
    load: Load<'_>,
    observer: &mut impl Observer,
) -> Usage {
    let profiles = profiles.into();
    let profile = profiles.decode;
    assert!(setup.decode_nodes > 0 && (setup.draft_tokens == 0 || profile.draft.is_some()));
    let max_queue = control.max_queue.unwrap_or(usize::MAX);
    let mut rng = Rng::with_seed(1);
    let prefill = std::iter::repeat_n(profiles.prefill, setup.prefill_nodes);
    let decode = std::iter::repeat_n(profiles.decode, setup.decode_nodes);
    let node = |profile| Node::new(profile, &setup, max_queue, rng.fork());
    let nodes = Vec::from_iter(prefill.chain(decode).map(node));
    let limits = nodes[setup.prefill_nodes].limits;
    let link = Link::new(profiles, setup.link_bytes_per_second);
    let token_bytes = profile.kv_bytes_per_token(setup.draft_tokens > 0) as f64;
    let front = Front::new(control, &nodes, setup.prefill_nodes, token_bytes / link.handoff_rate);
    let mut cluster = Cluster {
        profile,
        setup,
        link,
        load,
        observer,
        nodes,
        front,
        limits,
        flights: Default::default(),
        requests: Default::default(),
        sessions: Default::default(),
        events: Default::default(),
        now: Default::default(),
        link_seconds: Default::default(),
    };
    let _ = cluster.run();
    cluster.usage()
}

fn tokens_of(Segment { id, len }: Segment) -> impl Iterator<Item = TokenId> {
    let mut rng = Rng::with_seed(id);
    (0..len).map(move |_| TokenId(rng.u32(..)))
}

impl<O: Observer> Cluster<'_, O> {
    fn run(&mut self) -> ControlFlow<()> {
        (0..self.load.concurrency.unwrap_or(1).min(self.load.sessions.len()))
            .for_each(|_| self.next_session());
        while let Some(Reverse((time, event))) = self.events.pop() {
            self.now = f64::from_bits(time);
            match event {
                Event::Due { session, turn } => self.arrive(session, turn)?,
                Event::Transferred { seq } => self.end_transfer(seq),
                Event::Wake { node } => self.work(node)?,
                Event::StepEnds { node } => {
                    self.nodes[node].collect();
                    self.deliver(node)?;
                    self.work(node)?;
                }
            }
        }
        assert!(self.flights.is_empty(), "the cluster is stuck");
        Continue(())
    }

    fn at(&mut self, time: f64, event: Event) {
        self.events.push(Reverse((time.max(self.now).abs().to_bits(), event)));
    }

    fn next_session(&mut self) {
        if let Some(session) = self.load.sessions.get(self.sessions) {
            let due =
                if self.load.concurrency.is_some() { 0.0 } else { session.at / self.load.speed };
            self.at(due, Event::Due { session: self.sessions, turn: 0 });
            self.sessions += 1;
        }
    }

    fn send(&mut self, node: usize, seq: SeqId, command: Command<Infallible>) {
        if self.nodes[node].mailbox.is_empty() && !self.nodes[node].engine.is_busy() {
            self.at(self.now, Event::Wake { node });
        }
        self.nodes[node].mailbox.push((seq, command));
    }

    fn arrive(&mut self, session: usize, turn: usize) -> ControlFlow<()> {
        if turn == 0 && self.load.concurrency.is_none() {
            self.next_session();
        }
        let turns = &self.load.sessions[session].turns[..=turn];
        let mut prompt = Vec::new();
        for (number, earlier) in turns.iter().enumerate() {
            earlier.input.iter().for_each(|segment| prompt.extend(tokens_of(*segment)));
            prompt.extend(std::iter::repeat_n(
                OUTPUT_TOKEN,
                if number < turn { earlier.output as usize } else { 0 },
            ));
        }
        let seq = SeqId(self.requests);
        let request = Request::new(prompt, turns[turn].output as usize);
        self.requests += 1;
        self.observer.due(self.now, session, turn, request.prompt.len());
        if let Err(refusal) = request.check(&self.limits) {
            return self.finish(seq, session, turn, Err(refusal));
        }
        let Some((decode, prefill)) =
            self.front.admit(self.now, session, &request, &mut self.nodes)
        else {
            if self.load.concurrency.is_some() {
                self.next_session();
            }
            self.observer.refused(self.now, seq.0 as usize);
            return Continue(());
        };
        if let Some(Placement { node, handling, .. }) = prefill {
            self.send(
                node,
                seq,
                Command::Export {
                    prompt: request.prompt.clone(),
                    handling,
                    peer: decode.node as u64,
                },
            );
        }
        let request = Request { handling: decode.handling, ..request };
        self.send(
            decode.node,
            seq,
            Command::Generate {
                request: request.into(),
                processor: None,
                expects_kv: prefill.is_some(),
            },
        );
        self.flights
            .insert(seq, Flight { session, turn, decode, prefill, transfer: Transfer::default() });
        Continue(())
    }

    fn work(&mut self, node: usize) -> ControlFlow<()> {
        if self.nodes[node].engine.is_busy() {
            return Continue(());
        }
        if let Some(seconds) = self.nodes[node].submit() {
            self.at(self.now + seconds, Event::StepEnds { node });
        }
        self.deliver(node)
    }

    fn flight(&mut self, seq: SeqId) -> &mut Flight {
        self.flights.get_mut(&seq).expect("nodes speak only of requests on their way")
    }

    fn deliver(&mut self, node: usize) -> ControlFlow<()> {
        while let Some((seq, output)) = self.nodes[node].engine.scheduler.poll() {
            match output {
                Output::NeedsReservation => {
                    let decode = self.flight(seq).decode.node;
                    self.send(decode, seq, Command::Reserve);
                }
                Output::Reserved(handoff) => self.reserved(seq, &handoff),
                Output::Exporting(Handoff { goal, .. }) => {
                    let now = self.now;
                    let transfer = &mut self.flight(seq).transfer;
                    transfer.goal = goal;
                    transfer.began_at = now;
                }
                Output::Exported(computed) => self.export(seq, &computed),
                Output::Tokens { tokens, stats, finish } => {
                    self.observer.tokens(self.now, seq.0 as usize, tokens.len());
                    if let Some(flight) = finish.and_then(|_| self.flights.remove(&seq)) {
                        self.front.release(&flight.decode);
                        self.finish(seq, flight.session, flight.turn, Ok(stats))?;
                    }
                }
                Output::Scores(_) | Output::Failed(_) => {
                    unreachable!("nothing is scored, and no step fails")
                }
            }
        }
        Continue(())
    }

    fn reserved(&mut self, seq: SeqId, Handoff { computed, goal, .. }: &Handoff) {
        let now = self.now;
        let flight = self.flight(seq);
        flight.transfer =
            Transfer { reserved_at: now, held: computed.clone(), ..Transfer::default() };
        match flight
            .prefill
            .as_ref()
            .map(|assignment| assignment.node)
            .filter(|_| computed[GroupId::PRIMARY] < goal[GroupId::PRIMARY])
        {
            Some(prefill) => self.send(
                prefill,
                seq,
                Command::Grant(goal.ids().filter(|group| goal[*group] > 0).collect()),
            ),
            None => self.at(now, Event::Transferred { seq }),
        }
    }

    /// An export has been computed. Its KV left meanwhile, if the link was free, so
    /// that only the last layer has to follow.
    fn export(&mut self, seq: SeqId, computed: &PerGroup<usize>) {
        let Self { profile, link, now, .. } = *self;
        let Flight { transfer, prefill, decode, .. } =
            self.flights.get_mut(&seq).expect("it is on its way");
        for (group, token_bytes) in transfer.goal.ids().zip(profile.kv_bytes_by_group()) {
            let goal = &mut transfer.goal[group];
            if computed[group] < *goal {
                *goal = Blocks::filled_by(computed[group]).tokens();
            }
            transfer.bytes += goal.saturating_sub(transfer.held[group]) as u64 * token_bytes;
        }
        let prefill = prefill.as_ref().expect("it was exported").node;
        let began_at = transfer.began_at;
        let layers = profile.target.layers as f64;
        let sent_from = |start: f64, seconds: f64| (start + seconds).max(now + seconds / layers);
        let seconds = transfer.bytes as f64 / link.sending_rate;
        let link_free = &mut self.nodes[prefill].link_free;
        *link_free = sent_from(link_free.max(began_at), seconds);
        let sent_at = link_free.max(sent_from(began_at, transfer.bytes as f64 / link.handoff_rate));
        let link_free = &mut self.nodes[decode.node].link_free;
        *link_free = link_free.max(began_at) + transfer.bytes as f64 / link.receiving_rate;
        let received_at = *link_free;
        self.link_seconds += seconds;
        self.at(sent_at.max(received_at), Event::Transferred { seq });
    }

    fn end_transfer(&mut self, seq: SeqId) {
        let now = self.now;
        let Flight { decode, prefill, transfer, .. } = self.flight(seq);
        let decode = decode.node;
        let prefill = prefill.take();
        let time = Duration::from_secs_f64(now - transfer.reserved_at);
        let tokens = transfer.goal.clone();
        let command = Command::EndImport(Imported { tokens, bytes: transfer.bytes, time });
        self.send(decode, seq, command);
        if let Some(prefill) = prefill {
            self.send(prefill.node, seq, Command::Remove);
            self.front.release(&prefill);
        }
    }

    /// A conversation goes on only after an answer.
    fn finish(
        &mut self,
        seq: SeqId,
        session: usize,
        turn: usize,
        outcome: Result<RequestStats, RequestError>,
    ) -> ControlFlow<()> {
        if outcome.is_ok() && turn + 1 < self.load.sessions[session].turns.len() {
            self.at(self.now + self.load.think, Event::Due { session, turn: turn + 1 });
        } else if self.load.concurrency.is_some() {
            self.next_session();
        }
        self.observer.ended(self.now, seq.0 as usize, outcome)
    }

    fn usage(&self) -> Usage {
        let (prefill, decode) = self.nodes.split_at(self.setup.prefill_nodes);
        let seconds = |nodes: &[Node]| {
            let times = nodes.iter().map(|node| node.engine.scheduler.totals().times);
            times.fold([0.0; 2], |[all, draft], t| {
                [all + (t.draft + t.target).as_secs_f64(), draft + t.draft.as_secs_f64()]
            })
        };
        let share = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        let [busy, drafting] = seconds(decode);
        Usage {
            prefill_busy: share(seconds(prefill)[0], self.now * prefill.len() as f64),
            decode_busy: share(busy, self.now * decode.len() as f64),
            link_busy: share(self.link_seconds, self.now * prefill.len() as f64),
            draft_share: share(drafting, busy),
            preemptions: decode.iter().map(|node| node.engine.scheduler.totals().preemptions).sum(),
        }
    }
}
