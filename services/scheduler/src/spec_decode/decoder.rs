//! What speculative decoding keeps from step to step: its budget, latencies and acceptance rates.

use std::time::Duration;

use tandem_domain::{LatencyModel, Pass};

use super::budget::Budget;
use super::latency_estimator::LatencyEstimator;
use super::speedup_model::{Batch, PrefillOverlap, SpeedupModel};
use crate::acceptance::{AcceptanceEstimator, Tally};
use crate::sequence::Sequence;
use crate::suffix_index::SuffixIndex;
use crate::{Config, DraftLength, DraftUse, Plan, ProposerSpec, Totals};

/// The most draft tokens for a sequence in a step, unless the length is fixed.
pub const MAX_DRAFT_TOKENS: usize = 32;

/// The draft tokens that a step may have whatever is known of their cost.
const ALWAYS_SAFE: usize = 4;

/// A proposer that is not worth running still gets this part of the target's time, to show otherwise.
const PROBE_SHARE: f64 = 0.005;

/// A lower load counts only after so many steps, since a client that has an answer often asks again.
const PEAK_STEPS: u64 = 8;

/// What a node has learnt of its target and its proposer.
pub struct SpecDecoder {
    /// `None` once it has been dropped.
    proposer: Option<ProposerSpec>,
    has_ngram: bool,
    draft_length: DraftLength,
    /// The prompts and answers of earlier requests.
    pub(super) history: SuffixIndex,
    pub(super) budget: Budget,
    pub(super) target: LatencyEstimator,
    pub(super) draft: LatencyEstimator,
    /// For greedy requests, and for sampled ones.
    pub(super) acceptance: [AcceptanceEstimator; 2],
    /// Seconds for probing a proposer that seems not worth running, saved up since it last drafted.
    pub(super) probe_seconds: f64,
    /// The rows of the proposer's largest pass so far.
    pub(super) most_rows: usize,
    /// The rows of the target's largest pass so far.
    most_target_rows: usize,
    /// Rounds in a row in which the proposer gave nothing that could be used.
    pub(super) failures: usize,
    /// The answers that the proposer worked for in the latest step that could draft, a probed one apart.
    pub(super) proposer_users: usize,
    /// Draft tokens in the latest step.
    verified: usize,
    /// The most sequences that were admitted lately, and the step that last had so many.
    peak_load: usize,
    peak_step: u64,
    prefill_overlap: PrefillOverlap,
    pub(super) steps: u64,
}

impl SpecDecoder {
    pub fn new(config: &Config) -> Self {
        let target_prior = match config.experts {
            Some(experts) => LatencyModel::prior_with_experts(1.0, experts),
            None => LatencyModel::prior(1.0),
        };
        Self {
            proposer: config.proposer,
            has_ngram: config.uses_ngram,
            draft_length: config.draft_length,
            history: SuffixIndex::new(if config.uses_ngram { config.draft_history } else { 0 }),
            budget: Budget::new(config.draft_share),
            // Until both are measured, drafting seems cheap, so that it is tried.
            target: LatencyEstimator::new(target_prior),
            draft: LatencyEstimator::new(LatencyModel::prior(1e-4)),
            acceptance: Default::default(),
            probe_seconds: 0.0,
            most_rows: 0,
            most_target_rows: 0,
            failures: 0,
            proposer_users: 0,
            verified: 0,
            peak_load: 0,
            peak_step: 0,
            prefill_overlap: PrefillOverlap::default(),
            steps: 0,
        }
    }

    pub fn set_share(&mut self, share: f64) {
        self.budget.set_share(share);
    }

    /// The proposer's part of the recent busy time.
    pub fn used_share(&self) -> f64 {
        self.budget.used()
    }

    pub fn drop_proposer(&mut self) {
        self.proposer = None;
    }

    pub fn has_proposer(&self) -> bool {
        self.proposer.is_some()
    }

    /// The proposer, if it may run at all.
    pub(super) fn active_proposer(&self) -> Option<ProposerSpec> {
        self.proposer.filter(|_| self.budget.share() > 0.0)
    }

    /// Whether anything could propose tokens, given a budget.
    pub(super) fn is_enabled(&self) -> bool {
        self.has_proposer() || self.has_ngram
    }

    /// Whether anything could propose tokens, at today's budget.
    pub fn may_draft(&self) -> bool {
        self.active_proposer().is_some() || self.uses_ngram()
    }

    /// Whether the proposer was worth running for any answer, when that was last decided.
    pub fn proposer_pays(&self) -> bool {
        self.active_proposer().is_some() && self.proposer_users > 0
    }

    pub(super) fn is_adaptive(&self) -> bool {
        self.draft_length == DraftLength::Auto
    }

    pub(super) fn uses_ngram(&self) -> bool {
        let is_wanted = self.is_adaptive() || !self.has_proposer();
        self.has_ngram && is_wanted && self.budget.share() > 0.0
    }

    /// Offers a sequence's new tokens to later requests. A cached prefix is left out if they have it already.
    pub fn index(&mut self, sequence: &mut Sequence) {
        if self.uses_ngram() {
            let salt = sequence.handling.salt;
            let cached = &sequence.tokens[..sequence.stats.cached_tokens];
            if sequence.indexed < cached.len() && self.history.has_end_of(salt, cached) {
                sequence.indexed = cached.len();
            }
            self.history.add(salt, &sequence.tokens, sequence.indexed);
            sequence.indexed = sequence.tokens.len();
        }
    }

    /// How many tokens deep the proposer drafts in a pass.
    pub(super) fn block(&self) -> usize {
        self.proposer.map_or(1, |spec| spec.block)
    }

    /// The most draft tokens for a sequence in a step.
    pub(super) fn max_draft_tokens(&self) -> usize {
        match self.draft_length {
            DraftLength::Auto => MAX_DRAFT_TOKENS,
            DraftLength::Fixed(tokens) => tokens,
        }
    }

    /// The rows to keep for so many answers in a step that prompts would fill.
    pub fn rows_for_draft_tokens(&self, answers: usize) -> usize {
        let likely = if self.is_adaptive() { 2 * self.verified + 2 } else { usize::MAX };
        if self.may_draft() { likely.min(answers * self.max_draft_tokens()) } else { 0 }
    }

    /// The most draft tokens in an adaptive step that has so many other rows. The cost of a pass far larger than
    /// any so far is a guess, and a wrong guess would stall every stream. So would a long step on optimistic costs.
    pub(super) fn max_safe_draft_tokens(&self, rows: usize, is_optimistic: bool) -> usize {
        let known = (2 * self.most_target_rows).saturating_sub(rows);
        let near = if is_optimistic { 2 * self.verified + rows } else { usize::MAX };
        known.min(near).max(ALWAYS_SAFE)
    }

    pub fn target(&self) -> &LatencyEstimator {
        &self.target
    }

    pub(super) fn acceptance(&self, sequence: &Sequence) -> &AcceptanceEstimator {
        &self.acceptance[usize::from(sequence.is_sampled())]
    }

    /// The probability that the proposer's next draft token for a sequence is accepted.
    pub(super) fn chance(&self, sequence: &Sequence) -> f64 {
        self.acceptance(sequence).of_next(sequence.tally)
    }

    /// The seconds of a pass of the proposer that reads so many rows of one sequence.
    pub(super) fn reading(&self, start: usize, rows: usize) -> f64 {
        let mut pass = Pass::default();
        pass.add(start, rows, 1);
        self.draft.latency.of(pass)
    }

    /// The seconds that the proposer may take now, for a sequence of this length or a shorter one.
    pub(super) fn allowance(&self, len: usize) -> f64 {
        self.budget.allowance(self.draft.latency.of(Pass::drafting(len, 2, 1, self.block())))
    }

    /// All of the proposer's figures but its blocks.
    pub fn draft_use(&self, totals: &Totals) -> DraftUse {
        let [greedy, sampled] = &self.acceptance;
        let usual = if sampled.trials() > greedy.trials() { sampled } else { greedy };
        let accept_length = match self.active_proposer() {
            Some(_) if usual.trials() == 0.0 => 0.0,
            Some(_) => (0..4).fold(1.0, |later, _| 1.0 + usual.of_next(Tally::default()) * later),
            None if self.uses_ngram() => {
                totals.generated_tokens as f64 / totals.yields.max(1) as f64
            }
            None => 1.0,
        };
        DraftUse {
            share: self.budget.share(),
            used: self.budget.used(),
            accept_length,
            has_model: self.has_proposer(),
            ..DraftUse::default()
        }
    }

    /// For steps of up to `rows` rows once all `admitted` sequences decode, with a mean length of `context`.
    pub(super) fn speedup_model(
        &self,
        admitted: usize,
        context: usize,
        rows: usize,
        target: &LatencyModel,
    ) -> SpeedupModel {
        let streams = admitted.max(self.peak_load).max(1);
        let batch = Batch {
            streams,
            context,
            rows,
            block: self.block(),
            prefill_overlap: self.prefill_overlap,
        };
        let draft = self.active_proposer().map(|_| &self.draft.latency);
        SpeedupModel::new(batch, target, draft, &self.budget)
    }

    /// Takes the target's time for a step, which pays for the proposer's.
    pub fn observe_target(&mut self, plan: &Plan, admitted: usize, time: Duration) {
        let is_adaptive = self.is_adaptive() && self.is_enabled();
        if admitted >= self.peak_load || self.steps >= self.peak_step + PEAK_STEPS {
            self.peak_load = admitted;
            self.peak_step = self.steps;
        }
        self.budget.earn(time);
        self.probe_seconds += PROBE_SHARE * time.as_secs_f64();
        self.verified = plan.scheduled.iter().map(|entry| entry.drafting.verified.len()).sum();
        self.most_target_rows = self.most_target_rows.max(plan.pass.rows);
        self.steps += 1;
        // Forecasts need less care than an adaptive draft does.
        let is_routine = plan.pass.rows == plan.pass.samples && self.steps > 64;
        if is_adaptive || !is_routine || self.steps.is_multiple_of(16) {
            self.target.observe(&[plan.pass], time);
        }
        if is_adaptive && plan.scheduled.first().is_some_and(|entry| entry.rows == 1) {
            let rows = plan.scheduled.iter().map(|entry| entry.rows);
            self.prefill_overlap.note(rows.filter(|rows| *rows > 1).sum());
        }
    }
}
