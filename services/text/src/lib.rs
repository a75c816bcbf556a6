//! Text to tokens and back: the tokenizer, chat templates, streaming, stop strings, tool calls and
//! grammars.
//!
//! Internal to Tandem. It knows no files, network or model; it is given the assets as strings.

mod assets;
mod calls;
mod chat;
mod detokenizer;
mod dialect;
mod encoder;
mod grammar;
mod markers;
mod matcher;
mod pieces;
mod reply;
mod schema;
mod stop;
mod template;
mod tokenizer;
mod tokenizer_file;

pub use assets::TextAssets;
pub use chat::{Conversation, Message, Prompt, Tool, ToolCall, Turn};
pub use detokenizer::{Detokenizer, Specials};
pub use dialect::{ThinkTags, Thinking, ToolFormat};
pub use grammar::{Calling, Demands, Grammar, Structure};
pub use matcher::Grammars;
pub use reply::{Part, ReplyParser};
pub use stop::StopMatcher;
pub use tokenizer::Tokenizer;
pub use tokenizer_file::{TEKKEN_PATTERN, as_transformers_loads};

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
        encoder::MAX_RUN_BYTES >> 20
    )]
    LongRun,
    #[error(
        "stop takes up to {} strings of 1 to {} bytes each; remove or shorten some",
        stop::MAX_STOPS,
        stop::MAX_STOP_BYTES
    )]
    Stops,
    #[error("the answer cannot be held to this form: {0}")]
    Grammar(String),
}
