//! What a request demands of its answer, written as one grammar in llguidance's Lark syntax.
//!
//! A client's text enters it only as a quoted string, an escaped pattern or JSON. Its own grammars are written anew.

mod calling;
mod writer;

use std::collections::BTreeSet;
use std::fmt::Write;

use serde_json::Value;

pub use self::calling::Calling;
use self::writer::Writer;
use crate::dialect::Ending;
use crate::ebnf::{Ebnf, Embedding};
use crate::harmony;
use crate::regex_check::check_regex;
use crate::schema::{Budget, Notation, Terminals, quoted};
use crate::{TextError, ThinkTags, Thinking, ToolFormat};

/// The steps for a request's strict schemas, and for its loose ones. The next pair is tried if llguidance
/// finds a grammar too large, so a loose schema never costs a strict one anything.
const BUDGETS: [[usize; 2]; 4] =
    [[1_000_000, 1_000_000], [1_000_000, 100_000], [1_000_000, 0], [0, 0]];

/// The form of an answer's text.
#[derive(Clone, Debug)]
pub enum Structure {
    /// JSON that satisfies a schema, and whether that is strictly meant.
    Json(Value, bool),
    /// A whole match of a pattern.
    Regex(String),
    /// One of some strings.
    Choice(Vec<String>),
    /// A text of a context-free grammar, in GBNF or in Lark's syntax.
    Grammar(String),
}

/// All that is asked of an answer's form.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demands<'a> {
    /// Reasoning is free of the rest.
    pub thinking: Thinking,
    /// For an answer that makes no call.
    pub structure: Option<&'a Structure>,
    /// For one that does.
    pub calling: Option<Calling<'a>>,
}

/// What holds an answer to its demands.
#[derive(Debug)]
pub struct Grammar {
    /// In llguidance's Lark syntax.
    pub lark: String,
    /// The keywords of loose schemas that it does not enforce.
    pub unenforced: BTreeSet<&'static str>,
}

impl Demands<'_> {
    /// The grammar, if the answer needs one. It has been compiled once, so it is known to be usable.
    pub fn grammar(&self) -> Result<Option<Grammar>, TextError> {
        let mut failure = None;
        for budgets in BUDGETS {
            let Some(grammar) = self.write(budgets.map(Budget))? else { return Ok(None) };
            if failure.as_ref().is_some_and(|(lark, _)| *lark == grammar.lark) {
                continue;
            }
            match crate::matcher::check(&grammar.lark) {
                Ok(()) => return Ok(Some(grammar)),
                Err(error) => failure = Some((grammar.lark, error)),
            }
        }
        Err(failure.expect("each budget has failed").1)
    }

    fn write(
        &self,
        [strict_budget, loose_budget]: [Budget; 2],
    ) -> Result<Option<Grammar>, TextError> {
        let mut writer = Writer {
            rules: String::new(),
            strict_budget,
            loose_budget,
            terminals: Terminals::default(),
            unenforced: BTreeSet::new(),
        };
        let ending = match (self.calling, self.structure) {
            (Some(calling @ Calling { is_required: true, .. }), _) => {
                calling.write(&mut writer)?;
                Ending::Call
            }
            (Some(Calling { format: ToolFormat::Llama, .. }), Some(_)) => {
                let cause = "this model's calls are bare JSON, which cannot be told from a form; set tool_choice to none or required";
                return Err(TextError::Grammar(cause.into()));
            }
            (calling, Some(structure)) => {
                structure.write(&mut writer)?;
                calling.map(|calling| calling.write(&mut writer)).transpose()?;
                if calling.is_some() { Ending::StructureOrCall } else { Ending::Structure }
            }
            (Some(calling), None)
                if calling.is_subset || calling.tools.iter().any(|tool| tool.is_strict) =>
            {
                calling.write(&mut writer)?;
                Ending::TextOrCall
            }
            _ => return Ok(None),
        };
        let Writer { mut rules, unenforced, .. } = writer;
        let start = match self.thinking {
            Thinking::Harmony(turn) => harmony::grammar::start(turn, ending),
            Thinking::Never => format!("start: {}", self.answer(ending, &mut rules)),
            Thinking::Ended => {
                format!("start: \"\\n\"? ({})", self.answer(ending, &mut rules))
            }
            Thinking::Maybe(tags) => {
                let answer = self.answer(ending, &mut rules);
                let newline = if tags.follows_newline { r"\n?" } else { "" };
                let open = format!("{newline}{}", in_regex(tags.open));
                format!("start: (thought GAP?)? ({answer})\n{}", thought(&open, tags))
            }
            Thinking::Begun(tags) => {
                let answer = self.answer(ending, &mut rules);
                format!("start: thought GAP? ({answer})\n{}", thought("", tags))
            }
        };
        Ok(Some(Grammar { lark: format!("{start}\n{rules}"), unenforced }))
    }

    /// What follows the reasoning, in a format whose calls follow a mark.
    fn answer(&self, ending: Ending, rules: &mut String) -> &'static str {
        let format = self.calling.map(|calling| calling.format);
        match ending {
            // Llama writes its mark only for tools of its own.
            Ending::Call if format == Some(ToolFormat::Llama) => "calls",
            Ending::Call => "MARK calls",
            Ending::Structure => "structure",
            Ending::StructureOrCall => "structure | MARK calls",
            Ending::TextOrCall => self.write_prose(format, rules),
        }
    }

    /// Free text, in which the start of a call binds the model to finish it properly.
    fn write_prose(&self, format: Option<ToolFormat>, rules: &mut String) -> &'static str {
        let no_thought = match self.thinking {
            Thinking::Maybe(tags) => format!(r" & ~/\s*{}(?s:.*)/", in_regex(tags.open)),
            _ => String::new(),
        };
        let no_call = match format {
            Some(ToolFormat::Llama) => r" & ~/\s*\{(?s:.*)/",
            Some(ToolFormat::Granite) => r" & ~/\s*\[[\s,;\[\]]*\{(?s:.*)/",
            _ => "",
        };
        let _ = writeln!(rules, "PROSE: /(?s:.*)/{no_thought}{no_call}\nmarked[lazy]: PROSE MARK");
        if no_call.is_empty() { "PROSE | marked calls" } else { "PROSE | marked? calls" }
    }
}

/// Defines `thought`, which begins with the regex `open`, and the `GAP` after it.
fn thought(open: &str, tags: ThinkTags) -> String {
    let close = in_regex(tags.close);
    let gap = in_regex(tags.gap);
    format!("thought[lazy]: /{open}(?s:.*){close}/\nGAP: /[{gap}]{{1,2}}/")
}

/// This very text, inside a Lark regex.
fn in_regex(text: &str) -> String {
    llguidance::regex_to_lark(&regex_syntax::escape(text), "")
}

impl Structure {
    fn write(&self, writer: &mut Writer) -> Result<(), TextError> {
        let body = match self {
            Self::Json(schema, is_strict) => {
                return writer.schema(
                    "structure",
                    schema,
                    Notation::Json,
                    *is_strict,
                    "the schema",
                );
            }
            Self::Grammar(source) => {
                let grammar = Ebnf::parse(source, &mut writer.strict_budget);
                let written = grammar.and_then(|g| writer.ebnf("structure", &g, Embedding::Plain));
                return written.map_err(TextError::Grammar);
            }
            Self::Regex(pattern) => {
                check_regex(pattern).map_err(TextError::Grammar)?;
                format!("/{}/", llguidance::regex_to_lark(pattern, "dw"))
            }
            Self::Choice(choices) if choices.is_empty() => {
                return Err(TextError::Grammar(
                    "there is nothing to choose from; list a choice".into(),
                ));
            }
            Self::Choice(choices) => {
                let quoted = Vec::from_iter(choices.iter().map(|choice| quoted(choice)));
                format!("CHOICE\nCHOICE: {}", quoted.join(" | "))
            }
        };
        let _ = writeln!(writer.rules, "structure: {body}");
        Ok(())
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use serde_json::json;
    use tandem_domain::TokenId;

    use super::*;
    use crate::tokenizer::tests::tokenizer;
    use crate::{Grammars, Tool};

    /// Whether the grammar lets the model write `text` and then end.
    pub fn allows(demands: Demands<'_>, text: &str) -> bool {
        let tokenizer = tokenizer("");
        let end = TokenId(0);
        let grammars = Grammars::new(&tokenizer, tokenizer.vocab(), &[end]).unwrap();
        let mut place = grammars.start(&demands.grammar().unwrap().unwrap().lark).unwrap();
        let mut tokens = tokenizer.encode(text, false, 999).unwrap().into_iter().chain([end]);
        tokens.all(|token| {
            let is_allowed =
                place.allowed().unwrap()[token.0 as usize / 32] >> (token.0 % 32) & 1 == 1;
            is_allowed && (token == end || place.push(token).is_ok())
        })
    }

    #[test]
    fn the_form_begins_where_the_reasoning_ends() {
        let structure = Some(&Structure::Json(json!({"type": "integer"}), true));
        for (thinking, text, want) in [
            (Thinking::Maybe(ThinkTags::ANGLE), "12", true),
            (Thinking::Maybe(ThinkTags::ANGLE), "<think>\nA </ b\n</think>\n\n12", true),
            (Thinking::Maybe(ThinkTags::ANGLE), "<think>a</think>b</think>12", false),
            (Thinking::Maybe(ThinkTags::ANGLE), "<think>12", false),
            (Thinking::Begun(ThinkTags::ANGLE), "a</think>12", true),
            (Thinking::Begun(ThinkTags::ANGLE), "12", false),
            (Thinking::Never, "<think></think>12", false),
            (Thinking::Maybe(ThinkTags::SQUARE), "[THINK]a</think>[/THINK]12", true),
            (Thinking::Maybe(ThinkTags::SQUARE), "<think>a</think>12", false),
        ] {
            assert_eq!(
                allows(Demands { thinking, structure, calling: None }, text),
                want,
                "{text}"
            );
        }
    }

    #[test]
    fn a_strict_tool_binds_a_call_and_leaves_prose_free() {
        use ToolFormat::*;
        let parameters = Some(json!({"properties": {"n": {"type": "integer"}}, "required": ["n"]}));
        let tools = &[Tool { name: "f".into(), parameters, is_strict: true, ..Tool::default() }];
        for (format, call) in [
            (
                Tagged,
                "So:\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 1}}\n</tool_call>",
            ),
            (Llama, r#"{"name": "f", "parameters": {"n": 1}}"#),
            (Llama, r#"<|python_tag|>{"name": "f", "parameters": {"n": 1}}"#),
            (MistralList, r#"So: [TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}}]"#),
            (MistralNamed, r#"[TOOL_CALLS]f[ARGS]{"n": 1}"#),
        ] {
            let calling = Some(Calling {
                tools,
                format,
                is_required: false,
                is_parallel: true,
                is_subset: false,
            });
            for (thinking, thought) in [
                (Thinking::Never, ""),
                (Thinking::Maybe(ThinkTags::ANGLE), ""),
                (Thinking::Maybe(ThinkTags::ANGLE), "<think><tool_call></think>\n\n"),
            ] {
                let allows = |text: &str| {
                    allows(
                        Demands { thinking, structure: None, calling },
                        &format!("{thought}{text}"),
                    )
                };
                assert!(allows(call) && allows("No need for {one} or <t>.\n"), "{thought}{call}");
                assert!(
                    !allows(&call.replace('1', "true")) && !allows(&call.replace('f', "g")),
                    "{thought}{call}"
                );
            }
        }
    }
}
