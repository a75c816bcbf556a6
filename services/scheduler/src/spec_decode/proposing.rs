//! Where a step's draft tokens come from, and which of them are verified.

use tandem_domain::{Blocks, DraftTree, Pass, SeqId, TokenId};

use super::Speculation;
use super::choice::{Candidate, DraftPrices};
use super::speedup_model::LOOKAHEAD;
use crate::Plan;
use crate::acceptance::Hints;
use crate::drafting::{Drafting, Rounds};
use crate::plan::ScheduledSequence;
use crate::sequence::Sequence;

/// An n-gram token that is as likely as this is not worth a pass of the proposer.
const SURE: f64 = 0.9;
/// Nothing is drafted after draft tokens that are less likely than this.
const HOPELESS: f64 = 0.03;

/// Says how many leading draft tokens for a sequence its grammar allows.
pub type Viable<'a> = &'a mut dyn FnMut(SeqId, &[TokenId]) -> usize;

impl Speculation<'_> {
    fn hints(
        &self,
        sequence: &Sequence,
        drafting: &Drafting,
        model: Option<(TokenId, f64)>,
    ) -> Hints {
        let ngram = self
            .decoder
            .uses_ngram()
            .then(|| sequence.ngrams.next(&sequence.tokens, drafting.tree.tokens()));
        Hints { model, ngram: ngram.flatten() }
    }

    /// Adds n-gram draft tokens: only sure ones while the proposer may still be asked. Then drops whatever a
    /// grammar rules out.
    pub(super) fn propose_ngrams(&self, plan: &mut Plan, only_sure: bool, viable: Viable<'_>) {
        for ScheduledSequence { seq, drafting, .. } in
            plan.scheduled.iter_mut().filter(|entry| entry.drafting.room > 0)
        {
            let sequence = &self.sequences[seq];
            // A proposer that reads states needs a pass for each draft token, so it cannot skip to a later one.
            let waits_for_model = only_sure && self.input_group().is_some() && drafting.may_propose;
            while !waits_for_model
                && drafting.tree.len() < drafting.room
                && (drafting.chance() > HOPELESS || !self.decoder.is_adaptive())
            {
                let hints = self.hints(sequence, drafting, None);
                match self.decoder.acceptance(sequence).best(&hints) {
                    Some(draft_token) if draft_token.1 >= SURE || !only_sure => {
                        drafting.push(hints, draft_token)
                    }
                    _ => break,
                }
            }
            let count = viable(*seq, drafting.tree.tokens());
            let has_ended = |count: &usize| sequence.ends_at(drafting.tree.tokens()[count - 1]);
            match (1..=count).find(has_ended) {
                Some(count) => drafting.cut(sequence.tokens.len(), count),
                None if count < drafting.tree.len() => drafting.cut(sequence.tokens.len(), count),
                None => {}
            }
        }
    }

    /// Adds the proposer's draft tokens, up to the first that the n-gram proposer knows better than.
    pub(super) fn take_proposals(&self, seq: SeqId, drafting: &mut Drafting, proposed: &DraftTree) {
        let sequence = &self.sequences[&seq];
        let mut parent = None;
        for (node, token) in proposed.tokens().iter().copied().enumerate() {
            assert_eq!(proposed.child(parent, token), Some(node), "only chains are verified");
            parent = Some(node);
            // Each but the first comes from reading the one before.
            drafting.read += usize::from(node > 0);
            let hints = self.hints(sequence, drafting, Some((token, proposed.probability(node))));
            let draft_token =
                self.decoder.acceptance(sequence).best(&hints).expect("the proposer has hinted");
            drafting.push(hints, draft_token);
            if draft_token.0 != token {
                break;
            }
        }
    }

    fn prices<'a>(&'a self, plan: &Plan, rounds: &'a Rounds) -> DraftPrices<'a> {
        DraftPrices {
            target: &rounds.target,
            draft: &self.decoder.draft.latency,
            has_experts: self.config.experts.is_some(),
            base: plan.pass,
            token_value: rounds.token_value,
            rows: plan.spare_rows,
            allowance: self.decoder.allowance(rounds.longest),
        }
    }

    /// The draft tokens that there are.
    fn candidates(&self, plan: &Plan) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for (entry, ScheduledSequence { seq, drafting, .. }) in plan.scheduled.iter().enumerate() {
            for node in 0..drafting.tree.len() {
                let position = self.sequences[seq].tokens.len() + node;
                // At a fixed length, no draft token is too unlikely.
                let chance = drafting.tree.path_probability(Some(node)).max(1e-6);
                candidates.push(Candidate { entry, position, chance, drafting: None });
            }
        }
        candidates
    }

    /// The draft tokens that the proposer could add for a sequence.
    fn prospects(
        &self,
        entry: usize,
        ScheduledSequence { seq, drafting, .. }: &ScheduledSequence,
        context: usize,
    ) -> Vec<Candidate> {
        let sequence = &self.sequences[seq];
        let next = sequence.tokens.len() + drafting.tree.len();
        if !drafting.may_propose || next - drafting.read > self.max_catch_up_rows() {
            return Vec::new();
        }
        // The model never reads its last draft token.
        let count = (drafting.room - drafting.tree.len()).min((context + 1).saturating_sub(next));
        let each = self.decoder.chance(sequence);
        let is_adaptive = self.decoder.is_adaptive();
        let prospect = |pass: usize| {
            // Rows that it lags by have to be read at some time, so they hardly count against now.
            let rows = if pass == 0 { (next - drafting.read).min(2) } else { 1 };
            let chance = (drafting.chance() * each.powi(pass as i32 + 1)).max(1e-6);
            let is_of_use = !is_adaptive || pass == 0 || (pass < LOOKAHEAD && chance > HOPELESS);
            is_of_use.then_some(Candidate {
                entry,
                position: next + pass,
                chance,
                drafting: Some((pass, rows)),
            })
        };
        (0..count).map_while(prospect).collect()
    }

    /// Plans a round's draft tokens. Returns its first pass, and a bound on the seconds of the others.
    pub(super) fn schedule_draft_tokens(
        &mut self,
        plan: &mut Plan,
        rounds: &Rounds,
    ) -> (Pass, f64) {
        let Some(spec) = self.decoder.active_proposer() else { return Default::default() };
        let scheduled = plan.scheduled.iter().enumerate();
        let prospects = Vec::from_iter(
            scheduled.flat_map(|(index, entry)| self.prospects(index, entry, spec.context)),
        );
        if prospects.is_empty() {
            return Default::default();
        }
        let prices = self.prices(plan, rounds);
        let mut chosen = prices.choose([&self.candidates(plan)[..], &prospects].concat());
        if chosen.iter().all(|candidate| candidate.drafting.is_none()) {
            chosen.extend(
                prospects
                    .iter()
                    .find(|candidate| plan.scheduled[candidate.entry].drafting.is_probed),
            );
        }
        let allowance = prices.allowance;
        let is_stepwise = spec.is_stepwise && self.decoder.is_adaptive();
        let mut counts = vec![0; plan.scheduled.len()];
        let mut order = Vec::new();
        for Candidate { entry, drafting, .. } in chosen {
            if let Some((pass, _)) = drafting {
                order.extend((pass == 0).then_some(entry));
                counts[entry] = if is_stepwise { 1 } else { pass + 1 };
            }
        }

        let mut first = Pass::default();
        for index in order {
            let ScheduledSequence { seq, drafting, .. } = &mut plan.scheduled[index];
            let mut pass = first;
            let sequence = self.sequences.get_mut(seq).expect("it is running");
            let next = sequence.tokens.len() + drafting.tree.len();
            let count = counts[index];
            pass.add(drafting.read, next - drafting.read, 1);
            if pass.rows <= self.config.max_step_tokens
                && self.decoder.draft.latency.of(pass) <= allowance
            {
                self.cache.grow_group(spec.group, &mut sequence.blocks, next + count - 1);
                let held = sequence.blocks.table(spec.group).places();
                let count = count.min((held.tokens() + 1).saturating_sub(next));
                drafting.may_propose = is_stepwise && count > 0;
                drafting.is_probed = false;
                if count > 0 {
                    drafting.grant(sequence, next - drafting.read, count);
                    first = pass;
                }
            }
        }
        let later = counts.into_iter().fold(1, usize::max) - 1;
        (first, later as f64 * self.decoder.draft.latency.of(first))
    }

    /// Chooses the draft tokens that the target computes. They take no block that an answer may need next.
    pub(super) fn choose_rows(&mut self, plan: &mut Plan, rounds: &Rounds) {
        let chosen = self.prices(plan, rounds).choose(self.candidates(plan));
        let watermark = Blocks(self.running);
        for Candidate { entry, position, .. } in chosen {
            let ScheduledSequence { seq, drafting, .. } = &mut plan.scheduled[entry];
            let sequence = self.sequences.get_mut(seq).expect("it is running");
            if self.cache.grow(&mut sequence.blocks, position + 1, watermark) {
                drafting.verified += 1;
                plan.pass.extend(position);
            }
        }
    }
}
