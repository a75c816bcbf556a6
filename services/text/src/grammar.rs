//! What a request demands of its answer, written as one grammar in llguidance's Lark syntax.
//!
//! A client's text enters it only as a quoted string, an escaped pattern or JSON.

use std::fmt::Write;

use serde_json::{Value, json};

use crate::{TextError, Thinking, Tool, ToolFormat};

/// The largest grammar, all its schemas included.
pub const MAX_GRAMMAR_BYTES: usize = 1 << 20;

/// What may lie between the parts of JSON. With no bound, a model can get lost in it.
const JSON_GAP: &str = r" |\n[ \t]{0,32}";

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

fn quoted(text: &str) -> String {
    // JSON leaves DEL as it is, and Lark does not take it.
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

impl Demands<'_> {
    /// The grammar, if the answer needs one. It has been compiled once, so it is known to be usable.
    pub fn grammar(&self) -> Result<Option<String>, TextError> {
        let mut rules = String::new();
        let answer = match (self.calling, self.structure) {
            (Some(calling @ Calling { is_required: true, .. }), _) => {
                calling.write(&mut rules)?;
                // Llama writes its mark only for tools of its own.
                let is_marked = calling.format != ToolFormat::Llama;
                if is_marked { "MARK calls" } else { "calls" }
            }
            (Some(Calling { format: ToolFormat::Llama, .. }), Some(_)) => {
                let cause = "this model's calls are bare JSON, which cannot be told from a form unless tool_choice decides";
                return Err(TextError::Grammar(cause.into()));
            }
            (calling, Some(structure)) => {
                structure.write(&mut rules)?;
                calling.map(|calling| calling.write(&mut rules)).transpose()?;
                if calling.is_some() { "structure | MARK calls" } else { "structure" }
            }
            (Some(calling), None) if calling.tools.iter().any(|tool| tool.is_strict) => {
                calling.write(&mut rules)?;
                self.write_prose(calling.format, &mut rules)
            }
            _ => return Ok(None),
        };
        let thought = match self.thinking {
            Thinking::Never => "",
            Thinking::Maybe => "(thought GAP?)?",
            Thinking::Begun => "thought GAP?",
        };
        if self.thinking != Thinking::Never {
            let open = if self.thinking == Thinking::Maybe { "<think>" } else { "" };
            let _ = writeln!(rules, "thought[lazy]: /{open}(?s:.*)<\\/think>/\nGAP: /\\n{{1,2}}/");
        }
        let grammar = format!("start: {thought} ({answer})\n{rules}");
        crate::matcher::check(&grammar).map(|()| Some(grammar))
    }

    /// Free text, in which the start of a call binds the model to finish it properly.
    fn write_prose(&self, format: ToolFormat, rules: &mut String) -> &'static str {
        let no_thought =
            if self.thinking == Thinking::Maybe { r" & ~/\s*<think>(?s:.*)/" } else { "" };
        let is_llama = format == ToolFormat::Llama;
        let no_call = if is_llama { r" & ~/\s*\{(?s:.*)/" } else { "" };
        let _ = writeln!(rules, "PROSE: /(?s:.*)/{no_thought}{no_call}\nmarked[lazy]: PROSE MARK");
        if is_llama { "PROSE | marked? calls" } else { "PROSE | marked calls" }
    }
}

impl Structure {
    fn write(&self, rules: &mut String) -> Result<(), TextError> {
        let body = match self {
            Self::Json(schema, is_strict) => json_rule(schema, *is_strict)?,
            Self::Regex(pattern)
                if pattern.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1 =>
            {
                return Err(TextError::Grammar("the pattern ends in half an escape".into()));
            }
            Self::Regex(pattern) => format!("/{}/", llguidance::regex_to_lark(pattern, "dw")),
            Self::Choice(choices) if choices.is_empty() => {
                return Err(TextError::Grammar("there is nothing to choose from".into()));
            }
            Self::Choice(choices) => {
                let quoted = Vec::from_iter(choices.iter().map(|choice| quoted(choice)));
                format!("CHOICE\nCHOICE: {}", quoted.join(" | "))
            }
        };
        let _ = writeln!(rules, "structure: {body}");
        Ok(())
    }
}

/// Unless `is_strict`, a keyword that cannot be enforced is passed over.
fn json_rule(schema: &Value, is_strict: bool) -> Result<String, TextError> {
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(true) => json!({}),
        _ => return Err(TextError::Grammar("a schema has to be a JSON object".into())),
    };
    schema["x-guidance"] =
        json!({"whitespace_pattern": JSON_GAP, "lenient": !is_strict, "coerce_one_of": !is_strict});
    Ok(format!("%json {schema}"))
}

impl Calling<'_> {
    /// Defines `MARK`, and `calls` as what follows it.
    fn write(&self, rules: &mut String) -> Result<(), TextError> {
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
        let _ = writeln!(rules, "MARK: {}\ncalls: {first} call {more} {last}", quoted(mark));

        let no_parameters = json!({"type": "object", "additionalProperties": false});
        let mut calls = Vec::new();
        for (index, Tool { name, parameters, is_strict, .. }) in self.tools.iter().enumerate() {
            let object = |key| (format!("{{\"name\": {}, \"{key}\": ", quoted(name)), "\"}\"");
            let (head, tail) = match self.format {
                ToolFormat::Tagged | ToolFormat::MistralList => object("arguments"),
                ToolFormat::Llama => object("parameters"),
                ToolFormat::MistralNamed => (format!("{name}[ARGS]"), ""),
            };
            calls.push(format!("{} arguments_{index} {tail}", quoted(&head)));
            let mut schema = parameters.as_ref().unwrap_or(&no_parameters).clone();
            if let Some(keywords) = schema.as_object_mut() {
                keywords.insert("type".into(), "object".into());
            }
            let _ = writeln!(rules, "arguments_{index}: {}", json_rule(&schema, *is_strict)?);
        }
        let _ = writeln!(rules, "call: {}", calls.join(" | "));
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
        let (tokenizer, end) = (tokenizer(""), TokenId(0));
        let grammars = Grammars::new(&tokenizer, tokenizer.vocab(), &[end]).unwrap();
        let mut place = grammars.start(&demands.grammar().unwrap().unwrap()).unwrap();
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
            (Thinking::Maybe, "12", true),
            (Thinking::Maybe, "<think>\nA </ b\n</think>\n\n12", true),
            (Thinking::Maybe, "<think>a</think>b</think>12", false),
            (Thinking::Maybe, "<think>12", false),
            (Thinking::Begun, "a</think>12", true),
            (Thinking::Begun, "12", false),
            (Thinking::Never, "<think></think>12", false),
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
            let calling = Some(Calling { tools, format, is_required: false, is_parallel: true });
            for (thinking, thought) in [
                (Thinking::Never, ""),
                (Thinking::Maybe, ""),
                (Thinking::Maybe, "<think><tool_call></think>\n\n"),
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
