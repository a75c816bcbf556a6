//! The draft's half of a step, in rounds. Each is one piece of work for the proposer, planned from what
//! the rounds before have shown.

use std::time::Duration;

use tandem_domain::{Chunk, DraftWork, Proposal, Sampled, States};

use super::Speculation;
use super::proposing::Viable;
use super::speedup_model::SpeedupModel;
use crate::drafting::{Drafting, Rounds};
use crate::plan::ScheduledSequence;
use crate::{Plan, ProposerSpec};

/// One step in so many is planned with [optimistic](super::latency_estimator::LatencyEstimator::optimistic) costs.
const OPTIMISTIC_EVERY: u64 = 16;

/// A proposer that gives nothing usable so many times in a row is dropped.
const MOST_FAILURES: usize = 3;

impl Speculation<'_> {
    /// Plans the draft's next round, if there is to be one. If not, the rows to verify are now chosen.
    pub fn next_round(&mut self, plan: &mut Plan, viable: Viable<'_>) -> bool {
        if !self.decoder.is_enabled() {
            return false;
        }
        let mut rounds = plan.rounds.take().unwrap_or_else(|| self.begin(plan));
        self.propose_ngrams(plan, true, viable);
        let (first_pass, later_seconds) = self.schedule_draft_tokens(plan, &rounds);
        if self.schedule_catch_up(plan, &mut rounds, first_pass, later_seconds).rows > 0 {
            plan.rounds = Some(rounds);
            self.locate_inputs(plan);
            return true;
        }
        self.propose_ngrams(plan, false, viable);
        self.choose_rows(plan, &rounds);
        false
    }

    fn locate_inputs(&self, plan: &mut Plan) {
        let Some(group) = self.input_group() else { return };
        for ScheduledSequence { seq, drafting, .. } in &mut plan.scheduled {
            let sequence = &self.sequences[seq];
            let start = drafting.read;
            let known = start..sequence.tokens.len().min(start + drafting.feed.len());
            let locate = |position| self.cache.locate(&sequence.blocks, group, position - 1);
            drafting.states = known.map(locate).collect();
        }
    }

    fn begin(&mut self, plan: &mut Plan) -> Box<Rounds> {
        let costs = &self.decoder.target;
        let count = plan.scheduled.len();
        let is_optimistic = self.decoder.steps.is_multiple_of(OPTIMISTIC_EVERY);
        let target = if is_optimistic { costs.optimistic() } else { costs.latency.clone() };
        let most = self.decoder.max_draft_tokens();
        let mut tokens = 0;
        let mut longest = 0;
        let mut chance = 0.0;
        let uses_ngram = self.decoder.uses_ngram();
        for ScheduledSequence { seq, rows, drafting } in &mut plan.scheduled {
            let sequence = self.sequences.get_mut(seq).expect("it is running");
            if sequence.is_decoding() && *rows == 1 {
                drafting.room = most.min(sequence.room_to_draft()).min(plan.spare_rows);
            }
            if uses_ngram && drafting.room > 0 {
                sequence.ngrams.follow(&sequence.tokens);
            }
            tokens += sequence.tokens.len();
            longest = longest.max(sequence.tokens.len());
            chance += self.decoder.chance(sequence) / count as f64;
        }
        let mut speedup_model = SpeedupModel::default();
        let mut token_value = 1e9;
        if self.decoder.is_adaptive() {
            // Optimistic costs only explore the draft length. With a dense target, catch-up uses measured
            // costs, since a wrong choice there lasts many steps.
            speedup_model = self.speedup_model(tokens / count, &costs.latency);
            token_value = speedup_model.token_value(chance);
            if self.config.experts.is_some() {
                // With experts a few draft rows may lose where more would gain. Unless the proposer keeps
                // up, those larger passes are never run, and their estimates stay too high.
                speedup_model = self.speedup_model(tokens / count, &costs.lower_bound(1.0));
            }
        }
        self.choose_proposer_users(plan, &speedup_model);
        let catch_up_rows = self.config.max_step_tokens;
        let longest = longest + most;
        Box::new(Rounds { target, token_value, catch_up_rows, longest })
    }

    /// The work of the round that was planned last, for the sequences that have any.
    pub fn draft_work<'a>(&'a self, plan: &'a Plan) -> Vec<DraftWork<'a>> {
        let Some(ProposerSpec { group, .. }) = self.config.proposer else { return Vec::new() };
        let mut work = Vec::new();
        for (state_slot, ScheduledSequence { seq, drafting, .. }) in
            plan.scheduled.iter().enumerate()
        {
            let Drafting { feed, tree, read, propose, states, .. } = drafting;
            if feed.is_empty() {
                continue;
            }
            let sequence = &self.sequences[seq];
            let blocks = sequence.blocks.table(group).blocks();
            work.push(DraftWork {
                chunk: Chunk::new(*seq, *read, feed, blocks),
                draft_tokens: tree.tokens(),
                propose: *propose,
                sampler: sequence.sampler(),
                states: States { blocks: states, state_slot },
            });
        }
        work
    }

    /// Ends a round, given the proposals for each entry of its work, or none if the proposer failed. The
    /// step then goes on without it.
    pub fn end_round(&mut self, plan: &mut Plan, proposals: Option<Vec<Proposal>>, time: Duration) {
        plan.draft_time += time;
        self.decoder.budget.spend(time);
        let Some(proposals) = proposals else {
            plan.scheduled.iter_mut().for_each(|entry| entry.drafting.feed.clear());
            self.totals.draft_failures += 1;
            return self.decoder.drop_proposer();
        };
        let passes = DraftWork::passes(&self.draft_work(plan));
        self.decoder.draft.observe(&passes, time);
        self.decoder.most_rows = self.decoder.most_rows.max(passes[0].rows);
        let mut is_usable = None;
        let working = plan.scheduled.iter_mut().filter(|entry| !entry.drafting.feed.is_empty());
        for (ScheduledSequence { seq, drafting, .. }, proposal) in working.zip(proposals) {
            drafting.read += std::mem::take(&mut drafting.feed).len();
            let Ok(tree) = proposal else {
                self.sequences.get_mut(seq).expect("it is running").has_bad_logits = true;
                drafting.uses_proposer = false;
                drafting.may_propose = false;
                self.totals.draft_failures += 1;
                is_usable.get_or_insert(false);
                continue;
            };
            assert_eq!(tree.len(), drafting.propose);
            if !tree.is_empty() {
                self.take_proposals(*seq, drafting, &tree);
                is_usable = Some(true);
            }
        }
        if let Some(is_usable) = is_usable {
            let failures = if is_usable { 0 } else { self.decoder.failures + 1 };
            self.decoder.probe_seconds = 0.0;
            self.decoder.failures = failures;
            if failures == MOST_FAILURES {
                self.decoder.drop_proposer();
            }
        }
    }

    /// Learns from the tokens that a step gave a sequence that had `len` before, and caches the proposer's
    /// KV as far as it is final.
    pub(crate) fn commit(&mut self, entry: &ScheduledSequence, len: usize, came: &[Sampled]) {
        let sequence = self.sequences.get_mut(&entry.seq).expect("it was planned");
        let acceptance = &mut self.decoder.acceptance[usize::from(sequence.is_sampled())];
        // That includes the first draft token that was not verified, if all before it were accepted.
        for (hints, sampled) in entry.drafting.hints.iter().zip(came) {
            acceptance.learn(hints, sampled.token, &mut sequence.tally);
        }
        let Some(ProposerSpec { group, input_group, .. }) = self.config.proposer else { return };
        // A proposer that read draft tokens with its own states reads them again with the target's.
        let accepted = if input_group.is_some() { 0 } else { came.len().saturating_sub(1) };
        let end = entry.drafting.read.min(len + accepted);
        self.cache.cache_group_blocks(group, &mut sequence.blocks, &sequence.tokens[..end]);
    }
}
