//! The tools of a Responses request, and the names that the model knows them by.

use std::collections::HashMap;

use tandem_proto::v1::structure::Form;
use tandem_proto::v1::{Chat, Structure, Tool, ToolChoice};

use crate::error::RouterError;
use crate::http::chat;
use crate::http::fields::Fields;
use crate::limits::MAX_TOOL_NAME_BYTES;

/// A tool as its client knows it.
pub struct Declared {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

#[derive(Default)]
pub struct Tools {
    pub offered: Vec<Tool>,
    /// By the names in `offered`.
    pub declared: HashMap<String, Declared>,
}

/// Templates know no namespaces, so one is a prefix of its tools' names.
fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}__{name}"))
}

/// The model's name for the tool that a call or a choice names.
pub fn name_in(fields: &mut Fields) -> Result<String, RouterError> {
    let namespace = fields.take::<String>("namespace")?.filter(|name| !name.is_empty());
    Ok(qualified(namespace.as_deref(), &chat::nonempty_name(fields)?))
}

impl Tools {
    /// Adds the `tools` of a request or of an item.
    pub fn read(&mut self, fields: &mut Fields) -> Result<(), RouterError> {
        fields.objects("tools", |tool| self.read_tool(tool, None)).map(drop)
    }

    fn read_tool(
        &mut self,
        fields: &mut Fields,
        namespace: Option<&str>,
    ) -> Result<(), RouterError> {
        fields.skip(&["defer_loading"]);
        let kind: String = fields.require("type")?;
        let mut tool = match &*kind {
            "function" if fields.has("function") => {
                let remedy = "is for chat completions; put name and parameters beside type";
                return Err(fields.fault("function", remedy));
            }
            "function" => chat::tool(fields, "parameters")?,
            "custom" => Tool {
                name: fields.require("name")?,
                description: fields.take("description")?,
                input: Some(Structure {
                    form: fields.object("format", form)?.flatten(),
                    lenient: false,
                }),
                ..Tool::default()
            },
            "namespace" if namespace.is_none() => return self.read_namespace(fields),
            _ => {
                fields.note_all_unused(&kind);
                return Ok(());
            }
        };
        let name = std::mem::take(&mut tool.name);
        tool.name = qualified(namespace, &name);
        let is_custom = tool.input.is_some();
        let declared = Declared { namespace: namespace.map(String::from), name, is_custom };
        self.declared.insert(tool.name.clone(), declared);
        self.offered.push(tool);
        Ok(())
    }

    /// Its description is shown once, with its first tool.
    fn read_namespace(&mut self, fields: &mut Fields) -> Result<(), RouterError> {
        let name = chat::nonempty_name(fields)?;
        if name.len() > MAX_TOOL_NAME_BYTES {
            return Err(fields.fault("name", "is longer than a tool's name may be; shorten it"));
        }
        let first = self.offered.len();
        fields.objects("tools", |tool| self.read_tool(tool, Some(&name)))?;
        let description = fields.take::<String>("description")?.filter(|text| !text.is_empty());
        if let (Some(description), Some(tool)) = (description, self.offered.get_mut(first)) {
            let own = tool.description.take().unwrap_or_default();
            tool.description = Some(format!("The {name}__ tools: {description}\n\n{own}"));
        }
        Ok(())
    }
}

/// The form of a custom tool's input.
fn form(format: &mut Fields) -> Result<Option<Form>, RouterError> {
    match &*format.require::<String>("type")? {
        "text" => Ok(None),
        "grammar" => match &*format.require::<String>("syntax")? {
            "lark" => Ok(Some(Form::Grammar(format.require("definition")?))),
            "regex" => Ok(Some(Form::Regex(format.require("definition")?))),
            _ => Err(format.fault("syntax", "has to be lark or regex")),
        },
        _ => Err(format.fault("type", "has to be text or grammar")),
    }
}

/// A chat with only the fields that `tool_choice` sets.
pub fn choice(fields: &mut Fields) -> Result<Chat, RouterError> {
    const NAME: &str = "tool_choice";
    if !fields.peek(NAME).is_some_and(|choice| choice.is_object()) {
        return Ok(Chat { tool_choice: chat::mode(fields, NAME)?.into(), ..Chat::default() });
    }
    fields.require_object(NAME, |choice| match &*choice.require::<String>("type")? {
        "function" | "custom" => Ok(Chat {
            tool_choice: ToolChoice::Required.into(),
            required_tool: name_in(choice)?,
            ..Chat::default()
        }),
        "allowed_tools" => {
            let names = choice.objects("tools", allowed_tool)?;
            chat::allowed_tools(choice, names.into_iter().flatten().collect())
        }
        _ => {
            Err(choice
                .fault("type", "names a tool that Tandem does not host; name one of your own"))
        }
    })
}

fn allowed_tool(fields: &mut Fields) -> Result<Option<String>, RouterError> {
    match &*fields.require::<String>("type")? {
        "function" | "custom" => name_in(fields).map(Some),
        kind => {
            fields.note_all_unused(kind);
            Ok(None)
        }
    }
}
