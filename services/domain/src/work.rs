//! The load that requests put on a node.

use std::ops::{Add, Mul, Sub};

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

    /// The tokens of the prompts that have rows left. It is exact for one prompt, and too low for several.
    pub(crate) fn prompt_tokens(&self) -> f64 {
        self.rows.max(self.pairs / self.rows.max(1.0) + self.rows / 2.0)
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

impl Mul<f64> for Work {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self::from_parts(self.parts().map(|part| part * factor))
    }
}

impl Sub for Work {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self::from_parts(std::array::from_fn(|i| (self.parts()[i] - other.parts()[i]).max(0.0)))
    }
}
