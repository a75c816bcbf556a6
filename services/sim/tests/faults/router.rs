//! A router: the real table and the real bound on attempts, driven as a real router drives them.

use std::collections::BTreeMap;

use tandem_domain::{BlockHash, Handling, NodeId, Request, SeqId, TokenId};
use tandem_routing::{AttemptFailure, Attempts, Job, Place, Route, RoutingPolicy, Table};

use crate::Flaw;
use crate::net::{BROKEN, Call, Ending, Event, Message, Net, Party};

/// How long an answer waits for a decode node, and how often it looks.
const PATIENCE: f64 = 10.0;
const PAUSE: f64 = 0.2;

#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Whole,
    Cancelled,
    RouterDied,
    TurnedAway,
    NoNode,
    TooManySetbacks,
}

/// One request, as its client and its router know it.
pub struct Flight {
    pub request: Request,
    pub router: usize,
    pub revision: String,
    pub output_token_ids: Vec<TokenId>,
    pub outcome: Option<Outcome>,
    pub resumptions: usize,
    is_taken: bool,
    attempts: Attempts,
    deadline: f64,
    decode: Option<(Call, Place)>,
    prefill: Option<(Option<Call>, Place)>,
}

impl Flight {
    pub fn new(request: Request, router: usize) -> Self {
        let (
            revision,
            output_token_ids,
            outcome,
            resumptions,
            is_taken,
            attempts,
            deadline,
            decode,
            prefill,
        ) = Default::default();
        Self {
            request,
            router,
            revision,
            output_token_ids,
            outcome,
            resumptions,
            is_taken,
            attempts,
            deadline,
            decode,
            prefill,
        }
    }

    pub fn end(&mut self, outcome: Outcome) {
        assert_eq!(self.outcome.replace(outcome), None, "a second ending");
        assert!(!self.is_taken || outcome != Outcome::TurnedAway, "admitted work was turned away");
    }
}

pub struct Router {
    me: Party,
    pub table: Table,
    steering: RoutingPolicy,
    watches: BTreeMap<Call, usize>,
    /// The flight of each call that is open.
    calls: BTreeMap<Call, usize>,
    flaw: Option<Flaw>,
}

fn id(node: usize) -> NodeId {
    NodeId(node.to_string())
}

fn number(place: &Place) -> usize {
    place.node.0.parse().unwrap()
}

impl Router {
    pub fn new(me: Party, steering: RoutingPolicy, net: &mut Net, flaw: Option<Flaw>) -> Self {
        let table = Table::new(steering, net.rng.u64(..));
        Self { me, table, steering, watches: BTreeMap::new(), calls: BTreeMap::new(), flaw }
    }

    pub fn handle(&mut self, event: Event, flights: &mut [Flight], net: &mut Net) {
        match event {
            Event::Watch(node) => {
                _ = self.watches.insert(net.open(self.me, Party::Node(node), Message::Watch), node)
            }
            Event::Message(call, _, message) if self.watches.contains_key(&call) => {
                let node = self.watches[&call];
                if let Message::Report(report) = message {
                    self.table.insert(id(node), report.0);
                    return self.table.report(&id(node), report.1);
                }
                self.watches.remove(&call);
                self.table.remove(&id(node));
                if matches!(message, Message::End(BROKEN)) {
                    net.at(net.now + 0.5, self.me, Event::Watch(node));
                }
            }
            Event::Message(call, _, message) => {
                if let Some(&index) = self.calls.get(&call) {
                    self.receive(index, &mut flights[index], call, message, net);
                }
            }
            Event::Arrive(index) => {
                let flight = &mut flights[index];
                flight.revision =
                    self.table.serving("").map(|s| s.info.revision).unwrap_or_default();
                if !self.start(index, flight, true, net) {
                    flight.end(Outcome::NoNode);
                }
            }
            Event::Retry(index) if flights[index].outcome.is_none() => {
                self.resume(index, &mut flights[index], true, net)
            }
            Event::Cancel(index) if flights[index].outcome.is_none() => {
                self.hang_up(&mut flights[index], true, net);
                flights[index].end(Outcome::Cancelled);
            }
            _ => {}
        }
    }

    fn handling(&self, flight: &Flight, place: &Place) -> Handling {
        Handling {
            targets: self.steering.targets,
            cached: place.cached,
            is_admitted: flight.is_taken,
            ..flight.request.handling
        }
    }

    fn start(&mut self, index: usize, flight: &mut Flight, avoids: bool, net: &mut Net) -> bool {
        let Flight { request, revision, output_token_ids, attempts, .. } = &*flight;
        let job = Job {
            revision,
            prompt: request.prompt.len() + output_token_ids.len(),
            marks: &BlockHash::root(revision, request.handling.salt).marks(&request.prompt),
            answer: request.max_tokens - output_token_ids.len(),
            takes_kv: true,
            avoid: if avoids { attempts.lost() } else { &[] },
        };
        let Ok(Route { decode, prefill }) = self.table.route(net.now, &job) else { return false };
        let mut request = Request {
            output_token_ids: output_token_ids.clone(),
            handling: self.handling(flight, &decode),
            ..request.clone()
        };
        if self.flaw == Some(Flaw::ResumesTooEarly) && prefill.is_none() {
            request.output_token_ids.pop();
        }
        let message = Message::Decode {
            request: request.into(),
            expects_kv: prefill.is_some(),
            serial: decode.serial,
        };
        let call = net.open(self.me, Party::Node(number(&decode)), message);
        self.calls.insert(call, index);
        flight.decode = Some((call, decode));
        flight.prefill = prefill.map(|place| (None, place));
        true
    }

    fn resume(&mut self, index: usize, flight: &mut Flight, has_paused: bool, net: &mut Net) {
        if self.start(index, flight, true, net)
            || (has_paused && self.start(index, flight, false, net))
        {
            flight.resumptions += usize::from(!flight.output_token_ids.is_empty());
        } else if net.now < flight.deadline {
            net.at(net.now + PAUSE, self.me, Event::Retry(index));
        } else {
            flight.end(Outcome::NoNode);
        }
    }

    /// Leaves the prefill node, and perhaps the decode node too.
    fn hang_up(&mut self, flight: &mut Flight, both: bool, net: &mut Net) {
        let decode = flight.decode.take_if(|_| both).map(|(call, place)| (Some(call), place));
        for (call, place) in flight.prefill.take().into_iter().chain(decode) {
            self.table.release(&place);
            if let Some(call) = call {
                self.calls.remove(&call);
                net.send(call, self.me, Message::End(Ending::Done));
            }
        }
    }

    fn hand_off(
        &mut self,
        index: usize,
        flight: &mut Flight,
        ticket: (usize, SeqId),
        net: &mut Net,
    ) {
        let Some((None, place)) = &flight.prefill else { return flight.is_taken = true };
        let prompt = [&flight.request.prompt[..], &flight.output_token_ids].concat();
        let handling = self.handling(flight, place);
        let message = Message::Prefill { prompt, handling, ticket, serial: place.serial };
        let call = net.open(self.me, Party::Node(number(place)), message);
        self.calls.insert(call, index);
        flight.prefill.as_mut().unwrap().0 = Some(call);
    }

    fn receive(
        &mut self,
        index: usize,
        flight: &mut Flight,
        call: Call,
        message: Message,
        net: &mut Net,
    ) {
        let (own, decode) =
            flight.decode.as_ref().map(|(own, place)| (*own, number(place))).unwrap();
        let helper =
            flight.prefill.as_ref().filter(|_| call != own).map(|(_, place)| place.node.clone());
        match (message, helper) {
            (Message::Accepted(seq), None) => self.hand_off(index, flight, (decode, seq), net),
            (Message::Accepted(_), Some(_)) => flight.is_taken = true,
            (Message::Tokens(tokens), _) => {
                flight.output_token_ids.extend(tokens);
                flight.is_taken = true;
                // The last tokens say that they are the last.
                let is_whole = flight.output_token_ids.len() >= flight.request.max_tokens
                    || flight.output_token_ids.last() == Some(&crate::model::END);
                self.hang_up(flight, is_whole, net);
                is_whole.then(|| flight.end(Outcome::Whole));
            }
            (Message::End(Ending::AttemptFailure(AttemptFailure::Busy)), helper) => {
                self.hang_up(flight, true, net);
                let may_go_on =
                    flight.attempts.may_follow(helper.unwrap_or(id(decode)), AttemptFailure::Busy);
                if !may_go_on || !self.start(index, flight, true, net) {
                    flight.end(Outcome::TurnedAway);
                }
            }
            (Message::End(ending), Some(helper)) => {
                flight.is_taken = true;
                self.hang_up(flight, false, net);
                if ending == Ending::LinkFailed {
                    self.table.note_broken_link(net.now, &helper, &id(decode));
                }
                if ending != Ending::Done {
                    net.send(own, self.me, Message::EndHandoff);
                }
            }
            (Message::End(Ending::AttemptFailure(setback)), None) => {
                self.hang_up(flight, true, net);
                flight.deadline = net.now + PATIENCE;
                flight.attempts.note_length(flight.output_token_ids.len());
                match flight.attempts.may_follow(id(decode), setback) {
                    true => self.resume(index, flight, false, net),
                    false => flight.end(Outcome::TooManySetbacks),
                }
            }
            _ => panic!("a node has broken the protocol"),
        }
    }
}
