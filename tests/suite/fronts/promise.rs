//! The same tokens on every front, from a named revision, and after a cut.

use serde_json::{Value, json};
use tandem_domain::Role;
use tandem_engine::Draft;
use tandem_proto::v1::generate_request::Prompt;
use tandem_proto::v1::structure::Form;
use tandem_proto::v1::{Chat, GenerateRequest, Message, Sampling, Structure, Tool, ToolCall};
use tandem_tests::client::{bits, chat, message};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models, port};
use tandem_tests::fixtures;
use tandem_tests::http::with;
use tandem_tests::tiny::Tiny;

use super::clients::Reply;
use super::{CHAT, MESSAGES, RESPONSES, call, parrot, saying, tide};

const ROUTES: [&str; 3] = [CHAT, RESPONSES, MESSAGES];
const ARGUMENTS: [&str; 2] = [r#"{"port":"Oban"}"#, r#"{"port":"Wick"}"#];

/// A prefill and a decode node with a draft, whose template shows tools, calls and reasoning.
async fn cluster() -> Cluster {
    let model = Tiny { context: 1000, ..Tiny::default() }.write();
    std::fs::write(model.path().join("chat_template.jinja"), fixtures::template("tagged")).unwrap();
    Cluster::drafting(model.path(), SETTINGS).await
}

/// A round with reasoning, text and two calls, as the API of `route` has it.
pub fn conversation(route: &str) -> Value {
    let calls = ["a", "b"].into_iter().zip(ARGUMENTS);
    let user = |text: &str| json!({"role": "user", "content": text});
    let part = |text: &str| json!({"type": "text", "text": text});
    let body = match route {
        CHAT => {
            let call = |(id, arguments)| json!({"id": id, "type": "function", "function": {"name": "tide", "arguments": arguments}});
            let result = |id: &str| json!({"role": "tool", "tool_call_id": id, "content": id});
            json!({"max_tokens": 40, "messages": [
                {"role": "system", "content": "Be brief."},
                user("When?"),
                {"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": Vec::from_iter(calls.map(call))},
                result("a"),
                result("b"),
            ]})
        }
        RESPONSES => {
            let call = |(id, arguments)| json!({"type": "function_call", "call_id": id, "name": "tide", "arguments": arguments});
            let result =
                |id: &str| json!({"type": "function_call_output", "call_id": id, "output": id});
            let thought = json!({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]});
            let said =
                json!({"role": "assistant", "content": [{"type": "output_text", "text": "So."}]});
            let items = [user("When?"), thought, said].into_iter().chain(calls.map(call));
            let items = Vec::from_iter(items.chain(["a", "b"].map(result)));
            json!({"max_output_tokens": 40, "instructions": "Be brief.", "input": items})
        }
        _ => {
            let call = |(id, arguments)| json!({"type": "tool_use", "id": id, "name": "tide", "input": serde_json::from_str::<Value>(arguments).unwrap()});
            let result =
                |id: &str| json!({"type": "tool_result", "tool_use_id": id, "content": [part(id)]});
            let thought = json!({"type": "thinking", "thinking": "Hm.", "signature": "any"});
            let said = Vec::from_iter([thought, part("So.")].into_iter().chain(calls.map(call)));
            json!({"max_tokens": 40, "system": [part("Be brief.")], "messages": [
                user("When?"),
                {"role": "assistant", "content": said},
                {"role": "user", "content": [result("a"), result("b")]},
            ]})
        }
    };
    with(&body, &json!({"tools": [tide(route)]}))
}

fn grpc_conversation() -> GenerateRequest {
    let call = |(id, arguments): (&str, &str)| ToolCall {
        id: id.into(),
        name: "tide".into(),
        arguments: arguments.into(),
    };
    let result = |id: &str| Message { tool_call_id: id.into(), ..message("tool", id) };
    let said = Message {
        reasoning: "Hm.".into(),
        tool_calls: ["a", "b"].into_iter().zip(ARGUMENTS).map(call).collect(),
        ..message("assistant", "So.")
    };
    let tool = Tool {
        name: "tide".into(),
        description: Some("High water".into()),
        parameters: tide(RESPONSES)["parameters"].to_string(),
        ..Tool::default()
    };
    let messages = vec![
        message("system", "Be brief."),
        message("user", "When?"),
        said,
        result("a"),
        result("b"),
    ];
    GenerateRequest {
        prompt: Some(Prompt::Chat(Chat { messages, tools: vec![tool], ..Chat::default() })),
        max_tokens: Some(40),
        return_prompt_token_ids: true,
        ..GenerateRequest::default()
    }
}

#[tokio::test]
async fn one_conversation_and_seed_give_the_same_tokens_on_all_four_fronts() {
    let cluster = cluster().await;
    let mut answers = Vec::new();
    for seed in 1..4 {
        let sampling =
            Some(Sampling { temperature: Some(1.25), top_k: Some(30), ..Sampling::default() });
        let request = GenerateRequest { seed: Some(seed), sampling, ..grpc_conversation() };
        let want = Reply::of_grpc(cluster.client.generate(request).await);
        for route in ROUTES {
            let body = with(
                &conversation(route),
                &json!({"seed": seed, "temperature": 1.25, "top_k": 30}),
            );
            assert_eq!(Reply::streamed(&cluster.http, route, &body).await, want, "{route}");
        }
        answers.push(want);
    }
    assert!(answers[0].ids != answers[1].ids && answers[1].ids != answers[2].ids);
    let prompt = cluster.http.post("/detokenize", &json!({"tokens": answers[0].prompt_ids})).await;
    let prompt = prompt["prompt"].as_str().unwrap();
    for part in
        ["Be brief.", "High water", "<think>\nHm.", "So.", "Oban", "Wick", "<tool_response>b"]
    {
        assert!(prompt.contains(part), "{part} in {prompt}");
    }
    let counted = cluster.http.post("/v1/messages/count_tokens", &conversation(MESSAGES)).await;
    assert_eq!(counted, json!({"input_tokens": answers[0].prompt_ids.len()}));
}

/// The `whole` answer, as a client gets it that has its first `cut` tokens.
fn after(whole: &Reply, cut: usize) -> Reply {
    Reply { ids: whole.ids[cut..].into(), ..whole.clone() }
}

#[tokio::test]
async fn an_answer_that_is_cut_at_any_token_continues_as_the_uncut_one() {
    let cluster = cluster().await;
    let grammar = r#"root ::= "(" [a-z]{2,4} (root{1,2} | "é") ")""#;
    let mut endings = Vec::new();
    for more in [
        json!({"max_tokens": 16, "min_tokens": 16, "frequency_penalty": 1.5, "repetition_penalty": 1.3}),
        json!({"max_tokens": 60, "structured_outputs": {"grammar": grammar}, "logit_bias": {"3": 4}, "chat_template_kwargs": {"enable_thinking": false}}),
        json!({"max_tokens": 60, "guided_regex": "[a-e]{8}xyz.*", "stop": ["xyz", "abq"]}),
    ] {
        for route in ROUTES {
            let body = with(&saying(route, "Go."), &more);
            let whole = Reply::streamed(&cluster.http, route, &body).await;
            for cut in 1..=whole.ids.len() {
                let body = with(&body, &json!({"continue_token_ids": whole.ids[..cut]}));
                let rest = Reply::streamed(&cluster.http, route, &body).await;
                assert_eq!(rest, after(&whole, cut), "{route} {body}");
            }
            endings.push((whole.is_cut_off, whole.ids.last() == Some(&1)));
        }
    }
    endings.dedup();
    assert_eq!(endings, [(true, false), (false, true), (false, false)], "length, end token, stop");

    let request = GenerateRequest {
        prompt: Some(chat("Go.")),
        seed: Some(5),
        max_tokens: Some(20),
        top_logprobs: 2,
        structure: Some(Structure { form: Some(Form::Grammar(grammar.into())), lenient: false }),
        ..GenerateRequest::default()
    };
    let whole = cluster.client.generate(request.clone()).await;
    let reply = Reply::of_grpc(whole.clone());
    for cut in 1..=reply.ids.len() {
        let continue_token_ids = reply.ids[..cut].into();
        let rest = cluster
            .client
            .generate(GenerateRequest { continue_token_ids, ..request.clone() })
            .await;
        assert_eq!(bits(&rest.tokens), bits(&whole.tokens[cut..]));
        assert_eq!(Reply::of_grpc(rest), after(&reply, cut));
    }
}

#[tokio::test]
async fn a_cut_within_reasoning_a_character_or_a_call_loses_nothing() {
    let model = parrot().await;
    let http = &model.cluster.http;
    let calls = ARGUMENTS.map(|arguments| call("tide", arguments)).join("\n");
    let text = format!("<think>\nHm 🦀\n</think>\n\nSo <b>.\n{calls}");
    for route in ROUTES {
        let body = with(&saying(route, &text), &json!({"tools": [tide(route)]}));
        let whole = Reply::streamed(http, route, &body).await;
        assert_eq!((&*whole.reasoning, &*whole.text), ("Hm 🦀", "So <b>."));
        assert_eq!(Vec::from_iter(whole.calls.iter().map(|call| &call[2])), ARGUMENTS);
        for cut in 1..=whole.ids.len() {
            let body = with(&body, &json!({"continue_token_ids": whole.ids[..cut]}));
            assert_eq!(Reply::streamed(http, route, &body).await, after(&whole, cut), "{route}");
        }
    }
}

#[tokio::test]
async fn tokens_that_this_request_cannot_have_given_are_refused() {
    let cluster = cluster().await;
    let good = with(&saying(CHAT, "Go."), &json!({"max_tokens": 4, "continue_token_ids": [70]}));
    cluster.http.post(CHAT, &good).await;
    for (change, words) in [
        (json!({"seed": null}), "needs the seed"),
        (json!({"n": 2}), "one answer"),
        (json!({"prompt_logprobs": 1}), "the prompt's logprobs"),
        (json!({"continue_token_ids": [100]}), "below 100"),
        (json!({"continue_token_ids": [70, 1, 70]}), "past the end"),
        (json!({"continue_token_ids": vec![70; 5]}), "past the end"),
        (json!({"continue_token_ids": [2, 70], "stop": "\n"}), "past the end"),
        (
            json!({"continue_token_ids": [2], "guided_choice": ["a"], "chat_template_kwargs": {"enable_thinking": false}}),
            "do not fit",
        ),
    ] {
        let (status, answer) = cluster.http.try_post(CHAT, &with(&good, &change)).await;
        assert_eq!(
            (status, &answer["error"]["param"]),
            (400, &json!("continue_token_ids")),
            "{answer}"
        );
        assert!(answer["error"]["message"].as_str().unwrap().contains(words), "{answer}");
    }
}

#[tokio::test]
async fn a_request_gets_the_fingerprint_that_it_names_or_a_refusal() {
    let mut cluster = Cluster::empty().await;
    let folder = Tiny::default().write();
    for seed in [1, 2] {
        let weights = Tiny { seed, ..Tiny::default() }.write();
        let file = "model.safetensors";
        std::fs::rename(weights.path().join(file), folder.path().join(file)).unwrap();
        let loaded = load_models(cpu(), folder.path(), Draft::None).await;
        cluster.add(&loaded, SETTINGS, Role::Decode, port().await).await;
    }
    let nodes = cluster.client.nodes().await;
    assert!(
        nodes[0].model == nodes[1].model
            && nodes[0].system_fingerprint != nodes[1].system_fingerprint
    );
    for route in ROUTES {
        let ask = async |fingerprint: &str| {
            let more = json!({"system_fingerprint": fingerprint, "max_tokens": 2});
            cluster.http.try_post(route, &with(&saying(route, "Go."), &more)).await
        };
        // Left to itself, the router would take the nodes in turns.
        for node in [0, 0, 1, 1].map(|index| &nodes[index]) {
            let (_, answer) = ask(&node.system_fingerprint).await;
            let served = if route == CHAT { &answer["choices"][0] } else { &answer };
            assert_eq!(answer["system_fingerprint"], node.system_fingerprint);
            assert_eq!(served["tandem"]["decode_node"], node.id);
        }
        let (status, answer) = ask("gone").await;
        let error = &answer["error"];
        assert_eq!((status, &error["code"]), (409, &json!("fingerprint_not_served")));
        let message = error["message"].as_str().unwrap();
        assert!(nodes.iter().all(|node| message.contains(&node.system_fingerprint)), "{message}");
    }
    let count = with(&saying(MESSAGES, "Go."), &json!({"system_fingerprint": "gone"}));
    assert_eq!(cluster.http.try_post("/v1/messages/count_tokens", &count).await.0, 409);
    let pinned = |fingerprint: &str| GenerateRequest {
        prompt: Some(chat("Go.")),
        max_tokens: Some(2),
        system_fingerprint: fingerprint.into(),
        ..GenerateRequest::default()
    };
    for node in [0, 0, 1, 1].map(|index| &nodes[index]) {
        let answer = cluster.client.generate(pinned(&node.system_fingerprint)).await;
        assert_eq!(answer.finished.unwrap().decode_node, node.id);
    }
    let refusal = cluster.client.try_generate(pinned("gone")).await.unwrap_err();
    assert_eq!(refusal.code(), tonic::Code::FailedPrecondition);
}
