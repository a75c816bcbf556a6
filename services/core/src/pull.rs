//! The receiver's side of pulls. However one ends, its sequence goes on and computes what it lacks.

use std::collections::BTreeMap;
use std::time::Duration;

use tandem_domain::{Forecast, GroupId, PerGroup, SeqId};
use tandem_kv_cache::PullReservation;
use tandem_scheduler::Imported;

use crate::pull_estimator::{PullEstimator, PullTotals, patience};
use crate::{Command, Effect, ImportAction, Input, PullAsk};

/// The pull of a sequence that has reserved its blocks. Times are the driver's.
struct Pull {
    peer: u64,
    reservation: Box<PullReservation>,
    asked_at: Duration,
    /// Set once the peer may write to the blocks.
    grant: Option<Grant>,
    /// The peer may be writing still, until the driver confirms the revocation.
    is_revoking: bool,
    /// Whether the router's call has ended.
    is_closed: bool,
}

#[derive(Clone, Copy)]
struct Grant {
    since: Duration,
    /// The leading tokens that the peer has, and those of them whose KV it sends.
    tokens: usize,
    moved: usize,
}

/// The pulls that are under way on a node.
#[derive(Default)]
pub struct Pulls {
    pulls: BTreeMap<SeqId, Pull>,
    pub estimator: PullEstimator,
    pub totals: PullTotals,
}

impl Pulls {
    /// The scheduler has reserved blocks for what the `peer` has.
    pub fn begin<P>(
        &mut self,
        now: Duration,
        seq: SeqId,
        peer: u64,
        reservation: Box<PullReservation>,
        forecast: &Forecast,
    ) -> Effect<P> {
        if self.estimator.avoids(now, peer) {
            self.totals.declined += 1;
            return Effect::Engine(Command::EndPull(Imported::default()));
        }
        let prompt = reservation.prompt.clone();
        let cached = reservation.cached;
        let patience = patience(forecast, cached..prompt.len());
        let pull = Pull {
            peer,
            reservation,
            asked_at: now,
            grant: None,
            is_revoking: false,
            is_closed: false,
        };
        self.pulls.insert(seq, pull);
        Effect::Pull(PullAsk { prompt, cached, patience })
    }

    /// A peer has connected with so many leading `tokens`. Returns the grant, if those are expected and of use.
    pub fn open(&mut self, now: Duration, seq: SeqId, tokens: usize) -> Option<ImportAction> {
        let pull = self.pulls.get_mut(&seq).filter(|pull| pull.grant.is_none())?;
        let handoff = pull.reservation.handoff(tokens)?;
        let moved = tokens.saturating_sub(handoff.computed[GroupId::PRIMARY]);
        pull.grant = Some(Grant { since: now, tokens, moved });
        Some(ImportAction::Grant(handoff))
    }

    /// Takes an input, and gives it back unless it was for a pull. [`Input::Closed`] is held back until no late
    /// write can reach a block that has a new owner.
    pub fn handle<P>(
        &mut self,
        now: Duration,
        seq: SeqId,
        input: Input,
        effects: &mut Vec<Effect<P>>,
    ) -> Option<Input> {
        let Some(pull) = self.pulls.get_mut(&seq) else { return Some(input) };
        pull.is_closed |= matches!(input, Input::Closed);
        let pulled = match input {
            Input::Closed | Input::HandoffEnded | Input::PullFailed if pull.grant.is_some() => {
                if !std::mem::replace(&mut pull.is_revoking, true) {
                    effects.push(Effect::Import(ImportAction::Revoke));
                }
                return None;
            }
            Input::Closed => Imported::default(),
            Input::HandoffEnded => {
                self.totals.missed += 1;
                Imported::default()
            }
            Input::PullFailed => {
                self.note_failure(now, seq);
                Imported::default()
            }
            Input::ImportRevoked { tokens, bytes } => self.count(now, seq, tokens, bytes),
            other => return Some(other),
        };
        effects.push(Effect::Engine(Command::EndPull(pulled)));
        self.pulls.remove(&seq)?.is_closed.then_some(Input::Closed)
    }

    /// Learns from a transfer that has `arrived` so far, and returns what is of use.
    fn count(
        &mut self,
        now: Duration,
        seq: SeqId,
        arrived: PerGroup<usize>,
        bytes: u64,
    ) -> Imported {
        let pull = &self.pulls[&seq];
        let grant = pull.grant.expect("only a grant is revoked");
        let time = now - grant.since;
        let usable = pull.reservation.usable(grant.tokens, &arrived);
        self.totals.bytes += bytes;
        self.totals.tokens += usable.saturating_sub(pull.reservation.cached) as u64;
        if usable == grant.tokens {
            self.totals.completed += 1;
            self.estimator.note_pull(grant.since - pull.asked_at, grant.moved, time);
        } else if !pull.is_closed {
            self.note_failure(now, seq);
        }
        Imported { tokens: if usable > 0 { arrived } else { PerGroup::default() }, bytes, time }
    }

    fn note_failure(&mut self, now: Duration, seq: SeqId) {
        let pull = &self.pulls[&seq];
        self.totals.failed += 1;
        self.estimator.note_failure(now, pull.peer, now - pull.asked_at);
    }
}
