//! What Responses has of its own.

use serde_json::{Value, json};
use tandem_tests::http::with;

use super::clients::Reply;
use super::{RESPONSES, call, parrot, saying, tide};

/// The items, without the ids that are drawn anew.
fn items(response: &Value) -> Value {
    let items = response["output"].as_array().unwrap().iter();
    items.map(|item| with(item, &json!({"id": null}))).collect()
}

#[tokio::test]
async fn events_come_in_order_and_add_up_to_the_whole_response() {
    let model = parrot().await;
    let http = &model.cluster.http;
    let text = format!("<think>Hm.</think>So.\n{}\nDone.", call("tide", "{}"));
    let body = with(&saying(RESPONSES, &text), &json!({"tools": [tide(RESPONSES)], "store": true}));
    let events = http.events(RESPONSES, &body).await;
    let mut names =
        Vec::from_iter(events.iter().map(|e| &e["type"].as_str().unwrap()["response.".len()..]));
    names.dedup();
    let item = |inner: &str| format!("output_item.added {inner} output_item.done");
    let part = |kind: &str| {
        item(&format!("content_part.added {kind}.delta {kind}.done content_part.done"))
    };
    let arguments = item("function_call_arguments.delta function_call_arguments.done");
    let all =
        [part("reasoning_text"), part("output_text"), arguments, part("output_text")].join(" ");
    assert_eq!(names.join(" "), format!("created in_progress {all} completed"));

    let whole = http.post(RESPONSES, &body).await;
    assert_eq!(items(&whole), items(&events[events.len() - 1]["response"]));
    assert_eq!((&whole["tools"], &whole["store"]), (&body["tools"], &json!(false)));
    assert_eq!(whole["unused_parameters"], Value::Null);
    let turn = model.turns().pop().unwrap();
    let usage = &whole["usage"];
    assert!(turn.cached > 0 && usage["input_tokens_details"]["cached_tokens"] == turn.cached);
    assert_eq!(usage["input_tokens"], turn.tokens);
    assert_eq!(usage["output_tokens_details"]["reasoning_tokens"], 5);
}

#[tokio::test]
async fn namespaces_and_custom_tools_come_back_as_they_were_declared() {
    let model = parrot().await;
    let http = &model.cluster.http;
    let format =
        json!({"type": "grammar", "syntax": "lark", "definition": "start: (\"+\" /.*/ \"\\n\")+"});
    let tools = json!([
        {"type": "namespace", "name": "sea", "description": "Of the sea.", "tools": [tide(RESPONSES)]},
        {"type": "custom", "name": "patch", "format": format},
        {"type": "web_search", "external_web_access": false},
    ]);
    let input = "+\"é\"\\\n+🦀\n";
    let patch = |input: &str| call("patch", &format!("{{\"input\": {}}}", json!(input)));
    let ask = |text: &str| with(&saying(RESPONSES, text), &json!({"tools": tools}));
    let body = ask(&[call("sea__tide", "{}"), patch(input)].join("\n"));
    let whole = http.post(RESPONSES, &body).await;
    let [function, custom] = [0, 1].map(|index| &whole["output"][index]);
    assert_eq!(
        ["type", "namespace", "name"].map(|m| &function[m]),
        ["function_call", "sea", "tide"]
    );
    assert_eq!(["type", "name", "input"].map(|m| &custom[m]), ["custom_tool_call", "patch", input]);
    assert_eq!(whole["unused_parameters"], json!(["tools[].web_search"]));
    assert_eq!(Reply::streamed(http, RESPONSES, &body).await.calls[1][2], input);
    assert!(model.turns()[0].prompt.contains("Of the sea."));
    let (status, refusal) = http.try_post(RESPONSES, &ask(&patch("-a\n"))).await;
    assert!(status == 400 && refusal.to_string().contains("the grammar refuses"), "{refusal}");

    let result =
        json!({"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Done."});
    let history = json!([{"role": "user", "content": "?"}, function, custom, result]);
    let again = http.post(RESPONSES, &with(&body, &json!({"input": history}))).await;
    assert_eq!(again["unused_parameters"], whole["unused_parameters"]);
    let prompt = model.turns().pop().unwrap().prompt;
    let calls = format!("{}\n{}", call("sea__tide", "{}"), patch(input));
    assert!(prompt.contains(&calls), "{prompt}");
}

#[tokio::test]
async fn a_format_and_a_choice_of_tool_bind_the_answer() {
    let model = parrot().await;
    let schema =
        json!({"type": "json_schema", "name": "n", "strict": true, "schema": {"type": "integer"}});
    let tools = json!([tide(RESPONSES), {"type": "function", "name": "now"}]);
    let named = json!({"type": "function", "name": "now"});
    let allowed = json!({"type": "allowed_tools", "mode": "required", "tools": [named]});
    for (more, fitting, other) in [
        (json!({"text": {"format": schema}}), "12".into(), "twelve".into()),
        (json!({"tools": tools, "tool_choice": named}), call("now", "{}"), call("tide", "{}")),
        (json!({"tools": tools, "tool_choice": allowed}), call("now", "{}"), "No.".to_owned()),
    ] {
        for (text, want) in [(fitting, 200), (other, 400)] {
            let body = with(&saying(RESPONSES, &text), &more);
            assert_eq!(model.cluster.http.try_post(RESPONSES, &body).await.0, want, "{body}");
        }
    }
}

#[tokio::test]
async fn a_response_that_reaches_its_limit_is_incomplete_and_lists_its_logprobs() {
    let model = parrot().await;
    let more = json!({"max_output_tokens": 7, "include": ["message.output_text.logprobs"]});
    let body = with(&saying(RESPONSES, "<think>Hm.</think>one two three"), &more);
    let events = model.cluster.http.events(RESPONSES, &body).await;
    let last = &events[events.len() - 1];
    assert_eq!(last["type"], "response.incomplete");
    assert_eq!(last["response"]["incomplete_details"]["reason"], "max_output_tokens");
    let message = &last["response"]["output"][1];
    let logprobs = message["content"][0]["logprobs"].as_array().unwrap();
    assert_eq!(message["status"], "incomplete");
    assert_eq!(Vec::from_iter(logprobs.iter().map(|entry| &entry["token"])), ["one", " two"]);
    let deltas = events.iter().filter(|event| event["type"] == "response.output_text.delta");
    assert!(deltas.flat_map(|delta| delta["logprobs"].as_array().unwrap()).eq(logprobs));
}

#[tokio::test]
async fn reasoning_comes_as_a_summary_on_request_and_goes_back_in_any_of_its_members() {
    let model = parrot().await;
    let http = &model.cluster.http;
    let body = saying(RESPONSES, "<think>Hm.</think>So.");
    let events =
        http.events(RESPONSES, &with(&body, &json!({"reasoning": {"summary": "auto"}}))).await;
    let deltas =
        events.iter().filter(|event| event["type"] == "response.reasoning_summary_text.delta");
    assert_eq!(String::from_iter(deltas.map(|event| event["delta"].as_str().unwrap())), "Hm.");
    let summarized = &events[events.len() - 1]["response"]["output"][0];
    let plain = &http.post(RESPONSES, &body).await["output"][0];
    for (item, member) in
        [(summarized, "summary"), (plain, "content"), (plain, "encrypted_content")]
    {
        let input =
            json!([{"role": "user", "content": "?"}, {"type": "reasoning", member: item[member]}]);
        http.post(RESPONSES, &json!({"input": input})).await;
        assert!(model.turns().pop().unwrap().prompt.contains("<think>\nHm.\n</think>"), "{member}");
    }
}
