//! The draft's half of a step, in rounds. Each is one piece of work for the model, planned from what
//! the rounds before have shown.

use std::time::Duration;

use tandem_domain::{BlockId, Chunk, DraftWork, LatencyModel, Pass, Proposal};
use tandem_domain::{Sampled, SeqId, States, TokenId};

use super::Drafter;
use super::acceptance::Hints;
use super::speedup_model::SpeedupModel;
use crate::plan::ScheduledSequence;
use crate::sequence::Sequence;
use crate::{Plan, Scheduler};

/// One step in so many is planned with [optimistic](super::costs::LatencyEstimator::optimistic) costs.
const OPTIMISTIC_EVERY: u64 = 16;

/// A model that gives nothing usable so many times in a row is dropped.
const MOST_FAILURES: usize = 3;

/// Says how many leading draft tokens for a sequence its grammar allows.
pub type Viable<'a> = &'a mut dyn FnMut(SeqId, &[TokenId]) -> usize;

/// One sequence's drafting in one step.
#[derive(Debug, Default)]
pub struct Drafting {
    pub(super) draft_tokens: Vec<TokenId>,
    /// How many of them the target computes.
    pub(super) verified: usize,
    /// For each draft token, what it rests on, and the chance that it and those before it are accepted.
    pub(super) hints: Vec<Hints>,
    pub(super) acceptance: Vec<f64>,
    /// The most draft tokens.
    pub(super) room: usize,
    /// Positions that the model has read, draft tokens included.
    pub read: usize,
    /// Whether the model is to work for it, and whether it then has to draft.
    pub(super) is_served: bool,
    pub(super) is_probed: bool,
    /// Whether the model may still draft for it.
    pub(super) is_open: bool,
    /// What the model reads in this round, and how many tokens it then drafts.
    feed: Vec<TokenId>,
    propose: usize,
    /// See [`States::blocks`].
    states: Vec<Option<BlockId>>,
}

impl Drafting {
    /// The draft tokens that the target computes.
    pub fn verify(&self) -> &[TokenId] {
        &self.draft_tokens[..self.verified]
    }

    pub(super) fn chance(&self) -> f64 {
        self.acceptance.last().copied().unwrap_or(1.0)
    }

    pub(super) fn push(&mut self, hints: Hints, (token, chance): (TokenId, f64)) {
        self.acceptance.push(self.chance() * chance);
        self.draft_tokens.push(token);
        self.hints.push(hints);
    }

    /// Keeps so many draft tokens of a sequence of `len` tokens, and makes no more.
    pub(super) fn cut(&mut self, len: usize, count: usize) {
        self.draft_tokens.truncate(count);
        self.acceptance.truncate(count);
        self.hints.truncate(count);
        self.room = count;
        self.read = self.read.min(len + count);
    }

    /// Has the model read `rows` more rows in this round, and then make `propose` draft tokens.
    pub(super) fn grant(&mut self, sequence: &Sequence, rows: usize, propose: usize) {
        let known = sequence.tokens.get(self.read..).unwrap_or_default();
        let drafted = &self.draft_tokens[self.read.saturating_sub(sequence.tokens.len())..];
        self.feed.extend(known.iter().chain(drafted).take(rows));
        self.propose = propose;
    }
}

/// What the rounds of one step share.
pub struct Rounds {
    /// The target's costs, as this step takes them to be.
    pub(super) target: LatencyModel,
    /// Seconds.
    pub(super) token_value: f64,
    /// Rows that may still go to catching up.
    pub(super) reading_rows: usize,
    /// The length of the longest sequence, with its draft tokens.
    pub(super) longest: usize,
}

impl Scheduler {
    /// Plans the draft's next round, if there is to be one. If not, the rows to verify are now chosen.
    pub fn next_round(&mut self, plan: &mut Plan, viable: Viable<'_>) -> bool {
        if self.config.drafter == Drafter::default() {
            return false;
        }
        let mut rounds = plan.rounds.take().unwrap_or_else(|| self.begin(plan));
        self.look_up(plan, true, viable);
        let drafting = self.grant_draft_tokens(plan, &rounds);
        if self.grant_reading(plan, &mut rounds, drafting).rows > 0 {
            plan.rounds = Some(rounds);
            self.locate_states(plan);
            return true;
        }
        self.look_up(plan, false, viable);
        self.choose_rows(plan, &rounds);
        false
    }

    fn locate_states(&self, plan: &mut Plan) {
        for ScheduledSequence { seq, drafting, .. } in
            plan.shares.iter_mut().filter(|_| self.has_states)
        {
            let sequence = &self.sequences[seq];
            let start = drafting.read;
            let known = start..sequence.tokens.len().min(start + drafting.feed.len());
            let locate = |position| self.pools.target.states(&sequence.tables.target, position - 1);
            drafting.states = known.map(locate).collect();
        }
    }

    fn begin(&mut self, plan: &mut Plan) -> Box<Rounds> {
        let costs = &self.spec_decoder.target;
        let count = plan.shares.len();
        let is_optimistic = self.spec_decoder.steps.is_multiple_of(OPTIMISTIC_EVERY);
        let target = if is_optimistic { costs.optimistic() } else { costs.curve.clone() };
        let most = self.max_draft_tokens();
        let mut tokens = 0;
        let mut longest = 0;
        let mut chance = 0.0;
        let uses_ngram = self.uses_ngram();
        for ScheduledSequence { seq, rows, drafting } in &mut plan.shares {
            let sequence = self.sequences.get_mut(seq).expect("it is running");
            if sequence.is_decoding() && *rows == 1 {
                drafting.room = most.min(sequence.room_to_draft()).min(plan.spare_rows);
            }
            if uses_ngram && drafting.room > 0 {
                sequence.record.index.follow(&sequence.tokens);
            }
            tokens += sequence.tokens.len();
            longest = longest.max(sequence.tokens.len());
            chance += self.spec_decoder.chance(sequence) / count as f64;
        }
        let mut speedup_model = SpeedupModel::default();
        let mut token_value = 1e9;
        if self.is_adaptive() {
            // Optimistic costs only explore the draft length. Catch-up uses measured costs, since a wrong
            // choice there lasts many steps.
            speedup_model = self.speedup_model(&self.spec_decoder.target.curve, tokens / count);
            token_value = speedup_model.token_value(chance);
        }
        self.choose_served(plan, &speedup_model);
        let reading_rows = self.config.max_step_tokens;
        let longest = longest + most;
        Box::new(Rounds { target, token_value, reading_rows, longest })
    }

    /// The work of the round that was planned last, for the sequences that have any.
    pub fn draft_work<'a>(&'a self, plan: &'a Plan) -> Vec<DraftWork<'a>> {
        let work = |(ScheduledSequence { seq, drafting, .. }, state_slot): (
            &'a ScheduledSequence,
            usize,
        )| {
            let sequence = &self.sequences[seq];
            let Drafting { feed, draft_tokens, .. } = drafting;
            let blocks = sequence.tables.draft.blocks();
            let chunk = Chunk { seq: *seq, start: drafting.read, tokens: feed, blocks };
            let propose = drafting.propose;
            let states = States { blocks: &drafting.states, state_slot };
            DraftWork { chunk, draft_tokens, propose, sampler: sequence.sampler(), states }
        };
        let numbered = plan.shares.iter().zip(0..);
        numbered.filter(|(share, _)| !share.drafting.feed.is_empty()).map(work).collect()
    }

    /// Ends a round, given the proposals for each entry of its work, or none if the model failed. The
    /// step then goes on without it.
    pub fn end_round(
        &mut self,
        plan: &mut Plan,
        proposals: Option<Vec<Vec<Proposal>>>,
        time: Duration,
    ) {
        plan.draft_time += time;
        self.spec_decoder.budget.spend(time);
        let Some(proposals) = proposals else {
            plan.shares.iter_mut().for_each(|share| share.drafting.feed.clear());
            self.totals.draft_failures += 1;
            return self.drop_draft_model();
        };
        let passes = Pass::of_draft(&self.draft_work(plan));
        self.spec_decoder.draft.observe(&passes, time);
        self.spec_decoder.most_rows = self.spec_decoder.most_rows.max(passes[0].rows);
        let mut is_usable = None;
        let working = plan.shares.iter_mut().filter(|share| !share.drafting.feed.is_empty());
        for (ScheduledSequence { seq, drafting, .. }, proposals) in working.zip(proposals) {
            assert_eq!(proposals.len(), drafting.propose);
            drafting.read += std::mem::take(&mut drafting.feed).len();
            if proposals.iter().any(|proposal| proposal.confidence.is_nan()) {
                self.sequence(*seq).record.is_spoilt = true;
                drafting.is_served = false;
                drafting.is_open = false;
                self.totals.draft_failures += 1;
                is_usable.get_or_insert(false);
            } else if !proposals.is_empty() {
                self.take_proposals(*seq, drafting, &proposals);
                is_usable = Some(true);
            }
        }
        if let Some(is_usable) = is_usable {
            let failures = if is_usable { 0 } else { self.spec_decoder.failures + 1 };
            self.spec_decoder.probe_seconds = 0.0;
            self.spec_decoder.failures = failures;
            if failures == MOST_FAILURES {
                self.drop_draft_model();
            }
        }
    }

    /// Learns from the tokens that a step gave a sequence.
    pub(crate) fn review(&mut self, share: &ScheduledSequence, came: &[Sampled]) {
        let sequence = self.sequences.get_mut(&share.seq).expect("it was planned");
        let acceptance = &mut self.spec_decoder.acceptance[usize::from(sequence.is_sampled())];
        // That includes the first draft token that was not verified, if all before it were accepted.
        for (hints, sampled) in share.drafting.hints.iter().zip(came) {
            acceptance.learn(hints, sampled.token, &mut sequence.record.tally);
        }
    }
}
