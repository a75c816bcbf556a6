//! Checks a chat, and turns it into what the template and the grammar are given.

use std::collections::HashSet;

use serde_json::{Map, Value};
use tandem_proto::v1::{self, ToolChoice};
use tandem_text::{Calling, Conversation, Message, Tool, ToolCall, ToolFormat, Turn};

use crate::error::{RouterError, invalid};
use crate::limits::{MAX_SCHEMAS_BYTES, MAX_TOOLS, check_together, parse_json, parse_schema};

/// Variables that the request itself sets.
const RESERVED: [&str; 4] =
    ["messages", "tools", "add_generation_prompt", "continue_final_message"];

/// What an answer may and must call.
#[derive(Default)]
pub struct Offer {
    tools: Vec<Tool>,
    is_required: bool,
    is_parallel: bool,
    /// Whether the prompt shows other tools too.
    is_subset: bool,
}

impl Offer {
    pub fn calling(&self, format: ToolFormat) -> Option<Calling<'_>> {
        let Self { ref tools, is_required, is_parallel, is_subset } = *self;
        (!tools.is_empty()).then_some(Calling {
            tools,
            format,
            is_required,
            is_parallel,
            is_subset,
        })
    }
}

/// Whether the chat's calls may need a grammar.
pub fn binds_calls(chat: &v1::Chat) -> bool {
    chat.tool_choice() == ToolChoice::Required
        || !chat.required_tool.is_empty()
        || !chat.allowed_tools.is_empty()
        || chat.tools.iter().any(|tool| tool.strict)
}

pub fn read(chat: v1::Chat) -> Result<(Conversation, Offer), RouterError> {
    if chat.messages.is_empty() || chat.messages.iter().any(|message| message.role.is_empty()) {
        return Err(invalid("messages", "a chat needs at least one message, and a role for each"));
    }
    let calls = chat.messages.iter().flat_map(|message| &message.tool_calls);
    check_together(calls.map(|call| &*call.arguments), "messages")?;
    check_together(chat.tools.iter().map(|tool| &*tool.parameters), "tools")?;
    let schema_bytes: usize = chat.tools.iter().map(|tool| tool.parameters.len()).sum();
    if binds_calls(&chat) && schema_bytes > MAX_SCHEMAS_BYTES {
        let message = format!(
            "the tools' schemas take {schema_bytes} bytes; keep them to {MAX_SCHEMAS_BYTES}"
        );
        return Err(invalid("tools", message));
    }
    let unknown = |param: &str| {
        invalid(param, format!("{param} has a value that this release does not know"))
    };
    let choice = ToolChoice::try_from(chat.tool_choice).map_err(|_| unknown("tool_choice"))?;
    let turn = match v1::Turn::try_from(chat.turn).map_err(|_| unknown("turn"))? {
        v1::Turn::New => Turn::New,
        v1::Turn::Continued => Turn::Continued,
        v1::Turn::Closed => Turn::Closed,
    };
    let mut tools = tools(chat.tools)?;
    let named = Some(chat.required_tool).filter(|name| !name.is_empty());
    let mut allowed = chat.allowed_tools.iter();
    if let Some(name) = allowed.find(|name| tools.iter().all(|tool| tool.name != **name)) {
        return Err(invalid(
            "allowed_tools",
            format!("{name:?} is allowed to be called; list that function in tools"),
        ));
    }
    if choice == ToolChoice::None && named.is_none() {
        tools.clear();
    }
    let allowed = HashSet::<&String>::from_iter(&chat.allowed_tools);
    let is_callable = |tool: &&Tool| match &named {
        Some(name) => tool.name == *name,
        None => allowed.is_empty() || allowed.contains(&tool.name),
    };
    let callable = Vec::from_iter(tools.iter().filter(is_callable).cloned());
    let offer = Offer {
        is_subset: callable.len() < tools.len(),
        tools: callable,
        is_required: named.is_some() || choice == ToolChoice::Required,
        is_parallel: named.is_none() && chat.parallel_tool_calls.unwrap_or(true),
    };
    if offer.is_required && offer.tools.is_empty() {
        let wanted = named.map_or("a call".into(), |name| format!("a call to {name:?}"));
        return Err(invalid(
            "tool_choice",
            format!("tool_choice asks for {wanted}; list that function in tools"),
        ));
    }
    let messages = chat.messages.into_iter().map(message).collect();
    Ok((
        Conversation { messages, tools, variables: variables(&chat.template_variables)?, turn },
        offer,
    ))
}

fn variables(text: &str) -> Result<Map<String, Value>, RouterError> {
    const PARAM: &str = "template_variables";
    if text.is_empty() {
        return Ok(Map::new());
    }
    let Value::Object(variables) = parse_json(text.as_bytes(), Some(PARAM))? else {
        return Err(invalid(PARAM, "the template's variables have to be a JSON object"));
    };
    match RESERVED.into_iter().find(|name| variables.contains_key(*name)) {
        Some(name) => Err(invalid(
            PARAM,
            format!("{name} is no variable to set here; set it in the request itself"),
        )),
        None => Ok(variables),
    }
}

fn tools(tools: Vec<v1::Tool>) -> Result<Vec<Tool>, RouterError> {
    if tools.len() > MAX_TOOLS {
        return Err(invalid(
            "tools",
            format!("there are {} tools; offer {MAX_TOOLS} or fewer", tools.len()),
        ));
    }
    let mut names = HashSet::new();
    let tool = |v1::Tool { name, description, parameters, strict }| {
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
        if !is_plain || !(1..=128).contains(&name.len()) || !names.insert(name.clone()) {
            let rule =
                "give each tool a name of its own, of 1 to 128 letters, digits, '_', '-' and '.'";
            return Err(invalid("tools", format!("{rule}; {name:?} is not")));
        }
        let parameters =
            (!parameters.is_empty()).then(|| parse_schema(&parameters, "tools")).transpose()?;
        if parameters.as_ref().is_some_and(|schema| !schema.is_object()) {
            return Err(invalid(
                "tools",
                format!("the parameters of {name} have to be a JSON schema"),
            ));
        }
        Ok(Tool { name, description, parameters, is_strict: strict })
    };
    tools.into_iter().map(tool).collect()
}

fn message(message: v1::Message) -> Message {
    let v1::Message { role, content, name, reasoning, tool_calls, tool_call_id } = message;
    // Templates want arguments as an object. Those that a model left broken go back as they came.
    let call = |v1::ToolCall { id, name, arguments }| {
        let arguments = match parse_json(arguments.as_bytes(), Some("messages")) {
            Ok(value) => value,
            Err(_) if arguments.trim().is_empty() => Map::new().into(),
            Err(_) => arguments.into(),
        };
        ToolCall { id, name, arguments }
    };
    let tool_calls = tool_calls.into_iter().map(call).collect();
    Message { role, content, name, reasoning, tool_calls, tool_call_id }
}
