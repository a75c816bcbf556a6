//! Each family, as transformers saved it with every switch on, against transformers' logits.

use serde_json::{Value, json};
use tandem_engine::Draft;
use tandem_kernels::Reference;
use tandem_node::invariance_check::{Bits, plain};
use tandem_tests::cluster::{cpu, load_models};
use tandem_tests::fixtures::{Family, path};
use tandem_tests::tiny::edit_json;

async fn answer(family: &Family) -> Bits {
    let loaded = load_models(cpu(), family.folder.path(), Draft::None).await;
    plain(&loaded, std::slice::from_ref(&family.request)).unwrap().remove(0)
}

/// `TEST_FAMILIES` names a folder of other such checkpoints, as `random_sizes.py` writes one.
#[tokio::test]
async fn every_logit_of_every_family_matches() {
    let folder = std::env::var("TEST_FAMILIES").unwrap_or_else(|_| "families".into());
    let names = std::fs::read_dir(path(&folder)).unwrap().map(|entry| entry.unwrap().file_name());
    let names = Vec::from_iter(names.map(|name| name.into_string().unwrap()));
    assert!(names.len() >= 16);
    for name in names {
        let family = Family::in_folder(&format!("{folder}/{name}"));
        let ours = answer(&family).await;
        let reference = load_models(Reference::default(), family.folder.path(), Draft::None).await;
        println!("{name}: largest error {:.4}", family.error(&ours));
        assert!(family.error(&ours) < Family::TOLERANCE, "{name}");
        assert!(plain(&reference, &[family.request]).unwrap() == [ours], "{name}");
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
