//! The families with multi-head latent attention.

use serde_json::{Value, json};
use tandem_kernels::{Heads, LatentHeads};

use super::moe::{sigmoid_experts, with_first_dense_and_mtp_layers};
use super::parts::{router, uniform_model};
use super::refusals::require;
use crate::config::{Flaw, flag, size, with_defaults};
use crate::spec::{AttentionSpec, Ffn, LatentSpec, Mixer, ModelSpec};

/// Kimi K2 is the same at other sizes.
pub fn deepseek_v3(json: &Value) -> Result<ModelSpec, Flaw> {
    let defaults = json!({
        "q_lora_rank": 1536, "rope_interleave": true, "first_k_dense_replace": 3, "moe_intermediate_size": 2048,
        "n_group": 8, "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5,
    });
    let json = &with_defaults(json, defaults);
    let heads = latent_heads(json)?;
    let supported = [
        ("num_key_value_heads", json!(heads.query)),
        ("head_dim", json!(heads.rope_dim)),
        ("sliding_window", Value::Null),
        ("mla_use_nope", json!(false)),
        ("mla_scale_q_lora", json!(false)),
        ("mla_scale_kv_lora", json!(false)),
        ("llama_4_scaling", Value::Null),
    ];
    require(json, &supported)?;

    let experts = sigmoid_experts(json, router(json, 256, 8)?)?;
    // RoPE sees a head as its rotated part alone.
    let rotated = AttentionSpec::plain(Heads { query: heads.query, kv: 1, dim: heads.rope_dim });
    let mut spec = uniform_model(json, rotated, Ffn::Experts(experts), 4096)?;
    let has_q_lora = !json["q_lora_rank"].is_null();
    let latent = LatentSpec {
        heads,
        q_lora_rank: has_q_lora.then(|| size(json, "q_lora_rank", None)).transpose()?,
        bias: flag(json, "attention_bias")?,
        scale: (spec.rope.softmax_gain(json) / (heads.query_dim() as f64).sqrt()) as f32,
    };
    spec.layers.iter_mut().for_each(|layer| layer.mixer = Mixer::LatentAttention(latent));
    with_first_dense_and_mtp_layers(spec, json)
}

fn latent_heads(json: &Value) -> Result<LatentHeads, Flaw> {
    let usual = LatentHeads::DEEPSEEK_V3;
    let rope_dim = size(json, "qk_rope_head_dim", Some(usual.rope_dim))?;
    if !rope_dim.is_multiple_of(2) {
        return Err(Flaw::Inconsistent(format!("qk_rope_head_dim is {rope_dim}, not whole pairs")));
    }
    Ok(LatentHeads {
        query: size(json, "num_attention_heads", None)?,
        kv_lora_rank: size(json, "kv_lora_rank", Some(usual.kv_lora_rank))?,
        nope_dim: size(json, "qk_nope_head_dim", Some(usual.nope_dim))?,
        rope_dim,
        value_dim: size(json, "v_head_dim", Some(usual.value_dim))?,
        is_interleaved: flag(json, "rope_interleave")?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::families::read;

    /// The sizes of DeepSeek-V3 that are not the family's defaults, with `changes`.
    fn parse(changes: Value) -> Result<ModelSpec, String> {
        let config = json!({
            "architectures": ["DeepseekV3ForCausalLM"], "hidden_size": 7168, "intermediate_size": 18_432,
            "num_attention_heads": 128, "num_hidden_layers": 61, "vocab_size": 129_280,
            "rope_scaling": {
                "type": "yarn", "factor": 40, "original_max_position_embeddings": 4096,
                "mscale": 1.0, "mscale_all_dim": 1.0,
            },
        });
        read(&with_defaults(&changes, config)).map_err(|flaw| flaw.of("m").to_string())
    }

    #[test]
    fn deepseek_v3_has_its_published_parameters_context_and_softmax_scale() {
        let spec = parse(json!({})).unwrap();
        assert_eq!((spec.parameters().total / 1e9).round(), 671.0);
        assert_eq!((spec.context, spec.rotary_dim(), spec.mtp_layers), (163_840, 64, Some(1)));
        let Mixer::LatentAttention(latent) = spec.layers[0].mixer else { panic!("{spec:?}") };
        assert!((latent.scale - 0.135_234).abs() < 1e-6, "{}", latent.scale);
    }

    #[test]
    fn what_its_relatives_have_besides_is_refused_by_name() {
        let named = |name: &str| json!([name]);
        for (changes, cause) in [
            (json!({"index_topk": 2048}), "a sparse-attention indexer (index_topk)"),
            (
                json!({"architectures": named("DeepseekV32ForCausalLM"), "index_topk": 2048}),
                "DeepseekV32ForCausalLM\" with a sparse-attention indexer",
            ),
            (json!({"architectures": named("DeepseekV2ForCausalLM")}), "DeepseekV2ForCausalLM"),
            (json!({"topk_method": "group_limited_greedy"}), "group_limited_greedy"),
            (json!({"scoring_func": "softmax"}), "scoring_func"),
            (
                json!({"architectures": named("DeepseekV4ForCausalLM"), "hc_mult": 4}),
                "hyper-connections (hc_mult)",
            ),
            (
                json!({"architectures": named("KimiLinearForCausalLM"), "linear_attn_config": {}}),
                "Kimi's delta attention",
            ),
            (
                json!({"architectures": named("KimiK25ForConditionalGeneration"), "vision_config": {}}),
                "a vision tower",
            ),
            (json!({"mla_use_nope": true}), "mla_use_nope"),
            (json!({"num_key_value_heads": 8}), "num_key_value_heads = 8"),
            (json!({"moe_layer_freq": 2}), "moe_layer_freq"),
            (json!({"qk_rope_head_dim": 63}), "qk_rope_head_dim is 63"),
            (json!({"q_lora_rank": 0}), "q_lora_rank is 0"),
        ] {
            let message = parse(changes).unwrap_err();
            assert!(message.contains(cause), "{message}");
        }
    }
}
