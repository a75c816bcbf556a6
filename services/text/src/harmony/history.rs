//! Fits OpenAI's messages to gpt-oss's template.
//!
//! The template shows only the first call of a message, names each result after the latest call, and
//! drops every system message but the first.

use std::collections::{HashMap, VecDeque};
use std::mem::take;

use super::tokens::MESSAGE;
use crate::Message;
use crate::markers::Markers;

fn is_instruction(message: &Message) -> bool {
    ["system", "developer"].contains(&message.role.as_str())
}

fn append_paragraph(text: &mut String, paragraph: &str) {
    if !text.is_empty() && !paragraph.is_empty() {
        text.push_str("\n\n");
    }
    text.push_str(paragraph);
}

/// The messages for the template. Its text then goes through [`restore_developer_role`].
pub fn adapt(messages: Vec<Message>, markers: &Markers) -> Vec<Message> {
    let mut remaining = VecDeque::from(messages);
    let mut adapted = Vec::<Message>::new();
    while let Some(mut message) = remaining.pop_front() {
        if !message.tool_calls.is_empty() {
            let count = remaining.iter().take_while(|next| next.role == "tool").count();
            pair_calls_with_results(message, remaining.drain(..count).collect(), &mut adapted);
            continue;
        }
        match &mut adapted[..] {
            _ if !is_instruction(&message) => adapted.push(message),
            [] => adapted.push(message),
            [first] if is_instruction(first) => {
                append_paragraph(&mut first.content, &message.content)
            }
            // It stays in its place, since moving it to the front would defeat the prefix cache.
            _ => {
                message.role = "user".into();
                message.content.insert_str(0, &markers.mark(MESSAGE, &[]));
                adapted.push(message);
            }
        }
    }
    adapted
}

/// Gives the developer role to the user messages that [`adapt`] made of later instructions. Those begin
/// with a marked token, which no client can write.
pub fn restore_developer_role(rendered: &str, markers: &Markers) -> String {
    let message = markers.mark(MESSAGE, &[]);
    rendered.replace(&format!("user{message}{message}"), &format!("developer{message}"))
}

/// Adds each call as a message of its own, followed by its result.
fn pair_calls_with_results(
    mut message: Message,
    results: Vec<Message>,
    adapted: &mut Vec<Message>,
) {
    // The template writes either of the two as reasoning, and refuses a message with both.
    let mut reasoning = take(&mut message.reasoning);
    append_paragraph(&mut reasoning, &message.content);

    let calls = message.tool_calls;
    let mut places = HashMap::<&str, VecDeque<usize>>::new();
    for (place, call) in calls.iter().enumerate() {
        places.entry(&call.id).or_default().push_back(place);
    }
    let mut results_by_call = vec![Vec::new(); calls.len()];
    for (index, result) in results.into_iter().enumerate() {
        let by_id = places.get_mut(result.tool_call_id.as_str()).and_then(VecDeque::pop_front);
        results_by_call[by_id.unwrap_or(index.min(calls.len() - 1))].push(result);
    }
    for (call, results) in calls.into_iter().zip(results_by_call) {
        adapted.push(Message {
            role: message.role.clone(),
            reasoning: take(&mut reasoning),
            tool_calls: vec![call],
            ..Message::default()
        });
        adapted.extend(results);
    }
}
