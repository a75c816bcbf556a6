//! What Messages has of its own.

use serde_json::{Value, json};
use tandem_tests::cluster::{Cluster, SETTINGS};
use tandem_tests::http::with;
use tandem_tests::tiny::Tiny;

use super::{MESSAGES, call, parrot, saying, tide};

#[tokio::test]
async fn blocks_and_stop_reasons() {
    let model = parrot().await;
    let ask = async |text: &str, more: Value| {
        let body = with(&saying(MESSAGES, text), &json!({"tools": [tide(MESSAGES)]}));
        model.cluster.http.post(MESSAGES, &with(&body, &more)).await
    };
    let text = format!("<think>Hm.</think>So.\n{}", call("tide", r#"{"port": "Oban"}"#));
    let whole = ask(&text, json!({})).await;
    let id = &whole["content"][2]["id"];
    let blocks = json!([
        {"type": "thinking", "thinking": "Hm.", "signature": "unsigned"},
        {"type": "text", "text": "So."},
        {"type": "tool_use", "id": id, "name": "tide", "input": {"port": "Oban"}},
    ]);
    assert_eq!((&whole["content"], &whole["stop_reason"]), (&blocks, &json!("tool_use")));

    let length = whole["usage"]["output_tokens"].as_u64().unwrap();
    let cut = ask(&text, json!({"max_tokens": length - 5})).await;
    assert_eq!(cut["stop_reason"], "max_tokens");
    assert!(
        cut["content"][2]["input"]["arguments"].as_str().unwrap().starts_with("{\"port"),
        "{cut}"
    );
    let stopped = ask("a, b", json!({"stop_sequences": [","]})).await;
    assert_eq!(["stop_reason", "stop_sequence"].map(|m| &stopped[m]), ["stop_sequence", ","]);
    assert_eq!(ask("a", json!({})).await["stop_reason"], "end_turn");
}

#[tokio::test]
async fn switches_a_prefill_and_a_failed_result_reach_the_prompt() {
    let model = parrot().await;
    let user = json!({"role": "user", "content": "?"});
    let failed =
        json!({"type": "tool_result", "tool_use_id": "a", "content": "no", "is_error": true});
    for (more, ending) in [
        (json!({"thinking": {"type": "disabled"}}), "<think></think>\n"),
        (json!({"thinking": {"type": "adaptive"}}), "assistant\n"),
        (
            json!({"messages": [user, {"role": "assistant", "content": "It is"}]}),
            "assistant\nIt is",
        ),
        (
            json!({"messages": [{"role": "user", "content": [failed]}]}),
            "Error: no</tool_response></s>\n<s>assistant\n",
        ),
    ] {
        model.cluster.http.post(MESSAGES, &with(&json!({"messages": [user]}), &more)).await;
        let prompt = model.turns().pop().unwrap().prompt;
        assert!(prompt.ends_with(ending), "{prompt:?}");
    }
}

#[tokio::test]
async fn turns_keep_their_prefix_behind_a_billing_line_and_later_system_messages() {
    let model = parrot().await;
    let http = &model.cluster.http;
    let request = |number: u32, messages: &[Value]| {
        let billing = format!("x-anthropic-billing-header: cc_version=2; cch={number};");
        let rules = json!({"type": "text", "text": "Be brief. ".repeat(200), "cache_control": {"type": "ephemeral"}});
        json!({
            "system": [{"type": "text", "text": billing}, rules],
            "messages": messages,
            "tools": [tide(MESSAGES), {"type": "web_search_20250305", "name": "web_search", "max_uses": 1}],
            "thinking": {"type": "enabled", "budget_tokens": 1024},
            "metadata": {"user_id": number},
        })
    };
    let say = |role: &str, text: &str| json!({"role": role, "content": text});
    let messages =
        [say("user", "«A.»"), say("assistant", "A."), say("system", "Later."), say("user", "«B.»")];
    let first = http.post(MESSAGES, &request(1, &messages[..1])).await;
    assert_eq!(
        first["unused_parameters"],
        json!(["tools[].web_search_20250305", "thinking.budget_tokens"])
    );
    let events = http.events(MESSAGES, &request(2, &messages)).await;
    let [before, turn] = &model.turns()[..] else { panic!() };
    assert!(turn.prompt.starts_with(&before.prompt) && !turn.prompt.contains("billing"));
    assert!(turn.cached + 16 > before.tokens, "{turn:?}");
    let usage = &events[events.len() - 2]["usage"];
    assert_eq!(usage["cache_read_input_tokens"], turn.cached);
    assert_eq!(usage["input_tokens"], turn.tokens - turn.cached);
}

#[tokio::test]
async fn max_tokens_may_pass_the_context_but_the_prompt_may_not() {
    let cluster =
        Cluster::plain(Tiny { context: 64, ..Tiny::default() }.write().path(), SETTINGS).await;
    let more = json!({"max_tokens": 32_000, "ignore_eos": true});
    let answer = cluster.http.post(MESSAGES, &with(&saying(MESSAGES, "a"), &more)).await;
    assert_eq!(answer["stop_reason"], "model_context_window_exceeded");
    let tokens =
        ["input_tokens", "output_tokens"].map(|name| answer["usage"][name].as_u64().unwrap());
    assert_eq!(tokens[0] + tokens[1], 64);
    let long = with(&saying(MESSAGES, &"a".repeat(64)), &more);
    let (status, answer) = cluster.http.try_post(MESSAGES, &long).await;
    let message = answer["error"]["message"].as_str().unwrap();
    assert!(status == 400 && message.starts_with("prompt is too long"), "{answer}");
    assert!(
        cluster.http.post("/v1/messages/count_tokens", &long).await["input_tokens"].as_u64()
            > Some(64)
    );
}

#[tokio::test]
async fn a_streamed_input_is_always_an_object_unless_its_tool_asks_for_it_early() {
    let model = parrot().await;
    let pieces = async |arguments: &str, eager: bool| {
        let tool = with(&tide(MESSAGES), &json!({"eager_input_streaming": eager}));
        let body = with(&saying(MESSAGES, &call("tide", arguments)), &json!({"tools": [tool]}));
        let events = model.cluster.http.events(MESSAGES, &body).await;
        let pieces = events.iter().filter_map(|event| event["delta"]["partial_json"].as_str());
        Vec::from_iter(pieces.filter(|piece| !piece.is_empty()).map(String::from))
    };
    for broken in [r#"{"port": "\d+"}"#, "[1]"] {
        assert_eq!(pieces(broken, false).await, [json!({"arguments": broken}).to_string()]);
    }
    let arguments = r#"{"port": "Oban"}"#;
    let early = pieces(arguments, true).await;
    assert!(early.len() > 1 && early.concat() == arguments);
}

#[tokio::test]
async fn turns_of_one_role_are_one_and_cleared_instructions_are_gone() {
    let model = parrot().await;
    let prompt = async |messages: Value| {
        model.cluster.http.post(MESSAGES, &json!({"messages": messages})).await;
        model.turns().pop().unwrap().prompt
    };
    let say = |role: &str, content: Value| json!({"role": role, "content": content});
    let [a, b] = ["a", "b"].map(|text| json!({"type": "text", "text": text}));
    let used = json!({"type": "tool_use", "id": "c", "name": "tide", "input": {}});
    let found = json!({"type": "tool_result", "tool_use_id": "c", "content": [{"type": "tool_reference", "tool_name": "now"}]});
    let once =
        |text: &str| json!({"role": "system", "content": text, "clear_at": "next_user_message"});
    let divided = json!([
        say("user", json!([a])),
        say("system", json!([])),
        say("user", json!([b])),
        once("Gone."),
        say("assistant", json!([a, used])),
        say("assistant", json!([b])),
        say("user", json!([found])),
        once("Kept."),
    ]);
    let joined = json!([
        say("user", json!("a\nb")),
        say("assistant", json!([{"type": "text", "text": "ab"}, used])),
        say("user", json!([with(&found, &json!({"content": "now"}))])),
        say("system", json!("Kept.")),
    ]);
    assert_eq!(prompt(divided).await, prompt(joined).await);
}
