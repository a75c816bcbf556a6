//! The requests of a workload.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use fastrand::Rng;
use serde_json::{Map, Value};

use crate::Result;
pub use tandem_sim::Segment;

/// Each of these is one token, with the space before it, in the common tokenizers.
const WORDS: &str = "the of and to in is that for it as was with be by on not he this are or his from at which \
    but have an had they you were their one all we can her has there been if more when will would who so no she \
    other its may these what them than some him time into only do about up out then made over also new two first \
    after most people where between water world year work life part place long small large home hand high point \
    house state city night day light school story number line order power name form field group book case air \
    land food side kind head door room tree river road table paper money music game fire stone glass wind rain";

/// What a tokenizer makes of English, where none is at hand.
const BYTES_PER_TOKEN: usize = 4;

/// What is new in one request of a conversation.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    /// Random words, one for each token.
    Made(Vec<Segment>),
    /// Text for the completions API.
    Text(String),
    /// Messages, as OpenAI's API has them.
    Messages(Vec<Value>),
}

/// One request.
#[derive(Clone, Debug, PartialEq)]
pub struct Turn {
    /// It follows the earlier turns and the server's answers to them.
    pub input: Input,
    /// The most tokens in the answer. Zero, while a file is read, if it does not say.
    pub output: u32,
    /// Whether the answer is to have exactly that many.
    pub is_exact: bool,
    /// Further fields of the request's body.
    pub fields: Map<String, Value>,
    /// Seconds from the answer before it until it is due.
    pub pause: f64,
    /// Whether its prompt is `input` alone, as when an agent has compacted its context.
    pub drops_history: bool,
}

/// One request, or several that follow each other.
#[derive(Clone, Debug, PartialEq)]
pub struct Session {
    /// When the first is due, if that is known.
    pub at: Option<f64>,
    /// At least one.
    pub turns: Vec<Turn>,
    /// How many times the run has been through the whole file before.
    pub lap: u64,
}

pub(crate) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub(crate) fn estimated_tokens(text: &str) -> u32 {
    text.len().div_ceil(BYTES_PER_TOKEN).max(1) as u32
}

/// The text of a message, whose content may be a list of parts.
pub fn content(message: &Value) -> String {
    match &message["content"] {
        Value::Array(parts) => {
            Vec::from_iter(parts.iter().filter_map(|part| part["text"].as_str())).join("\n")
        }
        content => content.as_str().unwrap_or_default().into(),
    }
}

impl Turn {
    pub(crate) fn new(input: Input, output: u32, is_exact: bool) -> Self {
        Self { input, output, is_exact, fields: Map::new(), pause: 0.0, drops_history: false }
    }
}

impl Input {
    /// The prompt as runs of tokens. Those of real text are estimates.
    pub fn segments(&self) -> Vec<Segment> {
        let of = |text: &str| Segment { id: hash(text), len: estimated_tokens(text) };
        match self {
            Self::Made(segments) => segments.clone(),
            Self::Text(text) => vec![of(text)],
            Self::Messages(messages) => {
                messages.iter().map(|message| of(&content(message))).collect()
            }
        }
    }

    /// The length of its [segments](Self::segments).
    pub fn tokens(&self) -> u64 {
        self.segments().iter().map(|segment| u64::from(segment.len)).sum()
    }

    /// The prompt as plain text.
    pub fn text(&self) -> String {
        static LIST: LazyLock<Vec<&str>> = LazyLock::new(|| WORDS.split_whitespace().collect());
        let words = |segment: &Segment| {
            let mut rng = Rng::with_seed(segment.id);
            (0..segment.len).flat_map(move |_| [" ", LIST[rng.u32(..LIST.len() as u32) as usize]])
        };
        match self {
            Self::Made(segments) => segments.iter().flat_map(words).collect(),
            Self::Text(text) => text.clone(),
            Self::Messages(messages) => Vec::from_iter(messages.iter().map(content)).join("\n"),
        }
    }
}

/// In one run.
pub(crate) const MAX_REQUESTS: u64 = 100_000_000;

/// Sessions in the order of their times.
pub type Sessions<'a> = Box<dyn Iterator<Item = Result<Session>> + Send + 'a>;
