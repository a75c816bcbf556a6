//! Continuous batching with chunked prefill: divides one step's token budget among decoding,
//! verification and prompts.

use std::time::Duration;

use tandem_domain::{Pass, SeqId, TargetWork};

use crate::drafting::Drafting;
use crate::plan::ScheduledSequence;
use crate::sequence::Sequence;
use crate::{Plan, Scheduler};

impl Scheduler {
    /// Plans the next step, or returns `None` if there is nothing to compute before the next input.
    pub fn schedule(&mut self) -> Option<Plan> {
        self.sort_by_priority();
        let has_preempted = self.grow_or_preempt();
        if !has_preempted || self.running.is_empty() {
            self.admit_waiting();
        }
        self.request_reservations();
        self.sort_by_priority();

        let entry =
            |seq: &SeqId| ScheduledSequence { seq: *seq, rows: 0, drafting: Drafting::default() };
        let (mut scheduled, mut prompts): (Vec<_>, Vec<_>) =
            self.running.iter().map(entry).partition(|s| self.sequences[&s.seq].is_decoding());
        let mut rows = self.config.max_step_tokens;
        for entry in &mut scheduled {
            entry.rows = take(&mut rows, 1);
        }
        rows = self.rows_within_gap(&scheduled, &prompts, rows).unwrap_or(rows);
        // Drafting is optional, so it may not crowd prompts out: they keep half of what is left.
        let backlog: usize = prompts.iter().map(|s| self.sequences[&s.seq].missing()).sum();
        let kept = self
            .spec_decoder
            .rows_for_draft_tokens(scheduled.len())
            .min(rows - backlog.min(rows.div_ceil(2)));
        rows -= kept;
        for entry in &mut prompts {
            entry.rows = take(&mut rows, self.sequences[&entry.seq].missing());
        }
        scheduled.append(&mut prompts);

        let mut pass = Pass::default();
        scheduled.retain(|entry| {
            let sequence = &self.sequences[&entry.seq];
            pass.add(sequence.blocks.computed(), entry.rows, entry.samples(sequence).into());
            // An export that lacks nothing else may still get its best-effort groups computed.
            entry.rows > 0 || sequence.missing() == 0
        });
        let spare_rows = kept + rows;
        let rounds = None;
        let draft_time = Duration::ZERO;
        (!scheduled.is_empty()).then_some(Plan { scheduled, pass, spare_rows, rounds, draft_time })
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
        let start = |s: &Sequence| s.blocks.computed();
        answers.for_each(|answer| pass.add(start(answer), 1, 1));
        let gap = gap * (1.0 - self.spec_decoder.used_share());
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
        let work = |entry: &'a ScheduledSequence| {
            let sequence = &self.sequences[&entry.seq];
            TargetWork {
                chunk: sequence.chunk(entry.seq, entry.rows),
                verify: entry.drafting.verify(),
                sampler: entry.samples(sequence).then(|| sequence.sampler()),
                scoring: sequence.scoring(entry.rows),
            }
        };
        plan.scheduled.iter().map(work).collect()
    }
}

/// Takes as much of `wanted` as `budget` has left.
fn take(budget: &mut usize, wanted: usize) -> usize {
    let taken = wanted.min(*budget);
    *budget -= taken;
    taken
}
