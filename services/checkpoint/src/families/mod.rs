//! The model families. Each is one function from its `config.json` to a [`ModelSpec`].
//!
//! A family heeds only the fields that transformers reads for it, with the same defaults. A setting
//! that would change the arithmetic and that the forward pass lacks is refused, never ignored.

mod dense;
mod hybrid;
mod latent;
mod moe;
mod parts;
mod refusals;

use serde_json::Value;

pub use self::parts::attentions;
use crate::config::Flaw;
use crate::spec::ModelSpec;

pub fn read(json: &Value) -> Result<ModelSpec, Flaw> {
    let architecture = json["architectures"].get(0).unwrap_or(&json["model_type"]);
    let family = match architecture.as_str() {
        Some("LlamaForCausalLM" | "llama") => dense::llama,
        Some("MistralForCausalLM" | "mistral" | "MinistralForCausalLM" | "ministral") => {
            dense::mistral
        }
        Some("Qwen2ForCausalLM" | "qwen2") => dense::qwen2,
        Some("Qwen3ForCausalLM" | "qwen3") => dense::qwen3,
        Some("GraniteForCausalLM" | "granite") => dense::granite,
        Some("SmolLM3ForCausalLM" | "smollm3") => dense::smollm3,
        Some("GraniteMoeForCausalLM" | "granitemoe") => moe::granite_moe,
        Some("MixtralForCausalLM" | "mixtral") => moe::mixtral,
        Some("Qwen2MoeForCausalLM" | "qwen2_moe") => moe::qwen2_moe,
        Some("Qwen3MoeForCausalLM" | "qwen3_moe") => moe::qwen3_moe,
        Some("Glm4MoeForCausalLM" | "glm4_moe") => moe::glm4_moe,
        Some("DeepseekV3ForCausalLM" | "deepseek_v3" | "kimi_k2") => latent::deepseek_v3,
        Some("GptOssForCausalLM" | "gpt_oss") => moe::gpt_oss,
        Some("Qwen3NextForCausalLM" | "qwen3_next") => hybrid::qwen3_next,
        Some(
            "Qwen3_5ForConditionalGeneration" | "Qwen3_5ForCausalLM" | "qwen3_5" | "qwen3_5_text",
        ) => hybrid::qwen3_5,
        Some(
            "Qwen3_5MoeForConditionalGeneration"
            | "Qwen3_5MoeForCausalLM"
            | "qwen3_5_moe"
            | "qwen3_5_moe_text",
        ) => hybrid::qwen3_5_moe,
        _ => return Err(refusals::unknown_architecture(json, architecture)),
    };
    let json = &text_config(json);
    refusals::refuse_unsupported_settings(json)?;
    let spec = family(json)?;
    refusals::refuse_unheeded_settings(json, &spec)?;
    Ok(spec)
}

/// The settings of the language model, which a model with a vision tower has under `text_config`.
pub fn text_config(json: &Value) -> Value {
    if !json["text_config"].is_object() {
        return json.clone();
    }
    let mut text = json["text_config"].clone();
    // The output layer belongs to the outer model.
    if let Some(is_tied) = json.get("tie_word_embeddings") {
        text["tie_word_embeddings"] = is_tied.clone();
    }
    text
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use tandem_kernels::Heads;

    use super::*;
    use crate::{ModelError, Rope};

    fn parse(changes: Value) -> Result<ModelSpec, ModelError> {
        let mut config = json!({
            "model_type": "llama", "hidden_size": 64, "num_attention_heads": 4,
            "num_key_value_heads": 4, "num_hidden_layers": 2, "intermediate_size": 96, "vocab_size": 100,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        read(&config).map_err(|flaw| flaw.of("m"))
    }

    #[test]
    fn rope_theta_is_found_in_either_place_and_null_means_unset() {
        let nested = json!({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}});
        assert_eq!(parse(nested).unwrap().rope, Rope::plain(5e5));
        let flat = json!({"rope_theta": 7, "rope_scaling": null, "head_dim": null, "partial_rotary_factor": 1});
        let config = parse(flat).unwrap();
        assert_eq!(
            (config.rope.clone(), config.heads()),
            (Rope::plain(7.0), Heads { query: 4, kv: 4, dim: 16 })
        );
    }

    #[test]
    fn windows_and_contexts_are_read_as_published_configs_mean_them() {
        let windows = |changes| {
            parse(changes)
                .map(|spec| [0, 1].map(|index| spec.layers[index].sliding_window()))
                .unwrap()
        };
        assert_eq!(windows(json!({"model_type": "mistral"})), [Some(4096); 2]);
        assert_eq!(windows(json!({"model_type": "mistral", "sliding_window": null})), [None; 2]);
        let mut qwen = json!({"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 1});
        assert_eq!(windows(qwen.clone()), [None; 2]);
        qwen["use_sliding_window"] = true.into();
        assert_eq!(windows(qwen), [None, Some(9)]);

        let yarn =
            json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768});
        let config = parse(json!({"max_position_embeddings": 32_768, "rope_scaling": yarn}));
        assert_eq!(config.unwrap().context, 131_072);
    }

    #[test]
    fn what_the_forward_pass_lacks_or_makes_no_sense_is_refused_by_name() {
        for (changes, cause) in [
            (json!({"architectures": ["GPT2LMHeadModel"]}), "GPT2LMHeadModel"),
            (json!({"rope_scaling": {"type": "dynamic"}}), "dynamic"),
            (json!({"rope_parameters": {"rope_type": "longrope"}}), "longrope"),
            (json!({"attention_bias": "yes"}), "attention_bias"),
            (json!({"rope_scaling": {"factor": 2}}), "RoPE scaling"),
            (
                json!({"rope_scaling": {"rope_type": "llama3", "factor": 8}}),
                "lacks low_freq_factor",
            ),
            (json!({"model_type": "mistral", "layer_types": ["full_attention"]}), "layer_types"),
            (json!({"num_hidden_layers": 16_000_000}), "at most 4096"),
            (json!({"hidden_act": "gelu"}), "gelu"),
            (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
            (json!({"final_logit_softcapping": 30.0}), "final_logit_softcapping"),
            (json!({"model_type": "granite", "position_embedding_type": "nope"}), "nope"),
            (json!({"model_type": "granite", "logits_scaling": 0}), "logits_scaling"),
            (json!({"model_type": "smollm3", "no_rope_layers": [1]}), "no_rope_layers"),
            (json!({"model_type": "mixtral", "num_experts_per_tok": 9}), "num_experts_per_tok"),
            (json!({"model_type": "mixtral", "num_local_experts": 513}), "num_local_experts"),
            (json!({"model_type": "mixtral", "scoring_func": "sigmoid"}), "scoring_func"),
            (json!({"model_type": "mixtral", "n_shared_experts": 2}), "n_shared_experts"),
            (json!({"model_type": "mixtral", "swiglu_limit": 7}), "swiglu_limit"),
            (
                json!({"model_type": "mixtral", "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}),
                "layer_types",
            ),
            (json!({"model_type": "qwen3_moe", "n_group": 4}), "n_group"),
            (json!({"model_type": "qwen3_moe", "routed_scaling_factor": 2}), "routed_scaling"),
            (json!({"model_type": "qwen3_moe", "mlp_only_layers": "all"}), "mlp_only_layers"),
            (
                json!({"model_type": "qwen3_moe", "layer_types": ["linear_attention", "full_attention"]}),
                "linear_attention",
            ),
            (json!({"model_type": "glm4_moe", "n_group": 3}), "n_group"),
            (json!({"model_type": "glm4_moe", "n_group": 32, "topk_group": 1}), "topk_group"),
            (json!({"model_type": "glm4_moe", "topk_method": "greedy"}), "topk_method"),
            (json!({"model_type": "glm4_moe", "partial_rotary_factor": 0.2}), "whole pairs"),
            (json!({"model_type": "qwen3_5_text"}), "no full_attention layer"),
            (
                json!({"model_type": "qwen3_5_text", "layer_types": ["mamba", "full_attention"]}),
                "mamba",
            ),
            (json!({"model_type": "qwen3_5_text", "attn_output_gate": false}), "attn_output_gate"),
            (
                json!({"model_type": "qwen3_5_text", "linear_conv_kernel_dim": 9}),
                "linear_conv_kernel_dim",
            ),
            (json!({"model_type": "qwen3_5_moe_text", "mlp_only_layers": [1]}), "mlp_only_layers"),
            (
                json!({"model_type": "qwen3_next", "linear_num_value_heads": 24}),
                "linear_num_value_heads",
            ),
            (
                json!({"model_type": "qwen3_next", "linear_key_head_dim": 512}),
                "linear_key_head_dim",
            ),
            (json!({"model_type": "kimi_linear", "linear_attn_config": {}}), "delta attention"),
            (json!({"num_attention_heads": 0}), "num_attention_heads"),
            (json!({"num_key_value_heads": 3}), "cannot share"),
            (json!({"hidden_size": null}), "lacks hidden_size"),
        ] {
            let message = parse(changes).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
