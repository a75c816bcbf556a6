//! The calls and the reasoning of Qwen3.5, DeepSeek and Kimi K2, on every front.

use serde_json::{Value, json};
use tandem_proto::v1::generate_request::Prompt;
use tandem_proto::v1::{Chat, GenerateRequest, Tool};
use tandem_tests::client::message;
use tandem_tests::cluster::Cluster;
use tandem_tests::fixtures;
use tandem_tests::http::with;
use tandem_tests::stand_in::StandIn;

use super::clients::Reply;
use super::promise::conversation;
use super::{CHAT, MESSAGES, RESPONSES, tide};

const ARGUMENTS: [&str; 2] = [r#"{"port": "Oban"}"#, r#"{"port": "Wick"}"#];

/// Reasoning and two calls, in the format of the template that wrote `prompt`.
fn answer(prompt: &str) -> String {
    if prompt.contains("<function=") {
        let call = |port| {
            format!(
                "<tool_call>\n<function=tide>\n<parameter=port>\n{port}\n</parameter>\n</function>\n</tool_call>"
            )
        };
        format!("Hm.\n</think>\n\n{}\n{}", call("Oban"), call("Wick"))
    } else if prompt.contains("<｜User｜>") {
        let calls = ARGUMENTS.map(|text| {
            format!("<｜tool▁call▁begin｜>tide<｜tool▁sep｜>{text}<｜tool▁call▁end｜>")
        });
        format!("Hm.</think><｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>", calls.concat())
    } else {
        let calls = ARGUMENTS.map(|text| {
            format!("<|tool_call_begin|>functions.tide:0<|tool_call_argument_begin|>{text}<|tool_call_end|>")
        });
        format!(
            "<think>Hm.</think><|tool_calls_section_begin|>{}<|tool_calls_section_end|>",
            calls.concat()
        )
    }
}

/// A question that has to be answered with reasoning and calls, in up to `tokens`.
fn question(route: &str, tokens: u64) -> Value {
    let messages = json!([{"role": "user", "content": [{"type": "text", "text": "When?"}]}]);
    let body = match route {
        CHAT => json!({"messages": messages, "tool_choice": "required", "max_tokens": tokens}),
        RESPONSES => {
            json!({"input": messages, "tool_choice": "required", "max_output_tokens": tokens})
        }
        _ => json!({"messages": messages, "tool_choice": {"type": "any"}, "max_tokens": tokens}),
    };
    let thinking = json!({"thinking": true});
    with(&body, &json!({"tools": [tide(route)], "seed": 1, "chat_template_kwargs": thinking}))
}

fn grpc_question(tokens: u64) -> GenerateRequest {
    let tool = Tool {
        name: "tide".into(),
        description: Some("High water".into()),
        parameters: tide(RESPONSES)["parameters"].to_string(),
        ..Tool::default()
    };
    let chat = Chat {
        messages: vec![message("user", "When?")],
        tools: vec![tool],
        thinking: Some(true),
        ..Chat::default()
    };
    GenerateRequest {
        prompt: Some(Prompt::Chat(chat)),
        max_tokens: Some(tokens as u32),
        seed: Some(1),
        return_prompt_token_ids: true,
        ..GenerateRequest::default()
    }
}

/// `history` is what the prompt has to show of an earlier round.
async fn check(template: &str, history: &str) {
    let model = StandIn::join(Cluster::empty().await, fixtures::template(template), answer).await;
    let Cluster { client, http, .. } = &model.cluster;
    let whole = Reply::of_grpc(client.generate(grpc_question(500)).await);
    assert_eq!((&*whole.reasoning, &*whole.text), ("Hm.", ""));
    let calls = Vec::from_iter(whole.calls.iter().map(|[_, name, text]| [&**name, &**text]));
    assert_eq!(calls, ARGUMENTS.map(|text| ["tide", text]));

    let mut tokens = whole.output_tokens;
    let mut cut = whole.clone();
    while cut.calls[1][2].contains("Wick") {
        tokens -= 1;
        cut = Reply::of_grpc(client.generate(grpc_question(tokens)).await);
    }
    assert!(cut.is_cut_off && ARGUMENTS[1].starts_with(&cut.calls[1][2]), "{cut:?}");

    for route in [CHAT, RESPONSES, MESSAGES] {
        assert_eq!(Reply::streamed(http, route, &question(route, 500)).await, whole, "{route}");
        let mut want = cut.clone();
        if route == MESSAGES {
            want.calls[1][2] = json!({"arguments": cut.calls[1][2]}).to_string();
        }
        assert_eq!(Reply::streamed(http, route, &question(route, tokens)).await, want, "{route}");
        http.post(route, &conversation(route)).await;
        let prompt = model.turns().pop().unwrap().prompt;
        assert!(prompt.contains(history), "{route}: {prompt}");
    }

    // The call that was cut off comes back, and so does an agent's late system message.
    let mut body = conversation(CHAT);
    body["messages"][2]["tool_calls"][1]["function"]["arguments"] = cut.calls[1][2].clone().into();
    body["messages"].as_array_mut().unwrap().push(json!({"role": "system", "content": "Go on."}));
    http.post(CHAT, &body).await;
    let prompt = model.turns().pop().unwrap().prompt;
    assert!(prompt.contains(&cut.calls[1][2]) && prompt.contains("Go on."), "{prompt}");
}

#[tokio::test]
async fn qwen3_5_reasons_and_calls() {
    check("qwen_xml", "<function=tide>\n<parameter=port>\nWick\n</parameter>").await;
}

#[tokio::test]
async fn deepseek_reasons_and_calls() {
    check("deepseek", r#"tide<｜tool▁sep｜>{"port": "Wick"}<｜tool▁call▁end｜>"#).await;
}

#[tokio::test]
async fn kimi_reasons_and_calls() {
    check("kimi", "functions.tide:0 gave a</s><s>tool:functions.tide:1 gave b").await;
}
