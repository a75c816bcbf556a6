//! A scheduler's fixed settings.

use tandem_domain::{ExpertLoad, GroupId, MAX_BRANCHES, PerGroup, TokenId};
use tandem_kv_cache::CacheGroup;

/// A scheduler's fixed settings.
#[derive(Clone, Debug)]
pub struct Config {
    /// What the node keeps for a sequence. See [`KvCacheManager::new`](tandem_kv_cache::KvCacheManager::new).
    pub groups: PerGroup<CacheGroup>,
    /// The most rows in one forward pass.
    pub max_step_tokens: usize,
    /// The target's experts, if it has any.
    pub experts: Option<ExpertLoad>,
    /// The proposer that runs on the device, if there is one.
    pub proposer: Option<ProposerSpec>,
    /// Whether n-grams of the same text propose tokens. At a fixed length, only if there is no other proposer.
    pub uses_ngram: bool,
    /// Tokens to draft for a sequence in a step.
    pub draft_length: DraftLength,
    /// The most children of a draft token, up to [`MAX_BRANCHES`]. With 1, drafts are chains.
    pub draft_branches: usize,
    /// Bytes for the index of earlier requests, from which n-grams propose tokens too.
    pub draft_history: usize,
    /// The most that the proposer takes of the busy time, until it is changed.
    pub draft_share: f64,
    /// The tokens that end an answer.
    pub end_tokens: Vec<TokenId>,
    /// Whether a finished sequence keeps its blocks until it is removed, so that they can be read.
    pub keeps_finished: bool,
}

/// All that the scheduler knows of a proposer that runs on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProposerSpec {
    /// The best-effort group that holds its KV.
    pub group: GroupId,
    /// A group that the target writes and the proposer reads at the position before each token. Such a
    /// proposer follows the target by a step, and what it computes for draft tokens is never final.
    pub input_group: Option<GroupId>,
    /// The most positions that it takes.
    pub context: usize,
    /// How many tokens deep one pass drafts. If that is several, it expands only a sequence's last token.
    pub block: usize,
    /// Whether looking at each draft token before the next is free. On a device with a queue it is not.
    pub is_stepwise: bool,
}

/// How many tokens are drafted for a sequence in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftLength {
    /// As many as give the most tokens for the time.
    Auto,
    /// So many, as far as the budget allows.
    Fixed(usize),
}

impl DraftLength {
    /// The branches that go with it, unless others are asked for.
    pub const fn usual_branches(self) -> usize {
        match self {
            Self::Auto => MAX_BRANCHES,
            Self::Fixed(_) => 1,
        }
    }
}
