//! Grammars on a random model, which tries every wrong turn that they leave open.

use serde_json::{Value, json};
use tandem_domain::{Blocks, Constraint, TokenId};
use tandem_node::Settings;
use tandem_tests::cluster::{CHAINS, Cluster};
use tandem_tests::fixtures;
use tandem_tests::http::with;
use tandem_tests::scripted::{END, assets};
use tandem_tests::tiny::Tiny;
use tandem_text::{Grammars, Tokenizer};

const CHAT: &str = "/v1/chat/completions";

/// One cluster that drafts and disaggregates, and one that does neither.
struct Pair([Cluster; 2]);

impl Pair {
    async fn start(template: &str) -> Self {
        let folder = Tiny { context: 2048, ..Tiny::default() }.write();
        std::fs::write(folder.path().join("chat_template.jinja"), fixtures::template(template))
            .unwrap();
        let settings = Settings { blocks: Blocks(256), poison_kv: false, ..CHAINS };
        Self([
            Cluster::drafting(folder.path(), settings).await,
            Cluster::plain(folder.path(), settings).await,
        ])
    }

    /// Twelve answers, on which both have to agree. All drafted tokens have to be accepted, since the
    /// draft is the model itself and follows the grammar too.
    async fn ask(&self, fields: Value) -> Vec<Value> {
        let body = json!({"messages": [{"role": "user", "content": "?"}], "n": 12, "seed": 1, "max_tokens": 400, "logprobs": true});
        let body = with(&body, &fields);
        let mut answers =
            [self.0[0].http.post(CHAT, &body).await, self.0[1].http.post(CHAT, &body).await];
        let [fast, plain] =
            answers.each_mut().map(|answer| answer["choices"].as_array_mut().unwrap());
        let mut drafted = 0;
        for (fast, plain) in fast.iter_mut().zip(&mut *plain) {
            let figures = [&mut *fast, plain].map(|choice| choice["tandem"].take());
            assert_eq!(figures[0]["accepted_tokens"], figures[0]["drafted_tokens"]);
            drafted += figures[0]["drafted_tokens"].as_u64().unwrap();
        }
        assert!(drafted > 0);
        assert_eq!(fast, plain);
        std::mem::take(fast)
    }

    async fn texts(&self, fields: Value) -> Vec<String> {
        let text = |choice: Value| {
            assert_eq!(choice["finish_reason"], "stop", "{}", choice["message"]);
            choice["message"]["content"].as_str().unwrap().into()
        };
        self.ask(fields).await.into_iter().map(text).collect()
    }
}

fn schema() -> Value {
    let properties = json!({"port": {"enum": ["Oban", "é"]}, "hour": {"type": "integer", "minimum": 0, "maximum": 23}});
    json!({"type": "object", "properties": properties, "required": ["port", "hour"], "additionalProperties": false})
}

fn assert_satisfies_schema(text: &str) {
    let value: Value = serde_json::from_str(text).unwrap_or_else(|_| panic!("{text}"));
    assert!(
        value.as_object().unwrap().len() == 2 && value["hour"].as_u64().unwrap() < 24,
        "{text}"
    );
    assert!(value["port"] == "Oban" || value["port"] == "é", "{text}");
}

fn schema_format() -> Value {
    json!({"type": "json_schema", "json_schema": {"name": "visit", "schema": schema()}})
}

/// Biases towards characters, by their ids in the tiny tokenizer.
fn liking(characters: &str, bias: f64) -> Value {
    characters.bytes().map(|byte| ((byte - b' ' + 5).to_string(), bias)).collect()
}

#[tokio::test]
async fn every_form_is_kept_to() {
    let pair = Pair::start("llama").await;
    pair.texts(json!({"response_format": schema_format()}))
        .await
        .iter()
        .for_each(|text| assert_satisfies_schema(text));
    for text in pair
        .texts(
            json!({"response_format": {"type": "json_object"}, "logit_bias": liking("\"}", 5.0)}),
        )
        .await
    {
        assert!(serde_json::from_str::<Value>(&text).unwrap().is_object());
    }
    for text in pair.texts(json!({"guided_regex": r#"^ \d{3}/"[a-c]\\$"#})).await {
        let [b' ', digits @ .., b'/', b'"', b'a'..=b'c', b'\\'] = text.as_bytes() else {
            panic!("{text}")
        };
        assert!(digits.len() == 3 && digits.iter().all(u8::is_ascii_digit));
    }
    assert_eq!(pair.texts(json!({"guided_regex": "a/\nstart: \\/b"})).await, ["a/\nstart: /b"; 12]);
    let choices = ["a", "ab", "\" | /x/\n", "é"];
    let chosen = pair
        .texts(json!({"structured_outputs": {"choice": choices}, "temperature": 9, "n": 60}))
        .await;
    assert!(
        chosen.iter().all(|text| choices.contains(&&**text))
            && choices.iter().all(|c| chosen.contains(&c.to_string()))
    );

    // The least length holds for as long as the grammar can go on.
    assert_eq!(pair.texts(json!({"guided_regex": "a{1,5}", "min_tokens": 9})).await, ["aaaaa"; 12]);
}

#[tokio::test]
async fn reasoning_is_free_of_the_form_and_cannot_be_the_whole_answer() {
    let pair = Pair::start("tagged").await;
    // The model would like to end, and to write anything but JSON.
    let mut bias = liking("xyz", 90.0);
    bias["1"] = 100.into();
    let begun = json!({"chat_template_kwargs": {"insist": true}, "response_format": schema_format(), "logit_bias": bias, "max_tokens": 30});
    for choice in pair.ask(begun).await {
        assert_eq!(
            (&choice["finish_reason"], &choice["message"]["content"]),
            (&json!("length"), &json!(""))
        );
        assert_eq!(choice["message"]["reasoning"].as_str().unwrap().len(), 30);
    }
}

fn tools() -> Value {
    let tide = json!({"name": "tide", "parameters": schema()});
    json!([{"type": "function", "function": tide}, {"type": "function", "function": {"name": "tide.now"}}])
}

/// The names of the calls of an answer that is nothing else.
fn calls(choice: &Value) -> Vec<&str> {
    assert_eq!(
        (&choice["finish_reason"], &choice["message"]["content"]),
        (&json!("tool_calls"), &Value::Null),
        "{}",
        choice["message"]
    );
    let functions =
        choice["message"]["tool_calls"].as_array().unwrap().iter().map(|call| &call["function"]);
    let named = functions.map(|function| {
        let name = function["name"].as_str().unwrap();
        let arguments = function["arguments"].as_str().unwrap();
        match name {
            "tide" => assert_satisfies_schema(arguments),
            _ => assert_eq!(
                (name, serde_json::from_str(arguments).ok()),
                ("tide.now", Some(json!({})))
            ),
        }
        name
    });
    named.collect()
}

#[tokio::test]
async fn calls_that_are_required_come_in_each_familys_format() {
    for template in ["tagged", "llama", "mistral", "mistral_named"] {
        let pair = Pair::start(template).await;
        let body = json!({"tools": tools(), "tool_choice": "required", "chat_template_kwargs": {"enable_thinking": false}, "temperature": 9, "max_tokens": 1000});
        let choices = pair.ask(body.clone()).await;
        let made = Vec::from_iter(choices.iter().map(calls));
        assert!(
            made.iter().any(|names| names.len() > 1) && made.concat().contains(&"tide"),
            "{template}: {made:?}"
        );

        let named = json!({"tool_choice": {"type": "function", "function": {"name": "tide"}}});
        assert!(pair.ask(with(&body, &named)).await.iter().all(|choice| calls(choice) == ["tide"]));
        assert!(
            pair.ask(with(&body, &json!({"parallel_tool_calls": false})))
                .await
                .iter()
                .all(|choice| calls(choice).len() == 1)
        );

        if template == "llama" {
            let both = with(
                &body,
                &json!({"messages": [{"role": "user", "content": "?"}], "tool_choice": "auto", "response_format": schema_format()}),
            );
            assert_eq!(
                pair.0[0].http.try_post(CHAT, &both).await.1["error"]["param"],
                "response_format"
            );
            continue;
        }
        let either = pair
            .ask(with(&body, &json!({"tool_choice": "auto", "response_format": schema_format()})))
            .await;
        let (answers, callers): (Vec<_>, Vec<_>) =
            either.iter().partition(|choice| choice["finish_reason"] == "stop");
        answers.iter().for_each(|choice| {
            assert_satisfies_schema(choice["message"]["content"].as_str().unwrap())
        });
        assert!(
            !answers.is_empty()
                && !callers.is_empty()
                && callers.iter().all(|choice| !calls(choice).is_empty())
        );
    }
}

#[tokio::test]
async fn a_grammar_that_the_vocabulary_cannot_finish_fails_the_request_alone() {
    let pair = Pair::start("llama").await;
    for cluster in &pair.0 {
        let body = json!({"prompt": "?", "guided_regex": "abcdefg🦀"});
        let (status, error) = cluster.http.try_post("/v1/completions", &body).await;
        assert_eq!((status, &error["error"]["param"]), (400, &json!("guided_regex")), "{error}");
    }
    assert_eq!(pair.texts(json!({"guided_regex": "abc"})).await, ["abc"; 12]);
}

/// With a real vocabulary, whose tokens span the parts of JSON.
#[tokio::test]
async fn rejected_draft_tokens_leave_no_trace_in_a_mask() {
    let tokenizer = Tokenizer::new(&assets(None).await).unwrap();
    let grammars = Grammars::new(&tokenizer, tokenizer.vocab(), &[TokenId(END)]).unwrap();
    let encode = |text: &str| tokenizer.encode(text, false, 99).unwrap();
    let paths = [
        r#"{"name"#,
        r#"["name"#,
        r#"[["name"#,
        r#"{"a":"name"#,
        r#"{"a":["name"#,
        r#"["a",{"name"#,
        "[1",
        r#"{"a":1"#,
    ];
    let follow = |place: &mut dyn Constraint, text| {
        encode(text).into_iter().for_each(|token| place.push(token).unwrap());
        place.allowed().unwrap()
    };
    let start = || grammars.start("start: %json {}").unwrap();
    for (draft_token, truth) in
        paths.into_iter().flat_map(|draft_token| paths.map(|truth| (draft_token, truth)))
    {
        let mut place = start();
        follow(&mut *place, draft_token);
        place.pop(encode(draft_token).len());
        assert!(
            follow(&mut *place, truth) == follow(&mut *start(), truth),
            "{truth} after {draft_token}"
        );
    }
}
