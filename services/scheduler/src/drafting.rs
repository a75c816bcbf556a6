//! The state of speculative decoding within one step.

use tandem_domain::{BlockId, DraftTree, LatencyModel, TokenId};

use crate::acceptance::Hints;
use crate::sequence::Sequence;

/// One sequence's drafting in one step.
#[derive(Debug, Default)]
pub struct Drafting {
    /// A chain, with each token's estimated acceptance rate.
    pub tree: DraftTree,
    /// How many of its leading tokens the target computes.
    pub verified: usize,
    /// For each draft token, what the proposers said there.
    pub hints: Vec<Hints>,
    /// The most draft tokens.
    pub room: usize,
    /// Positions that the proposer has read, draft tokens included.
    pub read: usize,
    /// Whether the proposer works for this sequence, if only to catch up.
    pub uses_proposer: bool,
    /// Whether the proposer has to draft for it, to find out if that has begun to pay.
    pub is_probed: bool,
    /// Whether the proposer may still draft for it.
    pub may_propose: bool,
    /// What the proposer reads in this round, and how many tokens it then drafts.
    pub feed: Vec<TokenId>,
    pub propose: usize,
    /// See [`States::blocks`](tandem_domain::States::blocks).
    pub states: Vec<Option<BlockId>>,
}

impl Drafting {
    /// The draft tokens that the target computes.
    pub fn verify(&self) -> &[TokenId] {
        &self.tree.tokens()[..self.verified]
    }

    /// The probability that all its draft tokens are accepted.
    pub fn chance(&self) -> f64 {
        self.tree.path_probability(self.tree.last())
    }

    pub fn push(&mut self, hints: Hints, (token, chance): (TokenId, f64)) {
        self.tree.push(self.tree.last(), token, chance);
        self.hints.push(hints);
    }

    /// Keeps so many draft tokens of a sequence of `len` tokens, and makes no more.
    pub fn cut(&mut self, len: usize, count: usize) {
        self.tree.truncate(count);
        self.hints.truncate(count);
        self.room = count;
        self.read = self.read.min(len + count);
    }

    /// Has the proposer read `rows` more rows in this round, and then make `propose` draft tokens.
    pub fn grant(&mut self, sequence: &Sequence, rows: usize, propose: usize) {
        let known = sequence.tokens.get(self.read..).unwrap_or_default();
        let drafted = &self.tree.tokens()[self.read.saturating_sub(sequence.tokens.len())..];
        self.feed.extend(known.iter().chain(drafted).take(rows));
        self.propose = propose;
    }
}

/// What the rounds of one step share.
pub struct Rounds {
    /// The target's costs, as this step takes them to be.
    pub target: LatencyModel,
    /// The seconds that a token is worth.
    pub token_value: f64,
    /// Rows that may still go to catching up.
    pub catch_up_rows: usize,
    /// The length of the longest sequence, with its draft tokens.
    pub longest: usize,
}
