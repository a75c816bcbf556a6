//! How long a node will take. A router chooses by it, and the node admits by it. Times are seconds.

use std::ops::{Add, Sub};

use crate::{Digest, LatencyModel, Pass, TERMS};

/// The tokens that an answer is expected to have, unless its limit is lower.
pub const USUAL_ANSWER: usize = 256;

/// The parts of the targets that predictions may reach. The rest is for their errors.
const TTFT_USED: f64 = 0.8;
const GAP_USED: f64 = 0.95;

/// The latency that requests should see.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Targets {
    /// The longest time to the first token.
    pub ttft: Option<f64>,
    /// The longest pause within an answer.
    pub gap: Option<f64>,
}

impl Targets {
    /// By how much a first token after `wait` and then `own` comes too late. One that is late even
    /// with no wait is allowed a short one, or a busy node would never take it.
    #[inline]
    pub fn lateness(&self, wait: f64, own: f64) -> f64 {
        self.ttft.map_or(0.0, |ttft| (wait - (TTFT_USED * ttft - own).max(ttft / 4.0)).max(0.0))
    }

    /// Whether steps of this length are short enough.
    #[inline]
    pub fn allow_step(&self, step: f64) -> bool {
        self.gap.is_none_or(|gap| step <= GAP_USED * gap)
    }
}

/// How a node is to treat a request. None of it bears on any token.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Handling {
    /// It shares cached blocks only with requests that have the same.
    pub salt: Digest,
    /// Lower goes first.
    pub priority: i32,
    /// What it should see.
    pub targets: Targets,
    /// The leading tokens that its router believes the node to have cached.
    pub cached: usize,
    /// It is part of a request that some node has taken, so it may not be turned away.
    pub is_admitted: bool,
}

/// What requests ask of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    /// Those that decode there, now or later.
    pub answers: f64,
    /// Their tokens.
    pub context: f64,
    /// Requests that are not decoding yet.
    pub waiting: f64,
    /// The tokens for which they still need blocks.
    pub unplaced: f64,
    /// The rows that the node has to compute for them.
    pub rows: f64,
    /// The times that those attend to a token.
    pub pairs: f64,
}

impl Work {
    /// Decoding after `len` tokens.
    #[inline]
    pub fn answer(len: usize) -> Self {
        Self { answers: 1.0, context: len as f64, ..Self::default() }
    }

    /// Finding blocks for `len` tokens, and computing all but the first `cached`.
    #[inline]
    pub fn prompt(len: usize, cached: usize) -> Self {
        let cached = cached.min(len) as f64;
        let len = len as f64;
        let rows = len - cached;
        let pairs = (len * len - cached * cached) / 2.0;
        Self { waiting: 1.0, unplaced: len, rows, pairs, ..Self::default() }
    }

    /// Both, with the prompt computed here unless it `expects_kv`.
    #[inline]
    pub fn request(len: usize, cached: usize, expects_kv: bool) -> Self {
        Self::answer(len) + Self::prompt(len, if expects_kv { len } else { cached })
    }

    /// The fields, in their order.
    #[inline]
    pub fn parts(self) -> [f64; 6] {
        [self.answers, self.context, self.waiting, self.unplaced, self.rows, self.pairs]
    }

    /// The reverse.
    #[inline]
    pub fn from_parts([answers, context, waiting, unplaced, rows, pairs]: [f64; 6]) -> Self {
        Self { answers, context, waiting, unplaced, rows, pairs }
    }
}

impl Add for Work {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self::from_parts(std::array::from_fn(|i| self.parts()[i] + other.parts()[i]))
    }
}

impl Sub for Work {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self::from_parts(std::array::from_fn(|i| (self.parts()[i] - other.parts()[i]).max(0.0)))
    }
}

/// What a node has to do, and how fast it is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Forecast {
    /// The target's costs, once a step has been timed.
    pub latency: Option<LatencyModel>,
    /// For each of its terms, one over the variance of the logarithm. Sizes that have not run have little.
    pub precision: [f64; TERMS],
    /// How many times its predicted cost a step has to be allowed.
    pub overrun: f64,
    /// The most rows in a step.
    pub step_tokens: usize,
    /// Room in the blocks that no request holds.
    pub free_tokens: usize,
    /// All its requests together.
    pub work: Work,
}

/// What one more request would meet on a node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// The answers that are there.
    pub answers: f64,
    /// A step with one more, at no context.
    step: f64,
    /// What that one adds to it, and what each token of its context does.
    per_answer: f64,
    per_key: f64,
    /// The device's time for a prompt's row and pair, and the time that passes for each among the answers.
    busy: [f64; 2],
    elapsed: [f64; 2],
    /// Until the prompts that are there have been computed.
    queue: f64,
    /// The tokens that will have room, and how long it takes answers to give up the room of one.
    room: f64,
    per_freed: f64,
}

impl Forecast {
    /// With these costs, and with steps kept within any `gap`.
    pub fn pace(&self, latency: &LatencyModel, gap: Option<f64>) -> Pace {
        let Work { answers, context, unplaced, rows, pairs, .. } = self.work;
        let most = self.step_tokens.max(1);
        let decoding = |more: usize| {
            let rows = answers as usize + more;
            let keys = context as usize;
            Pass { rows, samples: rows, keys, pairs: keys }
        };
        let reading =
            |rows, pass: Pass| latency.of(Pass { rows: pass.rows + rows, ..pass }) / rows as f64;
        let [base, step, later] = [0, 1, 8].map(|more| latency.of(decoding(more)));
        let [key, pair] = latency.attention();
        let spare = most.saturating_sub(answers as usize);
        let gap = gap.filter(|_| answers >= 1.0);
        let chunk = gap
            .map_or(spare, |gap| latency.rows_within(gap, self.overrun, decoding(0), 0, spare))
            .max(1);
        let stretch =
            gap.filter(|_| chunk < spare).map_or(1.0, |gap| gap / (gap - base).max(gap / 50.0));
        let elapsed = [reading(chunk, decoding(0)), pair * stretch];
        Pace {
            answers,
            step,
            per_answer: (later - step).max(0.0) / 7.0,
            per_key: key + pair,
            busy: [reading(most, Pass::default()), pair],
            elapsed,
            queue: rows * elapsed[0] + pairs * elapsed[1],
            room: self.free_tokens as f64 - unplaced,
            per_freed: if answers >= 1.0 {
                USUAL_ANSWER as f64 * step / context.max(1.0)
            } else {
                0.0
            },
        }
    }
}

impl Pace {
    /// Until the node gets round to `work`, and has room for it. An import waits for no prompt.
    #[inline]
    pub fn wait(&self, work: &Work) -> f64 {
        let queue = if work.rows > 0.0 { self.queue } else { 0.0 };
        queue.max((work.unplaced - self.room) * self.per_freed)
    }

    /// From then until its prompt has been computed.
    #[inline]
    pub fn reading(&self, work: &Work) -> f64 {
        self.step + work.rows * self.elapsed[0] + work.pairs * self.elapsed[1]
    }

    /// The part of that in which the device works on nothing else.
    #[inline]
    pub fn busy(&self, work: &Work) -> f64 {
        work.rows * self.busy[0] + work.pairs * self.busy[1]
    }

    /// A step once it decodes too.
    #[inline]
    pub fn step(&self, work: &Work) -> f64 {
        self.step + work.context * self.per_key
    }

    /// What it then adds to each other answer's step.
    #[inline]
    pub fn slowing(&self, work: &Work) -> f64 {
        self.per_answer + work.context * self.per_key
    }
}
