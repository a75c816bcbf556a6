//! The tree of candidates: how it grows from the proposer's tokens and from n-grams, and which of its nodes
//! are verified.

use tandem_domain::{Blocks, DraftPath, DraftTree};

use super::Speculation;
use super::choice::{Candidate, DraftPrices};
use crate::Plan;
use crate::acceptance::Hints;
use crate::drafting::{Drafting, Rounds};
use crate::ngram::{LONGEST_MATCH, Match, best_matches};
use crate::plan::ScheduledSequence;
use crate::sequence::Sequence;

/// An n-gram token that is as likely as this is not worth a pass of the proposer.
const SURE: f64 = 0.9;

/// Says for each path of draft tokens whether its sequence's grammar allows all of it.
pub type IsViable<'a> = &'a mut dyn FnMut(&[DraftPath]) -> Vec<bool>;

impl Speculation<'_> {
    /// The n-gram tokens after a node, from the sequence itself and from earlier requests.
    fn matches(&self, sequence: &Sequence, tree: &DraftTree, node: Option<usize>) -> Vec<Match> {
        if !self.decoder.uses_ngram() {
            return Vec::new();
        }
        let path = tree.path_tokens(node);
        let mut matches = sequence.ngrams.matches(&sequence.tokens, &path);
        let known = &sequence.tokens[sequence.tokens.len().saturating_sub(LONGEST_MATCH)..];
        matches
            .extend(self.decoder.history.matches(sequence.handling.salt, &[known, &path].concat()));
        best_matches(matches)
    }

    /// Gives a node its children: the likeliest of the hinted tokens.
    fn add_children(
        &self,
        sequence: &Sequence,
        drafting: &mut Drafting,
        parent: Option<usize>,
        hints: Hints,
        rounds: &Rounds,
    ) {
        let chances = self.decoder.acceptance(sequence).estimate(&hints);
        for (token, chance) in chances.into_iter().take(rounds.branches) {
            let child = drafting.push(parent, token, chance);
            child.is_last |= sequence.ends_at(token);
            child.is_unchecked = sequence.has_grammar;
        }
        drafting.node_mut(parent).hints = Some(hints);
    }

    /// Adds n-gram tokens after the nodes that have no children: only sure ones while the proposer may still be asked.
    pub(super) fn propose_ngrams(
        &self,
        plan: &mut Plan,
        rounds: &Rounds,
        only_sure: bool,
        is_viable: IsViable<'_>,
    ) {
        if !self.decoder.uses_ngram() {
            return;
        }
        for ScheduledSequence { seq, drafting, .. } in &mut plan.scheduled {
            let sequence = &self.sequences[seq];
            // A proposer that reads states needs a pass for each draft token, so it cannot skip to a later one.
            if drafting.room == 0
                || (only_sure && self.input_group().is_some() && drafting.may_propose)
            {
                continue;
            }
            for node in (0..).map(|index: usize| index.checked_sub(1)) {
                if node == Some(drafting.tree.len()) {
                    break;
                }
                let state = drafting.node(node);
                if !state.is_open()
                    || state.chance < rounds.least_chance
                    || (only_sure && state.is_unsure)
                {
                    continue;
                }
                let hints = Hints {
                    model: Vec::new(),
                    matches: self.matches(sequence, &drafting.tree, node),
                };
                let best = self.decoder.acceptance(sequence).estimate(&hints).first().copied();
                let is_wanted = best.is_some_and(|(token, chance)| {
                    // Where a grammar rules a sure token out, the proposer has to be asked after all.
                    let needs_check = sequence.has_grammar && drafting.may_propose;
                    let mut is_allowed = || {
                        let tokens = [drafting.tree.path_tokens(node), vec![token]].concat();
                        is_viable(&[DraftPath { seq: *seq, tokens }]) == [true]
                    };
                    !only_sure || (chance >= SURE && (!needs_check || is_allowed()))
                });
                if is_wanted {
                    self.add_children(sequence, drafting, node, hints, rounds);
                } else {
                    drafting.node_mut(node).is_unsure = true;
                }
            }
        }
    }

    /// Adds what the proposer has made after a candidate, which is the node `from` of the `proposed` tree.
    pub(super) fn take_proposal(
        &self,
        sequence: &Sequence,
        drafting: &mut Drafting,
        node: Option<usize>,
        proposed: &DraftTree,
        from: Option<usize>,
        rounds: &Rounds,
    ) {
        let hint = |child: usize| (proposed.tokens()[child], proposed.probability(child));
        let model = Vec::from_iter(proposed.children(from).map(hint));
        if model.is_empty() || !drafting.node(node).is_open() {
            return;
        }
        let hints = Hints { model, matches: self.matches(sequence, &drafting.tree, node) };
        self.add_children(sequence, drafting, node, hints, rounds);
        for child in proposed.children(from) {
            if let own @ Some(_) = drafting.tree.child(node, proposed.tokens()[child]) {
                self.take_proposal(sequence, drafting, own, proposed, Some(child), rounds);
            }
        }
    }

    pub(super) fn prices<'a>(&'a self, plan: &Plan, rounds: &'a Rounds) -> DraftPrices<'a> {
        DraftPrices {
            target: &rounds.target,
            draft: &self.decoder.draft.latency,
            has_experts: self.config.experts.is_some(),
            base: plan.pass,
            token_value: rounds.token_value,
            rows: plan.spare_rows,
            allowance: self.decoder.allowance(rounds.longest),
            rooms: plan.scheduled.iter().map(|entry| entry.drafting.room).collect(),
        }
    }

    /// The draft tokens that there are.
    pub(super) fn candidates(&self, plan: &Plan) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for (entry, ScheduledSequence { seq, drafting, .. }) in plan.scheduled.iter().enumerate() {
            let len = self.sequences[seq].tokens.len();
            for id in 0..drafting.tree.len() {
                let node = drafting.node(Some(id));
                let position = len + node.depth - 1;
                let candidate =
                    Candidate { entry, position, chance: node.chance, id, drafting: None };
                candidates.extend((node.chance > 0.0).then_some(candidate));
            }
        }
        candidates
    }

    /// Chooses the draft tokens that the target computes. They take no block that an answer may need next.
    pub(super) fn choose_rows(
        &mut self,
        plan: &mut Plan,
        rounds: &Rounds,
        is_viable: IsViable<'_>,
    ) {
        let chosen = loop {
            let chosen = self.prices(plan, rounds).choose(self.candidates(plan));
            if check_grammars(plan, &chosen, is_viable) {
                break chosen;
            }
        };
        let watermark = Blocks(self.running);
        let mut verified = vec![Vec::new(); plan.scheduled.len()];
        for Candidate { entry, position, id, .. } in chosen {
            let sequence =
                self.sequences.get_mut(&plan.scheduled[entry].seq).expect("it is running");
            let places = sequence.tokens.len() + verified[entry].len() + 1;
            if self.cache.grow(&mut sequence.blocks, places, watermark) {
                verified[entry].push(id);
                plan.pass.extend(position);
            }
        }
        for (ScheduledSequence { drafting, .. }, nodes) in plan.scheduled.iter_mut().zip(verified) {
            if !nodes.is_empty() {
                drafting.verified = drafting.tree.subtree(|node| nodes.contains(&node));
            }
        }
    }
}

/// Rules out those of the `chosen` draft tokens that a grammar forbids, and returns whether all are left.
/// A mask is dear, so no other candidate is checked.
pub(super) fn check_grammars(
    plan: &mut Plan,
    chosen: &[Candidate],
    is_viable: IsViable<'_>,
) -> bool {
    let mut nodes = Vec::new();
    let mut paths = Vec::new();
    for Candidate { entry, id, .. } in chosen.iter().filter(|chosen| chosen.drafting.is_none()) {
        let ScheduledSequence { seq, drafting, .. } = &mut plan.scheduled[*entry];
        let node = drafting.node_mut(Some(*id));
        if std::mem::take(&mut node.is_unchecked) && node.chance > 0.0 {
            nodes.push((*entry, *id));
            paths.push(DraftPath { seq: *seq, tokens: drafting.tree.path_tokens(Some(*id)) });
        }
    }
    let verdicts = is_viable(&paths);
    for ((entry, id), _) in nodes.into_iter().zip(&verdicts).filter(|(_, is_viable)| !**is_viable) {
        plan.scheduled[entry].drafting.rule_out(id);
    }
    !verdicts.contains(&false)
}
