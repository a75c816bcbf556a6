//! Conversations as OpenAI's clients send them, against what transformers renders.

use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};
use tandem_tests::cluster::Cluster;
use tandem_tests::fixtures;
use tandem_tests::scripted::{Scripted, assets};

async fn cluster(template: Option<String>) -> (Cluster, Scripted) {
    Scripted::cluster(assets(template).await, |_| stream::empty().boxed()).await
}

/// The prompt's text, or the error.
async fn render(cluster: &Cluster, body: &Value) -> Result<String, Value> {
    let (200, tokenized) = cluster.http.try_post("/tokenize", body).await else {
        return Err(cluster.http.try_post("/tokenize", body).await.1["error"].take());
    };
    let text = cluster.http.post("/detokenize", &json!({"tokens": tokenized["tokens"]})).await;
    Ok(text["prompt"].as_str().unwrap().into())
}

/// `TEST_TEMPLATES` names another folder that `make_templates.py --folder` has rendered.
#[tokio::test]
async fn templates_render_as_in_transformers() {
    let folder = std::env::var_os("TEST_TEMPLATES").map_or(fixtures::path("templates"), Into::into);
    let fixture: Value =
        serde_json::from_slice(&std::fs::read(folder.join("rendered.json")).unwrap()).unwrap();
    let mut wrong = 0;
    let mut compared = 0;
    for (file, rendered) in fixture["rendered"].as_object().unwrap() {
        let (cluster, _node) =
            cluster(Some(std::fs::read_to_string(folder.join(file)).unwrap())).await;
        for (body, want) in
            fixture["conversations"].as_array().unwrap().iter().zip(rendered.as_array().unwrap())
        {
            let mut body = body.clone();
            // Tandem would describe the tools in the system message.
            if want["ignores_tools"] == true {
                body["tool_choice"] = "none".into();
            }
            let got = render(&cluster, &body).await;
            let is_right = match (&got, want["text"].as_str()) {
                (Ok(got), Some(want)) => got == want,
                (Err(error), None) => error["param"] == "messages",
                _ => false,
            };
            if !is_right {
                println!("{file}\n got: {}\nwant: {want}", json!(got));
            }
            wrong += usize::from(!is_right);
            compared += 1;
        }
    }
    assert!(wrong == 0 && compared >= 40, "{wrong} of {compared} differ");
}

#[tokio::test]
async fn parts_roles_and_foreign_call_ids_are_put_as_the_template_wants_them() {
    let (cluster, _node) = cluster(Some(fixtures::template("mistral"))).await;
    let call = json!({"id": "call_from_elsewhere", "type": "function", "function": {"name": "f", "arguments": ""}});
    let messages = json!([
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}], "name": null},
        {"role": "assistant", "content": null, "tool_calls": [call], "refusal": null, "annotations": []},
        {"role": "tool", "content": "3", "tool_call_id": "call_from_elsewhere"},
    ]);
    let text = render(&cluster, &json!({"messages": messages})).await.unwrap();
    let id = &text.split_once(r#""id": ""#).unwrap().1[..9];
    let call = format!(r#"[TOOL_CALLS][{{"name": "f", "arguments": {{}}, "id": "{id}"}}]"#);
    assert_eq!(
        text,
        format!(
            "<s>[INST]Be brief.\n\nOne\ntwo[/INST]{call}[TOOL_RESULTS]3 for {id}[/TOOL_RESULTS]"
        )
    );

    let refusal = render(&cluster, &json!({"messages": [messages[0]]})).await.unwrap_err();
    assert!(refusal["message"].as_str().unwrap().contains("Somebody has to ask something"));
}

#[tokio::test]
async fn a_template_that_knows_no_tools_is_told_of_them_in_its_messages() {
    let (cluster, _node) = cluster(None).await;
    let call = json!({"id": "1", "type": "function", "function": {"name": "tide", "arguments": r#"{"port":"Oban"}"#}});
    let mut body = json!({
        "tools": [{"type": "function", "function": {"name": "tide", "description": "{{ 6 * 7 }}"}}],
        "messages": [
            {"role": "user", "content": "When?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "09:12", "tool_call_id": "1"},
        ],
    });
    let text = render(&cluster, &body).await.unwrap();
    for part in [
        r#"{"name": "tide", "description": "{{ 6 * 7 }}"}"#,
        "assistant\n<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"port\": \"Oban\"}}\n</tool_call><|im_end|>",
        "user\n<tool_response>\n09:12\n</tool_response><|im_end|>",
    ] {
        assert!(text.contains(part), "{text}");
    }
    body["tool_choice"] = "none".into();
    assert!(!render(&cluster, &body).await.unwrap().contains("description"));
}

#[tokio::test]
async fn the_start_token_comes_once_and_stored_padding_and_truncation_are_ignored() {
    let mut text = assets(Some("{{ bos_token }}{{ messages[0].content }}".into())).await;
    let mut tokenizer: Value = serde_json::from_str(&text.tokenizer).unwrap();
    let start = json!({"SpecialToken": {"id": "<s>", "type_id": 0}});
    let rest = json!({"Sequence": {"id": "A", "type_id": 0}});
    tokenizer["post_processor"] = json!({"type": "TemplateProcessing", "single": [start, rest], "pair": [rest],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [49_152], "tokens": ["<s>"]}}});
    tokenizer["truncation"] =
        json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"});
    tokenizer["padding"] = json!({"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<s>"});
    text.tokenizer = tokenizer.to_string();
    let (cluster, _node) = Scripted::cluster(text, |_| stream::empty().boxed()).await;
    for body in [
        json!({"prompt": "a b c d"}),
        json!({"messages": [{"role": "user", "content": "a b c d"}]}),
    ] {
        assert_eq!(render(&cluster, &body).await.unwrap(), "<s>a b c d");
    }
}

#[tokio::test]
async fn a_call_that_was_cut_off_does_not_block_later_turns() {
    let source = "{% for m in messages %}{% for call in m.tool_calls or [] %}<tool_call>\
                  {% for name, value in call.function.arguments.items() %}{{ name }}: {{ value }}\
                  {% endfor %}{% endfor %}{% endfor %}";
    let (cluster, _node) = cluster(Some(source.into())).await;
    let call = json!({"function": {"name": "tide", "arguments": r#"{"port": "Ob"#}});
    let body = json!({"messages": [{"role": "assistant", "tool_calls": [call]}]});
    assert_eq!(render(&cluster, &body).await.unwrap(), r#"<tool_call>arguments: {"port": "Ob"#);
}

#[tokio::test]
async fn a_template_that_takes_one_call_a_message_gets_them_one_by_one() {
    let source = "{% for m in messages if m.tool_calls %}{{ raise_exception('one') if m.tool_calls[1] }}\
                  <tool_call>{{ m.tool_calls[0].function.name }}{% endfor %}";
    let (cluster, _node) = cluster(Some(source.into())).await;
    let calls = ["a", "b"].map(|name| json!({"function": {"name": name}}));
    let body = json!({"messages": [{"role": "assistant", "tool_calls": calls}]});
    assert_eq!(render(&cluster, &body).await.unwrap(), "<tool_call>a<tool_call>b");
}
