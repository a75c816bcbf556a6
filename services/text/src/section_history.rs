//! Puts tools and earlier calls as DeepSeek's and Kimi's templates need them.

use std::collections::{HashMap, VecDeque};
use std::mem::replace;

use serde_json::{Value, json};

use crate::markers::Markers;
use crate::section_syntax::{SectionSyntax, indexed_id};
use crate::template::Style;
use crate::{Message, Tool, ToolCall};

/// The arguments as JSON text. Those of a call that was cut off are text already.
pub fn arguments_text(arguments: &Value) -> String {
    arguments.as_str().map_or_else(|| Style::default().dumps(arguments), String::from)
}

/// The new ids of one turn's calls.
#[derive(Default)]
struct TurnIds {
    by_client_id: HashMap<String, VecDeque<String>>,
    in_order: VecDeque<String>,
}

impl TurnIds {
    /// The id for the next result. Where ids are missing or repeated, results follow the order of their calls.
    fn take(&mut self, client_id: &str) -> Option<String> {
        let next = self.in_order.pop_front();
        self.by_client_id.get_mut(client_id).and_then(VecDeque::pop_front).or(next)
    }
}

/// Gives each call and its result the id that Kimi was trained on. With any other id in its
/// history, the model imitates that, and its next call names no function.
pub fn index_call_ids(messages: &mut [Message]) {
    let mut turn = TurnIds::default();
    let mut calls = 0usize;
    let mut follows_assistant = false;
    for message in messages {
        let is_assistant = message.role == "assistant";
        // Some clients use the same ids in every turn.
        if is_assistant && !follows_assistant {
            turn = TurnIds::default();
        }
        follows_assistant = is_assistant;
        for call in &mut message.tool_calls {
            let id = indexed_id(&call.name, &calls.to_string());
            let client_id = replace(&mut call.id, id.clone());
            turn.by_client_id.entry(client_id).or_default().push_back(id.clone());
            turn.in_order.push_back(id);
            calls += 1;
        }
        if message.role == "tool"
            && let Some(id) = turn.take(&message.tool_call_id)
        {
            message.tool_call_id = id;
        }
    }
}

/// A section with these calls, as the model writes it.
pub fn write_section(syntax: &SectionSyntax, calls: &[ToolCall], markers: &Markers) -> String {
    let [section_open, section_close, call_open, call_close, separator] =
        syntax.tokens().map(|token| markers.mark(token, &[]));
    let write = |call: &ToolCall| {
        let head = syntax.write_head(&call.name, &call.id, &separator);
        let arguments = arguments_text(&call.arguments);
        format!("{call_open}{head}{arguments}{}{call_close}", syntax.tail())
    };
    let calls = Vec::from_iter(calls.iter().map(write)).join(syntax.between_calls());
    format!("{section_open}{calls}{section_close}")
}

/// What the system message says of `tools`, where the template takes none.
pub fn describe_tools(syntax: &SectionSyntax, tools: &[Tool], markers: &Markers) -> String {
    let mut guide = String::from("## Tools\nYou can call these tools:\n");
    for Tool { name, description, parameters, .. } in tools {
        let description = description.as_deref().unwrap_or_default();
        let parameters = parameters.as_ref().map_or("{}".into(), arguments_text);
        guide += &format!("\n### {name}\nDescription: {description}\n\nParameters: {parameters}\n");
    }
    let example = ToolCall {
        id: indexed_id("tool_name", "0"),
        name: "tool_name".into(),
        arguments: json!({"parameter": "value"}),
    };
    let example = write_section(syntax, &[example], markers);
    guide
        + &format!(
            "\nWhere a tool is needed, call it in exactly this form:\n{example}\n\nThe name is one \
             of those above, and the arguments are JSON that satisfies its parameters. Several \
             calls follow each other in one such section."
        )
}
