//! What a request demands of its answer, written as one grammar in llguidance's Lark syntax.
//!
//! A client's text enters it only as a quoted string, an escaped pattern or JSON.

use std::collections::BTreeSet;
use std::fmt::Write;

use regex_syntax::ast::ErrorKind;
use serde_json::{Value, json};

use crate::schema::{self, Budget, TOO_LARGE, Terminals, quoted};
use crate::{TextError, ThinkTags, Thinking, Tool, ToolFormat};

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
}

/// The calls that an answer may make.
#[derive(Clone, Copy, Debug)]
pub struct Calling<'a> {
    /// At least one.
    pub tools: &'a [Tool],
    /// How they are written.
    pub format: ToolFormat,
    /// Whether it has to make one.
    pub is_required: bool,
    /// Whether it may make several.
    pub is_parallel: bool,
    /// Whether the prompt shows other tools, which it must not call.
    pub is_subset: bool,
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

/// A grammar under construction.
struct Writer {
    rules: String,
    strict_budget: Budget,
    loose_budget: Budget,
    terminals: Terminals,
    unenforced: BTreeSet<&'static str>,
}

impl Writer {
    /// Defines `rule` as the JSON that satisfies `schema`, which errors call `subject`.
    fn json(
        &mut self,
        rule: &str,
        schema: &Value,
        is_strict: bool,
        subject: &str,
    ) -> Result<(), TextError> {
        let refuse = |cause: String| Err(TextError::Grammar(cause));
        if !schema.is_object() && !schema.is_boolean() {
            return refuse(format!("{subject} has to be a JSON object"));
        }
        let budget = if is_strict { &mut self.strict_budget } else { &mut self.loose_budget };
        let schema::Compiled { rules, skipped } =
            schema::compile(schema, rule, is_strict, budget, &mut self.terminals);
        let remedy = "or set strict to false to have the rest enforced";
        match rules {
            None => return refuse(format!("no JSON value satisfies {subject}; correct it")),
            Some(_) if is_strict && skipped.contains(TOO_LARGE) => {
                return refuse(format!(
                    "{subject} is too large to enforce in full; shorten it, {remedy}"
                ));
            }
            Some(_) if is_strict && !skipped.is_empty() => {
                let keywords = Vec::from_iter(skipped).join(", ");
                return refuse(format!(
                    "{subject} has {keywords} in a form that cannot be enforced; remove that, {remedy}"
                ));
            }
            Some(rules) => self.rules += &rules,
        }
        self.unenforced.extend(skipped);
        Ok(())
    }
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
        let answer = match (self.calling, self.structure) {
            (Some(calling @ Calling { is_required: true, .. }), _) => {
                calling.write(&mut writer)?;
                // Llama writes its mark only for tools of its own.
                let is_marked = calling.format != ToolFormat::Llama;
                if is_marked { "MARK calls" } else { "calls" }
            }
            (Some(Calling { format: ToolFormat::Llama, .. }), Some(_)) => {
                let cause = "this model's calls are bare JSON, which cannot be told from a form; set tool_choice to none or required";
                return Err(TextError::Grammar(cause.into()));
            }
            (calling, Some(structure)) => {
                structure.write(&mut writer)?;
                calling.map(|calling| calling.write(&mut writer)).transpose()?;
                if calling.is_some() { "structure | MARK calls" } else { "structure" }
            }
            (Some(calling), None)
                if calling.is_subset || calling.tools.iter().any(|tool| tool.is_strict) =>
            {
                calling.write(&mut writer)?;
                self.write_prose(calling.format, &mut writer.rules)
            }
            _ => return Ok(None),
        };
        let Writer { rules, unenforced, .. } = writer;
        let thought = |open: &str, close: &str| {
            format!(
                "thought[lazy]: /{}(?s:.*){}/\nGAP: /\\n{{1,2}}/",
                in_regex(open),
                in_regex(close)
            )
        };
        let start = match self.thinking {
            Thinking::Never => format!("start: {answer}"),
            Thinking::Maybe(ThinkTags { open, close }) => {
                format!("start: (thought GAP?)? ({answer})\n{}", thought(open, close))
            }
            Thinking::Begun(tags) => {
                format!("start: thought GAP? ({answer})\n{}", thought("", tags.close))
            }
        };
        Ok(Some(Grammar { lark: format!("{start}\n{rules}"), unenforced }))
    }

    /// Free text, in which the start of a call binds the model to finish it properly.
    fn write_prose(&self, format: ToolFormat, rules: &mut String) -> &'static str {
        let no_thought = match self.thinking {
            Thinking::Maybe(tags) => format!(r" & ~/\s*{}(?s:.*)/", in_regex(tags.open)),
            Thinking::Never | Thinking::Begun(_) => String::new(),
        };
        let is_llama = format == ToolFormat::Llama;
        let no_call = if is_llama { r" & ~/\s*\{(?s:.*)/" } else { "" };
        let _ = writeln!(rules, "PROSE: /(?s:.*)/{no_thought}{no_call}\nmarked[lazy]: PROSE MARK");
        if is_llama { "PROSE | marked? calls" } else { "PROSE | marked calls" }
    }
}

/// This very text, inside a Lark regex.
fn in_regex(text: &str) -> String {
    llguidance::regex_to_lark(&regex_syntax::escape(text), "")
}

fn check_regex(pattern: &str) -> Result<(), String> {
    let fault = |pattern: &str| regex_syntax::ast::parse::Parser::new().parse(pattern).err();
    let Some(error) = fault(pattern) else { return Ok(()) };
    // Python reads `[\w-.]` as three members, and so does the parser once `\w` is written out.
    let is_class_in_range = *error.kind() == ErrorKind::ClassRangeLiteral;
    if is_class_in_range && fault(&llguidance::regex_to_lark(pattern, "dw")).is_none() {
        return Ok(());
    }
    let column = error.span().start.column;
    Err(match error.kind() {
        ErrorKind::UnsupportedLookAround | ErrorKind::UnsupportedBackreference => format!(
            "the pattern has a look-around or a back-reference at character {column}; write it without"
        ),
        _ => format!("the pattern is no regular expression from character {column} on; correct it"),
    })
}

impl Structure {
    fn write(&self, writer: &mut Writer) -> Result<(), TextError> {
        let body = match self {
            Self::Json(schema, is_strict) => {
                return writer.json("structure", schema, *is_strict, "the schema");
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

impl Calling<'_> {
    /// Defines `MARK`, and `calls` as what follows it.
    fn write(&self, writer: &mut Writer) -> Result<(), TextError> {
        let mark = self.format.mark();
        // What comes before the first call, between two, and after the last.
        let [first, between, last] = match self.format {
            ToolFormat::Tagged => {
                ["\"\\n\"", "\"\\n</tool_call>\" \"\\n<tool_call>\\n\"", "\"\\n</tool_call>\""]
            }
            ToolFormat::Llama => ["", "\"; \"", ""],
            ToolFormat::MistralList => ["/ ?\\[/", "\", \"", "\"]\""],
            ToolFormat::MistralNamed => ["", "MARK", ""],
        };
        let more = if self.is_parallel { format!("({between} call)*") } else { String::new() };
        let _ = writeln!(writer.rules, "MARK: {}\ncalls: {first} call {more} {last}", quoted(mark));

        let no_parameters = json!({"type": "object", "additionalProperties": false});
        let mut calls = Vec::new();
        for (index, Tool { name, parameters, is_strict, .. }) in self.tools.iter().enumerate() {
            let object = |key| (format!("{{\"name\": {}, \"{key}\": ", quoted(name)), "\"}\"");
            let (head, tail) = match self.format {
                ToolFormat::Tagged | ToolFormat::MistralList => object("arguments"),
                ToolFormat::Llama => object("parameters"),
                ToolFormat::MistralNamed => (format!("{name}[ARGS]"), ""),
            };
            calls.push(format!("{} arguments{index} {tail}", quoted(&head)));
            let mut schema = parameters.as_ref().unwrap_or(&no_parameters).clone();
            if let Some(keywords) = schema.as_object_mut() {
                keywords.insert("type".into(), "object".into());
            }
            writer.json(
                &format!("arguments{index}"),
                &schema,
                *is_strict,
                &format!("the schema of {name}"),
            )?;
        }
        let _ = writeln!(writer.rules, "call: {}", calls.join(" | "));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tandem_domain::TokenId;

    use super::*;
    use crate::Grammars;
    use crate::tokenizer::tests::tokenizer;

    /// Whether the grammar lets the model write `text` and then end.
    fn allows(demands: Demands<'_>, text: &str) -> bool {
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
        let tools = &[Tool { name: "f".into(), parameters, is_strict: true, description: None }];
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
