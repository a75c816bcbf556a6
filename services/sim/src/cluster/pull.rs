//! Moves a cached prefix from a peer to the node that computes a prompt.

use std::time::Duration;

use tandem_core::Command;
use tandem_domain::{GroupId, Handling, PerGroup, SeqId};
use tandem_kv_cache::{Handoff, PullReservation};
use tandem_scheduler::Imported;

use super::state::{Cluster, Event, Pull};

/// Turns a request's id into that of its offer, and back. The peer may be the request's decode node.
fn paired(seq: SeqId) -> SeqId {
    SeqId(!seq.0)
}

impl<O> Cluster<'_, O> {
    /// The `node` has reserved blocks for what a `peer` has.
    pub(super) fn begin_pull(
        &mut self,
        node: usize,
        seq: SeqId,
        peer: usize,
        reservation: Box<PullReservation>,
    ) {
        let handling = Handling { cached: reservation.cached, ..self.flight(seq).decode.handling };
        self.send(
            peer,
            paired(seq),
            Command::Offer { prompt: reservation.prompt.clone(), handling },
        );
        let pull =
            Pull { node, peer, reservation, asked_at: self.now, pulled: Imported::default() };
        self.pulls.insert(seq, pull);
    }

    /// The peer has pinned what it has, and sends it once the links at both ends are free.
    pub(super) fn offered(&mut self, offer: SeqId, offered: &Handoff) {
        let seq = paired(offer);
        let Pull { node, peer, reservation, asked_at, pulled } =
            self.pulls.get_mut(&seq).expect("it was asked");
        let Some(wanted) = reservation.handoff(offered.goal[GroupId::PRIMARY]) else {
            return self.at(self.now, Event::Pulled { seq });
        };
        let tokens: PerGroup<_> = wanted.goal.map(|group, goal| offered.goal[group].min(*goal));
        let moved = tokens.map(|group, tokens| tokens.saturating_sub(wanted.computed[group]));
        let of_groups = moved.0.iter().zip(self.profile.kv_bytes_by_group());
        let bytes: u64 = of_groups.map(|(tokens, token_bytes)| *tokens as u64 * token_bytes).sum();
        let start = self.now.max(self.nodes[*node].link_free).max(self.nodes[*peer].link_free);
        let end = start + bytes as f64 / self.link.handoff_rate;
        self.nodes[*node].link_free = end;
        self.nodes[*peer].link_free = end;
        let wait = Duration::from_secs_f64(self.now - *asked_at);
        let time = Duration::from_secs_f64(end - self.now);
        self.nodes[*node].pull_estimator.note_pull(wait, moved[GroupId::PRIMARY], time);
        *pulled = Imported { tokens, bytes, time };
        self.at(end, Event::Pulled { seq });
    }

    pub(super) fn end_pull(&mut self, seq: SeqId) {
        let Pull { node, peer, pulled, .. } = self.pulls.remove(&seq).expect("it was asked");
        self.send(peer, paired(seq), Command::Remove);
        self.send(node, seq, Command::EndPull(pulled));
    }
}
