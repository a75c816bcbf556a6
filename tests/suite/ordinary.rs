//! Requests as clients of other servers send them, with more than Tandem has a use for.

use std::sync::{Arc, Mutex};

use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};
use tandem_proto::internal::DecodeRequest;
use tandem_proto::v1::FinishReason;
use tandem_router::{Disaggregate, Fronts};
use tandem_security::{Access, Keys};
use tandem_tests::cluster::{Cluster, SETTINGS};
use tandem_tests::http::{read, with};
use tandem_tests::scripted::{END, Scripted, assets, step};
use tandem_tests::tiny::Tiny;
use tandem_text::Tokenizer;

const CHAT: &str = "/v1/chat/completions";

async fn cluster() -> Cluster {
    Cluster::plain(Tiny { context: 1000, ..Tiny::default() }.write().path(), SETTINGS).await
}

fn hello(more: &Value) -> Value {
    with(
        &json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 6, "seed": 1}),
        more,
    )
}

fn tool(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

fn format(schema: &Value, strict: Option<bool>) -> Value {
    let named = json!({"name": "form", "schema": schema, "strict": strict});
    json!({"response_format": {"type": "json_schema", "json_schema": named}})
}

#[tokio::test]
async fn what_has_no_use_is_named_and_changes_no_token() {
    let cluster = cluster().await;
    let want = cluster.http.post(CHAT, &hello(&json!({}))).await;
    assert_eq!(want["unused_parameters"], Value::Null);
    let tagged = json!({"role": "user", "content": "hi", "timestamp": 7});
    for (more, names) in [
        (
            json!({"session_id": "s", "typical_p": 0.9, "top_a": 1}),
            json!(["session_id", "typical_p", "top_a"]),
        ),
        (
            json!({"mode": "chat", "seeds": 2, "functions": []}),
            json!(["mode", "seeds", "functions"]),
        ),
        (json!({"reasoning_effort": "high"}), json!(["reasoning_effort"])),
        (json!({"messages": [tagged]}), json!(["messages[].timestamp"])),
        (json!({"stream_options": {"pad": true}}), json!(["stream_options.pad"])),
        (
            json!({"chat_template_kwargs": {"thinking": true}}),
            json!(["chat_template_kwargs.thinking"]),
        ),
        (json!({"user": "u", "stop": [""], "unknown": null}), Value::Null),
    ] {
        let whole = cluster.http.post(CHAT, &hello(&more)).await;
        assert_eq!(whole["choices"][0]["message"], want["choices"][0]["message"]);
        assert_eq!(whole["unused_parameters"], names);
        assert_eq!(cluster.http.stream(CHAT, &hello(&more)).await[0]["unused_parameters"], names);
    }
}

#[tokio::test]
async fn minus_one_leaves_the_seed_and_the_length_open() {
    let cluster = cluster().await;
    let body = hello(&json!({"seed": -1, "max_tokens": -1, "ignore_eos": true}));
    let answers = [cluster.http.post(CHAT, &body).await, cluster.http.post(CHAT, &body).await];
    assert_ne!(answers[0]["seed"], answers[1]["seed"]);
    assert_eq!(answers[0]["usage"]["total_tokens"], 1000);
}

#[tokio::test]
async fn a_special_token_can_be_a_stop_string() {
    let body = hello(&json!({"stop": "<s>", "logit_bias": {"0": 100}}));
    let answer = cluster().await.http.post(CHAT, &body).await;
    assert_eq!(answer["choices"][0]["finish_reason"], "stop");
    assert_eq!(answer["usage"]["completion_tokens"], 1);
}

#[tokio::test]
async fn only_strict_refuses_a_keyword_and_otherwise_the_response_names_it() {
    let cluster = cluster().await;
    let set = json!({"type": "array", "items": {"type": "integer"}, "uniqueItems": true});
    for strict in [None, Some(false)] {
        let answer = cluster.http.post(CHAT, &hello(&format(&set, strict))).await;
        assert_eq!(answer["unused_parameters"], json!(["response_format.uniqueItems"]));
        assert!(answer["choices"][0]["message"]["content"].as_str().unwrap().starts_with('['));
    }
    assert_eq!(cluster.http.try_post(CHAT, &hello(&format(&set, Some(true)))).await.0, 400);

    let mut exact = tool("exact", json!({"type": "object"}));
    exact["function"]["strict"] = true.into();
    let tools = json!([exact, tool("loose", json!({"properties": {"tags": set}}))]);
    for choice in ["auto", "required", "any"] {
        let answer =
            cluster.http.post(CHAT, &hello(&json!({"tools": tools, "tool_choice": choice}))).await;
        assert_eq!(answer["unused_parameters"], json!(["tools.uniqueItems"]));
    }
    cluster.http.post(CHAT, &hello(&json!({"guided_regex": r"[\w-.]+"}))).await;
}

#[tokio::test]
async fn allowed_tools_limit_the_calls_and_leave_the_prompt_as_it_is() {
    let cluster = cluster().await;
    let tools = ["a", "b", "c"].map(|name| tool(name, Value::Null));
    let all = json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false, "n": 16, "max_tokens": 90, "temperature": 50});
    let limit = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1..]}});
    let mut prompts = Vec::new();
    for (body, want) in [(all.clone(), "abc"), (with(&all, &json!({"tool_choice": limit})), "bc")] {
        let answer = cluster.http.post(CHAT, &hello(&body)).await;
        let choices = answer["choices"].as_array().unwrap().iter();
        let names = choices
            .map(|choice| choice["message"]["tool_calls"][0]["function"]["name"].as_str().unwrap());
        assert_eq!(String::from_iter(std::collections::BTreeSet::from_iter(names)), want);
        prompts.push(answer["usage"]["prompt_tokens"].clone());
    }
    assert_eq!(prompts[0], prompts[1]);
}

#[tokio::test]
async fn reasoning_is_set_apart_and_counted_in_either_familys_tags() {
    for (open, close) in [("<think>", "</think>"), ("[THINK]", "[/THINK]")] {
        let mut text =
            assets(Some(format!("Reason in {open}{close}. {{{{ messages[0].content }}}}"))).await;
        // Mistral's are special tokens.
        text.tokenizer =
            text.tokenizer.replace("<|python_tag|>", "[THINK]").replace("[ARGS]", "[/THINK]");
        let tokens = Tokenizer::new(&text).unwrap().encode(
            &format!("{open}One two three{close}Yes indeed"),
            false,
            99,
        );
        let ids = Vec::from_iter(tokens.unwrap().iter().map(|token| token.0).chain([END]));
        let script = move |_| stream::iter([Ok(step(&ids, FinishReason::End))]).boxed();
        let (cluster, _node) = Scripted::cluster(text, script).await;
        let answer = cluster.http.post(CHAT, &hello(&json!({"max_tokens": 50}))).await;
        let message = &answer["choices"][0]["message"];
        assert_eq!([&message["reasoning"], &message["content"]], ["One two three", "Yes indeed"]);
        let usage = &answer["usage"];
        assert_eq!(
            [&usage["completion_tokens_details"]["reasoning_tokens"], &usage["completion_tokens"]],
            [5, 8]
        );
    }
}

#[tokio::test]
async fn a_request_is_only_as_urgent_as_its_key_may_be() {
    let lines = ["plain", "urgent priority=-2", "batch priority=5"].map(String::from);
    let access = Access { users: Keys::open("", &lines, None).unwrap(), admins: None };
    let cluster =
        Cluster::fronted(Disaggregate::Never.into(), |fronts| Fronts { access, ..fronts }).await;
    let seen = Arc::new(Mutex::new(0));
    let priority = Arc::clone(&seen);
    let script = move |request: DecodeRequest| {
        *priority.lock().unwrap() = request.handling.unwrap().priority;
        stream::iter([Ok(step(&[END], FinishReason::End))]).boxed()
    };
    let (cluster, _node) = Scripted::join(cluster, assets(None).await, script).await;
    for (key, asked, want, is_named) in [
        ("plain", i32::MIN, 0, true),
        ("plain", 3, 3, false),
        ("urgent", -9, -2, true),
        ("urgent", -1, -1, false),
        ("urgent", 0, 0, false),
        ("batch", 0, 5, false),
    ] {
        let body = hello(&json!({"priority": asked})).to_string();
        let response = cluster.http.request("POST", CHAT).bearer_auth(key).body(body).send().await;
        let (_, answer) = read(response.unwrap()).await;
        assert_eq!(*seen.lock().unwrap(), want, "{key} asked for {asked}");
        assert_eq!(answer["unused_parameters"] == json!(["priority"]), is_named, "{answer}");
    }
}
