//! Block allocation and preemption: which sequences get KV blocks, and which lose them.

use std::collections::BTreeMap;

use tandem_domain::{Blocks, Handling, Pass, SeqId};
use tandem_kv_cache::Handoff;

use crate::sequence::{Job, PrefixLoad, Sequence, Stage};
use crate::{Output, Scheduler};

/// How many of the queue's prompts an import may pass, which bounds the work of a step.
const MOST_PASSED: usize = 16;

impl Scheduler {
    /// Gives each running sequence a slot for its newest token, oldest first, and takes the
    /// blocks of the youngest where there is none. The oldest therefore always gets on. Returns
    /// whether anybody was preempted.
    pub(crate) fn grow_or_preempt(&mut self) -> bool {
        let before = self.totals.preemptions;
        let mut index = 0;
        while let Some(sequence) = self.running.get(index).and_then(|s| self.sequences.get_mut(s)) {
            if self.cache.grow(&mut sequence.blocks, sequence.tokens.len(), Blocks(0)) {
                index += 1;
                continue;
            }
            if self.release_last_prefix(0) {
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
        self.cache.free(&mut sequence.blocks);
        sequence.stage = Stage::Waiting { to_import: false };
        sequence.was_preempted = true;
        self.waiting.push_front(seq);
        self.totals.preemptions += 1;
    }

    /// Admits from the queue in order, while there are blocks and the coming step has rows left. An
    /// import needs no rows, so it passes the prompts that wait for them. All pass one that waits for a load.
    pub(crate) fn admit_waiting(&mut self) {
        self.loader.waits_for_step = false;
        if self.waiting.is_empty() {
            return;
        }
        let mut backlog = self.backlog(self.waiting[0]);
        let mut passed = 0;
        // The blocks that are left for those that were passed: for their loads, and for their rows.
        let mut for_loading = Blocks(0);
        let mut for_waiting = Blocks(0);
        while let Some(&seq) = self.waiting.get(passed).filter(|_| passed <= MOST_PASSED) {
            let sequence = &self.sequences[&seq];
            let to_import = sequence.stage == Stage::Waiting { to_import: true };
            if !to_import && backlog >= self.config.max_step_tokens {
                // If answers take all the rows, more of them would keep the prompt out for good.
                if self.running.len() + self.cache.reservations() >= self.config.max_step_tokens {
                    return;
                }
                self.prefetch(seq, self.watermark(seq) + for_loading + for_waiting);
                for_waiting = for_waiting + self.sequences[&seq].blocks_needed();
                passed += 1;
                continue;
            }
            let may_import =
                || self.cache.may_reserve(sequence.tokens.len()) && self.keeps_gap(sequence);
            if to_import && !may_import() {
                return;
            }
            let watermark = self.watermark(seq) + for_loading;
            match self.waits_for_load(seq, watermark) {
                Ok(true) => {
                    for_loading = for_loading + self.sequences[&seq].blocks_needed();
                    passed += 1;
                    continue;
                }
                Ok(false) if self.allocate(seq, watermark) => self.note_allocated(seq),
                _ if self.release_last_prefix(passed) => continue,
                _ => return,
            }
            self.waiting.remove(passed);
            let sequence = self.sequences.get_mut(&seq).expect("it is waiting");
            if to_import {
                self.cache.reserve(&mut sequence.blocks);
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

    /// Whether steps stay within an import's gap target once it decodes. Admission counts on answers ending
    /// while prompts wait on prefill nodes. If too few have, it is better that one is late than that all stutter.
    fn keeps_gap(&self, import: &Sequence) -> bool {
        let Handling { targets, priority, is_admitted, .. } = import.handling;
        let latency = self.spec_decoder.target().measured();
        let Some(latency) = latency.filter(|_| targets.gap.is_some() && !is_admitted) else {
            return true;
        };
        let has_begun = |sequence: &&Sequence| {
            let has_blocks = matches!(sequence.stage, Stage::Running | Stage::Importing);
            has_blocks && !sequence.is_export() && sequence.handling.priority <= priority
        };
        let mut pass = Pass::default();
        for answer in self.sequences.values().filter(has_begun).chain([import]) {
            pass.add(answer.tokens.len() - 1, 1, 1);
        }
        pass.rows == 1 || targets.allow_step(latency.of(pass))
    }

    /// Rows that running sequences are waiting for, ahead of `seq`.
    fn backlog(&self, seq: SeqId) -> usize {
        let rank = self.sequences[&seq].rank();
        let running = self.running.iter().map(|seq| &self.sequences[seq]);
        running.filter(|s| s.rank() <= rank).map(|s| s.missing()).sum()
    }

    /// A block to grow into for each running answer keeps a newcomer from being preempted at once.
    fn watermark(&self, seq: SeqId) -> Blocks {
        Blocks(if self.sequences[&seq].is_export() { 0 } else { self.running.len() })
    }

    /// Takes blocks for all of a sequence's tokens or none, and the proposer's if there are any.
    fn allocate(&mut self, seq: SeqId, watermark: Blocks) -> bool {
        let sequence = self.sequences.get_mut(&seq).expect("it is waiting");
        let max_cached = sequence.max_cached();
        let to_import = sequence.stage == Stage::Waiting { to_import: true };
        sequence.blocks.role = sequence.handoff_role();
        if !self.cache.allocate(&mut sequence.blocks, &sequence.tokens, max_cached, watermark) {
            return false;
        }
        if !sequence.was_preempted {
            // A sequence is allocated again after an import that brought no recurrent state.
            let counted =
                std::mem::replace(&mut sequence.stats.cached_tokens, sequence.blocks.computed());
            self.totals.cached_tokens +=
                sequence.stats.cached_tokens.saturating_sub(counted) as u64;
        }
        self.speculation().allocate(seq, to_import);
        true
    }

    /// This node's end of the handoff of all but a sequence's last token.
    fn handoff(&self, seq: SeqId) -> Handoff {
        let sequence = &self.sequences[&seq];
        let is_wanted = |group| match &sequence.job {
            // Only the proposer reads the groups that are not required.
            Job::Generate { .. } => self.has_proposer(),
            Job::Export { wanted, .. } => {
                wanted.contains(&group) && self.cache.has_no_gaps(&sequence.blocks, group)
            }
        };
        self.cache.handoff(&sequence.blocks, sequence.tokens.len() - 1, is_wanted)
    }

    /// Lets exports ask for room once less than a step's work is ahead of them. Asks are limited
    /// for each decode node apart, so that a full one holds up only its own prompts.
    pub(crate) fn request_reservations(&mut self) {
        let budget = self.config.max_step_tokens;
        let is_loading = |seq| matches!(self.sequences[seq].load, PrefixLoad::UnderWay(_));
        if self.unasked.is_empty()
            || !self.waiting.iter().all(is_loading)
            || self.backlog(self.unasked[0]) >= budget
        {
            return;
        }
        // The tokens that are asking each decode node, by their rank. Less urgent ones hold up nobody.
        let mut asking = BTreeMap::<_, usize>::new();
        for sequence in self.sequences.values().filter(|sequence| sequence.stage == Stage::Asking) {
            if let Job::Export { peer, .. } = sequence.job {
                *asking.entry((peer, sequence.rank())).or_default() += sequence.tokens.len();
            }
        }
        self.unasked.retain(|seq| {
            let sequence = self.sequences.get_mut(seq).expect("it is queued");
            let Job::Export { peer, .. } = sequence.job else { return true };
            let own = (peer, sequence.rank());
            let ahead = asking.range((peer, (i32::MIN, false))..=own).map(|(_, tokens)| tokens);
            if ahead.sum::<usize>() >= budget {
                return true;
            }
            *asking.entry(own).or_default() += sequence.tokens.len();
            sequence.stage = Stage::Asking;
            self.outputs.push_back((*seq, Output::NeedsReservation));
            false
        });
    }
}
