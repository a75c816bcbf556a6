//! Whom the proposer works for, and its catching up: with prompts, and with answers that went on
//! without it.

use tandem_domain::{Blocks, GroupId, LatencyModel, Pass, SeqId};

use super::Speculation;
use super::decoder::MAX_DRAFT_TOKENS;
use super::speedup_model::SpeedupModel;
use crate::drafting::Rounds;
use crate::plan::ScheduledSequence;
use crate::sequence::{Job, Sequence};
use crate::{Plan, ProposerSpec};

/// Catching up has to pay for itself within so many tokens.
const HORIZON: usize = 128;

/// The seconds that one catch-up pass is meant to take at most, which bounds what a wrong estimate costs.
const MAX_PASS_SECONDS: f64 = 0.2;

impl Speculation<'_> {
    /// The most rows that the proposer reads in the pass that makes a draft token.
    pub(super) fn max_catch_up_rows(&self) -> usize {
        (MAX_DRAFT_TOKENS + 1).min(self.config.max_step_tokens)
    }

    /// The target's group that the proposer reads, or read until it was dropped.
    pub(super) fn input_group(&self) -> Option<GroupId> {
        self.config.proposer?.input_group
    }

    /// The leading tokens of a sequence whose KV the proposer has.
    fn proposer_computed(&self, sequence: &Sequence) -> usize {
        self.config.proposer.map_or(0, |spec| sequence.blocks.table(spec.group).computed())
    }

    /// For when all sequences that hold blocks decode. One that waits for a prefill node holds none, and
    /// may wait for long.
    pub(super) fn speedup_model(&self, context: usize, target: &LatencyModel) -> SpeedupModel {
        let admitted = self.running + self.cache.reservations();
        self.decoder.speedup_model(admitted, context, self.config.max_step_tokens, target)
    }

    /// Gives a sequence blocks in the proposer's group, if there are any and the proposer could serve it.
    /// If not, the sequence goes on without the proposer.
    fn hold_proposer_blocks(&mut self, seq: SeqId, watermark: Blocks) -> bool {
        let Some(ProposerSpec { group, .. }) = self.config.proposer else { return false };
        let context = self.decoder.active_proposer().map_or(0, |spec| spec.context);
        let sequence = self.sequences.get_mut(&seq).expect("it is live");
        let len = sequence.tokens.len();
        let is_wanted = match &sequence.job {
            Job::Generate { .. } => sequence.room_to_draft() > 0 && !sequence.has_bad_logits,
            Job::Export { wanted, .. } => wanted.contains(&group),
        };
        let has_slots = len > self.cache.groups()[group].shift();
        let has_blocks = if !is_wanted || !has_slots || len > context {
            false
        } else if sequence.has_blocks_in(group) {
            self.cache.grow_group(group, &mut sequence.blocks, len)
        } else {
            self.cache.allocate_group(group, &mut sequence.blocks, &sequence.tokens, watermark)
        };
        if !has_blocks {
            self.cache.free_group(group, &mut sequence.blocks);
        }
        has_blocks
    }

    /// Allocates the proposer's blocks for a sequence that is being admitted. One that imports asks for the
    /// proposer's KV by holding blocks for it, so it holds none unless that is worth the prefill node's time.
    pub(crate) fn allocate(&mut self, seq: SeqId, to_import: bool) {
        let Some(ProposerSpec { group, .. }) = self.config.proposer else { return };
        if !self.hold_proposer_blocks(seq, Blocks(0)) || !to_import || !self.decoder.is_adaptive() {
            return;
        }
        let sequence = &self.sequences[&seq];
        let speedup_model = self.speedup_model(sequence.tokens.len(), &self.decoder.target.latency);
        if !self.is_worth_catching_up(sequence, &speedup_model) {
            let sequence = self.sequences.get_mut(&seq).expect("it is live");
            self.cache.free_group(group, &mut sequence.blocks);
        }
    }

    fn catch_up_seconds(&self, sequence: &Sequence) -> f64 {
        let read = self.proposer_computed(sequence);
        self.decoder.reading(read, sequence.tokens.len() - read)
    }

    fn is_worth_catching_up(&self, sequence: &Sequence, speedup_model: &SpeedupModel) -> bool {
        let saving = speedup_model.saving(self.decoder.chance(sequence));
        let budget = &self.decoder.budget;
        if sequence.tokens.len() - self.proposer_computed(sequence) <= self.max_catch_up_rows() {
            return saving > 0.0;
        }
        // It shares a pass with others' draft tokens. An answer goes on while the draft waits for its budget.
        let seconds = self.catch_up_seconds(sequence) - self.decoder.reading(0, 1);
        let tokens = sequence.room_to_draft().min(HORIZON) as f64;
        let owed =
            if sequence.is_decoding() { (seconds - budget.allowance(0.0)).max(0.0) } else { 0.0 };
        saving > 0.0
            && saving * (tokens - owed / budget.earnings(speedup_model.plain_step)) > seconds
    }

    /// Decides whom the proposer works for in this step.
    pub(super) fn choose_proposer_users(&mut self, plan: &mut Plan, speedup_model: &SpeedupModel) {
        let Some(ProposerSpec { group, .. }) = self.config.proposer else { return };
        let mut cheapest = (self.decoder.probe_seconds, None);
        for (index, ScheduledSequence { seq, drafting, .. }) in
            plan.scheduled.iter_mut().enumerate()
        {
            // An export's blocks are named in its handoff, and stay as they are.
            if !self.sequences[seq].is_export() {
                self.hold_proposer_blocks(*seq, Blocks(self.running));
            }
            let sequence = &self.sequences[seq];
            drafting.read = self.proposer_computed(sequence);
            if !sequence.has_blocks_in(group) {
                continue;
            }
            drafting.uses_proposer = sequence.is_export()
                || !self.decoder.is_adaptive()
                || self.is_worth_catching_up(sequence, speedup_model);
            drafting.may_propose = drafting.uses_proposer && drafting.room > 0;
            if drafting.room > 0 && self.catch_up_seconds(sequence) < cheapest.0 {
                cheapest = (self.catch_up_seconds(sequence), Some(index));
            }
        }
        self.decoder.proposer_users =
            plan.scheduled.iter().filter(|entry| entry.drafting.may_propose).count();
        if let Some(index) = cheapest.1.filter(|_| self.decoder.is_adaptive()) {
            let drafting = &mut plan.scheduled[index].drafting;
            drafting.uses_proposer = true;
            drafting.may_propose = true;
            drafting.is_probed = true;
        }
    }

    /// The rows that the proposer could read for a sequence without drafting. It follows the target through
    /// a prompt, and leaves an answer's last token for the pass that drafts.
    fn lag(&self, ScheduledSequence { seq, rows, drafting, .. }: &ScheduledSequence) -> usize {
        let sequence = &self.sequences[seq];
        let ahead = if self.input_group().is_some() { 1 } else { *rows };
        let lag = (sequence.blocks.computed() + ahead).saturating_sub(drafting.read);
        match (drafting.uses_proposer && drafting.round.is_empty(), sequence.is_decoding()) {
            (true, false) => lag,
            // While n-grams draft all that a step may verify, the answer may end before the proposer is needed.
            (true, true) if drafting.is_full_length() => 0,
            (true, true) if lag > self.max_catch_up_rows() => lag - 1,
            _ => 0,
        }
    }

    /// Adds reading to a round's `first` pass, as far as the budget goes after that and its `later` passes.
    /// Those that lag least come first.
    pub(super) fn schedule_catch_up(
        &self,
        plan: &mut Plan,
        rounds: &mut Rounds,
        first: Pass,
        later: f64,
    ) -> Pass {
        let decoder = &self.decoder;
        let budget = &self.decoder.budget;
        let lags = plan.scheduled.iter().map(|entry| self.lag(entry)).zip(0..);
        let mut lags = Vec::from_iter(
            lags.filter(|(lag, _)| *lag > 0 && self.decoder.active_proposer().is_some()),
        );
        lags.sort_unstable();
        let mut allowance = decoder.allowance(rounds.longest) - later;
        let mut most_rows = self.config.max_step_tokens.min(first.rows + rounds.catch_up_rows);
        if budget.is_bounded() {
            allowance =
                allowance.min(MAX_PASS_SECONDS.max(2.0 * decoder.reading(rounds.longest, 1)));
            // Costs are not known far past the largest pass that was timed.
            most_rows = most_rows.min(4 * decoder.most_rows.max(4));
        }
        let mut pass = first;
        let has_full_budget = allowance >= MAX_PASS_SECONDS.min(budget.cap() / 2.0);
        for (lag, index) in lags {
            let ScheduledSequence { seq, drafting, .. } = &mut plan.scheduled[index];
            let with = |rows| {
                let mut pass = pass;
                pass.add(drafting.read, rows, 0);
                pass
            };
            let mut fitting = 0..lag.min(most_rows.saturating_sub(pass.rows));
            while !fitting.is_empty() {
                let rows = fitting.start.midpoint(fitting.end) + 1;
                let fits = decoder.draft.latency.of(with(rows)) <= allowance;
                fitting = if fits { rows..fitting.end } else { fitting.start..rows - 1 };
            }
            // Small passes are dear, so an answer saves up. A prompt's step refills the bucket anyway.
            let rows = fitting.start;
            let sequence = &self.sequences[seq];
            if rows == lag || has_full_budget || !sequence.is_decoding() {
                pass = with(rows);
                drafting.round.rows = rows;
            }
        }
        rounds.catch_up_rows -= pass.rows - first.rows;
        pass
    }
}
