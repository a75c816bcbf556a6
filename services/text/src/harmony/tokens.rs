//! Harmony's special tokens.

pub const START: &str = "<|start|>";
pub const CHANNEL: &str = "<|channel|>";
pub const CONSTRAIN: &str = "<|constrain|>";
pub const MESSAGE: &str = "<|message|>";
pub const END: &str = "<|end|>";
pub const CALL: &str = "<|call|>";
pub const RETURN: &str = "<|return|>";

/// The tokens that occur inside an answer. [`CALL`] and [`RETURN`] end one.
pub const DELIMITERS: [&str; 5] = [START, CHANNEL, CONSTRAIN, MESSAGE, END];

/// Whether a vocabulary is harmony's. Other families have an `<|end|>` too.
pub fn are_all_in(is_special_token: impl Fn(&str) -> bool) -> bool {
    DELIMITERS.into_iter().all(is_special_token)
}
