//! Bad input to the HTTP front: OpenAI's error body, with the parameter at fault.

use serde_json::{Value, json};
use tandem_tests::cluster::{Cluster, SETTINGS};
use tandem_tests::http::{read, with};
use tandem_tests::tiny::Tiny;

const CHAT: &str = "/v1/chat/completions";
const TEXT: &str = "/v1/completions";

async fn cluster() -> Cluster {
    Cluster::plain(Tiny { context: 1000, ..Tiny::default() }.write().path(), SETTINGS).await
}

fn user(content: Value) -> Value {
    json!({"messages": [{"role": "user", "content": content}]})
}

/// Each change to `good` has to be refused, streamed or not, with this parameter and these words.
async fn check(path: &str, good: Value, cases: Vec<(Value, &str, &str)>) {
    let cluster = cluster().await;
    for (changes, param, words) in cases {
        for streams in [false, true] {
            let body = with(&with(&good, &json!({"stream": streams})), &changes);
            let (status, answer) = cluster.http.try_post(path, &body).await;
            let error = &answer["error"];
            let message = answer["error"]["message"].as_str().unwrap_or("");
            assert_eq!(
                (status, &error["type"], &error["param"]),
                (400, &json!("invalid_request_error"), &json!(param)),
                "{answer}"
            );
            assert!(message.contains(words) && message.len() < 1000, "{message}");
            if words.starts_with("This model's") {
                assert!(message.starts_with(words) && error["code"] == "context_length_exceeded");
            }
        }
    }
    cluster.http.post(path, &good).await;
}

#[tokio::test]
async fn settings() {
    const CONTEXT: &str = "This model's maximum context length is 1000 tokens";
    let biases: Value = (0..5000).map(|id| (id.to_string(), 1)).collect();
    check(
        CHAT,
        with(&user(json!("hi")), &json!({"max_tokens": 5})),
        vec![
            (user(json!("a".repeat(1001))), "messages", CONTEXT),
            (user(json!("a".repeat(1 << 20))), "messages", CONTEXT),
            (json!({"max_completion_tokens": 999}), "max_completion_tokens", CONTEXT),
            (json!({"max_tokens": 0}), "max_tokens", "1 or more"),
            (json!({"max_tokens": -2}), "max_tokens", "a whole number"),
            (json!({"min_tokens": 6}), "min_tokens", "no more than max_tokens"),
            (json!({"temperature": "hot"}), "temperature", "a number"),
            (json!({"temperature": 1e300}), "temperature", "finite"),
            (json!({"top_k": -2}), "top_k", "negative"),
            (json!({"presence_penalty": 2.5}), "presence_penalty", "-2 to 2"),
            (json!({"frequency_penalty": -3}), "frequency_penalty", "-2 to 2"),
            (json!({"repetition_penalty": 0}), "repetition_penalty", "0.01 to 100"),
            (json!({"logit_bias": {"a": 1}}), "logit_bias", "token ids"),
            (json!({"logit_bias": {"100": 1}}), "logit_bias", "below 100"),
            (json!({"logit_bias": {"5": 101}}), "logit_bias", "-100 to 100"),
            (json!({"logit_bias": biases}), "logit_bias", "4096 or fewer"),
            (json!({"stop_token_ids": [100]}), "stop_token_ids", "below 100"),
            (json!({"n": 0}), "n", "1 to 128"),
            (json!({"n": 129}), "n", "1 to 128"),
            (json!({"seed": 1.5}), "seed", "a whole number"),
            (json!({"stop": vec!["a"; 65]}), "stop", "64 strings"),
            (json!({"stop": [1]}), "stop", "a string"),
            (json!({"top_logprobs": 2}), "top_logprobs", "needs logprobs"),
            (json!({"logprobs": true, "top_logprobs": 21}), "top_logprobs", "20 or less"),
            (json!({"stream": "yes"}), "stream", "a boolean"),
            (
                json!({"stream_options": {"includeUsage": 1}}),
                "stream_options.includeUsage",
                "write include_usage",
            ),
            (json!({"best_of": 3}), "best_of", "can only be 1"),
            (json!({"use_beam_search": true}), "use_beam_search", "can only be false"),
            (json!({"temprature": 0}), "temprature", "write temperature"),
            (json!({"minTokens": 3}), "minTokens", "write min_tokens"),
            (json!({"top-p": 0.5}), "top-p", "write top_p"),
            (json!({"stpo": "a"}), "stpo", "write stop"),
            (json!({"guided_grammar": "a"}), "guided_grammar", "in line 1 of the grammar"),
            (json!({"prompt_logprobs": 21}), "prompt_logprobs", "from 0 to 20"),
            (
                json!({"prompt_logprobs": 1, "stream": true}),
                "prompt_logprobs",
                "cannot be streamed",
            ),
            (json!({"chat_template": "{{ 6 * 7 }}"}), "chat_template", "not supported"),
            (json!({"chat_template_kwargs": {"messages": []}}), "chat_template_kwargs", "messages"),
        ],
    )
    .await;
}

#[tokio::test]
async fn messages_tools_and_forms() {
    let tool = |function: Value| json!({"type": "function", "function": function});
    let schema = |schema: Value| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": true}}});
    let unique =
        json!({"type": "object", "properties": {"a": {"type": "array", "uniqueItems": true}}});
    let chain: Value = (0..4000)
        .map(|n| (format!("d{n}"), json!({"allOf": [{"$ref": format!("#/$defs/d{}", n + 1)}]})))
        .collect();
    check(CHAT, with(&user(json!("hi")), &json!({"max_tokens": 5})), vec![
        (json!({"messages": null}), "messages", "at least one message"),
        (json!({"messages": "hi"}), "messages", "a list"),
        (json!({"messages": [{"content": "hi"}]}), "messages[0].role", "missing"),
        (user(json!(null)), "messages[0].content", "missing"),
        (user(json!([{"type": "image_url", "image_url": {"url": "x"}}])), "messages[0].content[0].type", "is image_url"),
        (json!({"functions": [{"name": "a"}]}), "functions", "use tools"),
        (json!({"tools": [{"type": "custom"}]}), "tools[0].type", "function"),
        (json!({"tools": [tool(json!({"name": "a\" b"}))]}), "tools", "letters, digits"),
        (json!({"tools": vec![tool(json!({"name": "a"})); 2]}), "tools", "a name of its own"),
        (json!({"tools": vec![tool(json!({"name": "a"})); 513]}), "tools", "512 or fewer"),
        (json!({"tools": [tool(json!({"name": "a", "parameters": unique, "strict": true}))]}), "tools", "uniqueItems"),
        (json!({"tool_choice": "required"}), "tool_choice", "list that function"),
        (json!({"tool_choice": "some"}), "tool_choice", "auto, none, required"),
        (json!({"tools": [tool(json!({"name": "a"}))], "tool_choice": tool(json!({"name": "b"}))}), "tool_choice", "\"b\""),
        (json!({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [tool(json!({"name": "b"}))]}}}), "tool_choice", "list that function"),
        (json!({"response_format": {"type": "xml"}}), "response_format.type", "json_schema"),
        (json!({"response_format": {"type": "json_object"}, "guided_regex": "a"}), "response_format", "second form"),
        (json!({"response_format": {"type": "json_object"}, "ignore_eos": true}), "ignore_eos", "has to end"),
        (schema(unique.clone()), "response_format", "uniqueItems"),
        (schema(json!({"type": "integer", "minimum": 2, "maximum": 1})), "response_format", "no JSON value satisfies"),
        (schema(json!({"$ref": "file:///nowhere/schema.json"})), "response_format", "$ref"),
        (schema(json!({"$ref": "#/$defs/d0", "$defs": chain})), "response_format", "cannot be held"),
        (schema(json!({"description": "a".repeat(256 << 10)})), "response_format", "262144"),
        (json!({"guided_regex": "(a"}), "guided_regex", "no regular expression from character 1 on"),
        (json!({"guided_regex": format!("{}a{}", "(".repeat(9999), ")".repeat(9999))}), "guided_regex", "cannot be held"),
        (json!({"guided_regex": "a\\"}), "guided_regex", "no regular expression from character 2 on"),
        (json!({"guided_regex": "a(?!b)"}), "guided_regex", "look-around"),
        (json!({"guided_regex": "(a?b?)".repeat(51)}), "guided_regex", "optional parts"),
        (json!({"guided_choice": []}), "guided_choice", "nothing to choose"),
    ])
    .await;
}

#[tokio::test]
async fn prompts() {
    check(
        TEXT,
        json!({"prompt": "hi"}),
        vec![
            (json!({"prompt": null}), "prompt", "missing"),
            (json!({"prompt": ""}), "prompt", "empty"),
            (json!({"prompt": []}), "prompt", "empty"),
            (json!({"prompt": [5, "a"]}), "prompt", "a list of token ids"),
            (json!({"prompt": [[5], [-1]]}), "prompt", "a list of token ids"),
            (json!({"prompt": [[5], [100]]}), "prompt", "below 100"),
            (json!({"prompt": vec!["a"; 1025], "n": 2}), "prompt", "2048"),
            (json!({"prompt": vec![5; 1000]}), "prompt", "This model's maximum context length is"),
            (json!({"logprobs": 21}), "logprobs", "20 or less"),
            (json!({"suffix": "end"}), "suffix", "can only be"),
        ],
    )
    .await;
}

#[tokio::test]
async fn bodies_routes_and_models() {
    let cluster = cluster().await;
    let listing =
        |item: &str, count| format!(r#"{{"prompt": [{}0]}}"#, item.repeat(count)).into_bytes();
    for (body, want, words) in [
        (Vec::new(), 400, "not valid JSON"),
        (br#"{"prompt": "a"#.to_vec(), 400, "not valid JSON"),
        (b"{\"prompt\": \"\xff\"}".to_vec(), 400, "not valid JSON"),
        (b"[1]".to_vec(), 400, "a JSON object"),
        (vec![b'['; 1 << 20], 400, "deeper than 64"),
        (listing("{},", 300_000), 413, "262144 objects"),
        (listing("0,", 2_200_000), 413, "2097152 values"),
        (vec![b' '; (16 << 20) + 1], 413, "16 MiB"),
        (br#"{"prompt": "a", "model": "gpt"}"#.to_vec(), 404, "set model to one of"),
    ] {
        let (status, answer) = read(cluster.http.send(TEXT, body).await).await;
        assert!(
            status == want && answer["error"]["message"].as_str().unwrap().contains(words),
            "{status} {answer}"
        );
    }
    assert_eq!(cluster.http.get("/v1/models/%ff").await.0, 404);
    let (status, answer) = cluster.http.get("/v1/models/gpt").await;
    assert_eq!((status, &answer["error"]["code"]), (404, &json!("model_not_found")));
    assert_eq!(
        [cluster.http.get("/chat/completions").await.0, cluster.http.get(CHAT).await.0],
        [404, 405]
    );
    assert_eq!(
        cluster.http.try_post("/detokenize", &json!({"tokens": [100]})).await.1["error"]["param"],
        "tokens"
    );
}
