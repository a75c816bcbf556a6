//! Bad input, keys, limits and failures on the routes of Responses and Messages.

use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};
use tandem_domain::Role;
use tandem_engine::Draft;
use tandem_proto::v1::FinishReason;
use tandem_router::{Disaggregate, Fronts};
use tandem_security::{Access, Keys};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models, port};
use tandem_tests::http::{read, with};
use tandem_tests::scripted::{Scripted, assets, step};
use tandem_tests::tiny::Tiny;
use tonic::Status;

use super::{CHAT, MESSAGES, RESPONSES, saying, tide};

const COUNT: &str = "/v1/messages/count_tokens";

async fn cluster() -> Cluster {
    Cluster::plain(Tiny::default().write().path(), SETTINGS).await
}

/// The error, once its body is known to have the format of `route`.
fn error<'a>(route: &str, body: &'a Value) -> &'a Value {
    assert_eq!(body["type"] == "error", route.starts_with(MESSAGES), "{route}: {body}");
    &body["error"]
}

/// Each change has to be refused, streamed or not, with this parameter and these words.
async fn check(route: &str, cases: Vec<(Value, &str, &str)>) {
    let cluster = cluster().await;
    let good = with(&saying(route, "a"), &json!({"max_tokens": 2}));
    let shared = [
        (json!({"temprature": 0}), "temprature", "write temperature"),
        (json!({"top_p": 2}), "top_p", "at most 1"),
        (json!({"n": 2}), "n", "can only be 1"),
    ];
    for (changes, param, words) in cases.into_iter().chain(shared) {
        for streams in [false, true] {
            let body = with(&with(&good, &json!({"stream": streams})), &changes);
            let (status, answer) = cluster.http.try_post(route, &body).await;
            let error = error(route, &answer);
            assert_eq!(
                (status, &error["type"], &error["param"]),
                (400, &json!("invalid_request_error"), &json!(param)),
                "{answer}"
            );
            let message = error["message"].as_str().unwrap();
            assert!(
                message.contains(words) && (route != MESSAGES || message.starts_with(param)),
                "{message}"
            );
        }
    }
    cluster.http.post(route, &good).await;
}

#[tokio::test]
async fn an_image_a_video_or_a_sound_is_refused_by_name_on_every_route() {
    let cluster = cluster().await;
    for route in [CHAT, RESPONSES, MESSAGES, COUNT, "/tokenize"] {
        for name in ["image", "image_url", "video", "video_url", "audio_url", "input_audio"] {
            let media = json!({"url": "data:,"});
            for message in [
                json!({"role": "user", "content": [{"type": name, name: media}]}),
                json!({"role": "user", "content": [{name: media}]}),
                json!({"role": "user", "content": [{"type": "text", "text": "a", name: media}]}),
            ] {
                let member = if route == RESPONSES { "input" } else { "messages" };
                let (status, answer) =
                    cluster.http.try_post(route, &json!({member: [message]})).await;
                let said = error(route, &answer)["message"].as_str().unwrap();
                assert!(
                    status == 400 && said.contains(name) && said.contains("only text"),
                    "{said}"
                );
            }
        }
    }
    let beside = json!({"messages": [{"role": "user", "content": "a", "images": ["AA=="]}]});
    let (_, answer) = cluster.http.try_post(CHAT, &beside).await;
    assert_eq!(answer["error"]["param"], "messages[0].images");
}

#[tokio::test]
async fn responses_names_the_field() {
    let part = |kind: &str| json!({"input": [{"role": "user", "content": [{"type": kind}]}]});
    let item = |item: Value| json!({"input": [item]});
    let custom = |syntax: &str, definition: String| {
        let format = json!({"type": "grammar", "syntax": syntax, "definition": definition});
        json!({"tools": [{"type": "custom", "name": "f", "format": format}]})
    };
    let function = |n: usize| json!({"type": "function", "name": format!("f{n}")});
    let many =
        json!({"type": "namespace", "name": "n", "tools": Vec::from_iter((0..513).map(function))});
    let image = json!({"type": "function_call_output", "output": [{"type": "input_image"}]});
    let unique = json!({"type": "json_schema", "strict": true, "schema": {"uniqueItems": true}});
    check(
        RESPONSES,
        vec![
            (
                json!({"previous_response_id": "resp_1"}),
                "previous_response_id",
                "send the earlier input and output items",
            ),
            (json!({"conversation": {"id": "c"}}), "conversation", "stores nothing"),
            (json!({"background": true}), "background", "can only be false"),
            (json!({"input": null}), "input", "missing"),
            (json!({"input": []}), "input", "at least one message"),
            (json!({"input": "a".repeat(600)}), "input", "maximum context length"),
            (part("input_image"), "input[0].content[0].type", "is input_image"),
            (part("input_audio"), "input[0].content[0].type", "is input_audio"),
            (item(image), "input[0].output[0].type", "is input_image"),
            (
                item(json!({"type": "item_reference", "id": "msg_1"})),
                "input[0].type",
                "store is false",
            ),
            (item(json!({"type": "function_call", "name": "f"})), "input[0].call_id", "missing"),
            (json!({"max_output_tokens": 0}), "max_output_tokens", "1 or more"),
            (json!({"tools": [tide(CHAT)]}), "tools[0].function", "for chat completions"),
            (json!({"tools": [many]}), "tools", "512 or fewer"),
            (custom("peg", "a".into()), "tools[0].format.syntax", "lark or regex"),
            (custom("lark", "start: a".into()), "tools", "input of f, the grammar uses a"),
            (custom("regex", "a".repeat(300_000)), "tools", "262144"),
            (json!({"tool_choice": {"type": "web_search"}}), "tool_choice.type", "does not host"),
            (json!({"text": {"format": unique}}), "text.format", "uniqueItems"),
        ],
    )
    .await;
}

#[tokio::test]
async fn messages_names_the_field() {
    let block = |block: Value| json!({"messages": [{"role": "user", "content": [block]}]});
    let image = json!({"type": "image", "source": {}});
    let result = json!({"type": "tool_result", "tool_use_id": "a", "content": [image]});
    let never = json!({"format": {"type": "json_schema", "schema": false}});
    check(
        MESSAGES,
        vec![
            (json!({"messages": [], "system": "a"}), "messages", "at least one message"),
            (
                json!({"messages": [{"role": "tool", "content": "a"}]}),
                "messages[0].role",
                "user, assistant or system",
            ),
            (block(image), "messages[0].content[0].type", "is image"),
            (block(json!({"type": "document"})), "messages[0].content[0].type", "is document"),
            (block(result), "messages[0].content[0].content[0].type", "is image"),
            (json!({"max_tokens": 0}), "max_tokens", "1 or more"),
            (json!({"stop_sequences": vec!["a"; 65]}), "stop_sequences", "64 strings"),
            (json!({"tools": [tide(CHAT)]}), "tools[0].type", "OpenAI's routes"),
            (
                json!({"tool_choice": {"type": "tool", "name": "f"}}),
                "tool_choice",
                "list that function",
            ),
            (json!({"thread": {"type": "continue"}}), "thread", "send all messages"),
            (json!({"thinking": {"type": "on"}}), "thinking.type", "enabled, adaptive or disabled"),
            (json!({"output_config": never}), "output_config.format", "no JSON value satisfies"),
        ],
    )
    .await;
}

#[tokio::test]
async fn limits_and_the_guard_against_web_pages_hold() {
    let cluster = cluster().await;
    let http = &cluster.http;
    for route in [RESPONSES, MESSAGES, COUNT] {
        let good = saying(route, "a");
        let post = || http.request("POST", route);
        for (request, want, words) in [
            (post().body("{"), 400, "not valid JSON"),
            (post().body(vec![b'['; 100]), 400, "deeper than 64"),
            (post().body(vec![b' '; (16 << 20) + 1]), 413, "16 MiB"),
            (
                post().body(with(&good, &json!({"model": "claude"})).to_string()),
                404,
                "set model to one of",
            ),
            (
                post().header("origin", "https://a.example").body(good.to_string()),
                403,
                "--allowed-origin",
            ),
            (post().header("host", "a.example").body(good.to_string()), 403, "--allowed-host"),
            (http.request("GET", route), 405, "does not take GET"),
        ] {
            let (status, answer) = read(request.send().await.unwrap()).await;
            let message = error(route, &answer)["message"].as_str().unwrap();
            assert!(status == want && message.contains(words), "{route}: {status} {answer}");
        }
    }
}

#[tokio::test]
async fn an_unknown_route_lists_those_that_exist() {
    let cluster = cluster().await;
    for path in ["/responses", "/v1/messages/batches"] {
        let (status, answer) = cluster.http.get(path).await;
        let message = error(path, &answer)["message"].as_str().unwrap();
        let (_, listed) = message.split_once("The routes are ").unwrap();
        assert!(
            status == 404 && [CHAT, RESPONSES, COUNT].iter().all(|route| listed.contains(route))
        );
        for (method, route) in listed.split(", ").map(|route| route.split_once(' ').unwrap()) {
            let response = cluster.http.request(method, route).send().await.unwrap();
            assert!(
                response.status() != 405 && !response.text().await.unwrap().contains("no route")
            );
        }
    }
}

#[tokio::test]
async fn a_key_is_needed_in_either_header_and_keeps_its_own_cache() {
    let users = Keys::open("", &["one".into(), "two".into()], None).unwrap();
    let keyed = |fronts| Fronts { access: Access { users, admins: None }, ..fronts };
    let mut cluster = Cluster::fronted(Disaggregate::Never.into(), keyed).await;
    let model = Tiny::default().write();
    let loaded = load_models(cpu(), model.path(), Draft::None).await;
    cluster.add(&loaded, SETTINGS, Role::Decode, port().await).await;
    let send = async |route: &str, headers: &[(&str, &str)]| {
        let body = with(&saying(route, &"a".repeat(40)), &json!({"max_tokens": 1}));
        let request = cluster.http.request("POST", route).body(body.to_string());
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        read(request.send().await.unwrap()).await
    };
    let mut hits = Vec::new();
    for headers in [
        &[("x-api-key", "one")][..],
        &[("authorization", "Bearer one")],
        &[("authorization", "Bearer other"), ("x-api-key", "two")],
    ] {
        hits.push(
            send(MESSAGES, headers).await.1["usage"]["cache_read_input_tokens"].as_u64().unwrap()
                > 0,
        );
    }
    assert_eq!(hits, [false, true, false]);
    for route in [RESPONSES, MESSAGES, COUNT] {
        for headers in [&[][..], &[("x-api-key", "three")], &[("x-api-key", "")]] {
            let (status, answer) = send(route, headers).await;
            assert_eq!((status, &error(route, &answer)["code"]), (401, &json!("invalid_api_key")));
            assert_eq!(answer["error"]["type"] == "authentication_error", route != RESPONSES);
        }
    }
}

#[tokio::test]
async fn a_stream_that_fails_ends_with_its_apis_event_for_that() {
    let fail = |_| {
        let steps =
            [Ok(step(&[500], FinishReason::Unspecified)), Err(Status::data_loss("not finite"))];
        stream::iter(steps).boxed()
    };
    let (cluster, _node) = Scripted::cluster(assets(None).await, fail).await;
    let last = async |route| cluster.http.events(route, &saying(route, "a")).await.pop().unwrap();
    let failed = last(RESPONSES).await;
    assert_eq!(
        [&failed["type"], &failed["response"]["error"]["code"]],
        ["response.failed", "server_error"]
    );
    let failed = last(MESSAGES).await;
    assert_eq!(
        [&failed["type"], &failed["error"]["type"], &failed["error"]["message"]],
        ["error", "api_error", "not finite"]
    );
}
