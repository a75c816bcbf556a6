//! Text to tokens and back: the tokenizer, chat templates, streaming, stop strings, tool calls and
//! grammars.
//!
//! Internal to Tandem. It knows no files, network or model; it is given the assets as strings.

mod assets;
mod calls;
mod chat;
mod detokenizer;
mod dialect;
mod grammar;
mod matcher;
mod pieces;
mod python_json;
mod reply;
mod stop;
mod template;
mod tokenizer;

pub use assets::TextAssets;
pub use chat::{Conversation, Message, Prompt, Tool, ToolCall, Turn};
pub use detokenizer::{Detokenizer, Specials};
pub use dialect::{Thinking, ToolFormat};
pub use grammar::{Calling, Demands, MAX_GRAMMAR_BYTES, Structure};
pub use matcher::Grammars;
pub use reply::{Part, ReplyParser};
pub use stop::StopMatcher;
pub use tokenizer::Tokenizer;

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
    #[error("the answer cannot be held to this: {0}; simplify it, or remove what is not supported")]
    Grammar(String),
}
