//! The rules for tool calls, in each format.

use std::fmt::Write;

use serde_json::json;

use super::writer::Writer;
use crate::ebnf::{Ebnf, Embedding};
use crate::schema::{Notation, ToolTypes, quoted};
use crate::section_syntax::{DEEPSEEK_V3, DEEPSEEK_V3_1, Head, KIMI_K2, SectionSyntax, indexed_id};
use crate::{InputForm, TextError, Tool, ToolFormat, harmony};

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

impl Calling<'_> {
    /// Defines `call`. For a format with a mark, it defines `MARK` too, and `calls` as what follows that.
    pub(super) fn write(&self, writer: &mut Writer) -> Result<(), TextError> {
        self.write_list(&mut writer.rules);
        let xml = self.format.xml().map(|syntax| (syntax, ToolTypes::new(self.tools)));
        let no_parameters = json!({"type": "object", "additionalProperties": false});
        let mut calls = Vec::new();
        for (index, tool) in self.tools.iter().enumerate() {
            let Tool { name, parameters, is_strict, .. } = tool;
            let rule = format!("arguments{index}");
            calls.push(self.call(name, &rule));
            if let Some(form) = &tool.input {
                self.write_input(&rule, form, name, writer)?;
                continue;
            }
            let mut schema = parameters.as_ref().unwrap_or(&no_parameters).clone();
            if let Some(keywords) = schema.as_object_mut() {
                keywords.insert("type".into(), "object".into());
            }
            let notation = match &xml {
                Some((syntax, types)) => Notation::XmlArguments(syntax, types.of(name)),
                None => Notation::Json,
            };
            writer.schema(
                &rule,
                &schema,
                notation,
                *is_strict,
                &format!("the schema of {name}"),
            )?;
        }
        let _ = writeln!(writer.rules, "call: {}", calls.join(" | "));
        Ok(())
    }

    /// Defines `rule` as the arguments of the custom tool `name`.
    fn write_input(
        &self,
        rule: &str,
        form: &InputForm,
        name: &str,
        writer: &mut Writer,
    ) -> Result<(), TextError> {
        let (embedding, before, after) = match self.format.xml() {
            Some(syntax) => {
                let before = format!("{} {}", syntax.key(Tool::INPUT), syntax.before_value());
                (Embedding::XmlValue(syntax), before, syntax.after_arguments())
            }
            None => {
                let before = format!(r#"/\{{ ?"{}": ?"/"#, Tool::INPUT);
                (Embedding::JsonString, before, quoted("\"}"))
            }
        };
        let grammar = match form {
            InputForm::Regex(pattern) => Ebnf::of_regex(pattern, &mut writer.strict_budget),
            InputForm::Grammar(source) => Ebnf::parse(source, &mut writer.strict_budget),
        };
        let input = format!("{rule}_input");
        let written = grammar.and_then(|grammar| writer.ebnf(&input, &grammar, embedding));
        written.map_err(|cause| TextError::Grammar(format!("for the input of {name}, {cause}")))?;
        let terminal = rule.to_uppercase();
        let _ = writeln!(writer.rules, "{rule}: {terminal}_OPEN {input} {terminal}_CLOSE");
        let _ = writeln!(writer.rules, "{terminal}_OPEN: {before}\n{terminal}_CLOSE: {after}");
        Ok(())
    }

    fn write_list(&self, rules: &mut String) {
        // What comes before the first call, between two, and after the last.
        let [first, between, last] = match self.format {
            ToolFormat::Tagged => {
                ["\"\\n\"", "\"\\n</tool_call>\" \"\\n<tool_call>\\n\"", "\"\\n</tool_call>\""]
            }
            ToolFormat::Llama => ["", "\"; \"", ""],
            ToolFormat::MistralList | ToolFormat::Granite => ["/ ?\\[/", "\", \"", "\"]\""],
            ToolFormat::MistralNamed => ["", "MARK", ""],
            ToolFormat::Glm => ["", "/\\n?<tool_call>/", ""],
            ToolFormat::QwenCoder => {
                ["", r#""\n</tool_call>" "\n<tool_call>\n<function=""#, r#""\n</tool_call>""#]
            }
            ToolFormat::DeepSeekV3 => return self.write_section(&DEEPSEEK_V3, rules),
            ToolFormat::DeepSeekV31 => return self.write_section(&DEEPSEEK_V3_1, rules),
            ToolFormat::KimiK2 => return self.write_section(&KIMI_K2, rules),
            // Its answer ends with the first call.
            ToolFormat::Harmony => return,
        };
        let marks = match self.format {
            ToolFormat::QwenCoder => r#""<tool_call>\n"? "<function=""#.into(),
            format => Vec::from_iter(format.marks().iter().map(|mark| quoted(mark))).join(" | "),
        };
        let more = self.more_calls(between);
        let _ = writeln!(rules, "MARK: {marks}\ncalls: {first} call {more} {last}");
    }

    fn write_section(&self, syntax: &SectionSyntax, rules: &mut String) {
        let [section_open, section_close, call_open, ..] = syntax.tokens().map(quoted);
        let call_end = quoted(&format!("{}{}", syntax.tail(), syntax.call_close));
        let next_call = quoted(&format!("{}{}", syntax.between_calls(), syntax.call_open));
        let more = self.more_calls(&format!("{call_end} {next_call}"));
        let _ = writeln!(rules, "MARK: {section_open}? {call_open}");
        let _ = writeln!(rules, "calls: call {more} {call_end} {section_close}");
    }

    fn more_calls(&self, between: &str) -> String {
        if self.is_parallel { format!("({between} call)*") } else { String::new() }
    }

    /// A call to the function `name`, with the rule for its arguments.
    fn call(&self, name: &str, arguments: &str) -> String {
        let object = |key: &str| {
            let head = format!("{{\"name\": {}, \"{key}\": ", quoted(name));
            format!("{} {arguments} \"}}\"", quoted(&head))
        };
        match self.format {
            ToolFormat::Tagged | ToolFormat::MistralList | ToolFormat::Granite => {
                object("arguments")
            }
            ToolFormat::Llama => object("parameters"),
            ToolFormat::MistralNamed => format!("{} {arguments}", quoted(&format!("{name}[ARGS]"))),
            ToolFormat::Glm => format!("{} {arguments}", quoted(name)),
            ToolFormat::QwenCoder => format!("{} {arguments}", quoted(&format!("{name}>"))),
            ToolFormat::DeepSeekV3 => format!("{} {arguments}", section_head(&DEEPSEEK_V3, name)),
            ToolFormat::DeepSeekV31 => {
                format!("{} {arguments}", section_head(&DEEPSEEK_V3_1, name))
            }
            ToolFormat::KimiK2 => format!("{} {arguments}", section_head(&KIMI_K2, name)),
            ToolFormat::Harmony => format!("{} {arguments}", harmony::grammar::call_header(name)),
        }
    }
}

/// What stands before the arguments of a call to `name` in a section.
fn section_head(syntax: &SectionSyntax, name: &str) -> String {
    if syntax.head == Head::Indexed {
        format!("{} /[0-9]{{1,6}}/ {}", quoted(&indexed_id(name, "")), quoted(syntax.separator))
    } else {
        quoted(&syntax.write_head(name, "", syntax.separator))
    }
}
