//! What generation yields.

use std::time::Duration;

use crate::TokenId;

/// A token that a model sampled.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sampled {
    /// The token.
    pub token: TokenId,
    /// Its log-probability in the sampler's [mode](crate::LogprobsMode). Not finite if the logits were not.
    pub logprob: f32,
    /// The likeliest tokens at this position with their log-probabilities, likeliest first.
    pub top: Vec<(TokenId, f32)>,
    /// A scored prompt token's rank in the raw logits, from 1, with ties to the lower id. Otherwise 0.
    pub rank: u32,
}

impl Sampled {
    /// The token of this rank, where `top` lists a draft's candidates. One that does not exist gives the first.
    pub fn candidate(&self, rank: usize) -> TokenId {
        self.top.get(rank).filter(|_| rank > 0).map_or(self.token, |(token, _)| *token)
    }
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// The model produced an end token.
    End,
    /// The answer reached its token limit.
    Length,
}

/// Why a sequence cannot go on. Another node would fail in the same way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The target's logits were not finite.
    NonFiniteLogits,
    /// Its grammar has a dead end or is too costly, for this reason.
    Grammar(String),
}

/// How a decode node has served one request so far.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RequestStats {
    /// Prompt tokens that this node's prefix cache held.
    pub cached_tokens: usize,
    /// Bytes of KV that arrived from a prefill node.
    pub kv_bytes: u64,
    /// From the reservation until the last of them had.
    pub transfer_time: Duration,
    /// Steps of the target that yielded tokens.
    pub steps: usize,
    /// Tokens that those steps yielded.
    pub generated: usize,
    /// Tokens drafted.
    pub drafted: usize,
    /// Drafted tokens that were accepted.
    pub accepted: usize,
    /// Draft time of the steps in which the request took part.
    pub draft_time: Duration,
    /// Target time of the same steps.
    pub target_time: Duration,
}
