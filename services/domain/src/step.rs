//! What the scheduler asks of the engine in one step, and what it gets back.

use std::time::Duration;

use crate::{BlockId, NoiseKey, Sampling, SeqId, TokenId};

/// All that decides which token is drawn from a row of logits, apart from its position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampler {
    /// Temperature and truncation.
    pub sampling: Sampling,
    /// The noise, which draft and target share.
    pub key: NoiseKey,
    /// How many of the likeliest tokens to report.
    pub top_logprobs: usize,
}

/// Tokens of one sequence whose KV one model is to compute.
#[derive(Clone, Copy, Debug)]
pub struct Chunk<'a> {
    /// The sequence.
    pub seq: SeqId,
    /// The position of the first token. The KV of all earlier positions is in `blocks`.
    pub start: usize,
    /// The tokens.
    pub tokens: &'a [TokenId],
    /// The sequence's block table in that model's pool, with room for all that the step writes.
    pub blocks: &'a [BlockId],
}

/// The first plan of a step, for one sequence: catch the draft up, then guess.
#[derive(Clone, Copy, Debug)]
pub struct DraftWork<'a> {
    /// What a draft model has yet to read. Drafting by lookup gets the whole sequence here.
    pub chunk: Chunk<'a>,
    /// The most tokens to propose after the chunk.
    pub propose: usize,
    /// How the target will sample.
    pub sampler: Sampler,
}

/// A drafted token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Proposal {
    /// The token.
    pub token: TokenId,
    /// The draft's own estimate, from 0 to 1, that the token will stand.
    pub confidence: f32,
}

/// The second plan of a step, for one sequence: the rows that the target computes.
#[derive(Clone, Copy, Debug)]
pub struct TargetWork<'a> {
    /// The sequence's own tokens.
    pub chunk: Chunk<'a>,
    /// Drafted tokens that follow the chunk.
    pub verify: &'a [Proposal],
    /// If set, a token is sampled after the chunk and after each drafted token.
    pub sampler: Option<Sampler>,
    /// The rows that come just before those that are sampled from.
    pub scoring: Scoring<'a>,
}

impl<'a> TargetWork<'a> {
    /// Work that scores no prompt.
    pub fn new(chunk: Chunk<'a>, verify: &'a [Proposal], sampler: Option<Sampler>) -> Self {
        Self { chunk, verify, sampler, scoring: Scoring::default() }
    }
}

/// Rows of a prompt whose log-probabilities are wanted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scoring<'a> {
    /// The token that follows each row.
    pub next: &'a [TokenId],
    /// How many of the likeliest tokens to report beside it.
    pub top_logprobs: usize,
}

/// An answer's place in a grammar. It survives an error, which says that the grammar is too
/// costly or has a dead end there.
pub trait Constraint: Send {
    /// One bit for each token, set if it may come next. The model's end tokens may where the
    /// grammar is satisfied.
    fn allowed(&mut self) -> Result<Vec<u32>, String>;
    /// Moves past an allowed token that does not end the answer.
    fn push(&mut self, token: TokenId) -> Result<(), String>;
    /// Takes the last `count` tokens back.
    fn pop(&mut self, count: usize);
}

/// How long the device worked for each model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepTimes {
    /// Time spent drafting.
    pub draft: Duration,
    /// Time spent in the target.
    pub target: Duration,
}
