//! `doctor --model`.

use serde_json::{Value, json};
use tandem_checkpoint::Quantize;
use tandem_tests::cluster::quantized;
use tandem_tests::fixtures::{self, Family};
use tempfile::TempDir;

use crate::{path, refuse, succeed, tandem};

fn folder_with(config: &Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// The text after a line's label.
fn figure<'a>(report: &'a str, label: &str) -> &'a str {
    let line = report.lines().find_map(|line| line.trim().strip_prefix(label));
    line.unwrap_or_else(|| panic!("no {label} in {report}")).trim()
}

fn qwen3_30b() -> Value {
    json!({
        "architectures": ["Qwen3MoeForCausalLM"], "num_hidden_layers": 48, "hidden_size": 2048,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151_936,
        "intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts": 128,
        "num_experts_per_tok": 8, "norm_topk_prob": true, "max_position_embeddings": 40_960,
    })
}

#[tokio::test]
async fn a_config_alone_gives_a_models_published_size_and_its_memory() {
    let folder = folder_with(&qwen3_30b());
    let (report, _) = succeed(tandem(&["doctor", "--model", path(&folder)])).await;
    assert!(report.contains("is served"), "{report}");
    for (label, want) in [
        ("parameters ", "30.53 billion"),
        ("experts", "128, of which a token uses 8"),
        ("weights as stored", "56.9 GiB"),
        ("bf16 KV", "96.0 KiB for a token, 3.8 GiB for a whole context"),
        ("int8 KV", "48.8 KiB for a token, 1.9 GiB for a whole context"),
    ] {
        assert_eq!(figure(&report, label), want);
    }
}

#[tokio::test]
async fn latent_attention_has_only_its_latents_counted() {
    let folder = folder_with(&json!({
        "model_type": "deepseek_v3", "num_hidden_layers": 61, "hidden_size": 7168, "intermediate_size": 18_432,
        "num_attention_heads": 128, "vocab_size": 129_280, "max_position_embeddings": 163_840,
    }));
    let (report, _) = succeed(tandem(&["doctor", "--model", path(&folder)])).await;
    for (label, want) in [
        ("latent attention keeps", "576 values for a token and layer, on every rank"),
        ("bf16 KV", "68.6 KiB for a token, 10.7 GiB for a whole context"),
    ] {
        assert_eq!(figure(&report, label), want);
    }
}

#[tokio::test]
async fn modelopts_own_file_says_how_large_its_weights_are() {
    let folder = folder_with(&qwen3_30b());
    let described =
        json!({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}});
    std::fs::write(folder.path().join("hf_quant_config.json"), described.to_string()).unwrap();
    let (report, _) = succeed(tandem(&["doctor", "--model", path(&folder)])).await;
    let gibibytes: f64 =
        figure(&report, "weights as stored").trim_end_matches(" GiB").parse().unwrap();
    assert!((16.0..18.0).contains(&gibibytes), "{report}");
}

#[tokio::test]
async fn the_sizes_are_those_of_the_loaded_weights() {
    let families = [
        "families/glm4_moe-large",
        "families/kimi_k2",
        "families/gpt_oss",
        "quantized/experts-mxfp4",
    ];
    let folders = families.map(|name| Family::in_folder(name).folder);
    let gguf = fixtures::path("gguf/qwen3moe.gguf");
    for model in folders.iter().map(TempDir::path).chain([&*gguf]) {
        let (report, _) = succeed(tandem(&["doctor", "--model", model.to_str().unwrap()])).await;
        for (label, quantize) in [
            ("weights as stored", None),
            ("weights with --quantize int8", Some(Quantize::Int8)),
            ("weights with --quantize int5", Some(Quantize::Int5)),
            ("weights with --quantize int4", Some(Quantize::Int4)),
        ] {
            let kibibytes: f64 = figure(&report, label).trim_end_matches(" KiB").parse().unwrap();
            let loaded = quantized(model, quantize).await.weight_bytes as f64;
            assert!((kibibytes * 1024.0 / loaded - 1.0).abs() < 0.02, "{label}: {loaded} {report}");
        }
    }
}

#[tokio::test]
async fn an_mtp_layer_is_sized_without_the_tables_that_it_shares() {
    let folders = tandem_tests::mtp::FIXTURES.map(tandem_tests::mtp::fixture);
    let gguf = fixtures::path("gguf/glm4moe.gguf");
    for model in folders.iter().map(TempDir::path).chain([&*gguf]) {
        let (report, _) = succeed(tandem(&["doctor", "--model", model.to_str().unwrap()])).await;
        let target = quantized(model, None).await;
        for (label, quantize) in
            [("layer as stored", None), ("layer on a CPU, in int5", Some(Quantize::Int5))]
        {
            let kibibytes: f64 = figure(&report, label).trim_end_matches(" KiB").parse().unwrap();
            let loaded = tandem_tests::mtp::draft(&target, quantize).weight_bytes as f64;
            assert!((kibibytes * 1024.0 / loaded - 1.0).abs() < 0.02, "{label}: {loaded} {report}");
        }
    }
}

#[tokio::test]
async fn a_model_that_is_not_served_has_its_missing_part_named() {
    for (changes, part) in [
        (
            json!({"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 2048}),
            "a sparse-attention indexer",
        ),
        (json!({"rope_scaling": {"rope_type": "longrope"}}), "longrope"),
        (json!({"quantization_config": {"quant_method": "bitsandbytes"}}), "bitsandbytes"),
        (
            json!({
                "architectures": ["GptOssForCausalLM"],
                "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
            }),
            "fused experts as ModelOpt quantizes them",
        ),
    ] {
        let folder = folder_with(&tandem_tests::http::with(&qwen3_30b(), &changes));
        refuse(tandem(&["doctor", "--model", path(&folder)]), part, "docs/").await;
    }
}

#[tokio::test]
async fn a_nodes_variable_for_its_model_does_not_replace_the_check_of_the_machine() {
    let mut doctor = tandem(&["doctor", "--quick", "--device", "cuda:99"]);
    doctor.env("TANDEM_MODEL", fixtures::path("families/llama"));
    let (_, report, _) = tandem_tests::process::finish(doctor).await;
    assert!(report.contains("Machine") && !report.contains("is served"), "{report}");
}

/// The settings that Qwen publishes, whose text has 752 million parameters.
fn qwen3_5_08b() -> Value {
    let text = json!({
        "model_type": "qwen3_5_text", "num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584,
        "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "vocab_size": 248_320,
        "linear_num_key_heads": 16, "linear_num_value_heads": 16, "full_attention_interval": 4,
        "max_position_embeddings": 262_144, "attn_output_gate": true,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
    });
    json!({
        "architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": text, "vision_config": {},
        "tie_word_embeddings": true,
    })
}

#[tokio::test]
async fn a_hybrid_has_kv_in_its_attention_layers_alone_and_is_planned_so() {
    let folder = folder_with(&qwen3_5_08b());
    let (report, _) = succeed(tandem(&["doctor", "--model", path(&folder)])).await;
    for (label, want) in [
        ("parameters ", "752 million"),
        ("layers with the gated delta rule", "18"),
        ("bf16 KV", "12.0 KiB for a token, 3.0 GiB for a whole context"),
        ("recurrent state", "63.0 MiB for a running request, 20.2 MiB for a cached prefix"),
    ] {
        assert_eq!(figure(&report, label), want);
    }
    let plan =
        "plan --gpu h100 --draft none --rate 2 --requests 20 --ttft-target 1s --json --model";
    let args = Vec::from_iter(plan.split(' ').chain([path(&folder)]));
    let plan: Value = serde_json::from_str(&succeed(tandem(&args)).await.0).unwrap();
    assert_eq!(plan["recommended"]["setup"]["decode_nodes"], 1);
}

#[tokio::test]
async fn a_profile_of_a_hybrid_has_its_recurrent_state() {
    let folder = Family::read("qwen3_next-large").folder;
    let file = folder.path().join("profile.json");
    let file = file.to_str().unwrap();
    succeed(tandem(&["doctor", "--quick", "--profile", file, "--model", path(&folder)])).await;
    let profile: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    // Two layers have six key heads, each of which is padded to 4 KiB. One has two KV heads.
    assert_eq!(profile["target"]["recurrent"]["snapshot_bytes"], 2 * 6 * 4096, "{profile}");
    assert_eq!(profile["target"]["kv_bytes_per_token"], 2 * (8 + 16) * 2);
    let load = "--rate 2 --requests 20 --prompt-tokens 40 --output-tokens 9 --ttft-target 1h";
    let args = Vec::from_iter(["plan", "--profile", file].into_iter().chain(load.split(' ')));
    assert!(succeed(tandem(&args)).await.0.contains("Meets the targets"));
}
