//! Why text could not be handled, and the limits that the messages name.

/// Why text could not be handled.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum TextError {
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    #[error(
        "the model has no chat template; send text or token ids instead of messages (`tandem \
         generate --raw`), or start its nodes with --chat-template"
    )]
    NoTemplate,
    #[error("the model's chat template failed on these messages: {0}")]
    Template(String),
    #[error(
        "This model's maximum context length is {context} tokens, and the prompt has more; shorten \
         the prompt"
    )]
    TooLong { context: usize },
    #[error(
        "the prompt has over {} MiB of one kind of character, such as letters with no space; shorten it",
        MAX_RUN_BYTES >> 20
    )]
    LongRun,
    #[error(
        "stop takes up to {} strings of 1 to {} bytes each; remove or shorten some",
        MAX_STOPS,
        MAX_STOP_BYTES
    )]
    Stops,
    #[error("the answer cannot be held to this form: {0}")]
    Grammar(String),
}

/// The longest stretch of text that has no place for a cut, such as one letter repeated.
pub(crate) const MAX_RUN_BYTES: usize = 1 << 20;

pub(crate) const MAX_STOPS: usize = 64;

pub(crate) const MAX_STOP_BYTES: usize = 1024;
