//! Where a step's draft tokens come from, and which of them are verified.

use tandem_domain::{Blocks, Pass, Proposal, SeqId};

use super::acceptance::Hints;
use super::choice::{Candidate, DraftPrices};
use super::rounds::{Drafting, Rounds, Viable};
use super::speedup_model::LOOKAHEAD;
use crate::plan::ScheduledSequence;
use crate::sequence::Sequence;
use crate::{Plan, Scheduler};

/// An n-gram token that is as likely as this is not worth a pass of the model.
const SURE: f64 = 0.9;
/// Nothing is drafted after draft tokens that are less likely than this.
const HOPELESS: f64 = 0.03;

impl Scheduler {
    fn hints(&self, sequence: &Sequence, drafting: &Drafting, model: Option<Proposal>) -> Hints {
        let ngram = self
            .uses_ngram()
            .then(|| sequence.record.index.next(&sequence.tokens, &drafting.draft_tokens));
        Hints { model, ngram: ngram.flatten() }
    }

    /// Adds n-gram draft tokens: only sure ones while the model may still be asked. Then drops whatever a
    /// grammar rules out.
    pub(super) fn look_up(&self, plan: &mut Plan, only_sure: bool, viable: Viable<'_>) {
        for ScheduledSequence { seq, drafting, .. } in
            plan.shares.iter_mut().filter(|share| share.drafting.room > 0)
        {
            let sequence = &self.sequences[seq];
            // A model that reads states needs a pass for each draft token, so it cannot skip to a later one.
            let waits_for_model = only_sure && self.has_states && drafting.is_open;
            while !waits_for_model
                && drafting.draft_tokens.len() < drafting.room
                && (drafting.chance() > HOPELESS || !self.is_adaptive())
            {
                let hints = self.hints(sequence, drafting, None);
                match self.spec_decoder.acceptance(sequence).best(&hints) {
                    Some(draft_token) if draft_token.1 >= SURE || !only_sure => {
                        drafting.push(hints, draft_token)
                    }
                    _ => break,
                }
            }
            let count = viable(*seq, &drafting.draft_tokens);
            let has_ended = |count: &usize| sequence.ends_at(drafting.draft_tokens[count - 1]);
            match (1..=count).find(has_ended) {
                Some(count) => drafting.cut(sequence.tokens.len(), count),
                None if count < drafting.draft_tokens.len() => {
                    drafting.cut(sequence.tokens.len(), count)
                }
                None => {}
            }
        }
    }

    /// Adds the model's draft tokens, up to the first that the n-gram proposer knows better than.
    pub(super) fn take_proposals(
        &self,
        seq: SeqId,
        drafting: &mut Drafting,
        proposals: &[Proposal],
    ) {
        let sequence = &self.sequences[&seq];
        for (index, proposal) in proposals.iter().enumerate() {
            // Each but the first comes from reading the one before.
            drafting.read += usize::from(index > 0);
            let hints = self.hints(sequence, drafting, Some(*proposal));
            let draft_token =
                self.spec_decoder.acceptance(sequence).best(&hints).expect("the model has hinted");
            drafting.push(hints, draft_token);
            if draft_token.0 != proposal.token {
                break;
            }
        }
    }

    fn prices<'a>(&'a self, plan: &Plan, rounds: &'a Rounds) -> DraftPrices<'a> {
        DraftPrices {
            target: &rounds.target,
            draft: &self.spec_decoder.draft.curve,
            base: plan.pass,
            token_value: rounds.token_value,
            rows: plan.spare_rows,
            allowance: self.spec_decoder.allowance(rounds.longest),
        }
    }

    /// The draft tokens that there are.
    fn candidates(&self, plan: &Plan) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for (share, ScheduledSequence { seq, drafting, .. }) in plan.shares.iter().enumerate() {
            for (position, chance) in (self.sequences[seq].tokens.len()..).zip(&drafting.acceptance)
            {
                // At a fixed length, no draft token is too unlikely.
                candidates.push(Candidate {
                    share,
                    position,
                    chance: chance.max(1e-6),
                    drafting: None,
                });
            }
        }
        candidates
    }

    /// The draft tokens that the model could add for a sequence.
    fn prospects(
        &self,
        share: usize,
        ScheduledSequence { seq, drafting, .. }: &ScheduledSequence,
        context: usize,
    ) -> Vec<Candidate> {
        let sequence = &self.sequences[seq];
        let next = sequence.tokens.len() + drafting.draft_tokens.len();
        if !drafting.is_open || next - drafting.read > self.near() {
            return Vec::new();
        }
        // The model never reads its last draft token.
        let count =
            (drafting.room - drafting.draft_tokens.len()).min((context + 1).saturating_sub(next));
        let each = self.spec_decoder.chance(sequence);
        let is_adaptive = self.is_adaptive();
        let prospect = |pass: usize| {
            // Rows that it lags by have to be read at some time, so they hardly count against now.
            let rows = if pass == 0 { (next - drafting.read).min(2) } else { 1 };
            let chance = (drafting.chance() * each.powi(pass as i32 + 1)).max(1e-6);
            let is_of_use = !is_adaptive || pass == 0 || (pass < LOOKAHEAD && chance > HOPELESS);
            is_of_use.then_some(Candidate {
                share,
                position: next + pass,
                chance,
                drafting: Some((pass, rows)),
            })
        };
        (0..count).map_while(prospect).collect()
    }

    /// Plans a round's draft tokens. Returns its first pass, and a bound on the seconds of the others.
    pub(super) fn grant_draft_tokens(&mut self, plan: &mut Plan, rounds: &Rounds) -> (Pass, f64) {
        let Some(model) = self.draft_model() else { return Default::default() };
        let shares = plan.shares.iter().enumerate();
        let prospects = Vec::from_iter(
            shares.flat_map(|(index, share)| self.prospects(index, share, model.context)),
        );
        if prospects.is_empty() {
            return Default::default();
        }
        let prices = self.prices(plan, rounds);
        let mut chosen = prices.choose([&self.candidates(plan)[..], &prospects].concat());
        if chosen.iter().all(|candidate| candidate.drafting.is_none()) {
            chosen.extend(
                prospects.iter().find(|candidate| plan.shares[candidate.share].drafting.is_probed),
            );
        }
        let allowance = prices.allowance;
        let is_stepwise = model.is_stepwise && self.is_adaptive();
        let mut counts = vec![0; plan.shares.len()];
        let mut order = Vec::new();
        for Candidate { share, drafting, .. } in chosen {
            if let Some((pass, _)) = drafting {
                order.extend((pass == 0).then_some(share));
                counts[share] = if is_stepwise { 1 } else { pass + 1 };
            }
        }

        let mut first = Pass::default();
        for index in order {
            let ScheduledSequence { seq, drafting, .. } = &mut plan.shares[index];
            let mut pass = first;
            let sequence = self.sequences.get_mut(seq).expect("it is running");
            let next = sequence.tokens.len() + drafting.draft_tokens.len();
            let count = counts[index];
            pass.add(drafting.read, next - drafting.read, 1);
            if pass.rows <= self.config.max_step_tokens
                && self.spec_decoder.draft.curve.of(pass) <= allowance
            {
                let table = &mut sequence.tables.draft;
                self.pools.draft.grow(table, next + count - 1);
                let count = count.min((table.held().tokens() + 1).saturating_sub(next));
                drafting.is_open = is_stepwise && count > 0;
                drafting.is_probed = false;
                if count > 0 {
                    drafting.grant(sequence, next - drafting.read, count);
                    first = pass;
                }
            }
        }
        let later = counts.into_iter().fold(1, usize::max) - 1;
        (first, later as f64 * self.spec_decoder.draft.curve.of(first))
    }

    /// Chooses the draft tokens that the target computes. They take no block that an answer may need next.
    pub(super) fn choose_rows(&mut self, plan: &mut Plan, rounds: &Rounds) {
        let chosen = self.prices(plan, rounds).choose(self.candidates(plan));
        let spare = Blocks(self.running.len());
        for Candidate { share, position, .. } in chosen {
            let ScheduledSequence { seq, drafting, .. } = &mut plan.shares[share];
            let table = &mut self.sequences.get_mut(seq).expect("it is running").tables.target;
            let pool = &mut self.pools.target;
            if position < table.held().tokens()
                || (pool.available() > spare && pool.grow(table, position + 1))
            {
                drafting.verified += 1;
                plan.pass.extend(position);
            }
        }
    }
}
