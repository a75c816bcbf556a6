//! The router's `--logprobs-mode`.

use serde_json::json;
use tandem_tests::http::Http;
use tandem_tests::process::{Server, finish};
use tandem_tests::tiny::Tiny;

use crate::{path, tandem};

#[tokio::test]
async fn the_flag_sets_the_mode_of_requests_that_name_none() {
    let model = Tiny::default().write();
    let mut up = tandem(&["up", "--model", path(&model), "--grpc", "127.0.0.1:0"]);
    up.args(["--logprobs-mode", "processed_logprobs"]);
    let up = Server::start(up).await;
    let body =
        json!({"prompt": "hi", "max_tokens": 1, "temperature": 1, "top_k": 1, "logprobs": 0});
    let answer = Http::new(&up.http).post("/v1/completions", &body).await;
    assert_eq!(answer["choices"][0]["logprobs"]["token_logprobs"], json!([0.0]));
}

#[tokio::test]
async fn a_mode_for_logits_is_refused() {
    let (code, _, err) = finish(tandem(&["router", "--logprobs-mode", "raw_logits"])).await;
    assert!(code == Some(2) && err.contains("Tandem reports no logits"), "{err}");
}
