//! Fits OpenAI's messages to gpt-oss's template.
//!
//! The template shows only the first call of a message, names each result after the latest call, and
//! drops every system message but the first.

use std::collections::{HashMap, VecDeque};
use std::mem::take;

use serde_json::Value;

use super::tokens::MESSAGE;
use crate::Message;
use crate::history::{append_paragraph, fold_system_messages, one_call_each};
use crate::markers::Markers;

/// The messages for the template. Its text then goes through [`restore_developer_role`].
pub fn adapt(messages: Vec<Message>, markers: &Markers) -> Vec<Message> {
    let messages = fold_system_messages(messages, &markers.mark(MESSAGE, &[]));
    let mut remaining = VecDeque::from(messages);
    let mut adapted = Vec::new();
    let has_calls = |message: &mut Message| !message.tool_calls.is_empty();
    while let Some(mut message) = remaining.pop_front() {
        if !has_calls(&mut message) {
            adapted.push(message);
            continue;
        }
        // Some clients give each call a message of its own, and all results after the last.
        let callers = std::iter::successors(Some(message), |_| remaining.pop_front_if(has_calls));
        let calls = callers.flat_map(split_calls).collect();
        let results = std::iter::from_fn(|| remaining.pop_front_if(|next| next.role == "tool"));
        pair_calls_with_results(calls, results, &mut adapted);
    }
    adapted
}

/// The schema of a tool's parameters as the template takes it. The template fails on the default of an
/// `enum` or a `oneOf` unless that is a string.
pub fn adapt_parameters(schema: &mut Value) {
    let Some(properties) = schema.get_mut("properties").and_then(Value::as_object_mut) else {
        return;
    };
    for property in properties.values_mut() {
        let has_choices = ["enum", "oneOf"].iter().any(|keyword| property[keyword].is_array());
        if let Some(default) = property.get_mut("default")
            && has_choices
            && !default.is_string()
        {
            *default = default.to_string().into();
        }
    }
}

/// Gives the developer role to the user messages that [`adapt`] made of later instructions. Those begin
/// with a marked token, which no client can write.
pub fn restore_developer_role(rendered: &str, markers: &Markers) -> String {
    let message = markers.mark(MESSAGE, &[]);
    rendered.replace(&format!("user{message}{message}"), &format!("developer{message}"))
}

/// One message for each call.
fn split_calls(mut message: Message) -> impl Iterator<Item = Message> {
    // The template writes either of the two as reasoning, and refuses a message with both.
    append_paragraph(&mut message.reasoning, &take(&mut message.content));
    one_call_each(message)
}

/// Adds each of `calls`, which are messages with one call, followed by its result.
fn pair_calls_with_results(
    calls: Vec<Message>,
    results: impl Iterator<Item = Message>,
    adapted: &mut Vec<Message>,
) {
    let mut places = HashMap::<&str, VecDeque<usize>>::new();
    for (place, call) in calls.iter().enumerate() {
        places.entry(&call.tool_calls[0].id).or_default().push_back(place);
    }
    let mut results_by_call = vec![Vec::new(); calls.len()];
    for (index, result) in results.enumerate() {
        let by_id = places.get_mut(result.tool_call_id.as_str()).and_then(VecDeque::pop_front);
        results_by_call[by_id.unwrap_or(index.min(calls.len() - 1))].push(result);
    }
    for (call, results) in calls.into_iter().zip(results_by_call) {
        adapted.push(call);
        adapted.extend(results);
    }
}
