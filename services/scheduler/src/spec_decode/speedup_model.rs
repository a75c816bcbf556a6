//! What speculation could do for a batch, if all its sequences were alike and the draft kept up.

use tandem_domain::{LatencyModel, Pass};

use super::budget::Budget;

/// How far ahead of its draft tokens so far a sequence's drafting is planned.
pub const LOOKAHEAD: usize = 8;

/// The best of several estimates tends to be too good, so this part of a token's time is held back.
const MARGIN: f64 = 0.03;

/// How many steps [`PrefillOverlap`] remembers.
const STEPS: f64 = 32.0;

/// One way to run a step.
#[derive(Debug)]
struct StepOption {
    /// So many draft tokens for this part of the sequences.
    depth: usize,
    part: f64,
    /// The step's seconds for each sequence.
    seconds: f64,
    /// The part of all steps that the budget lets run in this way.
    affordable: f64,
}

#[derive(Debug, Default)]
pub struct SpeedupModel {
    /// The seconds of a step with no draft tokens, and the same for each sequence.
    pub plain_step: f64,
    plain: f64,
    options: Vec<StepOption>,
}

/// Sequences that decode.
#[derive(Clone, Copy)]
pub struct Batch {
    pub streams: usize,
    pub context: usize,
    /// The most rows in a step.
    pub rows: usize,
    /// How many tokens deep the proposer drafts in a pass.
    pub block: usize,
    pub prefill_overlap: PrefillOverlap,
}

/// How prompts have shared the answers' steps lately. They use up rows that would else be free.
#[derive(Clone, Copy, Default)]
pub struct PrefillOverlap {
    /// The part of those steps that had any, and the mean of their rows over all.
    often: f64,
    rows: f64,
}

impl PrefillOverlap {
    /// Takes a step of answers that had so many rows of prompts.
    pub fn note(&mut self, rows: usize) {
        self.often += (f64::from(rows > 0) - self.often) / STEPS;
        self.rows += (rows as f64 - self.rows) / STEPS;
    }

    /// The seconds that `pass` takes on average, without what is the prompts' own. `plain` is the same
    /// pass with no draft tokens.
    fn cost(self, target: &LatencyModel, plain: Pass, pass: Pass) -> f64 {
        let rows = if self.often > 0.01 { ((self.rows / self.often) as usize).max(2) } else { 2 };
        let with = |pass: Pass, rows| target.of(Pass { rows: pass.rows + rows, ..pass });
        let each =
            ((with(plain, rows) - with(plain, rows / 2)) / (rows - rows / 2) as f64).max(0.0);
        let own = (with(plain, rows) - each * rows as f64)
            .max(each * plain.rows as f64)
            .min(target.of(plain));
        let shared = own + (with(pass, rows) - with(plain, rows)).max(0.0);
        target.of(pass) * (1.0 - self.often) + shared * self.often
    }
}

impl SpeedupModel {
    /// Without a latency model for the draft, there is only the plain way.
    pub fn new(
        batch: Batch,
        target: &LatencyModel,
        draft: Option<&LatencyModel>,
        budget: &Budget,
    ) -> Self {
        let Batch { streams, context, block, prefill_overlap, .. } = batch;
        let pass = |spans: usize, rows: usize, samples| Pass {
            rows,
            samples,
            keys: spans * context,
            pairs: rows * context,
        };
        let cost = |rows| {
            prefill_overlap.cost(target, pass(streams, streams, streams), pass(streams, rows, rows))
        };
        let plain_step = cost(streams);
        let way = |draft: &LatencyModel, (drafting, depth): (usize, usize)| {
            let rows = streams + drafting * depth;
            let verifying = cost(rows);
            // Sooner or later the draft reads every token, the ones that it did not draft as well.
            let read = streams + drafting / 2;
            let draft_seconds = if block > 1 {
                draft.of(pass(drafting, read + drafting * block, drafting * block))
            } else {
                let later = draft.of(pass(drafting, drafting, drafting));
                draft.of(pass(drafting, read, drafting)) + (depth - 1) as f64 * later
            };
            let affordable = (budget.earnings(verifying) / draft_seconds).min(1.0);
            let part = drafting as f64 / streams as f64;
            let seconds = (verifying + draft_seconds) / streams as f64;
            (rows <= batch.rows).then_some(StepOption { depth, part, seconds, affordable })
        };
        let sizes = [4, 2].map(|part| (streams.div_ceil(part), 1));
        let deepest = if block > 1 { block } else { LOOKAHEAD };
        let sizes = sizes.into_iter().chain((1..=deepest).map(|depth| (streams, depth)));
        let options = draft.map(|draft| sizes.filter_map(|size| way(draft, size)).collect());
        Self {
            plain_step,
            plain: plain_step / streams as f64,
            options: options.unwrap_or_default(),
        }
    }

    /// The seconds that the best way saves on each token, if each draft token has this chance.
    pub fn saving(&self, chance: f64) -> f64 {
        let saving = |way: &StepOption| {
            let accepted = (0..way.depth).fold(0.0, |later, _| chance * (1.0 + later));
            (self.plain * (1.0 - MARGIN) - way.seconds / (1.0 + way.part * accepted))
                * way.affordable
        };
        self.options.iter().map(saving).fold(0.0, f64::max)
    }

    /// The seconds that a token then takes, which is what one more in this step is worth.
    pub fn token_value(&self, chance: f64) -> f64 {
        self.plain - self.saving(chance)
    }
}
