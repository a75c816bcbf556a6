//! Shares a step between keys where answers fill it, by its rows or by the gap target. Each key gets rows
//! up to a common level times its weight. Its answers beyond that level are paused, and keep their blocks.

use std::collections::BTreeMap;

use tandem_domain::{Handling, KeyId, Pass, SeqId, Targets};

use crate::Scheduler;
use crate::sequence::Sequence;

const BISECTIONS: usize = 16;

/// A pause spoils an answer, so a prompt with a deadline claims only the rows that meet it, times this.
/// Chunks are sized with a margin, and so are smaller than their claim.
const PROMPT_MARGIN: f64 = 3.0;

/// The rows that one key wants of a step.
#[derive(Default)]
struct RowDemand {
    weight: f64,
    /// Oldest first, each with the context of all up to itself.
    answers: Vec<(SeqId, usize)>,
    prompt_rows: usize,
    /// The furthest position of its prompts.
    prompt_start: usize,
}

impl RowDemand {
    fn rows_at(&self, level: f64) -> usize {
        ((level * self.weight).round() as usize).max(1)
    }

    fn pass_at(&self, level: f64) -> Pass {
        let rows = self.rows_at(level);
        let answers = &self.answers[..rows.min(self.answers.len())];
        let context = answers.last().map_or(0, |(_, context)| *context);
        let mut pass = Pass::decoding(answers.len() as f64, context as f64);
        pass.add(self.prompt_start, self.prompt_rows.min(rows - answers.len()), 1);
        pass
    }
}

impl Scheduler {
    /// Decides which answers sit out the coming step.
    pub(crate) fn pause_answers(&mut self) {
        if !self.virtual_tokens.is_contended() {
            return;
        }
        self.sequences.values_mut().for_each(|sequence| sequence.is_paused = false);
        for seq in self.answers_beyond_shares() {
            self.sequence(seq).is_paused = true;
        }
    }

    /// Whether the key of a waiting `sequence` runs fewer sequences than its share of a step has rows, so
    /// that other keys' answers would be paused for it.
    pub(crate) fn has_rows_due(&self, sequence: &Sequence) -> bool {
        let key = sequence.handling.key;
        let running = || self.running().filter(|other| other.handling.key == key).count();
        let due = || self.virtual_tokens.share(key) * self.config.max_step_tokens as f64;
        self.virtual_tokens.is_contended() && (running() as f64) < due()
    }

    fn answers_beyond_shares(&self) -> Vec<SeqId> {
        let Some(contended) = self.contended_priority() else { return Vec::new() };
        let answers = self.running().filter(|sequence| sequence.is_decoding());
        let gap = answers.filter_map(|answer| answer.handling.targets.gap).reduce(f64::min);
        let mut urgent = Pass::default();
        let mut demands = BTreeMap::<KeyId, RowDemand>::new();
        for (seq, sequence) in self.running.iter().zip(self.running()) {
            let Handling { key, priority, .. } = sequence.handling;
            let weight = self.virtual_tokens.weight(key);
            let demand = demands.entry(key).or_insert(RowDemand { weight, ..RowDemand::default() });
            if sequence.is_decoding() && priority < contended {
                urgent.add(sequence.next_row(), 1, 1);
            } else if sequence.is_decoding() {
                let before = demand.answers.last().map_or(0, |(_, context)| *context);
                demand.answers.push((*seq, before + sequence.tokens.len()));
            } else if priority == contended {
                demand.prompt_rows += self.rows_claimed(sequence, gap);
                demand.prompt_start = demand.prompt_start.max(sequence.next_row());
            }
        }

        let latency = self.spec_decoder.target().measured();
        let fits = |level: f64| {
            let mut pass = urgent;
            demands.values().for_each(|demand| pass += demand.pass_at(level));
            pass.rows <= self.config.max_step_tokens
                && latency
                    .is_none_or(|model| Targets { ttft: None, gap }.allow_step(model.of(pass)))
        };
        let levels = demands.values().map(|demand| demand.answers.len() as f64 / demand.weight);
        let mut too_high = levels.fold(0.0, f64::max);
        if fits(too_high) {
            return Vec::new();
        }
        let mut level = 0.0;
        for _ in 0..BISECTIONS {
            let middle = (level + too_high) / 2.0;
            if fits(middle) {
                level = middle;
            } else {
                too_high = middle;
            }
        }
        let beyond = demands.values().flat_map(|own| own.answers.iter().skip(own.rows_at(level)));
        beyond.map(|(seq, _)| *seq).collect()
    }

    /// The most urgent priority that two keys' running sequences reach. What is more urgent is of one key.
    fn contended_priority(&self) -> Option<i32> {
        let first_key = self.running().next()?.handling.key;
        Some(self.running().find(|other| other.handling.key != first_key)?.handling.priority)
    }

    /// The rows that a running `prompt` claims of a step that takes up to `gap` seconds.
    fn rows_claimed(&self, prompt: &Sequence, gap: Option<f64>) -> usize {
        let steps_left =
            prompt.deadline.zip(gap).map(|(due, gap)| (due - self.busy_seconds()) / gap);
        let steps = steps_left.map_or(1.0, |steps| (steps / PROMPT_MARGIN).max(1.0));
        (prompt.missing() as f64 / steps).ceil() as usize
    }
}
