//! Reasoning, tool calls, stop strings and characters, wherever the steps cut the text.

use std::sync::{Arc, Mutex};

use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};
use tandem_proto::v1::FinishReason;
use tandem_tests::fixtures;
use tandem_tests::http::{Http, with};
use tandem_tests::scripted::{END, Scripted, assets, step};
use tandem_text::Tokenizer;

const CHAT: &str = "/v1/chat/completions";

/// A model's text, the request's extra fields, and what a client should make of the answer.
type Case = (&'static str, Value, Value);

fn reply(content: &str, reasoning: &str, calls: &[(&str, &str)], finish: &str) -> Value {
    json!({"content": content, "reasoning": reasoning, "calls": calls, "finish": finish})
}

/// Adds up chunks as a client does, and checks their form on the way.
fn assemble(chunks: &[Value]) -> Value {
    let mut content = String::new();
    let mut reasoning = String::new();
    let mut calls = Vec::new();
    for (number, choice) in chunks.iter().map(|chunk| &chunk["choices"][0]).enumerate() {
        let delta = &choice["delta"];
        assert_eq!(delta["role"] == "assistant", number == 0);
        assert_eq!(choice["finish_reason"].is_string(), number == chunks.len() - 1);
        assert_eq!(delta["reasoning"], delta["reasoning_content"]);
        content.extend(delta["content"].as_str());
        reasoning.extend(delta["reasoning"].as_str());
        for call in delta["tool_calls"].as_array().into_iter().flatten() {
            let index = call["index"].as_u64().unwrap() as usize;
            assert_eq!(
                [call["id"].is_string(), call["type"] == "function"],
                [index == calls.len(); 2]
            );
            calls.extend(call["function"]["name"].as_str().map(|name| (name, String::new())));
            calls[index].1 += call["function"]["arguments"].as_str().unwrap();
        }
    }
    let finish = &chunks[chunks.len() - 1]["choices"][0]["finish_reason"];
    json!({"content": content, "reasoning": reasoning, "calls": calls, "finish": finish})
}

async fn whole(http: &Http, body: &Value) -> Value {
    let choice = http.post(CHAT, body).await["choices"][0].take();
    let message = &choice["message"];
    let text = |value: &Value| value.as_str().unwrap_or("").to_owned();
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    let calls = Vec::from_iter(
        calls.map(|call| [&call["function"]["name"], &call["function"]["arguments"]]),
    );
    json!({"content": text(&message["content"]), "reasoning": text(&message["reasoning_content"]), "calls": calls, "finish": choice["finish_reason"]})
}

/// Has each text come in its usual tokens and in one token a character, each in two steps cut at
/// every token, in a step for each token, and whole.
async fn check(template: &str, cases: &[Case]) {
    let text = assets(Some(fixtures::template(template))).await;
    let steps = Arc::new(Mutex::new(Vec::new()));
    let tokenizer = Tokenizer::new(&text).unwrap();
    let script = Arc::clone(&steps);
    let (cluster, _node) = Scripted::cluster(text, move |_| {
        stream::iter(script.lock().unwrap().clone()).map(Ok).boxed()
    })
    .await;
    let encode = |text: &str| {
        Vec::from_iter(tokenizer.encode(text, false, 999).unwrap().iter().map(|token| token.0))
    };
    let tools = ["tide", "now"].map(|name| json!({"type": "function", "function": {"name": name}}));
    let request = json!({"messages": [{"role": "user", "content": "?"}], "tools": tools});
    for (text, extra, want) in cases {
        let body = with(&request, extra);
        let usual = encode(text);
        let spelt = Vec::from_iter(text.chars().flat_map(|c| encode(&c.to_string())));
        let mut cuts = Vec::from_iter((1..=usual.len()).map(|at| vec![&usual[..at], &usual[at..]]));
        cuts.extend([&usual, &spelt].map(|ids| Vec::from_iter(ids.chunks(1))));
        for cut in cuts {
            let mut all =
                Vec::from_iter(cut.iter().map(|ids| step(ids, FinishReason::Unspecified)));
            all.push(if want["finish"] == "length" {
                step(&[], FinishReason::Length)
            } else {
                step(&[END], FinishReason::End)
            });
            *steps.lock().unwrap() = all;
            assert_eq!(
                assemble(&cluster.http.stream(CHAT, &body).await),
                *want,
                "{text:?} as {cut:?}"
            );
        }
        assert_eq!(whole(&cluster.http, &body).await, *want, "{text:?}");
    }
}

const ARGUMENTS: &str = r#"{"port": "Cádiz 🦀 }\" </tool_call>", "at": [1, {"x": null}]}"#;

#[tokio::test]
async fn tagged_calls() {
    let two = concat!(
        "Let me <look>.\n<tool_call>\n",
        r#"{"name": "tide", "arguments": {"port": "Cádiz 🦀 }\" </tool_call>", "at": [1, {"x": null}]}}"#,
        "\n</tool_call>\n<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>"
    );
    let none = json!({});
    let called = |calls| reply("", "", calls, "tool_calls");
    let as_text = |text| (text, json!({}), reply(text, "", &[], "stop"));
    check(
        "tagged",
        &[
            (
                two,
                none.clone(),
                reply("Let me <look>.", "", &[("tide", ARGUMENTS), ("now", "{}")], "tool_calls"),
            ),
            (
                two,
                json!({"parallel_tool_calls": false}),
                reply("Let me <look>.", "", &[("tide", ARGUMENTS)], "tool_calls"),
            ),
            (two, json!({"tool_choice": "none"}), reply(two, "", &[], "stop")),
            (
                r#"<tool_call>{"arguments": {"a": 1}, "name": "tide"}</tool_call>"#,
                none.clone(),
                called(&[("tide", r#"{"a": 1}"#)]),
            ),
            (
                r#"<tool_call>{"name": "tide", "arguments": "{\"a\": 1}"}"#,
                none.clone(),
                called(&[("tide", r#"{"a": 1}"#)]),
            ),
            (
                r#"<tool_call>[{"name": "now"}, {"name": "now"}]</tool_call>"#,
                none.clone(),
                called(&[("now", "{}"); 2]),
            ),
            (
                r#"<tool_call>{"name": "now"}<tool_call>{"name": "now"}"#,
                none.clone(),
                called(&[("now", "{}"); 2]),
            ),
            (
                r#"<tool_call>{"name": "now"}</tool_call>Done."#,
                none.clone(),
                reply("Done.", "", &[("now", "{}")], "tool_calls"),
            ),
            (
                r#"<tool_call>{"name": "tide", "arguments": {"po"#,
                none,
                reply("", "", &[("tide", r#"{"po"#)], "length"),
            ),
            as_text("Write <tool_call> to call, or <tool \n"),
            as_text(r#"<tool_call>{"nom": "tide"}</tool_call>"#),
            as_text(r#"<tool_call>{"name": "ti"#),
        ],
    )
    .await;
}

#[tokio::test]
async fn llama_calls() {
    let as_text = |text| (text, json!({}), reply(text, "", &[], "stop"));
    let two = r#"{"name": "tide", "parameters": {"port": "Cádiz 🦀 }\" </tool_call>", "at": [1, {"x": null}]}}; {"name": "now", "parameters": {}}"#;
    check(
        "llama",
        &[
            (two, json!({}), reply("", "", &[("tide", ARGUMENTS), ("now", "{}")], "tool_calls")),
            (
                r#"<|python_tag|>{"type": "function", "name": "now", "parameters": {}}"#,
                json!({}),
                reply("", "", &[("now", "{}")], "tool_calls"),
            ),
            as_text(r#"{"name": "Ada", "parameters": {"born": 1815}}"#),
            as_text(r#"{"name": "tide", "height": 3}"#),
            as_text(r#"Like so: {"name": "now", "parameters": {}}"#),
        ],
    )
    .await;
}

#[tokio::test]
async fn mistral_calls() {
    let want = reply("", "", &[("tide", ARGUMENTS), ("now", "{}")], "tool_calls");
    let listed = r#"[TOOL_CALLS] [{"name": "tide", "arguments": {"port": "Cádiz 🦀 }\" </tool_call>", "at": [1, {"x": null}]}, "id": "abcdefghi"}, {"name": "now", "arguments": {}}]"#;
    check(
        "mistral",
        &[
            (listed, json!({}), want.clone()),
            ("[1] or [TOOL", json!({}), reply("[1] or [TOOL", "", &[], "stop")),
        ],
    )
    .await;
    let named = r#"[TOOL_CALLS]tide[ARGS]{"port": "Cádiz 🦀 }\" </tool_call>", "at": [1, {"x": null}]}[TOOL_CALLS]now[ARGS]{}"#;
    check("mistral_named", &[(named, json!({}), want)]).await;
}

#[tokio::test]
async fn reasoning_and_stop_strings() {
    let none = json!({});
    let variable = |name: &str, value: bool| json!({"chat_template_kwargs": {name: value}});
    let thought = "<think>\nIs 1 < 2? <tool_call>\n</think>\n\nYes, é🦀. ";
    check(
        "tagged",
        &[
            (thought, none.clone(), reply("Yes, é🦀. ", "Is 1 < 2? <tool_call>", &[], "stop")),
            (
                thought,
                json!({"tools": null}),
                reply("Yes, é🦀. ", "Is 1 < 2? <tool_call>", &[], "stop"),
            ),
            (" see.</think>Yes.", json!({"messages": [{"role": "assistant", "content": "<think>Let me"}], "continue_final_message": true}), reply("Yes.", " see.", &[], "stop")),
        ("Hm.\n</think>\n\nYes.", variable("insist", true), reply("Yes.", "Hm.", &[], "stop")),
            (
                "<think>a</think>b",
                variable("enable_thinking", false),
                reply("<think>a</think>b", "", &[], "stop"),
            ),
            (
                "<think>Hm.</think><tool_call>{\"name\": \"now\"}",
                none.clone(),
                reply("", "Hm.", &[("now", "{}")], "tool_calls"),
            ),
            ("<think>On and </thi", none.clone(), reply("", "On and </thi", &[], "length")),
            (" <thin air>", none, reply(" <thin air>", "", &[], "stop")),
            ("a 🦀 or 🦀🦀! b", json!({"stop": "🦀🦀!"}), reply("a 🦀 or ", "", &[], "stop")),
            (
                "one two three",
                json!({"stop": ["o t"], "include_stop_str_in_output": true}),
                reply("one two t", "", &[], "stop"),
            ),
            ("one tw", json!({"stop": "two"}), reply("one tw", "", &[], "stop")),
        ],
    )
    .await;
}
