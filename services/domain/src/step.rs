//! What the scheduler asks of the engine in one step, and what it gets back.

use std::time::Duration;

use crate::{BlockId, NoiseKey, Sampling, SeqId, TokenId};

/// The most of a node's busy time that its draft takes, unless a flag or a rule says otherwise.
pub const DEFAULT_DRAFT_SHARE: f64 = 0.35;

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

/// One round of the draft model, for one sequence: read, then propose.
#[derive(Clone, Copy, Debug)]
pub struct DraftWork<'a> {
    /// What the model reads, which may end in draft tokens.
    pub chunk: Chunk<'a>,
    /// All that has been drafted in this step so far.
    pub draft_tokens: &'a [TokenId],
    /// How many tokens to propose after the chunk.
    pub propose: usize,
    /// How the target will sample.
    pub sampler: Sampler,
    /// What else the model reads.
    pub states: States<'a>,
}

/// Where a draft that reads hidden states finds the one that comes before each token of a chunk.
/// Such a chunk has either tokens of the sequence or one draft token.
#[derive(Clone, Copy, Debug, Default)]
pub struct States<'a> {
    /// For each token of the sequence, the target's block with that state, unless it never came.
    pub blocks: &'a [Option<BlockId>],
    /// Numbers the place where the draft leaves its own state, which comes before a draft token. It is
    /// below the most rows of a step, and the same in all its rounds.
    pub state_slot: usize,
}

/// A drafted token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Proposal {
    /// The token.
    pub token: TokenId,
    /// Its probability under the draft, or NaN if the draft's logits were not finite.
    pub confidence: f32,
}

/// The rows that the target computes for one sequence.
#[derive(Clone, Copy, Debug)]
pub struct TargetWork<'a> {
    /// The sequence's own tokens.
    pub chunk: Chunk<'a>,
    /// Drafted tokens that follow the chunk.
    pub verify: &'a [TokenId],
    /// If set, a token is sampled after the chunk and after each drafted token.
    pub sampler: Option<Sampler>,
    /// The rows that come just before those that are sampled from.
    pub scoring: Scoring<'a>,
}

impl<'a> TargetWork<'a> {
    /// Work that scores no prompt.
    pub fn new(chunk: Chunk<'a>, verify: &'a [TokenId], sampler: Option<Sampler>) -> Self {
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

/// The size of a forward pass, on which its cost depends.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pass {
    /// Tokens that are computed.
    pub rows: usize,
    /// Tokens that are sampled.
    pub draws: usize,
    /// Tokens whose KV is read.
    pub keys: usize,
    /// Times that a row attends to one of them.
    pub pairs: usize,
}

impl Pass {
    /// Adds `rows` rows of one sequence, from position `start`.
    pub fn add(&mut self, start: usize, rows: usize, draws: usize) {
        if rows > 0 {
            self.rows += rows;
            self.draws += draws;
            self.keys += start + rows;
            self.pairs += rows * start + rows * (rows + 1) / 2;
        }
    }

    /// Adds a row that draws, after the rows that its sequence has.
    pub fn extend(&mut self, position: usize) {
        self.rows += 1;
        self.draws += 1;
        self.keys += 1;
        self.pairs = self.pairs + position + 1;
    }

    /// One pass to read and propose, and one more for each further draft token.
    pub fn of_draft(work: &[DraftWork<'_>]) -> Vec<Self> {
        let mut passes =
            vec![Self::default(); work.iter().map(|work| work.propose).fold(1, usize::max)];
        for DraftWork { chunk, propose, .. } in work {
            passes[0].add(chunk.start, chunk.tokens.len(), usize::from(*propose > 0));
            for (position, pass) in
                (chunk.start + chunk.tokens.len()..).zip(passes.iter_mut().take(*propose).skip(1))
            {
                pass.add(position, 1, 1);
            }
        }
        passes
    }
}
