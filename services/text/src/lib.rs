//! Text to tokens and back: the tokenizer, the chat template, streaming and stop strings.
//!
//! Internal to Tandem. It knows no files, network or model; it is given the assets as strings.

mod assets;
mod detokenizer;
mod python_json;
mod stop;
mod template;
mod tokenizer;

pub use assets::TextAssets;
pub use detokenizer::Detokenizer;
pub use stop::StopMatcher;
pub use template::Message;
pub use tokenizer::Tokenizer;

/// Why text could not be handled.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum TextError {
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
    #[error(
        "the model has no chat template; send text or token ids instead of messages (`tandem generate --raw`)"
    )]
    NoTemplate,
    #[error("the model's chat template failed on these messages: {0}")]
    Template(String),
    #[error(
        "This model's maximum context length is {context} tokens, which cannot hold a prompt of \
         {bytes} bytes; shorten the prompt"
    )]
    TooLong { context: usize, bytes: usize },
    #[error(
        "stop takes up to {} strings of 1 to {} bytes each; remove or shorten some",
        stop::MAX_STOPS,
        stop::MAX_STOP_BYTES
    )]
    Stops,
}
