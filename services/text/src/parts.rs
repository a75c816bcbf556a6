//! The parts of a reply: text, reasoning and tool calls.

/// A piece of an answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// What the model thinks before it answers.
    Reasoning(String),
    /// What it says.
    Content(String),
    /// A call to the function of this name begins.
    Call(String),
    /// More of the latest call's arguments, as JSON text.
    Arguments(String),
}

/// Collects parts, joining neighbours of one kind.
#[derive(Default)]
pub(crate) struct Parts(pub Vec<Part>);

impl Parts {
    pub fn add(&mut self, part: Part) {
        use Part::{Arguments, Content, Reasoning};
        match (self.0.last_mut(), part) {
            (_, Reasoning(text) | Content(text) | Arguments(text)) if text.is_empty() => {}
            (Some(Reasoning(all)), Reasoning(text))
            | (Some(Content(all)), Content(text))
            | (Some(Arguments(all)), Arguments(text)) => all.push_str(&text),
            (_, part) => self.0.push(part),
        }
    }
}
