//! Continuous batching with chunked prefill: divides one step's token budget among decoding,
//! verification and prompts.

use std::time::Duration;

use tandem_domain::{ModelKind, Pass, SeqId, TargetWork};

use crate::Scheduler;
use crate::draft::{Drafting, Rounds};
use crate::sequence::Sequence;

/// One sequence's part in a step.
pub(crate) struct ScheduledSequence {
    pub seq: SeqId,
    /// Known tokens that the target computes.
    pub rows: usize,
    pub drafting: Drafting,
}

impl ScheduledSequence {
    pub fn samples(&self, sequence: &Sequence) -> bool {
        !sequence.is_export() && self.rows == sequence.missing()
    }
}

/// One step: the draft's [rounds](Scheduler::next_round), then [the target's work](Scheduler::target_work).
#[must_use = "a plan has to be run and committed before any other input"]
pub struct Plan {
    pub(crate) shares: Vec<ScheduledSequence>,
    /// The target's pass, and the rows that draft tokens may add to it.
    pub(crate) pass: Pass,
    pub(crate) spare_rows: usize,
    pub(crate) rounds: Option<Box<Rounds>>,
    pub(crate) draft_time: Duration,
}

impl Plan {
    /// Those that take part.
    pub fn sequences(&self) -> impl Iterator<Item = SeqId> {
        self.shares.iter().map(|share| share.seq)
    }

    /// The size of the target's pass, once the rounds have ended.
    pub fn pass(&self) -> Pass {
        self.pass
    }
}

impl Scheduler {
    /// Plans the next step, or returns `None` if there is nothing to compute before the next input.
    pub fn plan(&mut self) -> Option<Plan> {
        self.sort_by_priority();
        let has_preempted = self.make_room();
        if !has_preempted || self.running.is_empty() {
            self.admit();
        }
        self.ask();
        self.sort_by_priority();

        let share =
            |seq: &SeqId| ScheduledSequence { seq: *seq, rows: 0, drafting: Drafting::default() };
        let (mut shares, mut prompts): (Vec<_>, Vec<_>) =
            self.running.iter().map(share).partition(|s| self.sequences[&s.seq].is_decoding());
        let mut rows = self.config.max_step_tokens;
        for share in &mut shares {
            share.rows = take(&mut rows, 1);
        }
        rows = self.rows_within_gap(&shares, &prompts, rows).unwrap_or(rows);
        // Drafting is optional, so it may not crowd prompts out: they keep half of what is left.
        let backlog: usize = prompts.iter().map(|s| self.sequences[&s.seq].missing()).sum();
        let kept =
            self.rows_for_draft_tokens(shares.len()).min(rows - backlog.min(rows.div_ceil(2)));
        rows -= kept;
        for share in &mut prompts {
            share.rows = take(&mut rows, self.sequences[&share.seq].missing());
        }
        shares.append(&mut prompts);

        let mut pass = Pass::default();
        shares.retain(|share| {
            let sequence = &self.sequences[&share.seq];
            pass.add(sequence.tables.target.computed(), share.rows, share.samples(sequence).into());
            // An export that lacks nothing else may still get the draft's KV.
            share.rows > 0 || sequence.missing() == 0
        });
        let spare_rows = kept + rows;
        let rounds = None;
        let draft_time = Duration::ZERO;
        (!shares.is_empty()).then_some(Plan { shares, pass, spare_rows, rounds, draft_time })
    }

    /// How many of `most` further rows leave the step within the answers' tightest limit on gaps, if
    /// there is one. A prompt always gets one, so that it ends.
    fn rows_within_gap(
        &self,
        answers: &[ScheduledSequence],
        prompts: &[ScheduledSequence],
        most: usize,
    ) -> Option<usize> {
        let [answers, prompts] =
            [answers, prompts].map(|all| all.iter().map(|s| &self.sequences[&s.seq]));
        let gap = answers.clone().filter_map(|s| s.handling.targets.gap).reduce(f64::min)?;
        let mut pass = Pass::default();
        let start = |s: &Sequence| s.tables.target.computed();
        answers.for_each(|answer| pass.add(start(answer), 1, 1));
        let gap = gap * (1.0 - self.draft_use().used);
        let start = prompts.map(start).max();
        let rows = self.spec_decoder.target().measured()?.rows_within(
            gap,
            self.spec_decoder.target().overrun(),
            pass,
            start.unwrap_or(0),
            most,
        );
        Some(rows.max(most.min(start.is_some().into())))
    }

    /// The target's half of a step, with one entry for each of its sequences.
    pub fn target_work<'a>(&'a self, plan: &'a Plan) -> Vec<TargetWork<'a>> {
        let work = |share: &'a ScheduledSequence| {
            let sequence = &self.sequences[&share.seq];
            TargetWork {
                chunk: sequence.chunk(share.seq, ModelKind::Target, share.rows),
                verify: share.drafting.verify(),
                sampler: share.samples(sequence).then(|| sequence.sampler()),
                scoring: sequence.scoring(share.rows),
            }
        };
        plan.shares.iter().map(work).collect()
    }
}

/// Takes as much of `wanted` as `budget` has left.
fn take(budget: &mut usize, wanted: usize) -> usize {
    let taken = wanted.min(*budget);
    *budget -= taken;
    taken
}
