//! Rewrites messages for templates that do not take system messages, tools, calls or results as OpenAI's API has them.

use serde_json::{Value, json};

use crate::markers::Markers;
use crate::section_history::write_section;
use crate::template::Style;
use crate::{Message, ToolCall, ToolFormat};

pub fn append_paragraph(text: &mut String, paragraph: &str) {
    if !text.is_empty() && !paragraph.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(paragraph);
}

/// For a template that shows only one system message. Joins the leading system and developer messages,
/// and makes each later one a user message that begins with `later_prefix`.
pub fn fold_system_messages(messages: Vec<Message>, later_prefix: &str) -> Vec<Message> {
    let is_system = |message: &Message| ["system", "developer"].contains(&message.role.as_str());
    let mut folded = Vec::<Message>::new();
    for mut message in messages {
        match &mut folded[..] {
            _ if !is_system(&message) => folded.push(message),
            [] => folded.push(message),
            [first] if is_system(first) => append_paragraph(&mut first.content, &message.content),
            // It stays in its place, since moving it to the front would defeat the prefix cache.
            _ => {
                message.role = "user".into();
                message.content.insert_str(0, later_prefix);
                folded.push(message);
            }
        }
    }
    folded
}

/// Joins user messages that follow each other. Unless the template `has_system`, a system message counts as one.
pub fn join_user_messages(messages: Vec<Message>, has_system: bool) -> Vec<Message> {
    let mut joined = Vec::<Message>::new();
    for mut message in messages {
        if !has_system && message.role == "system" {
            message.role = "user".into();
        }
        match joined.last_mut().filter(|last| last.role == "user" && message.role == "user") {
            Some(last) => append_paragraph(&mut last.content, &message.content),
            None => joined.push(message),
        }
    }
    joined
}

pub fn one_call_each(mut message: Message) -> impl Iterator<Item = Message> {
    let later = message.tool_calls.split_off(message.tool_calls.len().min(1));
    let alone =
        |call| Message { role: "assistant".into(), tool_calls: vec![call], ..Message::default() };
    [message].into_iter().chain(later.into_iter().map(alone))
}

/// Moves a message's calls to the end of its text, written as the model writes them.
pub fn write_calls_into_content(message: &mut Message, format: ToolFormat, markers: &Markers) {
    if message.tool_calls.is_empty() {
        return;
    }
    if let Some(syntax) = format.section() {
        message.content +=
            &write_section(syntax, &std::mem::take(&mut message.tool_calls), markers);
        return;
    }
    let style = Style::default();
    let as_object =
        |ToolCall { name, arguments, .. }| json!({"name": name, "arguments": arguments});
    let calls = std::mem::take(&mut message.tool_calls).into_iter().map(as_object);
    if format == ToolFormat::Granite {
        message.content += &markers.mark(format.marks()[0], &[]);
        message.content += &style.dumps(&calls.collect());
        return;
    }
    let [open, close] = ["<tool_call>", "</tool_call>"].map(|tag| markers.mark(tag, &[]));
    for call in calls {
        let gap = if message.content.is_empty() { "" } else { "\n" };
        message.content += &format!("{gap}{open}\n{}\n{close}", style.dumps(&call));
    }
}

/// Writes tools, calls and results into the messages' text, for a template that knows none of them.
pub fn spell_out(
    messages: Vec<Message>,
    tools: &[Value],
    has_system: bool,
    markers: &Markers,
) -> Vec<Message> {
    let tags =
        |name| [format!("<{name}>"), format!("</{name}>")].map(|tag| markers.mark(&tag, &[]));
    let [open_call, close_call] = tags("tool_call");
    let [open_response, close_response] = tags("tool_response");
    let [open_tools, close_tools] = tags("tools");
    let style = Style::default();
    let mut plain = Vec::<Message>::new();
    let mut follows_result = false;
    for mut message in messages {
        write_calls_into_content(&mut message, ToolFormat::Tagged, markers);
        let is_result = message.role == "tool";
        if is_result {
            message.role = "user".into();
            message.content = format!("{open_response}\n{}\n{close_response}", message.content);
        }
        // Some templates refuse two user messages in a row.
        match plain.last_mut().filter(|_| follows_result && message.role == "user") {
            Some(last) => last.content += &format!("\n{}", message.content),
            None => plain.push(message),
        }
        follows_result = is_result;
    }
    if tools.is_empty() {
        return plain;
    }
    let listed = Vec::from_iter(tools.iter().map(|tool| style.dumps(tool))).join("\n");
    let guide = format!(
        "You can call these functions:\n{open_tools}\n{listed}\n{close_tools}\n\nWhere one of them is needed, \
         reply with a call in this form:\n{open_call}\n{{\"name\": \"function_name\", \"arguments\": \
         {{\"parameter\": \"value\"}}}}\n{close_call}\nOtherwise reply in plain words."
    );
    add_guide(&mut plain, guide, has_system);
    plain
}

/// Adds `guide` to the system message, or to the first message unless the template `has_system`.
pub fn add_guide(messages: &mut Vec<Message>, guide: String, has_system: bool) {
    match messages.first_mut() {
        Some(first) if first.role == "system" => first.content += &format!("\n\n{guide}"),
        Some(first) if !has_system => first.content.insert_str(0, &format!("{guide}\n\n")),
        _ => {
            let system = Message { role: "system".into(), content: guide, ..Message::default() };
            messages.insert(0, system);
        }
    }
}
