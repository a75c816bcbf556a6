//! A conversation: its messages, its tools and what comes next.

use serde_json::{Map, Value, json};

/// The longest name that a tool may have.
pub(crate) const MAX_NAME_BYTES: usize = 128;

/// One turn of a conversation.
#[derive(Clone, Debug, Default)]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What they say.
    pub content: String,
    /// What they are called, if anything.
    pub name: String,
    /// What the assistant thought first.
    pub reasoning: String,
    /// What it asked of tools.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool answers.
    pub tool_call_id: String,
}

/// A call that the assistant made.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Value,
}

/// A function that the model may call.
#[derive(Clone, Debug, Default)]
pub struct Tool {
    /// Its name.
    pub name: String,
    /// What it does.
    pub description: Option<String>,
    /// The JSON schema of its arguments.
    pub parameters: Option<Value>,
    /// Whether every call has to satisfy that schema.
    pub is_strict: bool,
    /// The form of a custom tool's input.
    pub input: Option<InputForm>,
}

/// Whether a tool may have this name.
pub(crate) fn is_function_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_name_char)
}

pub(crate) fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.".contains(c)
}

/// What the input of a custom tool has to match.
#[derive(Clone, Debug)]
pub enum InputForm {
    /// A pattern, as a whole.
    Regex(String),
    /// A context-free grammar, in GBNF or in Lark's syntax.
    Grammar(String),
}

impl Tool {
    /// The name of a custom tool's one parameter.
    pub const INPUT: &str = "input";

    /// A tool that takes free text. Templates know only functions, so it is one with a single string.
    pub fn custom(name: String, description: Option<String>, input: Option<InputForm>) -> Self {
        let rule = match &input {
            None => "The tool's input, as plain text.".into(),
            Some(InputForm::Regex(pattern)) => {
                format!("Plain text that matches this pattern: {pattern}")
            }
            Some(InputForm::Grammar(source)) => format!("Plain text in this grammar:\n{source}"),
        };
        let parameters = json!({
            "type": "object",
            "properties": {Self::INPUT: {"type": "string", "description": rule}},
            "required": [Self::INPUT],
            "additionalProperties": false,
        });
        Self { name, description, parameters: Some(parameters), is_strict: true, input }
    }
}

/// Where a prompt leaves the model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Turn {
    /// At the start of the assistant's turn.
    #[default]
    New,
    /// Inside the last message.
    Continued,
    /// After the last message.
    Closed,
}

/// All that a template is given.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    /// The turns so far.
    pub messages: Vec<Message>,
    /// What the model may call.
    pub tools: Vec<Tool>,
    /// Further variables. They cannot replace the messages or the tools.
    pub variables: Map<String, Value>,
    /// What comes next.
    pub turn: Turn,
}
