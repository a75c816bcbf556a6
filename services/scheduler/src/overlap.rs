//! Overlap scheduling: what may be planned while a step is in flight, and what that step keeps alive.

use std::time::Duration;

use tandem_domain::{Blocks, SeqId};

use crate::mode_selector::Conditions;
use crate::plan::ScheduledSequence;
use crate::sequence::{Sequence, Stage};
use crate::{DraftLength, Plan, Scheduler, StepMode};

/// With fewer answers the host's part of a step is short, and speculative decoding gains the most.
const FEWEST_ANSWERS_TO_COMPARE: usize = 32;

/// A grammar's mask takes the host about so many times as long as the rest of an answer's step.
const GRAMMAR_COST: usize = 4;

impl Scheduler {
    /// The mode that is expected to give the most tokens a second, on a device that runs beside the host.
    pub fn best_mode(&mut self) -> StepMode {
        if !self.spec_decoder.may_draft() {
            return StepMode::Placeholders;
        }
        let answers = self.running().filter(|sequence| sequence.is_decoding()).count();
        if answers < FEWEST_ANSWERS_TO_COMPARE {
            return StepMode::Serial;
        }
        let grammars = self.running().filter(|sequence| sequence.has_grammar).count();
        // An answer is in every other micro-batch, which doubles its gaps.
        let may_split = self.running().all(|sequence| sequence.handling.targets.gap.is_none());
        self.mode_selector.select(Conditions {
            load: answers + GRAMMAR_COST * grammars,
            may_split,
            may_skip_drafts: self.config.draft_length == DraftLength::Auto,
            proposer_pays: self.spec_decoder.proposer_pays(),
        })
    }

    /// Takes the time on the host at which the latest step was committed, by which modes are compared.
    pub fn observe_clock(&mut self, now: Duration) {
        self.mode_selector.observe_clock(now);
    }

    /// Counts a plan as in flight. Until its commit, inputs are taken and one more step may be planned.
    pub fn mark_submitted(&mut self, plan: &mut Plan) {
        plan.is_submitted = true;
        self.totals.overlapped_steps += u64::from(!self.in_flight.is_empty());
        self.in_flight.push_back(plan.mode);
        self.submitted_steps += 1;
        for entry in &plan.scheduled {
            let sequence = self.sequences.get_mut(&entry.seq).expect("it was scheduled");
            sequence.in_flight.steps += 1;
            sequence.in_flight.rows += entry.rows;
            sequence.in_flight.tokens += usize::from(entry.samples);
            sequence.last_step = self.submitted_steps;
        }
    }

    /// Takes a step out of its sequence's count, and returns whether that sequence still wants its results.
    /// One that was removed meanwhile gives up its blocks with its last step.
    pub(crate) fn end_in_flight(&mut self, entry: &ScheduledSequence) -> bool {
        if let Some(removed) = self.removed.get_mut(&entry.seq) {
            removed.in_flight.steps -= 1;
            // The step has overwritten the earlier snapshot, so without its rows the prefix cache would get none.
            if let Some(update) = entry.state.as_ref().filter(|_| !removed.has_failed) {
                let end = (removed.blocks.computed() + entry.rows).min(removed.tokens.len());
                self.cache.cache_blocks(&mut removed.blocks, &removed.tokens[..end]);
                self.cache.commit_state(&mut removed.blocks, update, &[]);
            }
            if removed.in_flight.steps == 0 {
                self.cache.free(&mut removed.blocks);
                self.removed.remove(&entry.seq);
            }
            return false;
        }
        let sequence = self.sequence(entry.seq);
        sequence.in_flight.steps -= 1;
        sequence.in_flight.rows -= entry.rows;
        sequence.in_flight.tokens -= usize::from(entry.samples);
        sequence.stage == Stage::Running
    }

    /// Exports send each layer as it is stored, so the host has to follow their passes.
    pub(crate) fn has_exports(&self) -> bool {
        self.sequences.values().any(Sequence::is_export)
    }

    /// Gives the sequences of a step that follows the one in flight their slots. Returns whether that step can
    /// be planned. It preempts nobody, since the victim's blocks may be in use.
    pub(crate) fn grow_ahead(&mut self, mode: StepMode) -> bool {
        let follows_its_like = mode != StepMode::Serial && self.in_flight == [mode];
        if !follows_its_like || (mode == StepMode::Placeholders && self.needs_windows_moved()) {
            return false;
        }
        self.running.iter().all(|seq| {
            let sequence = self.sequences.get_mut(seq).expect("it is running");
            let len = sequence.tokens.len() + sequence.in_flight.tokens;
            !may_join(sequence, mode) || self.cache.grow(&mut sequence.blocks, len, Blocks(0))
        })
    }

    /// A sliding window moves at a commit. Only then does a prompt get the blocks for its next chunk. And the
    /// blocks that it leaves are still in the table of a step in flight, so no import, pull or load may be given them.
    fn needs_windows_moved(&self) -> bool {
        let is_mid_prompt =
            |sequence: &Sequence| sequence.in_flight.steps > sequence.in_flight.tokens;
        let is_import = |seq: &SeqId| {
            let sequence = &self.sequences[seq];
            sequence.stage == Stage::Waiting { to_import: true } || sequence.handling.pull.is_some()
        };
        self.cache.window_group().is_some()
            && (self.running().any(is_mid_prompt)
                || self.waiting.iter().any(is_import)
                || self.loader.waits_for_step)
    }

    /// The answers and the prompts that a step may have, each in the order of their claim to its rows.
    pub(crate) fn participants(&self, mode: StepMode) -> (Vec<SeqId>, Vec<SeqId>) {
        let (mut answers, prompts): (Vec<SeqId>, Vec<SeqId>) = self
            .running
            .iter()
            .filter(|seq| {
                let sequence = &self.sequences[*seq];
                may_join(sequence, mode) && !sequence.is_paused
            })
            .partition(|seq| self.sequences[*seq].is_decoding());
        if mode == StepMode::MicroBatches {
            let all = self.running().filter(|sequence| sequence.is_decoding()).count();
            if answers.len() > all.div_ceil(2) {
                answers.sort_by_cached_key(|seq| self.sequences[seq].last_step);
                answers.truncate(all.div_ceil(2));
            }
        }
        (answers, prompts)
    }
}

fn may_join(sequence: &Sequence, mode: StepMode) -> bool {
    sequence.in_flight.steps == 0 || (mode == StepMode::Placeholders && !sequence.ends_in_flight())
}
