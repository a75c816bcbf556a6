//! Text to tokens and back: the tokenizer, chat templates, streaming, stop strings, tool calls and
//! grammars.
//!
//! Internal to Tandem. It knows no files, network or model; it is given the assets as strings.

mod assets;
mod calls;
mod chat;
mod conversation;
mod detokenizer;
mod dialect;
mod ebnf;
mod encoder;
mod error;
mod grammar;
mod harmony;
mod history;
mod markers;
mod matcher;
mod output;
mod parts;
mod pieces;
mod regex_check;
mod reply;
mod schema;
mod section_calls;
mod section_history;
mod section_syntax;
mod stop;
mod tag_matcher;
mod tag_parser;
mod template;
mod tiktoken;
mod tokenizer;
mod tokenizer_file;
mod xml_calls;
mod xml_syntax;

pub use assets::TextAssets;
pub use chat::Prompt;
pub use conversation::{Conversation, InputForm, Message, Tool, ToolCall, Turn};
pub use detokenizer::{Detokenizer, Specials};
pub use dialect::{ThinkTags, Thinking, ToolFormat};
pub use error::TextError;
pub use grammar::{Calling, Demands, Grammar, Structure};
pub use matcher::Grammars;
pub use output::{OutputProcessor, Stops};
pub use parts::Part;
pub use reply::ReplyParser;
pub use stop::StopMatcher;
pub use tiktoken::{from_kimi_tiktoken, has_kimi_tokenizer, kimi_split_pattern};
pub use tokenizer::Tokenizer;
pub use tokenizer_file::{TEKKEN_PATTERN, as_transformers_loads};
