//! Block allocation and preemption: which sequences get KV blocks, and which lose them.

use tandem_domain::{Blocks, ModelKind, SeqId};

use crate::sequence::{Job, Stage};
use crate::{Output, Scheduler};

/// How many of the queue's prompts an import may pass, which bounds the work of a step.
const MOST_PASSED: usize = 16;

impl Scheduler {
    /// Gives each running sequence a slot for its newest token, oldest first, and takes the
    /// blocks of the youngest where there is none. The oldest therefore always gets on. Returns
    /// whether anybody was preempted.
    pub(crate) fn make_room(&mut self) -> bool {
        let before = self.totals.preemptions;
        let mut index = 0;
        while let Some(sequence) = self.running.get(index).and_then(|s| self.sequences.get_mut(s)) {
            if self.pools.target.grow(&mut sequence.tables.target, sequence.tokens.len()) {
                index += 1;
                continue;
            }
            // An export has all its blocks from the start, so the one that lacks a block is none.
            let youngest = self.running.iter().rposition(|seq| !self.sequences[seq].is_export());
            let victim = self.running.remove(youngest.expect("a growing sequence is running"));
            self.preempt(victim);
        }
        self.totals.preemptions > before
    }

    fn preempt(&mut self, seq: SeqId) {
        let sequence = self.sequences.get_mut(&seq).expect("it was running");
        for model in ModelKind::ALL {
            self.pools[model].release(&mut sequence.tables[model]);
        }
        sequence.stage = Stage::Waiting { to_import: false };
        sequence.was_preempted = true;
        self.waiting.push_front(seq);
        self.totals.preemptions += 1;
    }

    /// Admits from the queue in order, while there are blocks and the coming step has rows left. An
    /// import needs no rows, so it passes the prompts that wait for them.
    pub(crate) fn admit(&mut self) {
        if self.waiting.is_empty() {
            return;
        }
        let mut backlog = self.backlog(self.waiting[0]);
        let mut passed = 0;
        while let Some(&seq) = self.waiting.get(passed).filter(|_| passed <= MOST_PASSED) {
            let sequence = &self.sequences[&seq];
            let to_import = sequence.stage == Stage::Waiting { to_import: true };
            let size = Blocks::covering(sequence.tokens.len());
            if !to_import && backlog >= self.config.max_step_tokens {
                // If answers take all the rows, more of them would keep the prompt out for good.
                if self.running.len() + self.imports >= self.config.max_step_tokens {
                    return;
                }
                passed += 1;
                continue;
            }
            // Slow prefill nodes must not be able to tie up the whole pool.
            let is_too_much =
                self.reserved != Blocks(0) && (self.reserved + size).0 > self.config.blocks.0 / 2;
            if (to_import && is_too_much) || !self.open(seq) {
                return;
            }
            self.waiting.remove(passed);
            self.imports += usize::from(to_import);
            self.reserved = self.reserved + if to_import { size } else { Blocks(0) };
            let sequence = self.sequence(seq);
            if to_import {
                sequence.stage = Stage::Importing;
                self.outputs.push_back((seq, Output::Reserved(self.handoff(seq))));
                continue;
            }
            backlog += sequence.missing();
            sequence.stage = Stage::Running;
            let handoff = sequence.is_export().then(|| self.handoff(seq));
            self.outputs.extend(handoff.map(|handoff| (seq, Output::Exporting(handoff))));
            self.running.push(seq);
        }
    }

    /// Rows that running sequences are waiting for, ahead of `seq`.
    fn backlog(&self, seq: SeqId) -> usize {
        let priority = self.sequences[&seq].handling.priority;
        let running = self.running.iter().map(|seq| &self.sequences[seq]);
        running.filter(|s| s.handling.priority <= priority).map(|s| s.missing()).sum()
    }

    /// Takes blocks for all of a sequence's tokens or none, and draft blocks if there are any.
    fn open(&mut self, seq: SeqId) -> bool {
        let sequence = self.sequences.get_mut(&seq).expect("it is waiting");
        // A block to grow into for each running answer keeps a newcomer from being preempted at once.
        let spare = Blocks(if sequence.is_export() { 0 } else { self.running.len() });
        let reused =
            if sequence.unscored.is_empty() { usize::MAX } else { sequence.unscored.start };
        let table = &mut sequence.tables.target;
        if !self.pools.target.open_reusing(table, &sequence.tokens, reused, spare) {
            return false;
        }
        if !sequence.was_preempted {
            sequence.stats.cached_tokens = sequence.tables.target.computed();
            self.totals.cached_tokens += sequence.stats.cached_tokens as u64;
        }
        let to_import = sequence.stage == Stage::Waiting { to_import: true };
        self.open_draft(seq, to_import);
        true
    }

    /// Lets exports ask for room once less than a step's work is ahead of them. Asks are limited
    /// for each decode node apart, so that a full one holds up only its own prompts.
    pub(crate) fn ask(&mut self) {
        let budget = self.config.max_step_tokens;
        if self.unasked.is_empty()
            || !self.waiting.is_empty()
            || self.backlog(self.unasked[0]) >= budget
        {
            return;
        }
        self.unasked.retain(|seq| {
            let sequence = self.sequences.get_mut(seq).expect("it is queued");
            let Job::Export { peer, .. } = sequence.job else { return true };
            let asked = self.asked.entry(peer).or_default();
            if *asked >= budget {
                return true;
            }
            *asked += sequence.tokens.len();
            sequence.stage = Stage::Asking;
            self.outputs.push_back((*seq, Output::Ask));
            false
        });
    }
}
