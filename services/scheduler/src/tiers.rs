//! The scheduler's use of the tiers: a waiting sequence loads its prefix where that is faster than computing it.
//!
//! It keeps its place in the queue meanwhile. A load needs no rows, so it may run while earlier prompts wait for theirs.

use std::time::Duration;

use tandem_domain::{BLOCK_TOKENS, Blocks, Digest, PerTier, SeqId, Tier, TokenId, Work};
use tandem_kv_cache::tiers::{CopyId, LoadOutcome, StoredBlock, TierAction, TierEvent, TierSize};
use tandem_kv_cache::{LoadPlan, LoadedPrefix, NoRoom};

use crate::prefix_loader::LoadPolicy;
use crate::sequence::PrefixLoad;
use crate::{Scheduler, StepMode};

/// A store's end is heard between two steps, so the stores under way have to cover more than a step's blocks.
const STEPS_IN_FLIGHT: usize = 2;
const LEAST_IN_FLIGHT: Blocks = Blocks(32);
/// A load is given up after so many times what computing would take, but no sooner than after so many seconds.
const PATIENCE: f64 = 2.0;
const LEAST_PATIENCE: f64 = 5.0;
/// The seconds that a load may take on a node that has not timed a step yet.
const UNTIMED_PATIENCE: f64 = 30.0;

/// The seconds that a plan takes, and those that it saves.
#[derive(Clone, Copy)]
struct Costs {
    loading: f64,
    computing: f64,
}

impl Costs {
    fn gain(self) -> f64 {
        self.computing - self.loading
    }

    fn patience(self) -> f64 {
        (PATIENCE * self.computing).max(LEAST_PATIENCE)
    }
}

impl Scheduler {
    /// Adds a tier, before any request. A disk gives the blocks that it has `found`, oldest first.
    pub fn add_tier(&mut self, tier: Tier, size: TierSize, found: Vec<StoredBlock>) {
        let in_flight = Blocks::covering(STEPS_IN_FLIGHT * self.config.max_step_tokens);
        self.cache.add_tier(tier, size, &found, in_flight.max(LEAST_IN_FLIGHT));
    }

    /// Says when prefixes are loaded from now on.
    pub fn set_load_policy(&mut self, policy: LoadPolicy) {
        self.loader.policy = policy;
    }

    /// The next thing to do for the tiers. Poll it dry after [`Self::schedule`], and after the cache writes of each
    /// [commit](Self::commit), but never between the two.
    pub fn poll_tiers(&mut self) -> Option<TierAction> {
        // Only the proposer reads the groups that are not required, and without it some are not written.
        self.cache.poll_tiers(self.has_proposer())
    }

    /// Takes the end of an action, while a step is in flight too.
    pub fn handle_tier_event(&mut self, event: TierEvent) {
        match event {
            TierEvent::Read(id) => self.cache.end_reading(id),
            TierEvent::Stored { id, is_stored, is_full } => {
                self.cache.end_store(id, &is_stored, is_full)
            }
            TierEvent::Loaded { id, outcomes, times } => self.end_load(id, &outcomes, times),
        }
    }

    /// Whether blocks wait to be stored, or are being stored.
    pub fn has_unstored_blocks(&self) -> bool {
        self.cache.has_unstored_blocks()
    }

    /// The leading tokens of a prompt that need no computing here, given the pools and the tiers. The last never counts.
    pub fn cached_prefix(&self, tokens: &[TokenId], salt: Digest) -> usize {
        self.cache.cached_prefix(tokens, salt)
    }

    /// What loading one token's KV from each tier took lately.
    pub(crate) fn load_seconds(&self) -> PerTier<f64> {
        let token_bytes = |tier| self.cache.block_bytes(tier) as f64 / BLOCK_TOKENS as f64;
        PerTier(Tier::ALL.map(|tier| token_bytes(tier) * self.loader.speeds.seconds_per_byte(tier)))
    }

    /// Starts the load of a sequence that is not about to be allocated, if that leaves `watermark` blocks.
    pub(crate) fn prefetch(&mut self, seq: SeqId, watermark: Blocks) {
        let sequence = &self.sequences[&seq];
        // This is asked in every step, so it must not cost a walk through the prompt.
        let has_room =
            || Blocks::covering(sequence.tokens.len()) + watermark <= self.cache.available();
        if matches!(sequence.load, PrefixLoad::Unplanned) && self.cache.has_tiers() && has_room() {
            let _ = self.plan_load(seq, watermark);
        }
    }

    /// Whether a sequence whose turn it is has to wait for a load. If not, it is to be allocated at once.
    pub(crate) fn waits_for_load(&mut self, seq: SeqId, watermark: Blocks) -> Result<bool, NoRoom> {
        if !self.cache.has_tiers() {
            return Ok(false);
        }
        self.release_prefix(seq);
        match self.sequences[&seq].load {
            PrefixLoad::Behind(_) | PrefixLoad::UnderWay(_) => Ok(true),
            PrefixLoad::GivenUp => Ok(false),
            _ => self.plan_load(seq, watermark),
        }
    }

    /// Counts what a sequence that has just been allocated leaves in the tiers.
    pub(crate) fn note_allocated(&mut self, seq: SeqId) {
        if let PrefixLoad::Declined { tier, tokens, seconds } =
            std::mem::take(&mut self.sequence(seq).load)
        {
            self.cache.note_declined(tier, tokens);
            self.loader.speeds.note_declined(tier, seconds);
        }
    }

    /// Lets the loaded blocks of a waiting sequence be evicted. Returns whether it had any.
    pub(crate) fn release_prefix(&mut self, seq: SeqId) -> bool {
        let held = self.sequence(seq).load.take_held();
        held.map(|held| self.cache.release_prefix(held)).is_some()
    }

    /// Does that for the last that has any among those from this place of the queue on, for an earlier sequence that lacks room.
    pub(crate) fn release_last_prefix(&mut self, first: usize) -> bool {
        if !self.cache.has_tiers() {
            return false;
        }
        let is_held = |seq: &&SeqId| matches!(self.sequences[*seq].load, PrefixLoad::Held(..));
        let last = self.waiting.iter().skip(first).rfind(is_held).copied();
        last.is_some_and(|seq| self.release_prefix(seq))
    }

    /// Starts the load that gains the most, if any does. Returns whether the sequence has to wait.
    fn plan_load(&mut self, seq: SeqId, watermark: Blocks) -> Result<bool, NoRoom> {
        let loads_all = self.has_proposer();
        let sequence = self.sequences.get_mut(&seq).expect("it is waiting");
        sequence.blocks.role = sequence.handoff_role();
        let max_cached = sequence.max_cached();
        let plans = self.cache.plan_loads(
            &mut sequence.blocks,
            &sequence.tokens,
            max_cached,
            watermark,
            loads_all,
        )?;
        let (chosen, rest) = self.choose_load(plans);
        let Some((plan, patience)) = chosen else {
            self.sequence(seq).load = rest;
            return Ok(false);
        };
        self.sequence(seq).load = self.start_load(seq, plan, patience);
        Ok(true)
    }

    /// Starts a load for a sequence or an offer, unless it has to wait for a step or for another load.
    pub(crate) fn start_load(&mut self, seq: SeqId, plan: LoadPlan, patience: f64) -> PrefixLoad {
        if let Some(id) = self.cache.load_of_first_block(&plan) {
            return PrefixLoad::Behind(id);
        }
        // The blocks that a sliding window has left are still in the table of a step in flight.
        if self.cache.window_group().is_some() && self.in_flight.contains(&StepMode::Placeholders) {
            self.loader.waits_for_step = true;
            return PrefixLoad::Unplanned;
        }
        let bytes = plan.bytes;
        let blocks = Blocks::filled_by(plan.saved.end);
        let id = self.cache.start_load(plan, Duration::from_secs_f64(patience));
        self.loader.speeds.start(bytes);
        self.loader.pending.insert(id, (seq, bytes));
        PrefixLoad::UnderWay(blocks)
    }

    /// The plan to load, with the seconds that it may take, and what to note if there is none. Later plans go further.
    pub(crate) fn choose_load(
        &mut self,
        mut plans: Vec<LoadPlan>,
    ) -> (Option<(LoadPlan, f64)>, PrefixLoad) {
        let rate = self.prefill_rate().filter(|_| self.loader.policy == LoadPolicy::WhereFaster);
        let (Some(rate), Some(furthest)) = (rate, plans.last()) else {
            return (plans.pop().map(|plan| (plan, UNTIMED_PATIENCE)), PrefixLoad::Needless);
        };
        let (decoding, _) = self.decoding();
        // A load's end is heard only after the running step.
        let step =
            if decoding.rows > 0 { self.spec_decoder.target().latency.of(decoding) } else { 0.0 };
        let costs = |plan: &LoadPlan| Costs {
            loading: self.loader.speeds.seconds(plan.bytes) + step,
            computing: rate.seconds(&Work::prompt(plan.saved.end, plan.saved.start)),
        };
        let all_costs = Vec::from_iter(plans.iter().map(costs));
        let tier = if furthest.bytes[Tier::Disk] > 0 { Tier::Disk } else { Tier::Host };
        let last = all_costs[plans.len() - 1];
        let declined =
            PrefixLoad::Declined { tier, tokens: furthest.saved.len(), seconds: last.computing };
        let gains = all_costs.iter().enumerate().filter(|(_, costs)| costs.gain() > 0.0);
        let best = gains.max_by(|a, b| a.1.gain().total_cmp(&b.1.gain())).map(|(at, _)| at);
        let is_trial = best.is_none()
            && last.computing > step
            && self.loader.speeds.takes_trial(tier, last.loading.min(last.patience()));
        let chosen = best.or(is_trial.then_some(plans.len() - 1));
        (chosen.map(|at| (plans.swap_remove(at), all_costs[at].patience())), declined)
    }

    fn end_load(&mut self, id: CopyId, outcomes: &[LoadOutcome], times: PerTier<Duration>) {
        let (seq, asked) = self.loader.pending.remove(&id).expect("it was started");
        let LoadedPrefix { held, bytes } = self.cache.end_load(id, outcomes);
        let of_sequences = self.sequences.values_mut().map(|sequence| &mut sequence.load);
        for load in of_sequences.chain(self.offers.values_mut().map(|offer| &mut offer.load)) {
            if matches!(*load, PrefixLoad::Behind(other) if other == id) {
                *load = PrefixLoad::Unplanned;
            }
        }
        if let Some(offer) = self.offers.get_mut(&seq) {
            offer.load = PrefixLoad::Needless;
        }
        let has_damage = outcomes.contains(&LoadOutcome::Damaged);
        for tier in Tier::ALL {
            // Finding damage says nothing of a tier's speed.
            let timed = (!has_damage).then_some((bytes[tier], times[tier].as_secs_f64()));
            self.loader.speeds.end(tier, asked[tier], timed);
        }
        // Damaged blocks have left their tier, so another plan differs. One that only ran out of time would not.
        let is_late = !has_damage && outcomes.contains(&LoadOutcome::Skipped);
        let Some(load) = self.sequences.get_mut(&seq).map(|sequence| &mut sequence.load) else {
            return self.cache.release_prefix(held);
        };
        match *load {
            PrefixLoad::UnderWay(blocks) if !is_late => *load = PrefixLoad::Held(blocks, held),
            _ => {
                *load = PrefixLoad::GivenUp;
                self.cache.release_prefix(held);
            }
        }
    }
}
