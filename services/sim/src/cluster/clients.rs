//! Sends each turn of each session when it is due, to the nodes that a router chooses.

use std::ops::ControlFlow::{self, Continue};

use tandem_core::Command;
use tandem_domain::{Request, RequestError, RequestStats, SeqId};

use super::state::{Cluster, Event, Flight, Transfer};
use crate::Observer;
use crate::front::Placement;

impl<O: Observer> Cluster<'_, O> {
    pub(super) fn next_session(&mut self) {
        if let Some(session) = self.load.sessions.get(self.sessions) {
            let due =
                if self.load.concurrency.is_some() { 0.0 } else { session.at / self.load.speed };
            self.at(due, Event::Due { session: self.sessions, turn: 0 });
            self.sessions += 1;
        }
    }

    pub(super) fn arrive(&mut self, session: usize, turn: usize) -> ControlFlow<()> {
        if turn == 0 && self.load.concurrency.is_none() {
            self.next_session();
        }
        let conversation = &self.load.sessions[session];
        let seq = SeqId(self.requests);
        let answer = conversation.turns[turn].output as usize;
        let request = Request::new(conversation.prompt(turn), answer);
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

    /// A conversation goes on only after an answer.
    pub(super) fn finish(
        &mut self,
        seq: SeqId,
        session: usize,
        turn: usize,
        outcome: Result<RequestStats, RequestError>,
    ) -> ControlFlow<()> {
        let next = self.load.sessions[session].turns.get(turn + 1);
        if let Some(next) = next.filter(|_| outcome.is_ok()) {
            let due = self.now + self.load.think + next.pause;
            self.at(due, Event::Due { session, turn: turn + 1 });
        } else if self.load.concurrency.is_some() {
            self.next_session();
        }
        self.last_end = self.now;
        self.observer.ended(self.now, seq.0 as usize, outcome)
    }
}
