//! Processed log-probabilities: against their definition, under drafts, and through each front.

use std::collections::HashMap;

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tandem_domain::Role;
use tandem_engine::Draft;
use tandem_proto::v1::structure::Form;
use tandem_proto::v1::{FinishReason, GenerateRequest, LogprobsMode, Sampling, Structure, Token};
use tandem_router::{Disaggregate, Fronts};
use tandem_tests::client::{bits, chat, ids, random_ids, sampled};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models, port};
use tandem_tests::http::with;
use tandem_tests::scripted::{self, Scripted};
use tandem_tests::tiny::Tiny;
use tonic::Code;

/// So few tokens that every log-probability is listed.
const VOCAB: usize = 20;
const STOP_TOKEN: u32 = 9;

fn in_mode(mode: LogprobsMode, request: &GenerateRequest) -> GenerateRequest {
    GenerateRequest { logprobs_mode: mode.into(), ..request.clone() }
}

fn sampling(temperature: f32, top_k: u32, top_p: f32, min_p: f32) -> Sampling {
    Sampling {
        temperature: Some(temperature),
        top_k: Some(top_k),
        top_p: Some(top_p),
        min_p: Some(min_p),
        repetition_penalty: Some(1.0),
        ..Default::default()
    }
}

fn token_ids(tokens: &[Token]) -> Vec<u32> {
    tokens.iter().map(|token| token.id).collect()
}

/// Each token's processed probability, in f64, from the `raw` log-probabilities that follow `earlier`.
fn probabilities(request: &GenerateRequest, earlier: &[Token], raw: &[Token]) -> HashMap<u32, f64> {
    let sampling = request.sampling.unwrap();
    let logit = |token: &Token| {
        if earlier.len() < request.min_tokens as usize && token.id == STOP_TOKEN {
            return f64::NEG_INFINITY;
        }
        let count = earlier.iter().filter(|other| other.id == token.id).count() as f64;
        let bias = f64::from(*request.logit_bias.get(&token.id).unwrap_or(&0.0));
        let presence = f64::from(sampling.presence_penalty) * count.min(1.0);
        let frequency = f64::from(sampling.frequency_penalty) * count;
        f64::from(token.logprob) + bias - presence - frequency
    };
    let is_greedy = sampling.temperature() == 0.0;
    let temperature = if is_greedy { 1.0 } else { f64::from(sampling.temperature()) };
    let mut kept =
        Vec::from_iter(raw.iter().map(|token| (token.id, (logit(token) / temperature).exp())));
    kept.sort_by(|a, b| b.1.total_cmp(&a.1));
    let total = |kept: &[(u32, f64)]| kept.iter().map(|(_, weight)| weight).sum::<f64>();
    if !is_greedy {
        if sampling.top_k() > 0 {
            kept.truncate(sampling.top_k() as usize);
        }
        if sampling.top_p() < 1.0 {
            let wanted = f64::from(sampling.top_p()) * total(&kept);
            kept.truncate((1..).find(|count| total(&kept[..*count]) >= wanted).unwrap());
        }
        let least = f64::from(sampling.min_p()) * kept[0].1;
        kept.retain(|(_, weight)| *weight >= least);
    }
    kept.retain(|(_, weight)| *weight > 0.0);
    kept.iter().map(|(id, weight)| (*id, weight / total(&kept))).collect()
}

#[tokio::test]
async fn processed_logprobs_sum_to_one_and_match_a_plain_computation_from_the_raw_ones() {
    let folder = Tiny { embeddings: VOCAB, ..Tiny::default() }.write();
    let cluster = Cluster::drafting(folder.path(), SETTINGS).await;
    let settings = [
        (sampling(0.7, 0, 1.0, 0.0), false),
        (sampling(1.5, 5, 1.0, 0.0), true),
        (sampling(1.5, 0, 0.8, 0.0), true),
        (sampling(1.5, 0, 1.0, 0.2), true),
        (sampling(3.0, 12, 0.9, 0.3), true),
        (sampling(0.0, 3, 0.5, 0.2), false),
    ];
    for (seed, (sampling, has_filter)) in (0..).zip(settings) {
        let plain = GenerateRequest {
            sampling: Some(sampling),
            top_logprobs: VOCAB as u32,
            ..sampled(ids([5, 6, 7, 5]), 40, seed)
        };
        let edited = GenerateRequest {
            sampling: Some(Sampling { presence_penalty: 0.7, frequency_penalty: 0.3, ..sampling }),
            logit_bias: [(3, 1.5), (4, -2.0)].into(),
            stop_token_ids: vec![STOP_TOKEN],
            min_tokens: 30,
            ..plain.clone()
        };
        for request in [plain, edited] {
            let raw = cluster.client.generate(request.clone()).await.tokens;
            let processed = in_mode(LogprobsMode::Processed, &request);
            let processed = cluster.client.generate(processed).await.tokens;
            assert_eq!(token_ids(&processed), token_ids(&raw));
            let mut fewest_kept = VOCAB;
            for (at, token) in processed.iter().enumerate() {
                let want = probabilities(&request, &raw[..at], &raw[at].top);
                fewest_kept = fewest_kept.min(want.len());
                assert!(token.logprob.is_finite() && token.top.len() == VOCAB);
                assert!(token.top.is_sorted_by(|a, b| a.logprob >= b.logprob));
                for listed in token.top.iter().chain([token]) {
                    let got = f64::from(listed.logprob);
                    let want = want.get(&listed.id).unwrap_or(&0.0).ln();
                    assert!(got == want || (got - want).abs() < 1e-4, "{got}, {want}: {request:?}");
                }
                let sum: f64 = token.top.iter().map(|listed| f64::from(listed.logprob).exp()).sum();
                assert!((sum - 1.0).abs() < 1e-5, "{sum}: {request:?}");
            }
            assert_eq!(fewest_kept < VOCAB - 1, has_filter, "{request:?}");
        }
    }
}

#[tokio::test]
async fn under_a_grammar_the_allowed_tokens_share_all_probability_and_the_prompt_stays_raw() {
    let cluster = Cluster::drafting(Tiny::default().write().path(), SETTINGS).await;
    let form = Some(Form::Regex("[a-c]{12}".into()));
    let request = GenerateRequest {
        sampling: Some(sampling(0.6, 0, 1.0, 0.0)),
        structure: Some(Structure { form, lenient: false }),
        ignore_eos: false,
        top_logprobs: 5,
        prompt_logprobs: true,
        ..sampled(chat("hi"), 20, 3)
    };
    let raw = cluster.client.generate(request.clone()).await;
    let processed = cluster.client.generate(in_mode(LogprobsMode::Processed, &request)).await;
    assert_eq!((&processed.text, &processed.prompt_logprobs), (&raw.text, &raw.prompt_logprobs));
    for token in &processed.tokens[..12] {
        let (allowed, masked) = token.top.split_at(3);
        assert!(allowed.iter().all(|listed| ["a", "b", "c"].contains(&&*listed.text)));
        assert!(
            (allowed.iter().map(|listed| listed.logprob.exp()).sum::<f32>() - 1.0).abs() < 1e-5
        );
        assert!(masked.iter().map(|listed| listed.logprob).eq([f32::NEG_INFINITY; 2]));
    }
}

#[tokio::test]
async fn drafts_trees_and_neighbours_in_another_mode_change_no_bit() {
    let model = Tiny::default();
    let target = model.write();
    let draft = model.draft().write();
    let request = |seed: u64| {
        let settings = [
            sampling(4.0, 0, 0.9, 0.0),
            sampling(1.3, 8, 1.0, 0.05),
            Sampling { repetition_penalty: Some(1.2), ..sampling(0.0, 0, 1.0, 0.0) },
            Sampling { frequency_penalty: 0.2, ..sampling(2.0, 30, 0.8, 0.01) },
        ];
        let mode = if seed % 3 == 2 { LogprobsMode::Raw } else { LogprobsMode::Processed };
        GenerateRequest {
            sampling: Some(settings[seed as usize % 4]),
            top_logprobs: 10,
            ..in_mode(mode, &sampled(random_ids(20, seed), 50, seed))
        }
    };
    let requests = Vec::from_iter((0..8).map(request));
    let plain = Cluster::plain(target.path(), SETTINGS).await;
    let loaded = load_models(cpu(), target.path(), Draft::Model(draft.path())).await;
    let drafting = Cluster::of(&loaded, SETTINGS, &[Role::Prefill, Role::Decode]).await;
    for (request, got) in requests.iter().zip(drafting.client.generate_all(&requests).await) {
        let want = plain.client.generate(request.clone()).await;
        assert_eq!(bits(&got.tokens), bits(&want.tokens), "{request:?}");
        let figures = got.finished.unwrap().figures.unwrap();
        assert!((1..figures.drafted_tokens).contains(&figures.accepted_tokens), "{figures:?}");
    }
}

#[tokio::test]
async fn a_request_overrides_the_routers_mode_and_other_modes_are_refused_by_name() {
    let logprobs_mode = tandem_domain::LogprobsMode::Processed;
    let change = |fronts| Fronts { logprobs_mode, ..fronts };
    let mut cluster = Cluster::fronted(Disaggregate::Never.into(), change).await;
    let loaded = load_models(cpu(), Tiny::default().write().path(), Draft::None).await;
    cluster.add(&loaded, SETTINGS, Role::Decode, port().await).await;
    let body = json!({
        "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1, "temperature": 1, "top_k": 1,
        "logprobs": true, "top_logprobs": 2,
    });
    let ask = async |mode: Value| {
        let body = with(&body, &json!({"logprobs_mode": mode}));
        cluster.http.try_post("/v1/chat/completions", &body).await
    };
    let top = async |mode: Value| {
        let (_, answer) = ask(mode).await;
        let top = &answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"];
        [0, 1].map(|at| top[at]["logprob"].as_f64().unwrap())
    };
    assert_eq!(top(Value::Null).await, [0.0, -9999.0]);
    assert_eq!(top(json!("processed_logprobs")).await, [0.0, -9999.0]);
    assert!(top(json!("raw_logprobs")).await.iter().all(|raw| (-100.0..0.0).contains(raw)));

    for mode in ["raw_logits", "processed_logits", "processed", ""] {
        let (status, answer) = ask(json!(mode)).await;
        assert_eq!((status, &answer["error"]["param"]), (400, &json!("logprobs_mode")));
        let message = answer["error"]["message"].as_str().unwrap();
        assert!(message.contains(&format!("is {mode:?}; set it to raw_logprobs or")), "{message}");
    }
    let unknown = GenerateRequest { logprobs_mode: 3, ..sampled(chat("hi"), 1, 1) };
    let status = cluster.client.try_generate(unknown).await.unwrap_err();
    assert_eq!(status.code(), Code::InvalidArgument);
    assert!(status.message().starts_with("logprobs_mode is 3"), "{status}");
}

#[tokio::test]
async fn a_node_of_an_earlier_release_serves_raw_logprobs_and_is_never_asked_for_processed_ones() {
    // As such a node does, this one describes itself without `has_processed_logprobs`.
    let (cluster, _node) = Scripted::cluster(scripted::assets(None).await, |request| {
        assert_eq!(request.logprobs_mode(), LogprobsMode::Raw);
        stream::iter([Ok(scripted::step(&[7], FinishReason::Length))]).boxed()
    })
    .await;
    let request = sampled(ids([5]), 1, 1);
    let processed = in_mode(LogprobsMode::Processed, &request);
    let status = cluster.client.try_generate(processed).await.unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);
    assert!(status.message().contains("has no processed_logprobs"), "{status}");
    assert_eq!(token_ids(&cluster.client.generate(request).await.tokens), [7]);
}
