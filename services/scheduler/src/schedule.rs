//! Continuous batching with chunked prefill: divides one step's token budget among decoding,
//! verification and prompts.

use std::time::Duration;

use tandem_domain::{Pass, SeqId, TargetWork};

use crate::drafting::Drafting;
use crate::plan::ScheduledSequence;
use crate::{Plan, Scheduler};

impl Scheduler {
    /// Plans the next step, or returns `None` if there is nothing to compute before the next input.
    pub fn schedule(&mut self) -> Option<Plan> {
        self.defer_late_prompts();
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
        rows = self.rows_within_gap(rows).unwrap_or(rows);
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

    /// The target's half of a step, with one entry for each of its sequences.
    pub fn target_work<'a>(&'a self, plan: &'a Plan) -> Vec<TargetWork<'a>> {
        let work = |entry: &'a ScheduledSequence| {
            let sequence = &self.sequences[&entry.seq];
            TargetWork {
                chunk: sequence.chunk(entry.seq, entry.rows),
                verify: &entry.drafting.verified,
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
