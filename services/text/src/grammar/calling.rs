//! The rules for tool calls, in each format.

use std::fmt::Write;

use serde_json::json;

use super::writer::Writer;
use crate::schema::{Notation, ToolTypes, quoted};
use crate::{TextError, Tool, ToolFormat, harmony};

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
        let xml_types = (self.format == ToolFormat::Glm).then(|| ToolTypes::new(self.tools));
        let no_parameters = json!({"type": "object", "additionalProperties": false});
        let mut calls = Vec::new();
        for (index, Tool { name, parameters, is_strict, .. }) in self.tools.iter().enumerate() {
            let rule = format!("arguments{index}");
            calls.push(self.call(name, &rule));
            let mut schema = parameters.as_ref().unwrap_or(&no_parameters).clone();
            if let Some(keywords) = schema.as_object_mut() {
                keywords.insert("type".into(), "object".into());
            }
            let notation = match &xml_types {
                Some(types) => Notation::XmlArguments(types.of(name)),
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
            // Its answer ends with the first call.
            ToolFormat::Harmony => return,
        };
        let marks = Vec::from_iter(self.format.marks().iter().map(|mark| quoted(mark))).join(" | ");
        let more = if self.is_parallel { format!("({between} call)*") } else { String::new() };
        let _ = writeln!(rules, "MARK: {marks}\ncalls: {first} call {more} {last}");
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
            ToolFormat::Harmony => format!("{} {arguments}", harmony::grammar::call_header(name)),
        }
    }
}
