//! What the scheduler asks of the engine in one step, and what it gets back.

use std::time::Duration;

use crate::latency_model::Pass;
use crate::{BlockId, DraftTree, Failure, NoiseKey, Sampled, Sampling, SeqId, TokenId};

/// The most of a node's busy time that its draft takes, unless a flag or a rule says otherwise.
pub const DEFAULT_DRAFT_SHARE: f64 = 0.35;
/// The default of `--max-step-tokens`.
pub const DEFAULT_STEP_TOKENS: usize = 512;
/// The default of `--max-queue`.
pub const DEFAULT_MAX_QUEUE: usize = 256;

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
    /// The sequence's block table in that model's cache group, with room for all that the step writes.
    pub blocks: &'a [BlockId],
    /// Its table in the group that keeps only a sliding window, or nothing if the model has no such group.
    pub window_blocks: &'a [BlockId],
}

impl<'a> Chunk<'a> {
    /// For a model that keeps all its KV in one group.
    pub fn new(seq: SeqId, start: usize, tokens: &'a [TokenId], blocks: &'a [BlockId]) -> Self {
        Self { seq, start, tokens, blocks, window_blocks: &[] }
    }

    /// The position after its last token.
    pub fn end(&self) -> usize {
        self.start + self.tokens.len()
    }
}

/// One round of the proposer, for one sequence: read, then propose.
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

/// A proposer's answer for one sequence in one round.
pub type Proposal = Result<DraftTree, NonFiniteLogits>;

/// The draft's logits for a sequence were not finite, so it proposes nothing for that sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NonFiniteLogits;

/// What the target scored and sampled for one sequence in one step.
pub type TargetOutput = Result<Vec<Sampled>, Failure>;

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

impl DraftWork<'_> {
    /// The passes of a round: one to read and propose, and one more for each further draft token.
    pub fn passes(round: &[Self]) -> Vec<Pass> {
        let count = round.iter().map(|work| work.propose).fold(1, usize::max);
        let mut passes = vec![Pass::default(); count];
        for DraftWork { chunk, propose, .. } in round {
            passes[0].add(chunk.start, chunk.tokens.len(), usize::from(*propose > 0));
            for (position, pass) in (chunk.end()..).zip(passes.iter_mut().take(*propose).skip(1)) {
                pass.add(position, 1, 1);
            }
        }
        passes
    }
}
