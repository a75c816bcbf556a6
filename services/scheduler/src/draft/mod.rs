//! Speculative decoding: how much to draft and to verify, for whom, and within what budget.
//!
//! Nothing here can change a token. A draft token only lets the target compute a row sooner.

mod acceptance;
mod budget;
mod catch_up;
mod choice;
mod costs;
mod ngram;
mod proposing;
mod rounds;
mod speedup_model;

use std::time::Duration;

use tandem_domain::{Blocks, Digest, LatencyModel, Pass};

use self::acceptance::{AcceptanceEstimator, Tally};
use self::budget::Budget;
use self::costs::LatencyEstimator;
pub(crate) use self::rounds::{Drafting, Rounds};
use self::speedup_model::{PrefillOverlap, SpeedupModel};
use crate::sequence::Sequence;
use crate::{Plan, Scheduler};

/// The most draft tokens for a sequence in a step, unless the length is fixed.
const MAX_DRAFT_TOKENS: usize = 16;

/// A model that is not worth running still gets this part of the target's time, to show otherwise.
const PROBE_SHARE: f64 = 0.005;

/// A lower load counts only after so many steps, since a client that has an answer often asks again.
const LULL: u64 = 8;

/// A draft model, as the scheduler has to know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DraftModel {
    /// Roots the hashes of its blocks.
    pub revision: Digest,
    /// Blocks in its pool.
    pub blocks: Blocks,
    /// The most positions that it takes.
    pub context: usize,
    /// Whether looking at each draft token before the next is free. On a device with a queue it is not.
    pub is_stepwise: bool,
    /// Whether it reads each token together with the target's hidden state before that token. It then
    /// follows the target by a step, and the first token of a sequence takes no slot.
    pub reads_states: bool,
}

/// Where draft tokens come from. With neither source there is no speculation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drafter {
    /// A model with a pool of its own.
    pub model: Option<DraftModel>,
    /// Earlier places in the same text. At a fixed length, only if there is no model.
    pub uses_ngram: bool,
}

/// How many tokens are drafted for a sequence in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftLength {
    /// As many as give the most tokens for the time.
    Auto,
    /// So many, as far as the budget allows.
    Fixed(usize),
}

/// How a node's draft is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DraftUse {
    /// The most that it may take of the busy time.
    pub share: f64,
    /// What it took of the last ten seconds of that.
    pub used: f64,
    /// The tokens that a step can be expected to give a request that has the node to itself, or 0
    /// before the first draft token.
    pub accept_length: f64,
    /// Whether a draft model is in use.
    pub has_model: bool,
}

/// What a node has learnt of its models.
pub(crate) struct SpecDecoder {
    budget: Budget,
    target: LatencyEstimator,
    draft: LatencyEstimator,
    /// For greedy requests, and for sampled ones.
    acceptance: [AcceptanceEstimator; 2],
    /// Seconds for probing a model that seems not worth running, saved up since it last drafted.
    probe_seconds: f64,
    /// The rows of the draft's largest pass so far.
    most_rows: usize,
    /// Rounds in a row in which the model gave nothing that could be used.
    failures: usize,
    /// Draft tokens in the latest step.
    verified: usize,
    /// The most sequences that were admitted lately, and the step that last had so many.
    peak: (usize, u64),
    prefill_overlap: PrefillOverlap,
    steps: u64,
}

/// What is kept of one sequence from step to step.
#[derive(Default)]
pub(crate) struct Record {
    index: ngram::NgramIndex,
    /// Of the model's draft tokens.
    tally: Tally,
    /// Whether the model's logits were not finite for it.
    is_spoilt: bool,
}

impl SpecDecoder {
    pub fn new(share: f64) -> Self {
        // Until both are measured, drafting seems cheap, so that it is tried.
        let target = LatencyEstimator::new(1.0);
        let draft = LatencyEstimator::new(1e-4);
        Self {
            budget: Budget::new(share),
            target,
            draft,
            acceptance: Default::default(),
            probe_seconds: 0.0,
            most_rows: 0,
            failures: 0,
            verified: 0,
            peak: (0, 0),
            prefill_overlap: PrefillOverlap::default(),
            steps: 0,
        }
    }

    pub fn target(&self) -> &LatencyEstimator {
        &self.target
    }

    fn acceptance(&self, sequence: &Sequence) -> &AcceptanceEstimator {
        &self.acceptance[usize::from(sequence.is_sampled())]
    }

    /// For the model's next draft token.
    fn chance(&self, sequence: &Sequence) -> f64 {
        self.acceptance(sequence).of_next(sequence.record.tally)
    }

    /// The seconds of a pass that reads so many rows of one sequence.
    fn reading(&self, start: usize, rows: usize) -> f64 {
        let mut pass = Pass::default();
        pass.add(start, rows, 1);
        self.draft.curve.of(pass)
    }

    /// The seconds that the draft may take now, for a sequence of this length or a shorter one.
    fn allowance(&self, len: usize) -> f64 {
        self.budget.allowance(self.reading(len, 2))
    }
}

impl Scheduler {
    /// Bounds the draft's part of the busy time from now on.
    pub fn set_draft_share(&mut self, share: f64) {
        self.spec_decoder.budget.set_share(share);
    }

    /// Goes on without the draft model, for good.
    pub fn drop_draft_model(&mut self) {
        self.config.drafter.model = None;
    }

    /// Whether it has one that it has not dropped.
    pub fn has_draft_model(&self) -> bool {
        self.config.drafter.model.is_some()
    }

    pub(crate) fn draft_use(&self) -> DraftUse {
        let SpecDecoder { budget, acceptance, .. } = &self.spec_decoder;
        let totals = &self.totals;
        let usual = &acceptance[usize::from(acceptance[1].trials() > acceptance[0].trials())];
        let accept_length = match self.draft_model() {
            Some(_) if usual.trials() == 0.0 => 0.0,
            Some(_) => (0..4).fold(1.0, |later, _| 1.0 + usual.of_next(Tally::default()) * later),
            None if self.uses_ngram() => {
                totals.generated_tokens as f64 / totals.yields.max(1) as f64
            }
            None => 1.0,
        };
        let has_model = self.has_draft_model();
        DraftUse { share: budget.share(), used: budget.used(), accept_length, has_model }
    }

    /// The model, if it may run at all.
    fn draft_model(&self) -> Option<DraftModel> {
        self.config.drafter.model.filter(|_| self.spec_decoder.budget.share() > 0.0)
    }

    /// For a sequence in a step.
    fn max_draft_tokens(&self) -> usize {
        match self.config.draft_length {
            DraftLength::Auto => MAX_DRAFT_TOKENS,
            DraftLength::Fixed(tokens) => tokens,
        }
    }

    /// The rows to keep for so many answers in a step that prompts would fill.
    pub(crate) fn rows_for_draft_tokens(&self, answers: usize) -> usize {
        let is_on = self.draft_model().is_some() || self.uses_ngram();
        let likely =
            if self.is_adaptive() { 2 * self.spec_decoder.verified + 2 } else { usize::MAX };
        if is_on { likely.min(answers * self.max_draft_tokens()) } else { 0 }
    }

    fn is_adaptive(&self) -> bool {
        self.config.draft_length == DraftLength::Auto
    }

    fn uses_ngram(&self) -> bool {
        let is_wanted = self.is_adaptive() || self.config.drafter.model.is_none();
        self.config.drafter.uses_ngram && is_wanted && self.spec_decoder.budget.share() > 0.0
    }

    /// Those that hold blocks to decode in. One that waits for a prefill node may do so for long.
    fn admitted(&self) -> usize {
        self.running.len() + self.imports
    }

    /// For when all that have been admitted decode, with this mean length.
    fn speedup_model(&self, target: &LatencyModel, context: usize) -> SpeedupModel {
        let streams = self.admitted().max(self.spec_decoder.peak.0).max(1);
        let rows = self.config.max_step_tokens;
        let draft = self.draft_model().map(|_| &self.spec_decoder.draft.curve);
        SpeedupModel::new(
            speedup_model::Batch {
                streams,
                context,
                rows,
                prefill_overlap: self.spec_decoder.prefill_overlap,
            },
            target,
            draft,
            &self.spec_decoder.budget,
        )
    }

    /// Takes the target's time, which pays for the draft's.
    pub(crate) fn charge_target(&mut self, plan: &Plan, time: Duration) {
        let is_adaptive = self.is_adaptive() && self.config.drafter != Drafter::default();
        let admitted = self.admitted();
        let spec_decoder = &mut self.spec_decoder;
        if admitted >= spec_decoder.peak.0 || spec_decoder.steps >= spec_decoder.peak.1 + LULL {
            spec_decoder.peak = (admitted, spec_decoder.steps);
        }
        spec_decoder.budget.earn(time);
        spec_decoder.probe_seconds += PROBE_SHARE * time.as_secs_f64();
        spec_decoder.verified = plan.shares.iter().map(|share| share.drafting.verified).sum();
        spec_decoder.steps += 1;
        // Forecasts need less care than an adaptive draft does.
        let is_routine = plan.pass.rows == plan.pass.draws && spec_decoder.steps > 64;
        if is_adaptive || !is_routine || spec_decoder.steps.is_multiple_of(16) {
            spec_decoder.target.observe(&[plan.pass], time);
        }
        if is_adaptive && plan.shares.first().is_some_and(|share| share.rows == 1) {
            spec_decoder
                .prefill_overlap
                .note(plan.shares.iter().map(|share| share.rows).filter(|rows| *rows > 1).sum());
        }
    }
}
