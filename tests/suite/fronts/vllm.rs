//! Parameters that vLLM's clients and the agents send, on every route that takes them.

use serde_json::{Value, json};
use tandem_tests::cluster::{Cluster, SETTINGS};
use tandem_tests::http::with;
use tandem_tests::tiny::{Tiny, VOCAB};

use super::clients::Reply;
use super::{CHAT, MESSAGES, RESPONSES, saying};

const COMPLETIONS: &str = "/v1/completions";

async fn cluster() -> Cluster {
    Cluster::drafting(Tiny::default().write().path(), SETTINGS).await
}

#[tokio::test]
async fn prompt_logprobs_list_each_token_and_the_likeliest_by_id_with_their_ranks() {
    let cluster = cluster().await;
    let more = json!({"max_tokens": 2, "prompt_logprobs": 3, "return_token_ids": true, "logprobs": true, "top_logprobs": 1});
    let chat = cluster.http.post(CHAT, &with(&saying(CHAT, "Go on."), &more)).await;
    let choice = &chat["choices"][0];
    assert_eq!(choice["logprobs"]["content"].as_array().unwrap().len(), 2);
    assert_eq!(choice["logprobs"]["content"][0]["top_logprobs"].as_array().unwrap().len(), 1);

    let ids = choice["prompt_token_ids"].as_array().unwrap();
    let body =
        json!({"prompt": ids, "max_tokens": 1, "prompt_logprobs": 3, "echo": true, "logprobs": 20});
    let completion = cluster.http.post(COMPLETIONS, &body).await["choices"][0].take();
    let listed = chat["prompt_logprobs"].as_array().unwrap();
    assert_eq!(completion["prompt_logprobs"], chat["prompt_logprobs"]);
    assert!(listed.len() == ids.len() && listed[0].is_null());
    let mut ranks = Vec::new();
    for (position, id) in ids.iter().enumerate().skip(1) {
        let entries = listed[position].as_object().unwrap();
        let own = &entries[&id.to_string()];
        assert_eq!(own["logprob"], completion["logprobs"]["token_logprobs"][position]);
        let rank = own["rank"].as_u64().unwrap();
        assert_eq!(entries.len(), if rank <= 3 { 3 } else { 4 });
        let top = completion["logprobs"]["top_logprobs"][position].as_object().unwrap();
        for entry in entries.values().filter(|entry| entry["rank"].as_u64() <= Some(20)) {
            let higher = top.values().filter(|other| other.as_f64() > entry["logprob"].as_f64());
            assert_eq!(entry["rank"], higher.count() + 1);
        }
        ranks.push(rank);
    }
    assert!(ranks.iter().any(|rank| *rank > 20), "{ranks:?}");
}

#[tokio::test]
async fn a_grammar_holds_under_each_of_its_names() {
    let cluster = cluster().await;
    let gbnf = r#"root ::= "(" root ")" | [0-9] "!""#;
    let lark = "start: \"(\" start \")\" | /[0-9]!/";
    let forms = [
        json!({"structured_outputs": {"grammar": gbnf}}),
        json!({"guided_grammar": lark}),
        json!({"grammar": gbnf}),
    ];
    let mut depths = Vec::new();
    for (route, form) in [CHAT, RESPONSES, MESSAGES].into_iter().zip(forms) {
        for seed in 0..4 {
            let open = cluster
                .http
                .post("/tokenize", &json!({"prompt": "(", "add_special_tokens": false}))
                .await;
            let more = json!({"seed": seed, "temperature": 9, "logit_bias": {open["tokens"][0].to_string(): 34}});
            let body = with(&with(&saying(route, "Go."), &form), &more);
            let text = Reply::streamed(&cluster.http, route, &body).await.text;
            let depth = text.matches('(').count();
            let digit = text.chars().nth(depth).filter(char::is_ascii_digit).unwrap();
            assert_eq!(text, format!("{}{digit}!{}", "(".repeat(depth), ")".repeat(depth)));
            depths.push(depth);
        }
    }
    assert!(depths.iter().any(|depth| *depth > 1), "{depths:?}");
}

#[tokio::test]
async fn an_effort_that_gpt_oss_lacks_becomes_its_nearest_or_is_refused() {
    let model = Tiny { embeddings: VOCAB + 8, ..Tiny::default() }.write();
    let file = model.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    for (name, id) in ["start", "end", "message", "channel", "constrain", "call", "return"]
        .into_iter()
        .zip(VOCAB..)
    {
        added.push(with(&added[0], &json!({"id": id, "content": format!("<|{name}|>")})));
    }
    std::fs::write(file, tokenizer.to_string()).unwrap();
    std::fs::write(
        model.path().join("chat_template.jinja"),
        "{% for _ in messages %}<|channel|>{{ reasoning_effort }}{% endfor %}",
    )
    .unwrap();
    let cluster = Cluster::plain(model.path(), SETTINGS).await;
    for (route, param) in [
        (CHAT, "reasoning_effort"),
        (RESPONSES, "reasoning.effort"),
        (MESSAGES, "output_config.effort"),
    ] {
        let asking = |effort: &str| {
            let member = param.rsplit('.').fold(json!(effort), |inner, name| json!({name: inner}));
            with(&with(&saying(route, ""), &member), &json!({"max_tokens": 1}))
        };
        for (effort, want) in [("minimal", "low"), ("medium", "medium"), ("xhigh", "high")] {
            let tokens = Reply::streamed(&cluster.http, route, &asking(effort)).await.prompt_ids;
            let prompt = cluster.http.post("/detokenize", &json!({"tokens": tokens})).await;
            assert_eq!(prompt["prompt"], format!("<|channel|>{want}"));
        }
        let (status, answer) = cluster.http.try_post(route, &asking("some")).await;
        assert_eq!((status, &answer["error"]["param"]), (400, &json!(param)));
    }
}
