//! One prompt of a request.

use tandem_domain::{PrefixHash, TokenId};

/// One prompt.
pub struct TokenizedPrompt {
    pub tokens: Vec<TokenId>,
    /// Of its blocks, unless it may use no cache.
    pub prefix_hashes: Vec<PrefixHash>,
    pub max_tokens: usize,
    /// Empty unless it is to be echoed.
    pub text: String,
    /// Whether the first token is the tokenizer's addition, and so no part of the text.
    pub has_added_start: bool,
}
