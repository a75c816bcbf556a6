//! Sorts an answer into reasoning, content and tool calls, with the parser for the model's format.

use crate::harmony::parser::HarmonyParser;
use crate::parts::{Part, Parts};
use crate::tag_parser::TagParser;
use crate::{Calling, Thinking};

#[derive(Clone)]
enum Parser {
    Tags(TagParser),
    Harmony(HarmonyParser),
}

/// The parser of one answer. Its result does not depend on how the text was cut.
#[derive(Clone)]
pub struct ReplyParser(Parser);

impl ReplyParser {
    /// For an answer that may call tools, and whose content may have to be `structured`.
    pub fn new(thinking: Thinking, calling: Option<Calling<'_>>, structured: bool) -> Self {
        Self(match thinking {
            Thinking::Harmony(turn) => Parser::Harmony(HarmonyParser::new(turn, calling)),
            _ => Parser::Tags(TagParser::new(thinking, calling, structured)),
        })
    }

    /// Takes more text.
    pub(crate) fn push(&mut self, text: &str) -> Vec<Part> {
        let mut parts = Parts::default();
        match &mut self.0 {
            Parser::Tags(parser) => parser.push(text, &mut parts),
            Parser::Harmony(parser) => parser.push(text, &mut parts),
        }
        parts.0
    }

    /// Whether the special token of this name goes to [`Self::push_delimiter`], and never gives text.
    pub(crate) fn is_delimiter(&self, token: &str) -> bool {
        matches!(self.0, Parser::Harmony(_)) && HarmonyParser::is_delimiter(token)
    }

    pub(crate) fn push_delimiter(&mut self, token: &str) -> Vec<Part> {
        let mut parts = Parts::default();
        if let Parser::Harmony(parser) = &mut self.0 {
            parser.push_delimiter(token, &mut parts);
        }
        parts.0
    }

    /// Whether the text that comes next names a role, a channel or a recipient.
    pub(crate) fn is_in_header(&self) -> bool {
        matches!(&self.0, Parser::Harmony(parser) if parser.is_in_header())
    }

    /// Whether the text so far ends inside reasoning.
    pub(crate) fn is_reasoning(&self) -> bool {
        match &self.0 {
            Parser::Tags(parser) => parser.is_reasoning(),
            Parser::Harmony(parser) => parser.is_reasoning(),
        }
    }

    /// Whether the answer should end here.
    pub(crate) fn is_over(&self) -> bool {
        match &self.0 {
            Parser::Tags(parser) => parser.is_over(),
            Parser::Harmony(parser) => parser.is_over(),
        }
    }

    /// Returns what is still held back at the end. A call is completed only if the answer was not cut off.
    pub(crate) fn finish(&mut self, is_cut_off: bool) -> Vec<Part> {
        let mut parts = Parts::default();
        match &mut self.0 {
            Parser::Tags(parser) => parser.finish(is_cut_off, &mut parts),
            Parser::Harmony(parser) => parser.finish(is_cut_off, &mut parts),
        }
        parts.0
    }
}
