//! Harmony, the format of gpt-oss. An answer is a series of messages:
//! `<|start|>ROLE<|channel|>CHANNEL to=RECIPIENT <|constrain|>json<|message|>TEXT<|end|>`.
//!
//! Only the special tokens delimit messages. The same characters in ordinary tokens are text.

pub(crate) mod grammar;
pub(crate) mod history;
pub(crate) mod parser;
pub(crate) mod tokens;

/// The values that the system message's reasoning level takes.
pub(crate) const REASONING_EFFORTS: [&str; 3] = ["low", "medium", "high"];
