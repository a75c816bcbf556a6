//! The shapes of published models, as far as their costs depend on them.

use serde_json::{Value, json};
use tandem_loadtest::plan::{Model, Storage};

fn model(name: &str, config: Value) -> Model {
    Model::from_config(name, config, Storage::default()).expect("the config is valid")
}

pub fn llama_8b() -> Model {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14_336,
        "num_attention_heads": 32, "num_key_value_heads": 8,
        "vocab_size": 128_256, "max_position_embeddings": 131_072,
    });
    model("Llama 3.1 8B", config)
}

pub fn llama_70b() -> Model {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28_672,
        "num_attention_heads": 64, "num_key_value_heads": 8,
        "vocab_size": 128_256, "max_position_embeddings": 131_072,
    });
    model("Llama 3.1 70B", config)
}

pub fn qwen3_8b() -> Model {
    let config = json!({
        "model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12_288,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
        "vocab_size": 151_936, "max_position_embeddings": 40_960,
    });
    model("Qwen3-8B", config)
}

pub fn qwen3_235b_fp8() -> Model {
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 94, "hidden_size": 4096, "intermediate_size": 12_288,
        "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536,
        "vocab_size": 151_936, "max_position_embeddings": 131_072,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    });
    model("Qwen3-235B-A22B in FP8", config)
}

pub fn gpt_oss_120b() -> Model {
    let config = json!({
        "model_type": "gpt_oss", "num_hidden_layers": 36, "hidden_size": 2880, "intermediate_size": 2880,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128,
        "num_local_experts": 128, "num_experts_per_tok": 4,
        "vocab_size": 201_088, "max_position_embeddings": 131_072,
        "quantization_config": {"quant_method": "mxfp4"},
    });
    model("gpt-oss-120b", config)
}
