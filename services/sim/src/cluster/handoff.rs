//! Moves a prompt's KV from its prefill node to its decode node.

use std::time::Duration;

use tandem_core::Command;
use tandem_domain::{Blocks, GroupId, PerGroup, SeqId};
use tandem_kv_cache::Handoff;
use tandem_scheduler::Imported;

use super::state::{Cluster, Event, Flight, Transfer};

impl<O> Cluster<'_, O> {
    pub(super) fn reserved(&mut self, seq: SeqId, Handoff { computed, goal, .. }: &Handoff) {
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

    pub(super) fn begin_export(&mut self, seq: SeqId, Handoff { goal, computed, .. }: Handoff) {
        let now = self.now;
        let transfer = &mut self.flight(seq).transfer;
        transfer.goal = goal;
        transfer.sender_cached = computed[GroupId::PRIMARY];
        transfer.began_at = now;
    }

    /// An export has been computed. Its KV left meanwhile, if the link was free, so
    /// that only the last layer has to follow.
    pub(super) fn export(&mut self, seq: SeqId, computed: &PerGroup<usize>) {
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

    pub(super) fn end_transfer(&mut self, seq: SeqId) {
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
}
