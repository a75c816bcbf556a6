//! Divides one step's token budget among decoding, verification and prompts.

use tandem_domain::{Blocks, Chunk, DraftWork, ModelKind, Proposal, SeqId, TargetWork};

use crate::sequence::{Sequence, Stage};
use crate::{Drafter, Scheduler};

/// One sequence's part in a step.
#[derive(Debug)]
pub(crate) struct Share {
    pub seq: SeqId,
    /// Known tokens that the target computes.
    pub rows: usize,
    /// Known tokens that the draft model computes.
    pub draft_rows: usize,
    /// Tokens that may be drafted.
    pub propose: usize,
}

impl Share {
    pub fn samples(&self, sequence: &Sequence) -> bool {
        !sequence.is_export() && self.rows == sequence.missing()
    }
}

/// One step. All the lists of work and of results for it have one entry for each of its sequences.
#[derive(Debug)]
#[must_use = "a plan has to be run and committed before any other input"]
pub struct Plan(pub(crate) Vec<Share>);

impl Scheduler {
    /// Plans the next step, or returns `None` if there is nothing to compute before the next input.
    pub fn plan(&mut self) -> Option<Plan> {
        let has_preempted = self.make_room();
        if !has_preempted || self.running.is_empty() {
            self.admit();
        }
        self.retire_exports();
        self.ask();

        let share = |seq: &SeqId| Share { seq: *seq, rows: 0, draft_rows: 0, propose: 0 };
        let (mut decoding, mut prompts): (Vec<_>, Vec<_>) =
            self.running.iter().map(share).partition(|s| self.sequences[&s.seq].missing() == 1);
        let (mut rows, mut draft_rows) = (self.config.max_step_tokens, self.config.max_step_tokens);
        for share in &mut decoding {
            share.rows = take(&mut rows, 1);
        }
        // Drafting is optional, so it may not crowd prompts out: they keep half of what is left.
        let backlog: usize = prompts.iter().map(|s| self.sequences[&s.seq].missing()).sum();
        let kept = backlog.min(rows.div_ceil(2));
        for share in decoding.iter_mut().filter(|share| share.rows == 1) {
            let is_caught_up = self.catch_up(share, &mut draft_rows);
            if is_caught_up {
                share.propose = self.room_for_proposals(share.seq, rows - kept);
                rows -= share.propose;
            }
        }
        for share in &mut prompts {
            share.rows = take(&mut rows, self.sequences[&share.seq].missing());
            self.catch_up(share, &mut draft_rows);
        }
        decoding.append(&mut prompts);
        decoding.retain(|share| share.rows + share.draft_rows > 0);
        (!decoding.is_empty()).then_some(Plan(decoding))
    }

    /// Takes exports with nothing left to compute out of the steps.
    fn retire_exports(&mut self) {
        self.running.retain(|seq| {
            let sequence = self.sequences.get_mut(seq).expect("it is running");
            let draft_lags =
                sequence.has_draft_blocks() && sequence.tables.draft.computed() < sequence.goal();
            let is_done = sequence.is_export() && sequence.missing() == 0 && !draft_lags;
            if is_done {
                sequence.stage = Stage::Sending;
            }
            !is_done
        });
    }

    /// Lets the draft follow the target as far as `budget` allows. Returns whether it will have
    /// read all that the target has. A draft that finds no blocks or passes its context drops out,
    /// and never takes anything from a target.
    fn catch_up(&mut self, share: &mut Share, budget: &mut usize) -> bool {
        let Drafter::Model { context, .. } = self.config.drafter else {
            return self.config.drafter == Drafter::Lookup;
        };
        let sequence = self.sequences.get_mut(&share.seq).expect("it is running");
        let pool = &mut self.pools.draft;
        if !sequence.is_export() {
            let is_of_use = sequence.room_to_draft() > 0 && sequence.tokens.len() <= context;
            let (is_open, table) = (sequence.has_draft_blocks(), &mut sequence.tables.draft);
            let has_blocks = match (is_of_use, is_open) {
                (false, _) => false,
                (true, true) => pool.grow(table, sequence.tokens.len()),
                (true, false) => pool.open(table, &sequence.tokens, Blocks(self.running.len())),
            };
            if !has_blocks {
                pool.release(table);
            }
        }
        if !sequence.has_draft_blocks() {
            return false;
        }
        let end = sequence.tables.target.computed() + share.rows;
        let lag = end.saturating_sub(sequence.tables.draft.computed());
        share.draft_rows = take(budget, lag);
        share.draft_rows == lag
    }

    /// How many tokens to draft, given the rows left and the blocks that can be had for free.
    fn room_for_proposals(&mut self, seq: SeqId, rows: usize) -> usize {
        let sequence = self.sequences.get_mut(&seq).expect("it is running");
        let len = sequence.tokens.len();
        let mut count = self.config.draft_tokens.min(rows).min(sequence.room_to_draft());
        if let Drafter::Model { context, .. } = self.config.drafter {
            // The draft never reads the last token that it proposes.
            count = count.min(context + 1 - len);
            self.pools.draft.grow(&mut sequence.tables.draft, len + count - 1);
            count = count.min(sequence.tables.draft.held().tokens() + 1 - len);
        }
        self.pools.target.grow(&mut sequence.tables.target, len + count);
        count.min(sequence.tables.target.held().tokens() - len)
    }

    /// The first half of a step.
    pub fn draft_work(&self, plan: &Plan) -> Vec<DraftWork<'_>> {
        let work = |share: &Share| {
            let sequence = &self.sequences[&share.seq];
            let mut chunk = sequence.chunk(share.seq, ModelKind::Draft, share.draft_rows);
            if self.config.drafter == Drafter::Lookup && share.propose > 0 {
                chunk = Chunk { tokens: &sequence.tokens, ..chunk };
            }
            DraftWork { chunk, propose: share.propose, sampler: sequence.sampler() }
        };
        plan.0.iter().map(work).collect()
    }

    /// The second half, given what the draft proposed.
    pub fn target_work<'a>(
        &'a self,
        plan: &Plan,
        proposals: &'a [Vec<Proposal>],
    ) -> Vec<TargetWork<'a>> {
        let work = |(share, verify): (&Share, &'a Vec<Proposal>)| {
            assert!(verify.len() <= share.propose, "more proposals than were granted");
            let sequence = &self.sequences[&share.seq];
            let chunk = sequence.chunk(share.seq, ModelKind::Target, share.rows);
            TargetWork {
                chunk,
                verify,
                sampler: share.samples(sequence).then(|| sequence.sampler()),
                scoring: sequence.scoring(share.rows),
            }
        };
        plan.0.iter().zip(proposals).map(work).collect()
    }
}

/// Takes as much of `wanted` as `budget` has left.
fn take(budget: &mut usize, wanted: usize) -> usize {
    let taken = wanted.min(*budget);
    *budget -= taken;
    taken
}
