//! Adds up each front's stream as its clients do, and checks the order of its events on the way.

use serde_json::{Value, json};
use tandem_proto::v1::{FinishReason, GenerateResponse};
use tandem_tests::http::Http;

use super::{CHAT, RESPONSES};

/// What every front says of an answer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reply {
    pub prompt_ids: Vec<u32>,
    pub ids: Vec<u32>,
    pub reasoning: String,
    pub text: String,
    /// The id, the name and the arguments of each.
    pub calls: Vec<[String; 3]>,
    pub output_tokens: u64,
    pub is_cut_off: bool,
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn ids(value: &Value) -> Vec<u32> {
    serde_json::from_value::<Option<_>>(value.clone()).unwrap().unwrap_or_default()
}

impl Reply {
    pub fn of_grpc(response: GenerateResponse) -> Self {
        let finished = response.finished.unwrap();
        Self {
            prompt_ids: response.started.unwrap().prompt_token_ids,
            ids: response.tokens.iter().map(|token| token.id).collect(),
            reasoning: response.reasoning,
            text: response.text,
            calls: response.tool_calls.into_iter().map(|c| [c.id, c.name, c.arguments]).collect(),
            output_tokens: finished.completion_tokens.into(),
            is_cut_off: finished.reason() == FinishReason::Length,
        }
    }

    pub async fn streamed(http: &Http, route: &str, body: &Value) -> Self {
        let mut body = body.clone();
        body["return_token_ids"] = true.into();
        if route == CHAT {
            body["stream_options"] = json!({"include_usage": true});
            return Self::of_chunks(&http.stream(route, &body).await);
        }
        let events = http.events(route, &body).await;
        let reply =
            if route == RESPONSES { Self::of_response(&events) } else { Self::of_message(&events) };
        Self { ids: events.iter().flat_map(|event| ids(&event["token_ids"])).collect(), ..reply }
    }

    fn add_arguments(&mut self, more: &Value) {
        self.calls.last_mut().unwrap()[2] += &text(more);
    }

    fn of_chunks(chunks: &[Value]) -> Self {
        let mut reply = Self::default();
        for chunk in chunks {
            let choice = &chunk["choices"][0];
            reply.prompt_ids.extend(ids(&choice["prompt_token_ids"]));
            reply.ids.extend(ids(&choice["token_ids"]));
            reply.reasoning += &text(&choice["delta"]["reasoning"]);
            reply.text += &text(&choice["delta"]["content"]);
            for call in choice["delta"]["tool_calls"].as_array().into_iter().flatten() {
                if call["id"].is_string() {
                    reply.calls.push([
                        text(&call["id"]),
                        text(&call["function"]["name"]),
                        String::new(),
                    ]);
                }
                reply.add_arguments(&call["function"]["arguments"]);
            }
            reply.is_cut_off |= choice["finish_reason"] == "length";
            reply.output_tokens += chunk["usage"]["completion_tokens"].as_u64().unwrap_or(0);
        }
        reply
    }

    fn of_response(events: &[Value]) -> Self {
        let last = &events[events.len() - 1]["response"];
        let mut reply = Self {
            prompt_ids: ids(&events[0]["response"]["prompt_token_ids"]),
            output_tokens: last["usage"]["output_tokens"]
                .as_u64()
                .unwrap_or_else(|| panic!("{last}")),
            is_cut_off: last["status"] == "incomplete",
            ..Self::default()
        };
        let mut done = Vec::new();
        for (number, event) in events.iter().enumerate() {
            assert_eq!(event["sequence_number"], number);
            assert!(event["output_index"].is_null() || event["output_index"] == done.len());
            let item = &event["item"];
            match event["type"].as_str().unwrap().trim_start_matches("response.") {
                "output_item.added" if item["call_id"].is_string() => {
                    reply.calls.push([text(&item["call_id"]), text(&item["name"]), String::new()]);
                }
                "output_item.done" => done.push(item.clone()),
                "reasoning_text.delta" => reply.reasoning += &text(&event["delta"]),
                "output_text.delta" => reply.text += &text(&event["delta"]),
                name if name.ends_with(".delta") => reply.add_arguments(&event["delta"]),
                _ => {}
            }
        }
        assert_eq!(last["output"], Value::from(done));
        reply
    }

    fn of_message(events: &[Value]) -> Self {
        let [start, blocks @ .., end, stop] = events else { panic!("{events:?}") };
        assert_eq!(
            [start, end, stop].map(|e| &e["type"]),
            ["message_start", "message_delta", "message_stop"]
        );
        let mut reply = Self {
            prompt_ids: ids(&start["message"]["prompt_token_ids"]),
            output_tokens: end["usage"]["output_tokens"].as_u64().unwrap(),
            is_cut_off: end["delta"]["stop_reason"] == "max_tokens",
            ..Self::default()
        };
        let mut stopped = 0;
        for event in blocks {
            assert_eq!(event["index"], stopped);
            stopped += usize::from(event["type"] == "content_block_stop");
            let block = &event["content_block"];
            if block["type"] == "tool_use" {
                reply.calls.push([text(&block["id"]), text(&block["name"]), String::new()]);
            }
            let delta = &event["delta"];
            reply.reasoning += &text(&delta["thinking"]);
            reply.text += &text(&delta["text"]);
            if delta["type"] == "input_json_delta" {
                reply.add_arguments(&delta["partial_json"]);
            }
        }
        reply
    }
}
