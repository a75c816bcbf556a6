//! Pulls: a waiting sequence gets a prefix from a peer's cache, and this node offers its own to peers.

use tandem_domain::{BLOCK_TOKENS, Blocks, GroupId, Handling, SeqId, TokenId};

use crate::offer::Offer;
use crate::sequence::{PrefixLoad, Sequence, Stage};
use crate::{Imported, Output, Scheduler};

impl Sequence {
    /// Whether it gets blocks even while the coming step has no rows left. An answer that has moved here has
    /// nothing else to compute, and a sequence that has pulled has had its turn in the queue.
    pub(crate) fn passes_for_pull(&self) -> bool {
        self.has_pulled
            || self.handling.pull.is_some_and(|pull| pull.tokens >= Some(self.tokens.len() - 1))
    }
}

impl Scheduler {
    /// Whether a waiting sequence is to pull before it is allocated. It gives up a pull that would bring nothing.
    pub(crate) fn wants_pull(&mut self, seq: SeqId) -> bool {
        let sequence = self.sequences.get_mut(&seq).expect("it is waiting");
        let Some(pull) = sequence.handling.pull else { return false };
        sequence.blocks.role = sequence.handoff_role();
        let offered = pull.tokens.unwrap_or(sequence.tokens.len());
        let gains = self.cache.gains_by_pull(&mut sequence.blocks, &sequence.tokens, offered);
        sequence.handling.pull.take_if(|_| !gains);
        gains
    }

    /// Reserves blocks for a sequence that [wants a pull](Self::wants_pull), if there is room.
    pub(crate) fn begin_pull(&mut self, seq: SeqId, watermark: Blocks) -> bool {
        let has_proposer = self.has_proposer();
        let sequence = self.sequences.get_mut(&seq).expect("it is waiting");
        let Sequence { blocks, tokens, .. } = sequence;
        let Some(reservation) = self.cache.reserve_pull(blocks, tokens, has_proposer, watermark)
        else {
            return false;
        };
        sequence.stage = Stage::Pulling;
        let peer = sequence.handling.pull.expect("it wants a pull").peer;
        self.outputs.push_back((seq, Output::Pulling(peer, reservation.into())));
        true
    }

    /// Nothing more will be written for `seq`. It is allocated next, and finds what has arrived in the prefix cache.
    pub fn end_pull(&mut self, seq: SeqId, pulled: &Imported) {
        let is_pulling = |sequence: &&mut Sequence| sequence.stage == Stage::Pulling;
        let Some(sequence) = self.sequences.get_mut(&seq).filter(is_pulling) else { return };
        self.cache.end_pull(&mut sequence.blocks, &sequence.tokens, &pulled.tokens);
        sequence.stats.kv_bytes = pulled.bytes;
        sequence.stats.transfer_time = pulled.time;
        let arrived = pulled.tokens.get(GroupId::PRIMARY).copied().unwrap_or(0);
        sequence.handling.cached = sequence.handling.cached.max(arrived);
        sequence.handling.pull = None;
        sequence.has_pulled = arrived > 0;
        sequence.stage = Stage::Waiting { to_import: false };
        self.waiting.push_front(seq);
    }

    /// A peer asks for what this node has of a prompt. [`Output::Offered`] follows, and the blocks in it stay
    /// pinned until `seq` is [removed](Self::remove).
    pub fn offer(&mut self, seq: SeqId, prompt: Vec<TokenId>, handling: Handling) {
        // A sequence that has just ended leaves its window and its state in the cache only with its last step.
        let after_step = if self.removed.is_empty() { 0 } else { self.submitted_steps };
        let blocks = self.cache.empty_blocks(handling.salt, handling.key);
        let load =
            if self.cache.has_tiers() { PrefixLoad::Unplanned } else { PrefixLoad::Needless };
        self.offers
            .insert(seq, Offer { prompt, blocks, handling, after_step, load, is_answered: false });
    }

    /// Frees the blocks of an offer, if `seq` is one.
    pub(crate) fn remove_offer(&mut self, seq: SeqId) {
        if let Some(mut offer) = self.offers.remove(&seq) {
            self.cache.free(&mut offer.blocks);
        }
    }

    /// Pins the blocks of each offer that has no more to wait for.
    pub(crate) fn answer_offers(&mut self) {
        let committed = self.submitted_steps - self.in_flight.len() as u64;
        let is_due = |offer: &Offer| !offer.is_answered && offer.after_step <= committed;
        let due = self.offers.iter().filter(|(_, offer)| is_due(offer));
        for seq in Vec::from_iter(due.map(|(seq, _)| *seq)) {
            if !self.loads_for_offer(seq) {
                let offer = self.offers.get_mut(&seq).expect("it is due");
                let handoff = self.cache.hold_prefix(&mut offer.blocks, &offer.prompt);
                offer.is_answered = true;
                self.outputs.push_back((seq, Output::Offered(handoff)));
            }
        }
    }

    /// Whether an offer has to wait for a load from the tiers. It makes one at most, and never waits for room.
    fn loads_for_offer(&mut self, seq: SeqId) -> bool {
        let loads_all = self.has_proposer();
        let Offer { prompt, blocks, handling, load, .. } =
            self.offers.get_mut(&seq).expect("it is due");
        if !matches!(load, PrefixLoad::Unplanned) {
            return load.is_pending();
        }
        let watermark = Blocks(self.running.len());
        // Only what is cached needs room. With a block beyond it, a window has the same places as for the whole prompt.
        let len =
            prompt.len().min(self.cache.cached_prefix(prompt, handling.salt) + BLOCK_TOKENS + 1);
        let plans = self.cache.plan_loads(blocks, &prompt[..len], usize::MAX, watermark, loads_all);
        let mut plans = plans.unwrap_or_default();
        plans.retain(|plan| plan.saved.end > handling.cached);
        let (Some((plan, patience)), _) = self.choose_load(plans) else { return false };
        let load = self.start_load(seq, plan, patience);
        self.offers.get_mut(&seq).expect("it is due").load = load;
        true
    }
}
