//! Plans what the proposer drafts in a round: which candidates it expands, and on a device with a queue, which of
//! the tokens that they will give.

use tandem_domain::{LaterRow, MAX_TREE_NODES, Pass};

use super::Speculation;
use super::candidates::{IsViable, check_grammars};
use super::choice::Candidate;
use super::speedup_model::LOOKAHEAD;
use crate::drafting::Rounds;
use crate::plan::ScheduledSequence;
use crate::{Plan, ProposerSpec};

/// A row after which the proposer could draft.
#[derive(Clone, Copy)]
struct Expansion {
    entry: usize,
    row: Row,
    /// The pass from now in which it would be read, and what it adds to that pass.
    pass: usize,
    cost: Pass,
    /// The chance of its token, and its depth in the tree.
    chance: f64,
    depth: usize,
    /// Whether it continues the sequence's likeliest open node by first choices alone.
    is_main: bool,
}

#[derive(Clone, Copy)]
enum Row {
    /// A candidate, or the sequence's last token.
    Node(Option<usize>),
    /// The token of this rank that an expansion will give.
    Later { parent: usize, rank: usize },
}

/// The draft tokens that the proposer could add, and the expansions that would give them.
#[derive(Default)]
struct Prospects {
    expansions: Vec<Expansion>,
    tokens: Vec<Candidate>,
}

impl Speculation<'_> {
    /// Adds the expansions of a sequence's open nodes, the likeliest first.
    fn add_open_nodes(&self, plan: &Plan, entry: usize, expansions: &mut Vec<Expansion>) {
        let ScheduledSequence { seq, drafting, .. } = &plan.scheduled[entry];
        let len = self.sequences[seq].tokens.len();
        let mut open =
            Vec::from_iter(drafting.all_nodes().filter(|node| drafting.node(*node).is_open()));
        open.sort_by(|a, b| drafting.node(*b).chance.total_cmp(&drafting.node(*a).chance));
        for (index, node) in open.into_iter().enumerate() {
            let state = drafting.node(node);
            let parent = node.and_then(|node| drafting.tree.parents()[node]);
            let is_parent_read = parent.is_none() || drafting.node(parent).read.is_some();
            let unread = if is_parent_read {
                usize::from(node.is_some())
            } else {
                drafting.unread(node).len()
            };
            let rows = len - drafting.read + unread;
            if rows > self.max_catch_up_rows() {
                continue;
            }
            // Rows that it lags by have to be read at some time, so they hardly count against now.
            let cost = Pass::drafting(len + state.depth - 1, rows.min(2), 1, self.decoder.block());
            let is_main = index == 0;
            let cost = if is_main { cost } else { Pass { keys: cost.rows, ..cost } };
            let row = Row::Node(node);
            expansions.push(Expansion {
                entry,
                row,
                pass: 0,
                cost,
                chance: state.chance,
                depth: state.depth,
                is_main,
            });
        }
    }

    /// Adds a sequence's prospects, pass by pass, with the usual acceptance rate of each rank.
    fn add_prospects(
        &self,
        plan: &Plan,
        entry: usize,
        spec: ProposerSpec,
        rounds: &Rounds,
        Prospects { expansions, tokens }: &mut Prospects,
    ) {
        let ScheduledSequence { seq, drafting, .. } = &plan.scheduled[entry];
        let sequence = &self.sequences[seq];
        let len = sequence.tokens.len();
        let rates = self.decoder.acceptance(sequence).of_next_ranks(sequence.tally);
        // The model never reads its last draft token.
        let max_depth = drafting.max_depth.min((spec.context + 1).saturating_sub(len));
        let most_passes = if self.decoder.is_adaptive() { LOOKAHEAD } else { max_depth };
        let mut id = expansions.len();
        self.add_open_nodes(plan, entry, expansions);
        while let Some(&Expansion { pass, mut cost, mut chance, depth, is_main, .. }) =
            expansions.get(id)
        {
            for depth in depth + 1..=max_depth.min(depth + spec.block) {
                for (rank, rate) in rates[..rounds.branches].iter().enumerate() {
                    let is_main = is_main && rank == 0;
                    let chance = (chance * rate).max(1e-6);
                    let is_always_tried = is_main && pass == 0 && cost.rows > 0;
                    if chance < rounds.least_chance && !is_always_tried {
                        break;
                    }
                    let position = len + depth - 1;
                    let drafting = Some((pass, std::mem::take(&mut cost)));
                    tokens.push(Candidate { entry, position, chance, id, drafting });
                    if spec.block == 1 && pass + 1 < most_passes {
                        let cost = Pass::drafting(position, 1, 1, 1);
                        let cost = if is_main { cost } else { Pass { keys: 1, ..cost } };
                        let row = Row::Later { parent: id, rank };
                        expansions.push(Expansion {
                            entry,
                            row,
                            pass: pass + 1,
                            cost,
                            chance,
                            depth,
                            is_main,
                        });
                    }
                }
                chance *= rates[0];
            }
            id += 1;
        }
    }

    /// The expansions that are worth their time, the likeliest first, and all that could be made.
    fn choose_expansions(
        &self,
        plan: &mut Plan,
        spec: ProposerSpec,
        rounds: &Rounds,
        is_viable: IsViable<'_>,
    ) -> (Vec<usize>, Vec<Expansion>) {
        loop {
            let mut prospects = Prospects::default();
            for entry in (0..plan.scheduled.len())
                .filter(|entry| plan.scheduled[*entry].drafting.may_propose)
            {
                self.add_prospects(plan, entry, spec, rounds, &mut prospects);
            }
            if prospects.tokens.is_empty() {
                return Default::default();
            }
            let candidates = [&self.candidates(plan)[..], &prospects.tokens].concat();
            let mut chosen = self.prices(plan, rounds).choose(candidates);
            if !check_grammars(plan, &chosen, is_viable) {
                continue;
            }
            chosen.retain(|candidate| candidate.drafting.is_some_and(|(_, cost)| cost.rows > 0));
            if chosen.is_empty() {
                let is_probed = |token: &&Candidate| plan.scheduled[token.entry].drafting.is_probed;
                chosen.extend(prospects.tokens.iter().find(is_probed));
            }
            return (chosen.iter().map(|candidate| candidate.id).collect(), prospects.expansions);
        }
    }

    /// Plans a round's draft tokens. Returns its first pass, and the seconds of the others.
    pub(super) fn schedule_expansions(
        &mut self,
        plan: &mut Plan,
        rounds: &mut Rounds,
        is_viable: IsViable<'_>,
    ) -> (Pass, f64) {
        let Some(spec) = self.decoder.active_proposer() else { return Default::default() };
        let (mut chosen, expansions) = self.choose_expansions(plan, spec, rounds, is_viable);
        // A chain of a fixed length would be the same, whatever its first tokens turn out to be.
        let is_stepwise = spec.is_stepwise
            && spec.block == 1
            && (self.decoder.is_adaptive() || rounds.branches > 1);
        chosen.retain(|id| !is_stepwise || expansions[*id].pass == 0);
        chosen.sort_by_key(|id| expansions[*id].pass);
        let allowance = self.decoder.allowance(rounds.longest);
        let mut passes = vec![Pass::default()];
        // Each granted expansion's number in its sequence's round.
        let mut numbers = vec![None; expansions.len()];
        for id in chosen {
            let Expansion { entry, row, pass: number, cost, .. } = expansions[id];
            let ScheduledSequence { seq, drafting, .. } = &mut plan.scheduled[entry];
            let sequence = self.sequences.get_mut(seq).expect("it is running");
            let len = sequence.tokens.len();
            let lag = len - drafting.read - drafting.round.rows;
            let held = drafting.read_tree.len() + drafting.round.later.len();
            let (nodes, cost) = match row {
                Row::Node(node) => {
                    let nodes = drafting.unread(node).len();
                    (nodes, Pass::drafting(len + held - lag, lag + nodes, 1, spec.block))
                }
                Row::Later { parent, .. } if numbers[parent].is_none() => continue,
                Row::Later { .. } => (1, cost),
            };
            passes.resize(passes.len().max(number + 1), Pass::default());
            let mut pass = passes[number];
            pass += cost;
            // A block's rows begin at the last token, so one that drafts nothing there fits as well.
            let places = len + held + if spec.block > 1 { spec.block } else { nodes };
            let state_slots =
                spec.input_group.map_or(0, |_| 1 + held + nodes - drafting.state_slots.len());
            let fits = pass.rows <= self.config.max_step_tokens
                && rounds.state_slots + state_slots <= self.config.max_step_tokens
                && (number > 0 || self.decoder.draft.latency.of(pass) <= allowance)
                && held + nodes <= MAX_TREE_NODES
                && places <= spec.context;
            if !fits || !self.cache.grow_group(spec.group, &mut sequence.blocks, places) {
                continue;
            }
            passes[number] = pass;
            drafting.state_slots.extend((rounds.state_slots..).take(state_slots));
            rounds.state_slots += state_slots;
            numbers[id] = Some(drafting.round.expand.len() + drafting.round.later.len());
            drafting.round.rows += lag;
            drafting.may_propose = is_stepwise;
            drafting.is_probed = false;
            match row {
                Row::Node(node) => drafting.expand(node),
                Row::Later { parent, rank } => {
                    let parent = numbers[parent].expect("it was granted");
                    drafting.round.later.push(LaterRow { parent, rank, pass: number });
                }
            }
        }
        (passes[0], passes[1..].iter().map(|pass| self.decoder.draft.latency.of(*pass)).sum())
    }
}
