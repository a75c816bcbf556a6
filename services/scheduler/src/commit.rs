//! Takes a step's results: which draft tokens are accepted, and which KV is now final.

use std::time::Duration;

use tandem_domain::{FinishReason, Sampled};

use crate::plan::ScheduledSequence;
use crate::sequence::Stage;
use crate::{Output, Plan, Scheduler};

impl Scheduler {
    /// Ends a step, given what the target scored and sampled for each of its sequences, and in what time.
    pub fn commit(&mut self, plan: Plan, samples: Vec<Vec<Sampled>>, time: Duration) {
        self.totals.times.draft += plan.draft_time;
        self.totals.times.target += time;
        self.charge_target(&plan, time);
        for (share, samples) in plan.shares.iter().zip(samples) {
            let stats = &mut self.sequence(share.seq).stats;
            stats.draft_time += plan.draft_time;
            stats.target_time += time;
            self.commit_share(share, samples);
        }
    }

    fn commit_share(&mut self, share: &ScheduledSequence, mut tokens: Vec<Sampled>) {
        let seq = share.seq;
        let sequence = self.sequence(seq);
        let scores = Vec::from_iter(tokens.drain(..sequence.scoring(share.rows).next.len()));
        sequence.unscored.start += scores.len();
        let len = sequence.tokens.len();
        let (kept, finish) = self.accept(share, &tokens);
        tokens.truncate(kept);
        if tokens.iter().any(|sampled| !sampled.logprob.is_finite())
            || scores.iter().any(|scored| scored.logprob.is_nan())
        {
            self.remove(seq);
            return self.outputs.push_back((seq, Output::Failed));
        }
        if !scores.is_empty() {
            self.outputs.push_back((seq, Output::Scores(scores)));
        }

        self.review(share, &tokens);

        // Rows behind the last kept token were computed from tokens that are not the sequence's.
        let sequence = self.sequences.get_mut(&seq).expect("it was planned");
        let accepted = kept.saturating_sub(1);
        let target = &mut sequence.tables.target;
        let end = target.computed() + share.rows + accepted;
        self.pools.target.advance(target, &sequence.tokens[..end]);
        self.totals.computed_tokens += share.rows as u64;
        // A draft that read its proposals with its own states reads them again with the target's.
        let end = share.drafting.read.min(len + if self.has_states { 0 } else { accepted });
        let draft = &mut sequence.tables.draft;
        if end > draft.computed() {
            self.pools.draft.advance(draft, &sequence.tokens[..end]);
        }

        // An export does not wait for a draft that lags.
        if sequence.is_export() && sequence.missing() == 0 {
            sequence.stage = Stage::Sending;
            self.running.retain(|other| *other != seq);
            let part =
                if self.has_states { sequence.goal() } else { sequence.tables.draft.computed() };
            self.outputs.push_back((seq, Output::Exported(part)));
        }
        if kept > 0 || finish.is_some() {
            self.outputs.push_back((seq, Output::Tokens { tokens, stats: sequence.stats, finish }));
        }
        if finish.is_some() {
            self.remove(seq);
        }
    }

    /// Appends the target's tokens one by one, for as long as each was computed from the right
    /// ones before it and the answer goes on. Returns how many that is.
    fn accept(
        &mut self,
        share: &ScheduledSequence,
        samples: &[Sampled],
    ) -> (usize, Option<FinishReason>) {
        let sequence = self.sequences.get_mut(&share.seq).expect("it was planned");
        if sequence.is_full() {
            return (0, samples.first().map(|_| FinishReason::Length));
        }
        let draft_tokens = share.drafting.verify();
        let mut kept = 0;
        let mut accepted = 0;
        let mut finish = None;
        for sampled in samples {
            let is_accepted = draft_tokens.get(kept) == Some(&sampled.token);
            sequence.tokens.push(sampled.token);
            kept += 1;
            accepted += usize::from(is_accepted);
            finish = sequence.finish();
            if finish.is_some() || !is_accepted {
                break;
            }
        }
        let stats = &mut sequence.stats;
        let totals = &mut self.totals;
        stats.steps += usize::from(kept > 0);
        stats.generated += kept;
        stats.drafted += draft_tokens.len();
        stats.accepted += accepted;
        totals.yields += u64::from(kept > 0);
        totals.generated_tokens += kept as u64;
        totals.drafted_tokens += draft_tokens.len() as u64;
        totals.accepted_tokens += accepted as u64;
        (kept, finish)
    }
}
