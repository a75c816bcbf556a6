//! Takes a step's results: which drafted tokens stand, and which KV is now final.

use tandem_domain::{FinishReason, Proposal, Sampled, StepTimes};

use crate::plan::Share;
use crate::{Output, Plan, Scheduler};

impl Scheduler {
    /// Ends a step, given what the draft proposed and what the target scored and sampled.
    pub fn commit(
        &mut self,
        plan: Plan,
        proposals: &[Vec<Proposal>],
        samples: Vec<Vec<Sampled>>,
        times: StepTimes,
    ) {
        self.totals.times.draft += times.draft;
        self.totals.times.target += times.target;
        for ((share, proposals), samples) in plan.0.iter().zip(proposals).zip(samples) {
            let stats = &mut self.sequence(share.seq).stats;
            stats.draft_time += times.draft;
            stats.target_time += times.target;
            self.commit_share(share, proposals, samples);
        }
    }

    fn commit_share(&mut self, share: &Share, proposals: &[Proposal], mut tokens: Vec<Sampled>) {
        let seq = share.seq;
        let sequence = self.sequence(seq);
        let scores = Vec::from_iter(tokens.drain(..sequence.scoring(share.rows).next.len()));
        sequence.unscored.start += scores.len();
        let (kept, finish) = self.accept(share, proposals, &tokens);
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

        // Rows behind the last kept token were computed from tokens that are not the sequence's.
        let sequence = self.sequences.get_mut(&seq).expect("it was planned");
        let standing = kept.saturating_sub(1);
        let target = &mut sequence.tables.target;
        let end = target.computed() + share.rows + standing;
        self.pools.target.advance(target, &sequence.tokens[..end]);
        self.totals.computed_tokens += share.rows as u64;
        if share.draft_rows > 0 {
            let draft = &mut sequence.tables.draft;
            let end = draft.computed()
                + share.draft_rows
                + standing.min(proposals.len().saturating_sub(1));
            self.pools.draft.advance(draft, &sequence.tokens[..end]);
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
        share: &Share,
        proposals: &[Proposal],
        samples: &[Sampled],
    ) -> (usize, Option<FinishReason>) {
        let sequence = self.sequences.get_mut(&share.seq).expect("it was planned");
        if sequence.is_full() {
            return (0, samples.first().map(|_| FinishReason::Length));
        }
        let (mut kept, mut accepted, mut finish) = (0, 0, None);
        for sampled in samples {
            let stands = proposals.get(kept).is_some_and(|guess| guess.token == sampled.token);
            sequence.tokens.push(sampled.token);
            kept += 1;
            accepted += usize::from(stands);
            finish = sequence.finish();
            if finish.is_some() || !stands {
                break;
            }
        }
        let (stats, totals) = (&mut sequence.stats, &mut self.totals);
        stats.steps += usize::from(kept > 0);
        stats.generated += kept;
        stats.drafted += proposals.len();
        stats.accepted += accepted;
        totals.yields += u64::from(kept > 0);
        totals.generated_tokens += kept as u64;
        totals.drafted_tokens += proposals.len() as u64;
        totals.accepted_tokens += accepted as u64;
        (kept, finish)
    }
}
