//! A real model against fixtures from Hugging Face transformers.

use std::path::Path;

use tandem_domain::{Blocks, Role};
use tandem_engine::Draft;
use tandem_node::Settings;
use tandem_proto::v1::GenerateRequest;
use tandem_tests::REAL_MODEL;
use tandem_tests::client::{Client, greedy, ids};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models};
use tandem_tests::fixtures::{self, Case};

/// Tandem's likeliest tokens along the fixture's continuation.
async fn measure(case: &Case, client: &Client) -> Vec<Vec<(u32, f32)>> {
    let mut rows = Vec::new();
    for position in 0..case.positions() {
        let prompt = ids([&case.prompt_ids, &case.continuation[..position]].concat());
        let response =
            client.generate(GenerateRequest { top_logprobs: 20, ..greedy(prompt, 1) }).await;
        rows.push(response.tokens[0].top.iter().map(|token| (token.id, token.logprob)).collect());
    }
    rows
}

#[tokio::test]
async fn smollm2_is_as_close_to_fp32_as_transformers_own_bf16() {
    let cases = fixtures::cases();
    assert!(cases.iter().any(|case| case.prompt_ids.len() > 2000));
    let loaded = load_models(cpu(), Path::new(REAL_MODEL), Draft::None).await;
    let settings =
        Settings { blocks: Blocks(200), max_step_tokens: 512, poison_kv: false, ..SETTINGS };
    let cluster = Cluster::of(&loaded, settings, &[Role::Prefill, Role::Decode]).await;
    for case in cases {
        let request = GenerateRequest { return_prompt_token_ids: true, ..greedy(case.prompt(), 1) };
        let started = cluster.client.generate(request).await.started.unwrap();
        assert_eq!(started.prompt_token_ids, case.prompt_ids, "{}", case.name);
        case.assert_as_close_as_bf16(&measure(&case, &cluster.client).await);
    }
}
