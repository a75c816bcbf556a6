//! Whom the draft model works for, and its catching up: with prompts, and with answers that went on
//! without it.

use tandem_domain::{Blocks, Pass, SeqId};

use super::MAX_DRAFT_TOKENS;
use super::rounds::Rounds;
use super::speedup_model::SpeedupModel;
use crate::plan::ScheduledSequence;
use crate::sequence::{Job, Sequence};
use crate::{Plan, Scheduler};

/// Catching up has to pay for itself within so many tokens.
const HORIZON: usize = 128;

/// The seconds that one piece of it is meant to take at most, which bounds what a wrong estimate costs.
const PIECE: f64 = 0.2;

impl Scheduler {
    /// The most rows that the model reads in the pass that makes a draft token.
    pub(super) fn near(&self) -> usize {
        (MAX_DRAFT_TOKENS + 1).min(self.config.max_step_tokens)
    }

    /// Gives a sequence blocks in the draft's pool, if there are any and the model could serve it. If
    /// not it drops out, and it never takes anything from a target.
    fn hold_draft_blocks(&mut self, seq: SeqId, spare: Blocks) -> bool {
        let context = self.draft_model().map_or(0, |model| model.context);
        let sequence = self.sequences.get_mut(&seq).expect("it is live");
        let pool = &mut self.pools.draft;
        let is_wanted = match sequence.job {
            Job::Generate { .. } => sequence.room_to_draft() > 0 && !sequence.record.is_spoilt,
            Job::Export { wants_draft, .. } => wants_draft && !self.has_states,
        } && pool.slots(sequence.tokens.len()) > 0;
        let is_open = sequence.has_draft_blocks();
        let table = &mut sequence.tables.draft;
        let has_blocks = match (is_wanted && sequence.tokens.len() <= context, is_open) {
            (false, _) => false,
            (true, true) => pool.grow(table, sequence.tokens.len()),
            (true, false) => pool.open(table, &sequence.tokens, spare),
        };
        if !has_blocks {
            pool.release(table);
        }
        has_blocks
    }

    /// For a sequence that is being admitted. One that imports asks for the draft's KV by holding
    /// blocks for it, so it holds none unless that is worth the prefill node's time.
    pub(crate) fn open_draft(&mut self, seq: SeqId, to_import: bool) {
        if self.hold_draft_blocks(seq, Blocks(0)) && to_import && self.is_adaptive() {
            let sequence = &self.sequences[&seq];
            if !self.is_worth_reading(
                sequence,
                &self.speedup_model(&self.spec_decoder.target.curve, sequence.tokens.len()),
            ) {
                self.pools
                    .draft
                    .release(&mut self.sequences.get_mut(&seq).expect("it is live").tables.draft);
            }
        }
    }

    fn catching_up(&self, sequence: &Sequence) -> f64 {
        let read = sequence.tables.draft.computed();
        self.spec_decoder.reading(read, sequence.tokens.len() - read)
    }

    fn is_worth_reading(&self, sequence: &Sequence, speedup_model: &SpeedupModel) -> bool {
        let saving = speedup_model.saving(self.spec_decoder.chance(sequence));
        let budget = &self.spec_decoder.budget;
        if sequence.tokens.len() - sequence.tables.draft.computed() <= self.near() {
            return saving > 0.0;
        }
        // It shares a pass with others' draft tokens. An answer goes on while the draft waits for its budget.
        let seconds = self.catching_up(sequence) - self.spec_decoder.reading(0, 1);
        let tokens = sequence.room_to_draft().min(HORIZON) as f64;
        let owed =
            if sequence.is_decoding() { (seconds - budget.allowance(0.0)).max(0.0) } else { 0.0 };
        saving > 0.0
            && saving * (tokens - owed / budget.earnings(speedup_model.plain_step)) > seconds
    }

    /// Decides whom the model works for in this step.
    pub(super) fn choose_served(&mut self, plan: &mut Plan, speedup_model: &SpeedupModel) {
        let mut cheapest = (self.spec_decoder.probe_seconds, None);
        for (index, ScheduledSequence { seq, drafting, .. }) in plan.shares.iter_mut().enumerate() {
            // An export's blocks are named in its handoff, and stay as they are.
            if !self.sequences[seq].is_export() {
                self.hold_draft_blocks(*seq, Blocks(self.running.len()));
            }
            let sequence = &self.sequences[seq];
            drafting.read = sequence.tables.draft.computed();
            if !sequence.has_draft_blocks() {
                continue;
            }
            drafting.is_served = sequence.is_export()
                || !self.is_adaptive()
                || self.is_worth_reading(sequence, speedup_model);
            drafting.is_open = drafting.is_served && drafting.room > 0;
            if drafting.room > 0 && self.catching_up(sequence) < cheapest.0 {
                cheapest = (self.catching_up(sequence), Some(index));
            }
        }
        if let Some(index) = cheapest.1.filter(|_| self.is_adaptive()) {
            let drafting = &mut plan.shares[index].drafting;
            drafting.is_served = true;
            drafting.is_open = true;
            drafting.is_probed = true;
        }
    }

    /// The rows that the model could read for a sequence without drafting. It follows the target through
    /// a prompt, and leaves an answer's last token for the pass that drafts.
    fn lag(&self, ScheduledSequence { seq, rows, drafting }: &ScheduledSequence) -> usize {
        let sequence = &self.sequences[seq];
        let ahead = if self.has_states { 1 } else { *rows };
        let lag = (sequence.tables.target.computed() + ahead).saturating_sub(drafting.read);
        match (drafting.is_served, sequence.is_decoding()) {
            (true, false) => lag,
            (true, true) if lag > self.near() => lag - 1,
            _ => 0,
        }
    }

    /// Adds reading to a round's `first` pass, as far as the budget goes after that and its `later` passes.
    /// Those that lag least come first.
    pub(super) fn grant_reading(
        &self,
        plan: &mut Plan,
        rounds: &mut Rounds,
        (first, later): (Pass, f64),
    ) -> Pass {
        let spec_decoder = &self.spec_decoder;
        let budget = &self.spec_decoder.budget;
        let lags = plan.shares.iter().map(|share| self.lag(share)).zip(0..);
        let mut lags =
            Vec::from_iter(lags.filter(|(lag, _)| *lag > 0 && self.draft_model().is_some()));
        lags.sort_unstable();
        let mut allowance = spec_decoder.allowance(rounds.longest) - later;
        let mut most_rows = self.config.max_step_tokens.min(first.rows + rounds.reading_rows);
        if budget.is_bounded() {
            allowance = allowance.min(PIECE.max(2.0 * spec_decoder.reading(rounds.longest, 1)));
            // Costs are not known far past the largest pass that was timed.
            most_rows = most_rows.min(4 * spec_decoder.most_rows.max(4));
        }
        let mut pass = first;
        let is_flush = allowance >= PIECE.min(budget.cap() / 2.0);
        for (lag, index) in lags {
            let ScheduledSequence { seq, drafting, .. } = &mut plan.shares[index];
            let with = |rows| {
                let mut pass = pass;
                pass.add(drafting.read, rows, 0);
                pass
            };
            let mut fitting = 0..lag.min(most_rows.saturating_sub(pass.rows));
            while !fitting.is_empty() {
                let rows = fitting.start.midpoint(fitting.end) + 1;
                let fits = spec_decoder.draft.curve.of(with(rows)) <= allowance;
                fitting = if fits { rows..fitting.end } else { fitting.start..rows - 1 };
            }
            // Small passes are dear, so an answer saves up. A prompt's step refills the bucket anyway.
            let rows = fitting.start;
            let sequence = &self.sequences[seq];
            if rows == lag || is_flush || !sequence.is_decoding() {
                pass = with(rows);
                drafting.grant(sequence, rows, 0);
            }
        }
        rounds.reading_rows -= pass.rows - first.rows;
        pass
    }
}
