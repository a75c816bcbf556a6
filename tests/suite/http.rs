//! The HTTP front as a client sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};
use tandem_proto::v1::{FinishReason, GenerateRequest, Sampling};
use tandem_tests::client::{chat, sampled};
use tandem_tests::cluster::{Cluster, SETTINGS};
use tandem_tests::http::with;
use tandem_tests::scripted::{Scripted, assets, step};
use tandem_tests::tiny::Tiny;
use tonic::Status;

const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";

async fn cluster() -> Cluster {
    Cluster::drafting(Tiny::default().write().path(), SETTINGS).await
}

fn hello() -> Value {
    json!({"messages": [{"role": "user", "content": "hello there, and good morning"}], "seed": 3, "max_tokens": 30, "ignore_eos": true})
}

/// A field of one choice in every chunk, joined.
fn joined(chunks: &[Value], index: usize, pointer: &str) -> Value {
    let own =
        chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|choice| choice["index"] == index);
    let values = Vec::from_iter(
        own.filter_map(|choice| choice.pointer(pointer)).filter(|value| !value.is_null()),
    );
    match values[0] {
        Value::String(_) => {
            String::from_iter(values.iter().map(|text| text.as_str().unwrap())).into()
        }
        _ => values.iter().flat_map(|items| items.as_array().unwrap().clone()).collect(),
    }
}

#[tokio::test]
async fn both_fronts_give_one_answer_with_every_setting() {
    let cluster = cluster().await;
    let settings = json!({"temperature": 0.9, "top_k": 30, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.1, "presence_penalty": 0.4,
        "frequency_penalty": 0.2, "logit_bias": {"40": 3}, "max_tokens": 1, "max_completion_tokens": 200, "return_token_ids": true});
    let answer = cluster.http.post(CHAT, &with(&hello(), &settings)).await;
    let sampling = Sampling {
        temperature: Some(0.9),
        top_k: Some(30),
        top_p: Some(0.95),
        min_p: Some(0.01),
        repetition_penalty: Some(1.1),
        presence_penalty: 0.4,
        frequency_penalty: 0.2,
    };
    let request = GenerateRequest {
        sampling: Some(sampling),
        logit_bias: [(40, 3.0)].into(),
        ..sampled(chat("hello there, and good morning"), 200, 3)
    };
    let want = cluster.client.generate(request).await;
    let choice = &answer["choices"][0];
    assert_eq!(choice["token_ids"], Value::from_iter(want.tokens.iter().map(|token| token.id)));
    assert_eq!(
        (&choice["message"]["content"], &choice["finish_reason"]),
        (&json!(want.text), &json!("length"))
    );
    assert_eq!(
        (&answer["system_fingerprint"], &answer["seed"]),
        (&json!(want.started.unwrap().system_fingerprint), &json!(3))
    );
    let served = &choice["tandem"];
    assert_eq!(
        [&served["prefill_node"], &served["decode_node"]],
        [0, 1].map(|node| &cluster.nodes[node].member().id.0)
    );
    assert!(served["accept_length"].as_f64() > Some(2.0));
}

#[tokio::test]
async fn a_chat_stream_adds_up_to_the_whole_answer_and_its_usage() {
    let cluster = cluster().await;
    let body = with(
        &hello(),
        &json!({"n": 3, "logprobs": true, "top_logprobs": 2, "stream_options": {"include_usage": true}}),
    );
    let whole = cluster.http.post(CHAT, &body).await;
    let chunks = cluster.http.stream(CHAT, &body).await;
    for (index, choice) in whole["choices"].as_array().unwrap().iter().enumerate() {
        assert_eq!(joined(&chunks, index, "/delta/content"), choice["message"]["content"]);
        assert_eq!(joined(&chunks, index, "/logprobs/content"), choice["logprobs"]["content"]);
        assert_eq!(
            (joined(&chunks, index, "/delta/role"), joined(&chunks, index, "/finish_reason")),
            (json!("assistant"), json!("length"))
        );
    }
    let usage = |cached| json!({"prompt_tokens": 47, "completion_tokens": 90, "total_tokens": 137, "prompt_tokens_details": {"cached_tokens": cached}, "completion_tokens_details": {"reasoning_tokens": 0}});
    let (last, others) = chunks.split_last().unwrap();
    assert_eq!(
        [&whole["usage"], &last["usage"], &last["choices"]],
        [&usage(0), &usage(32), &json!([])]
    );
    assert!(
        others
            .iter()
            .all(|chunk| chunk.get("usage") == Some(&Value::Null) && chunk["id"] == last["id"])
    );
    assert!(
        cluster.http.stream(CHAT, &hello()).await.iter().all(|chunk| chunk.get("usage").is_none())
    );
}

#[tokio::test]
async fn completions_take_every_kind_of_prompt_and_echo_it_with_its_logprobs() {
    let cluster = cluster().await;
    let ids = cluster
        .http
        .post("/tokenize", &json!({"prompt": "café au lait, s'il vous plait"}))
        .await["tokens"]
        .take();
    let body = json!({"prompt": ["café au lait, s'il vous plait", "b"], "seed": 1, "echo": true, "logprobs": 2, "logit_bias": {"0": -100, "1": -100, "3": -100, "4": -100}});
    let whole = cluster.http.post(TEXT, &body).await;
    let chunks = cluster.http.stream(TEXT, &body).await;
    let choice = &whole["choices"][0];
    let logprobs = &whole["choices"][0]["logprobs"];
    for pointer in [
        "/text",
        "/logprobs/tokens",
        "/logprobs/token_logprobs",
        "/logprobs/top_logprobs",
        "/logprobs/text_offset",
    ] {
        assert_eq!(Some(&joined(&chunks, 0, pointer)), choice.pointer(pointer), "{pointer}");
    }
    assert_eq!(
        (&whole["usage"]["prompt_tokens"], &whole["usage"]["completion_tokens"]),
        (&json!(31), &json!(32))
    );
    assert!(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
    assert_eq!([&logprobs["tokens"][3], &logprobs["tokens"][4]], [r"bytes:\xc3", r"bytes:\xa9"]);
    let text = Vec::from_iter(choice["text"].as_str().unwrap().chars());
    for at in 5..46 {
        let token = logprobs["tokens"][at].as_str().unwrap();
        assert_eq!(text[logprobs["text_offset"][at].as_u64().unwrap() as usize].to_string(), token);
        assert_eq!(logprobs["top_logprobs"][at][token], logprobs["token_logprobs"][at]);
    }
    for prompt in [ids.clone(), json!([ids]), body["prompt"][0].clone()] {
        let same = cluster.http.post(TEXT, &with(&body, &json!({"prompt": prompt}))).await;
        assert_eq!(
            [&same["choices"][0]["text"], &same["choices"][0]["logprobs"]],
            [&choice["text"], logprobs]
        );
    }
    let bare =
        cluster.http.post(TEXT, &json!({"prompt": "ab", "echo": true, "max_tokens": 0})).await;
    assert_eq!(
        [&bare["choices"][0]["text"], &bare["choices"][0]["logprobs"]],
        [&json!("ab"), &Value::Null]
    );
}

#[tokio::test]
async fn null_neutral_values_and_labels_change_nothing() {
    let cluster = cluster().await;
    let mut unset = json!({"top_k": -1, "best_of": 1, "use_beam_search": false, "length_penalty": 1.0, "user": "u", "max_tokens": 30.0,
        "response_format": {"type": "text"}, "tools": [], "tool_choice": "auto", "stop": [], "logit_bias": {}, "reasoning_effort": "none"});
    for name in [
        "model",
        "n",
        "temperature",
        "top_p",
        "logprobs",
        "top_logprobs",
        "stream",
        "stream_options",
        "functions",
        "audio",
        "anything",
    ] {
        unset[name] = Value::Null;
    }
    let body = format!("\u{feff}{:#}\r\n", with(&hello(), &unset));
    let (_, answer) = tandem_tests::http::read(cluster.http.send(CHAT, body).await).await;
    assert_eq!(
        answer["choices"][0]["message"],
        cluster.http.post(CHAT, &hello()).await["choices"][0]["message"]
    );

    let drawn = cluster.http.post(CHAT, &with(&hello(), &json!({"seed": null}))).await;
    let again = cluster.http.post(CHAT, &with(&hello(), &json!({"seed": drawn["seed"]}))).await;
    assert_eq!(drawn["choices"][0]["message"], again["choices"][0]["message"]);
    cluster.http.post(CHAT, &with(&hello(), &json!({"seed": -1}))).await;
}

#[tokio::test]
async fn health_and_models_follow_the_nodes() {
    let mut cluster = cluster().await;
    let listed = cluster.http.get("/v1/models").await.1;
    let name = cluster.client.nodes().await.remove(0).model;
    assert_eq!(
        (&listed["data"][0]["id"], &listed["data"][0]["max_model_len"]),
        (&json!(name), &json!(512))
    );
    assert_eq!(
        cluster.http.get(&format!("/v1/models/{name}")).await,
        (200, listed["data"][0].clone())
    );
    assert_eq!(cluster.http.get("/health").await.0, 200);

    cluster.nodes.pop().unwrap().stop().await;
    cluster.router.wait_for_nodes(1).await;
    assert_eq!(
        (cluster.http.get("/health").await.0, &cluster.http.get("/v1/models").await.1["data"]),
        (503, &json!([]))
    );
    assert_eq!(cluster.http.try_post(CHAT, &with(&hello(), &json!({"stream": true}))).await.0, 503);
}

#[tokio::test]
async fn a_stream_that_waits_sends_keep_alives_and_no_chunk_before_its_first_token() {
    let (cluster, _node) =
        Scripted::cluster(assets(None).await, |_| stream::pending().boxed()).await;
    let mut response =
        cluster.http.send(CHAT, with(&hello(), &json!({"stream": true})).to_string()).await;
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    let mut text = Vec::new();
    while text.len() < 42 {
        text.extend(response.chunk().await.unwrap().unwrap());
    }
    assert_eq!(text[..42], *": keep-alive\n\n".repeat(3).as_bytes());
}

#[tokio::test]
async fn a_stream_that_fails_says_so_and_minus_infinity_is_valid_json() {
    let mut first = step(&[100], FinishReason::Unspecified);
    first.tokens[0].top =
        vec![tandem_proto::v1::Token { logprob: f32::NEG_INFINITY, ..Default::default() }];
    let script = move |request: tandem_proto::internal::DecodeRequest| {
        let steps = [Ok(first.clone()), Err(Status::unavailable("it broke"))];
        stream::iter(steps).skip(request.output_token_ids.len()).boxed()
    };
    let (cluster, _node) = Scripted::cluster(assets(None).await, script).await;
    let body = with(&hello(), &json!({"logprobs": true, "top_logprobs": 1}));
    let text = cluster
        .http
        .send(CHAT, with(&body, &json!({"stream": true})).to_string())
        .await
        .text()
        .await
        .unwrap();
    let events = text.lines().filter_map(|line| line.strip_prefix("data: "));
    let events: Vec<Value> = events.map(|json| serde_json::from_str(json).unwrap()).collect();
    let [chunk, failure] = &events[..] else { panic!("{text}") };
    assert_eq!(
        chunk["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]["logprob"],
        -9999.0
    );
    assert!(failure["error"]["message"].as_str().unwrap().contains("it broke"));
    assert_eq!(cluster.http.try_post(CHAT, &body).await.0, 503);
}

#[tokio::test]
async fn a_client_that_hangs_up_ends_all_its_answers() {
    let cluster = Cluster::slow().await;
    for (round, streams) in [(1, true), (2, false)] {
        let body = json!({"prompt": "hello", "n": 2, "max_tokens": 20_000, "ignore_eos": true, "stream": streams}).to_string();
        tokio::select! {
            _ = async { cluster.http.send(TEXT, body).await.bytes().await } => panic!("it ended too soon"),
            _ = cluster.client.wait_until("both run", |nodes| nodes[0].running == 2) => {}
        }
        let nodes = cluster.client.wait_until_idle(3 * round).await;
        assert!(nodes[0].totals.unwrap().generated_tokens < 40_000, "generation ran on");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_reader_that_has_stopped_holds_up_nobody_and_loses_nothing() {
    const STEPS: usize = 100_000;
    let taken = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&taken);
    let script = move |request: tandem_proto::internal::DecodeRequest| {
        let steps = std::iter::repeat_n(
            step(&[100], FinishReason::Unspecified),
            request.max_tokens as usize - 1,
        );
        let counter = Arc::clone(&counter);
        let counted = steps.inspect(move |_| _ = counter.fetch_add(1, Ordering::Relaxed));
        stream::iter(counted.chain([step(&[100], FinishReason::Length)])).map(Ok).boxed()
    };
    let (cluster, _node) = Scripted::cluster(assets(None).await, script).await;
    let body = |max_tokens| json!({"prompt": "a", "max_tokens": max_tokens, "logprobs": 0, "stream": true});
    let stalled = cluster.http.send(TEXT, body(STEPS).to_string()).await;
    let mut before = 0;
    // Until every buffer on the way is full.
    while before == 0 || before != taken.load(Ordering::Relaxed) {
        before = taken.load(Ordering::Relaxed);
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
    assert!(before < STEPS - 1, "nothing held the node back");
    for _ in 0..5 {
        assert_eq!(cluster.http.stream(TEXT, &body(500)).await.len(), 501);
    }
    assert_eq!(stalled.text().await.unwrap().matches("data: ").count(), STEPS + 2);
}

#[tokio::test]
async fn choices_open_in_order_whichever_has_a_token_first() {
    // Choice 1 waits for the end of choice 2.
    let (third_has_ended, wait) = tokio::sync::watch::channel(false);
    let script = move |request: tandem_proto::internal::DecodeRequest| {
        let mut wait = wait.clone();
        let only = async move {
            wait.wait_for(|has_ended| *has_ended || request.choice != 1).await.unwrap();
            Ok(step(&[100], FinishReason::Length))
        };
        stream::once(only).boxed()
    };
    let (cluster, _node) = Scripted::cluster(assets(None).await, script).await;
    let mut response =
        cluster.http.send(CHAT, with(&hello(), &json!({"n": 3, "stream": true})).to_string()).await;
    let mut text = String::new();
    while let Some(bytes) = response.chunk().await.unwrap() {
        text += str::from_utf8(&bytes).unwrap();
        third_has_ended.send_replace(text.contains(r#""index":2"#));
    }
    let chunks = text
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    let opened = chunks
        .map(|mut chunk| chunk["choices"][0].take())
        .filter(|choice| choice["delta"]["role"] == "assistant");
    assert_eq!(Value::from_iter(opened.map(|choice| choice["index"].clone())), json!([0, 1, 2]));
}

#[tokio::test]
async fn a_schema_that_is_not_strict_may_have_keywords_that_cannot_be_enforced() {
    let schema = json!({"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1, "uniqueItems": true});
    let format = json!({"type": "json_schema", "json_schema": {"schema": schema, "strict": false}});
    let body = with(
        &hello(),
        &json!({"response_format": format, "ignore_eos": false, "max_tokens": 99, "top_p": 0}),
    );
    let content =
        cluster().await.http.post(CHAT, &body).await["choices"][0]["message"]["content"].take();
    assert_eq!(serde_json::from_str::<Value>(content.as_str().unwrap()).unwrap(), json!([1]));
}
