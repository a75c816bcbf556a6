//! Latent attention: quantization, trees, handoffs between widths, and the size of its cache.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor, safetensors};
use fastrand::Rng;
use serde_json::json;
use tandem_checkpoint::{Checkpoint, Outline, Quantize};
use tandem_domain::{GroupId, MAX_BRANCHES, Role};
use tandem_engine::LoadedModels;
use tandem_kernels::conformance::noise;
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_kernels::{Device as _, KvDtype};
use tandem_node::invariance_check::{Evidence, plain, serve, tiny_requests};
use tandem_node::{DraftLength, Settings};
use tandem_tests::client::{random_ids, sampled};
use tandem_tests::cluster::{Cluster, SETTINGS, open, port, quantized};
use tandem_tests::fixtures::{Family, write_tokenizer};
use tandem_tests::tiny::VOCAB;
use tandem_tests::{canary, widths};
use tandem_transfer::Transports;
use tempfile::TempDir;

use crate::invariance_check::disaggregated;
use crate::quantized::error;

fn load(
    width: usize,
    kv: KvDtype,
    target: &Checkpoint,
    draft: Option<&Checkpoint>,
) -> Arc<LoadedModels<Cpu>> {
    let cpu = Cpu::new(1, Isa::best()).unwrap().with_kv_dtype(kv);
    widths::load(cpu.into_ranks(width).unwrap(), target, draft)
}

#[tokio::test]
async fn fp8_in_blocks_that_end_early_and_cut_heads_matches_transformers_at_every_width() {
    let family = Family::in_folder("quantized/deepseek_v3-fp8");
    let checkpoint = open(family.folder.path()).await.unwrap();
    let error = error(&checkpoint, &family);
    println!("largest error {error:.4}");
    assert!(error < Family::TOLERANCE, "{error}");
    let [one, three] = [1, 3].map(|width| load(width, KvDtype::Bf16, &checkpoint, None));
    let requests = &[family.request];
    assert_eq!(one.target.revision, three.target.revision);
    assert!(plain(&one, requests).unwrap() == plain(&three, requests).unwrap());
}

/// How far quantization moves a prompt's log-probabilities. It takes the mean, since rounding changes a few
/// rows' experts.
async fn mean_error(name: &str, weights: Option<Quantize>, kv: KvDtype) -> f32 {
    let family = Family::read(name);
    let logprobs = async |weights, kv| {
        let loaded = load(1, kv, &quantized(family.folder.path(), weights).await, None);
        let answer = plain(&loaded, std::slice::from_ref(&family.request)).unwrap().remove(0);
        let prompt = answer.chunks(21).take(family.request.prompt.len() - 1);
        Vec::from_iter(prompt.map(|position| f32::from_bits(position[0].1)))
    };
    let (got, want) = (logprobs(weights, kv).await, logprobs(None, KvDtype::Bf16).await);
    got.iter().zip(&want).map(|(got, want)| (got - want).abs()).sum::<f32>() / want.len() as f32
}

/// GLM-4.5 has the same experts, with ordinary attention.
#[tokio::test]
async fn quantized_weights_and_latents_cost_about_what_they_cost_with_ordinary_attention() {
    for (weights, kv) in [
        (None, KvDtype::Int8),
        (Some(Quantize::Int8), KvDtype::Bf16),
        (Some(Quantize::Int4), KvDtype::Bf16),
    ] {
        let latent = mean_error("deepseek_v3", weights, kv).await;
        let ordinary = mean_error("glm4_moe", weights, kv).await;
        println!("{weights:?}, {kv:?} KV: mean error {latent:.4}, and {ordinary:.4} in GLM-4.5");
        assert!(latent > 0.0 && latent < 3.0 * ordinary, "{weights:?}, {kv:?}");
    }
}

/// The draft is the model itself at four bits, whose second choices are right at times.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn trees_and_handoffs_between_widths_keep_the_bits() {
    for (name, weights, kv, widths) in [
        ("deepseek_v3-large", None, KvDtype::Bf16, [3, 2]),
        ("kimi_k2-large", Some(Quantize::Int8), KvDtype::Int8, [1, 3]),
    ] {
        let folder = Family::read(name).folder;
        let target = quantized(folder.path(), weights).await;
        let draft = quantized(folder.path(), Some(Quantize::Int4)).await;
        let rng = &mut Rng::with_seed(1);
        let requests = tiny_requests(rng);
        let want = plain(&load(1, kv, &target, None), &requests).unwrap();

        let [from, to] = widths.map(|width| load(width, kv, &target, Some(&draft)));
        let draft_length = DraftLength::Fixed(12);
        let trees = Settings { draft_length, draft_branches: MAX_BRANCHES, ..SETTINGS };
        let arrivals = Vec::from_iter(requests.iter().map(|_| rng.usize(..20)));
        let mut seen = Evidence::default();
        assert!(serve(&from, trees, &requests, &arrivals, &mut seen).unwrap() == want, "{name}");
        assert!(seen.has("a token on a tree's side branch was accepted"), "{name}");
        let got = disaggregated([(&from, SETTINGS), (&to, trees)], &requests, &mut seen).await;
        assert!(got == want && seen.has("KV crossed TCP"), "{name}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_handoff_sends_no_byte_that_the_request_did_not_write() {
    let folder = Family::read("deepseek_v3-large").folder;
    let model = open(folder.path()).await.unwrap();
    let [from, to] = [2, 3].map(|width| load(width, KvDtype::Bf16, &model, Some(&model)));
    canary::assert_none_arrives(&from, &to, &Transports::default(), "tcp").await;
}

/// Random weights with DeepSeek-V3's latent and the sizes of its heads, and little else.
fn with_published_heads(layers: usize) -> TempDir {
    let config = json!({
        "model_type": "deepseek_v3", "num_hidden_layers": layers, "hidden_size": 16, "intermediate_size": 16,
        "vocab_size": VOCAB, "num_attention_heads": 16, "q_lora_rank": 16, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "num_nextn_predict_layers": 0,
    });
    let folder = TempDir::new().unwrap();
    write_tokenizer(folder.path(), VOCAB);
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let mut tensors = HashMap::new();
    let outline = Outline::from_config("random", config).unwrap();
    let visited = outline.for_each_tensor(None, |wanted, bytes| {
        let values = noise(bytes as usize);
        let tensor = Tensor::from_raw_buffer(&values, DType::BF16, &wanted.shape, &Device::Cpu);
        tensors.insert(wanted.name.clone(), tensor.unwrap());
    });
    visited.unwrap();
    safetensors::save(&tensors, folder.path().join("model.safetensors")).unwrap();
    folder
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_rank_keeps_and_receives_576_values_for_each_token_and_layer() {
    const LAYERS: u64 = 2;
    let folder = with_published_heads(LAYERS as usize);
    let model = open(folder.path()).await.unwrap();
    // With eight bits there are two scales besides.
    for (kv, token_bytes) in [(KvDtype::Bf16, 576 * 2), (KvDtype::Int8, 576 + 4)] {
        let [one, two] = [1, 2].map(|width| load(width, kv, &model, None));
        for (from, to, ranks) in [(&two, &one, 1), (&one, &two, 2)] {
            let engine = SETTINGS.engine(to).unwrap();
            let kept = engine.executor.pools(GroupId::PRIMARY).iter().map(|shard| shard.bytes());
            let pool_bytes = SETTINGS.blocks.tokens() as u64 * LAYERS * token_bytes;
            assert_eq!(Vec::from_iter(kept), vec![pool_bytes; ranks]);

            let mut cluster = Cluster::of(to, SETTINGS, &[Role::Decode]).await;
            cluster.add(from, SETTINGS, Role::Prefill, port().await).await;
            // The decode node computes a prompt's last token itself.
            let answer = cluster.client.generate(sampled(random_ids(64 + 1, 1), 2, 1)).await;
            let moved = answer.finished.unwrap().figures.unwrap().kv_bytes;
            assert_eq!(moved, ranks as u64 * 64 * LAYERS * token_bytes, "{kv:?}");
        }
    }
}
