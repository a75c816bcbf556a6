//! The draft's half of a step, in rounds. Each is one piece of work for the proposer, planned from what
//! the rounds before have shown.

use std::time::Duration;

use tandem_domain::{
    Chunk, DraftTree, DraftWork, LatencyModel, Pass, Proposal, SeqId, SlotMove, States,
};

use super::Speculation;
use super::candidates::IsViable;
use super::speedup_model::SpeedupModel;
use crate::drafting::{Drafting, Round, Rounds};
use crate::plan::ScheduledSequence;
use crate::{Plan, ProposerSpec, StepMode};

/// One step in so many is planned with [optimistic](super::latency_estimator::LatencyEstimator::optimistic) costs.
const OPTIMISTIC_EVERY: u64 = 16;

/// Nothing is drafted after draft tokens that are less likely than this.
const HOPELESS: f64 = 0.02;

/// Where a draft token has to be likelier than this, hardly any second choice is, and drafts are chains.
const DEAR: f64 = 0.25;

/// A proposer that gives nothing usable so many times in a row is dropped.
const MOST_FAILURES: usize = 3;

impl Speculation<'_> {
    /// Whether a step could have rounds or draft tokens. If so, none of its sequences' tokens is in flight.
    pub fn may_draft(&self, plan: &Plan) -> bool {
        self.decoder.is_enabled() && plan.mode != StepMode::Placeholders
    }

    /// Plans the draft's next round, if there is to be one. If not, the rows to verify are now chosen.
    pub fn next_round(&mut self, plan: &mut Plan, is_viable: IsViable<'_>) -> bool {
        if !self.may_draft(plan) {
            return false;
        }
        let mut rounds = plan.rounds.take().unwrap_or_else(|| self.begin(plan));
        self.propose_ngrams(plan, &rounds, true, is_viable);
        let (first_pass, later_seconds) = self.schedule_expansions(plan, &mut rounds, is_viable);
        if self.schedule_catch_up(plan, &mut rounds, first_pass, later_seconds).rows > 0 {
            plan.rounds = Some(rounds);
            self.locate_inputs(plan);
            return true;
        }
        self.propose_ngrams(plan, &rounds, false, is_viable);
        self.choose_rows(plan, &rounds, is_viable);
        false
    }

    fn locate_inputs(&self, plan: &mut Plan) {
        let Some(group) = self.input_group() else { return };
        for ScheduledSequence { seq, drafting, .. } in &mut plan.scheduled {
            let sequence = &self.sequences[seq];
            let positions = drafting.read..drafting.read + drafting.round.rows;
            let locate = |position| self.cache.locate(&sequence.blocks, group, position - 1);
            drafting.round.states = positions.map(locate).collect();
        }
    }

    fn begin(&mut self, plan: &mut Plan) -> Box<Rounds> {
        let costs = &self.decoder.target;
        let count = plan.scheduled.len();
        let is_optimistic = self.decoder.steps.is_multiple_of(OPTIMISTIC_EVERY);
        let target = if is_optimistic { costs.optimistic() } else { costs.latency.clone() };
        let most = self.decoder.max_draft_tokens();
        if self.decoder.is_adaptive() {
            let safe = self.decoder.max_safe_draft_tokens(plan.pass.rows, is_optimistic);
            plan.spare_rows = plan.spare_rows.min(safe);
        }
        let mut tokens = 0;
        let mut longest = 0;
        let mut chance = 0.0;
        let uses_ngram = self.decoder.uses_ngram();
        for ScheduledSequence { seq, rows, drafting, state, .. } in &mut plan.scheduled {
            let sequence = self.sequences.get_mut(seq).expect("it is running");
            if sequence.is_decoding() && *rows == 1 {
                let entries = state.as_ref().map_or(usize::MAX, |state| state.for_drafts.len());
                drafting.start(most.min(plan.spare_rows).min(entries), sequence.room_to_draft());
            }
            if uses_ngram && drafting.room > 0 {
                sequence.ngrams.follow(&sequence.tokens);
                if sequence.indexed == 0 {
                    self.decoder.index(sequence);
                }
            }
            tokens += sequence.tokens.len();
            longest = longest.max(sequence.tokens.len());
            chance += self.decoder.chance(sequence) / count as f64;
        }
        let costs = &self.decoder.target;
        let mut speedup_model = SpeedupModel::default();
        let mut token_value = 1e9;
        let mut branches = self.config.draft_branches;
        let mut least_chance = if branches > 1 { HOPELESS } else { 0.0 };
        if self.decoder.is_adaptive() {
            // Optimistic costs only explore the draft length. With a dense target, catch-up uses measured
            // costs, since a wrong choice there lasts many steps.
            speedup_model = self.speedup_model(tokens / count, &costs.latency);
            token_value = speedup_model.token_value(chance);
            // Half of the cheapest, since a row within a tile costs less than the mean.
            least_chance =
                (cheapest_row(&target, plan.pass, longest) / token_value / 2.0).max(HOPELESS);
            // Moving an accepted branch into place would wait for the other micro-batch.
            let is_chain = least_chance > DEAR || plan.mode == StepMode::MicroBatches;
            branches = if is_chain { 1 } else { branches };
            if self.config.experts.is_some() {
                // With experts a few draft rows may lose where more would gain. Unless the proposer keeps
                // up, those larger passes are never run, and their estimates stay too high.
                speedup_model = self.speedup_model(tokens / count, &costs.lower_bound(1.0));
            }
        }
        self.choose_proposer_users(plan, &speedup_model);
        let catch_up_rows = self.config.max_step_tokens;
        let longest = longest + most;
        Box::new(Rounds {
            target,
            token_value,
            least_chance,
            branches,
            state_slots: 0,
            catch_up_rows,
            longest,
        })
    }

    /// The work of the round that was planned last, for the sequences that have any.
    pub fn draft_work<'a>(&'a self, plan: &'a Plan) -> Vec<DraftWork<'a>> {
        let Some(ProposerSpec { group, .. }) = self.config.proposer else { return Vec::new() };
        let branches = plan.rounds.as_ref().map_or(1, |rounds| rounds.branches);
        let mut work = Vec::new();
        for ScheduledSequence { seq, drafting, .. } in &plan.scheduled {
            let Drafting { read, read_tree, state_slots, round, .. } = drafting;
            if round.is_empty() {
                continue;
            }
            let sequence = &self.sequences[seq];
            let blocks = sequence.blocks.table(group).blocks();
            work.push(DraftWork {
                chunk: Chunk::new(*seq, *read, &sequence.tokens[*read..read + round.rows], blocks),
                read: read_tree,
                first_unread: round.first_unread,
                expand: &round.expand,
                later: &round.later,
                branches,
                sampler: sequence.sampler(),
                states: States { blocks: &round.states, slots: state_slots },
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
            plan.scheduled.iter_mut().for_each(|entry| _ = entry.drafting.take_round());
            self.totals.draft_failures += 1;
            return self.decoder.drop_proposer();
        };
        let passes = DraftWork::passes(&self.draft_work(plan), self.decoder.block());
        self.decoder.draft.observe(&passes, time);
        self.decoder.most_rows = self.decoder.most_rows.max(passes[0].rows);
        let mut is_usable = None;
        let rounds = plan.rounds.as_ref().expect("a round was planned");
        let working = plan.scheduled.iter_mut().filter(|entry| !entry.drafting.round.is_empty());
        for (ScheduledSequence { seq, drafting, .. }, proposal) in working.zip(proposals) {
            let round = drafting.take_round();
            drafting.read += round.rows;
            let Some(trees) = proposal.ok().filter(|trees| is_well_formed(&round, trees)) else {
                self.sequences.get_mut(seq).expect("it is running").has_bad_logits = true;
                drafting.uses_proposer = false;
                drafting.may_propose = false;
                self.totals.draft_failures += 1;
                is_usable.get_or_insert(false);
                continue;
            };
            if !trees.is_empty() {
                self.take_proposals(*seq, drafting, round, &trees, rounds);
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

    /// Takes the tree of each of a round's expansions.
    fn take_proposals(
        &self,
        seq: SeqId,
        drafting: &mut Drafting,
        Round { nodes, mut expand, later, .. }: Round,
        trees: &[DraftTree],
        rounds: &Rounds,
    ) {
        let sequence = &self.sequences[&seq];
        for (node, tree) in nodes.iter().zip(trees) {
            self.take_proposal(sequence, drafting, *node, tree, None, rounds);
        }
        // Each expansion's candidate, unless its token did not become one.
        let mut nodes = Vec::from_iter(nodes.into_iter().map(Some));
        for (row, tree) in later.iter().zip(&trees[nodes.len()..]) {
            let token = row.token(trees);
            expand.push(Some(drafting.read_tree.push(expand[row.parent], token, 1.0)));
            let child = nodes[row.parent].and_then(|parent| drafting.tree.child(parent, token));
            nodes.push(child.map(Some));
            if child.is_some() {
                self.take_proposal(sequence, drafting, child, tree, None, rounds);
            }
        }
        drafting.round.first_unread = drafting.read_tree.len();
    }

    /// Learns from the tokens that a step gave a sequence that had `len` before. Adds the `moves` that bring their
    /// data into place, and caches the proposer's KV as far as it is final.
    pub(crate) fn commit(
        &mut self,
        entry: &ScheduledSequence,
        len: usize,
        moves: &mut Vec<SlotMove>,
    ) {
        if self.config.proposer.is_none() && entry.drafting.room == 0 {
            return;
        }
        let drafting = &entry.drafting;
        let sequence = self.sequences.get_mut(&entry.seq).expect("it was planned");
        let acceptance = &mut self.decoder.acceptance[usize::from(sequence.is_sampled())];
        let came = &sequence.tokens[len..];
        // That includes the children of the last accepted node, even if none of them was verified.
        let nodes = drafting.all_nodes().take(1).chain(drafting.tree.follow(came).map(Some));
        for (node, token) in nodes.zip(came) {
            if let Some(hints) = &drafting.node(node).hints {
                acceptance.learn(hints, *token, &mut sequence.tally);
            }
        }
        let accepted = &came[..came.len().saturating_sub(1)];
        let path = Vec::from_iter(drafting.verified.follow(accepted));
        let own_group = self.config.proposer.map(|spec| spec.group);
        for group in self.cache.groups().ids().filter(|group| Some(*group) != own_group) {
            moves.extend(self.cache.path_moves(&sequence.blocks, group, len, &path));
        }
        let Some(ProposerSpec { group, input_group, .. }) = self.config.proposer else { return };
        let mut end = drafting.read;
        // A proposer that read draft tokens with its own states reads them again with the target's.
        if input_group.is_none() && self.decoder.has_proposer() {
            let path = Vec::from_iter(drafting.read_tree.follow(accepted));
            moves.extend(self.cache.path_moves(&sequence.blocks, group, len, &path));
            end += path.len();
        }
        self.cache.cache_group_blocks(group, &mut sequence.blocks, &sequence.tokens[..end]);
    }
}

/// The least mean cost of some more rows in a `pass`, for sequences of this length.
fn cheapest_row(target: &LatencyModel, pass: Pass, len: usize) -> f64 {
    let mean = |rows: usize| {
        let mut larger = pass;
        larger += Pass { rows, samples: rows, keys: rows, pairs: rows * len / 2 };
        (target.of(larger) - target.of(pass)) / rows as f64
    };
    [1, 4, 16, 64].into_iter().map(mean).fold(f64::INFINITY, f64::min)
}

/// Whether each expansion has tokens, all with probabilities.
fn is_well_formed(round: &Round, trees: &[DraftTree]) -> bool {
    let is_usable = |tree: &DraftTree| {
        !tree.is_empty()
            && (0..tree.len()).all(|node| (0.0..=1.0).contains(&tree.probability(node)))
    };
    trees.len() == round.expand.len() + round.later.len() && trees.iter().all(is_usable)
}
