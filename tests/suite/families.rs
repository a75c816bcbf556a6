//! Each family, as transformers saved it with every switch on, against transformers' logits.

use candle_core::{Device, safetensors};
use serde_json::{Value, json};
use tandem_domain::{Blocks, Request, TokenId};
use tandem_engine::Draft;
use tandem_kernels::Reference;
use tandem_node::Settings;
use tandem_node::invariance_check::{Bits, Evidence, plain, serve};
use tandem_tests::cluster::{cpu, load_models};
use tandem_tests::fixtures::{Family, path};
use tandem_tests::tiny::edit_json;

async fn answer(family: &Family) -> Bits {
    let loaded = load_models(cpu(), family.folder.path(), Draft::None).await;
    plain(&loaded, std::slice::from_ref(&family.request)).unwrap().remove(0)
}

/// Each checkpoint with its name. `TEST_FAMILIES` names a folder of other ones, as `random_sizes.py` writes it.
fn families() -> Vec<(String, Family)> {
    let folder = std::env::var("TEST_FAMILIES").unwrap_or_else(|_| "families".into());
    let names = std::fs::read_dir(path(&folder)).unwrap().map(|entry| entry.unwrap().file_name());
    let names = names.map(|name| name.into_string().unwrap());
    names.map(|name| (name.clone(), Family::in_folder(&format!("{folder}/{name}")))).collect()
}

#[tokio::test]
async fn every_logit_of_every_family_matches() {
    let families = families();
    assert!(families.len() >= 28);
    for (name, family) in families {
        let ours = answer(&family).await;
        let reference = load_models(Reference::default(), family.folder.path(), Draft::None).await;
        println!("{name}: largest error {:.4}", family.error(&ours));
        assert!(family.error(&ours) < Family::TOLERANCE, "{name}");
        assert!(plain(&reference, &[family.request]).unwrap() == [ours], "{name}");
    }
}

#[tokio::test]
async fn hybrids_and_latent_models_match_over_long_prompts() {
    let mut families = families();
    families.retain(|(_, family)| family.folder.path().join("long.safetensors").exists());
    assert_eq!(families.len(), 11);
    for (name, Family { folder, .. }) in families {
        let long = safetensors::load(folder.path().join("long.safetensors"), &Device::Cpu).unwrap();
        let ids = long["ids"].to_vec1::<u8>().unwrap().into_iter().map(|id| TokenId(id.into()));
        let request =
            Request { scores_prompt: true, top_logprobs: 20, ..Request::new(ids.collect(), 1) };
        let loaded = load_models(cpu(), folder.path(), Draft::None).await;
        let settings = Settings::untimed(Blocks(256), 512, 1);
        let answer = serve(&loaded, settings, &[request], &[0], &mut Evidence::default()).unwrap();
        let ours = Vec::from_iter(answer[0].chunks(21));

        let positions = long["positions"].to_vec1::<i64>().unwrap();
        assert!(ours.len() == 4000 && positions.last() > Some(&3900));
        let mut largest = 0.0_f32;
        for (position, theirs) in positions.iter().zip(long["logprobs"].to_vec2::<f32>().unwrap()) {
            for (id, bits) in ours[*position as usize] {
                let error = (f32::from_bits(*bits) - theirs[*id as usize]).abs();
                assert!(error < Family::TOLERANCE, "{name} at {position}: {error}");
                largest = largest.max(error);
            }
        }
        println!("{name}, 4000 tokens: largest error {largest:.4}");
    }
}

/// Each edit is in the layout of older releases of transformers, which most checkpoints have.
#[tokio::test]
async fn the_comparison_notices_a_switch_that_is_slightly_wrong() {
    let rope = |scaling: Value| json!({"rope_parameters": null, "rope_theta": 500, "rope_scaling": scaling});
    let llama3 = |high| {
        rope(
            json!({"rope_type": "llama3", "factor": 4, "low_freq_factor": 1, "high_freq_factor": high, "original_max_position_embeddings": 128}),
        )
    };
    let yarn = |gain| {
        rope(
            json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 128, "attention_factor": gain}),
        )
    };
    // With equal weights, only the softmax scale depends on them.
    let latent_yarn = |weight| {
        rope(
            json!({"type": "yarn", "factor": 32, "original_max_position_embeddings": 128, "mscale": weight, "mscale_all_dim": weight}),
        )
    };
    for (name, changes, is_same) in [
        ("llama", llama3(8), true),
        ("llama", llama3(7), false),
        ("mistral", json!({"sliding_window": 36}), false),
        ("mistral", json!({"sliding_window": 38}), false),
        ("qwen2", yarn(None), true),
        ("qwen2", yarn(Some(1)), false),
        ("qwen2", json!({"layer_types": null}), true),
        ("qwen2", json!({"layer_types": null, "max_window_layers": 0}), false),
        ("qwen3", json!({"use_sliding_window": false}), false),
        ("granite", json!({"attention_multiplier": 1}), false),
        ("granitemoe", json!({"residual_multiplier": 1}), false),
        ("granitemoe", json!({"num_experts_per_tok": 3}), false),
        ("smollm3", json!({"no_rope_layers": [1, 1]}), false),
        ("qwen2_moe", json!({"norm_topk_prob": true}), false),
        ("qwen3_moe", json!({"norm_topk_prob": false}), false),
        ("glm4_moe", json!({"topk_group": 4}), false),
        ("glm4_moe", json!({"routed_scaling_factor": 2}), false),
        ("deepseek_v3", latent_yarn(1.0), true),
        ("deepseek_v3", latent_yarn(0.7), false),
        ("deepseek_v3", json!({"rope_interleave": false}), false),
        ("deepseek_v3", json!({"topk_group": 4}), false),
        ("qwen3_next", json!({"norm_topk_prob": false}), false),
        ("qwen3_next", json!({"layer_types": null, "full_attention_interval": 2}), true),
        ("gpt_oss", json!({"swiglu_limit": 7}), false),
        ("gpt_oss", json!({"sliding_window": 20}), false),
    ] {
        let family = Family::read(name);
        edit_json(&family.folder.path().join("config.json"), &changes);
        let error = family.error(&answer(&family).await);
        assert!(
            if is_same { error < Family::TOLERANCE } else { error > 3.0 * Family::TOLERANCE },
            "{changes}: {error}"
        );
    }
}
