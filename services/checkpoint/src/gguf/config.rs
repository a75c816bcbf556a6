//! A GGUF file's metadata, as the `config.json` that it was converted from.

use serde_json::{Value, json};

use crate::config::{Flaw, with_defaults};
use crate::files::Entries;

/// Each architecture's name in GGUF, and its `model_type`.
const ARCHITECTURES: [(&str, &str); 14] = [
    ("llama", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("granite", "granite"),
    ("smollm3", "smollm3"),
    ("granitemoe", "granitemoe"),
    ("qwen2moe", "qwen2_moe"),
    ("qwen3moe", "qwen3_moe"),
    ("glm4moe", "glm4_moe"),
    ("gpt-oss", "gpt_oss"),
    ("qwen35", "qwen3_5_text"),
    ("qwen35moe", "qwen3_5_moe_text"),
    ("qwen3next", "qwen3_next"),
    ("deepseek2", "deepseek_v3"),
];

/// The file's entry in [`ARCHITECTURES`].
pub fn architecture(metadata: &Value) -> Result<(&'static str, &'static str), Flaw> {
    let name = &metadata["general.architecture"];
    let known = ARCHITECTURES.into_iter().find(|(known, _)| name == known);
    known.ok_or_else(|| Flaw::Unsupported(format!("the architecture {name}")))
}

/// Whether the file holds a Granite, dense or with experts.
pub fn is_granite(metadata: &Value) -> bool {
    ["granite", "granitemoe"].iter().any(|name| metadata["general.architecture"] == *name)
}

/// Whether the converter has put the two rows of each rotated pair side by side.
pub fn has_paired_rope(metadata: &Value) -> bool {
    ["llama", "granite", "granitemoe", "smollm3"]
        .iter()
        .any(|name| metadata["general.architecture"] == *name)
}

/// Whether the converter has [tiled](crate::tiling) the delta rule's value heads.
pub fn has_tiled_value_heads(metadata: &Value) -> bool {
    ["qwen35", "qwen35moe"].iter().any(|name| metadata["general.architecture"] == *name)
}

/// How many of the file's last layers are for multi-token prediction.
pub fn mtp_layers(metadata: &Value) -> u64 {
    let family = metadata["general.architecture"].as_str().unwrap_or_default();
    metadata[format!("{family}.nextn_predict_layers")].as_u64().unwrap_or(0)
}

/// One architecture's metadata.
struct Settings<'a> {
    metadata: &'a Value,
    family: &'static str,
}

impl<'a> Settings<'a> {
    fn get(&self, name: &str) -> &'a Value {
        &self.metadata[format!("{}.{name}", self.family)]
    }

    /// Refuses the first setting that is neither absent nor its given value.
    fn require(&self, supported: &[(&str, Value)]) -> Result<(), Flaw> {
        let differs =
            |(name, value): &&(&str, Value)| !self.get(name).is_null() && self.get(name) != value;
        let refusal =
            |name| Flaw::Unsupported(format!("{}.{name} = {}", self.family, self.get(name)));
        supported.iter().find(differs).map_or(Ok(()), |(name, _)| Err(refusal(name)))
    }

    fn rope_scaling(&self) -> Value {
        let get = |name: &str| self.get(name);
        // The second is the older name, and zero means none.
        let factors = ["rope.scaling.factor", "rope.scale_linear"].map(get);
        let factor = factors.into_iter().find(|factor| !factor.is_null());
        let factor = factor.filter(|factor| factor.as_f64() != Some(0.0));
        let kind = get("rope.scaling.type");
        if kind == "none" || factor.is_none() {
            return json!({"rope_type": "default"});
        }
        // The converter writes this key for `attention_factor`, which is above 1, and also for
        // `attn_factor`, which is not, and which transformers does not read.
        let attention_factor =
            get("rope.scaling.yarn_attn_factor").as_f64().filter(|factor| *factor > 1.0);
        // Older files lack the key, and gpt-oss was published without truncation.
        let truncate =
            get("rope.scaling.yarn_truncate").as_bool().unwrap_or(self.family != "gpt-oss");
        json!({
            "rope_type": kind.as_str().unwrap_or("linear"), "factor": factor,
            "original_max_position_embeddings": get("rope.scaling.original_context_length"),
            "attention_factor": attention_factor, "truncate": truncate,
            "beta_fast": get("rope.scaling.yarn_beta_fast"), "beta_slow": get("rope.scaling.yarn_beta_slow"),
        })
    }

    /// The experts of GLM-4.5 and DeepSeek-V3, and the layers before and after those that have them.
    fn sigmoid_experts(&self, layers: u64) -> Value {
        let get = |name: &str| self.get(name);
        json!({
            "num_hidden_layers": layers, "num_nextn_predict_layers": mtp_layers(self.metadata),
            "first_k_dense_replace": get("leading_dense_block_count").as_u64().unwrap_or(0),
            "n_shared_experts": get("expert_shared_count"), "norm_topk_prob": get("expert_weights_norm"),
            "n_group": get("expert_group_count"), "topk_group": get("expert_group_used_count"),
        })
    }

    /// DeepSeek-V3 and Kimi K2. Where older files lack a setting, it is what the model was published with.
    fn deepseek_v3(&self, layers: u64) -> Value {
        let get = |name: &str| self.get(name);
        // Newer files give the usual two keys the sizes of the compressed KV.
        let head_size = |name: &str| get(&format!("{name}_mla")).as_u64().or(get(name).as_u64());
        let rope_dim = get("rope.dimension_count").as_u64();
        let key_dim = head_size("attention.key_length");
        let mut rope = self.rope_scaling();
        // The file has a tenth of this weight, in fp32.
        let tenth = get("rope.scaling.yarn_log_multiplier").as_f64();
        rope["mscale"] = tenth.map(|tenth| 10.0 * tenth as f32).into();
        rope["mscale_all_dim"] = rope["mscale"].clone();
        if rope["beta_fast"].is_null() && self.metadata["tokenizer.ggml.pre"] == "kimi-k2" {
            rope["beta_fast"] = 1.into();
        }
        let mut config = json!({
            "q_lora_rank": get("attention.q_lora_rank"), "kv_lora_rank": get("attention.kv_lora_rank"),
            "qk_nope_head_dim": key_dim.zip(rope_dim).map(|(all, rotated)| all.saturating_sub(rotated)),
            "qk_rope_head_dim": rope_dim, "v_head_dim": head_size("attention.value_length"),
            "head_dim": null, "num_key_value_heads": null, "rope_scaling": rope,
        });
        if get("expert_group_count").is_null() && get("expert_count") == 256 {
            config["n_group"] = 8.into();
            config["topk_group"] = 4.into();
        }
        with_defaults(&config, self.sigmoid_experts(layers))
    }

    /// What the family has beyond a Llama. `has` says whether there is a tensor.
    fn of_family(&self, dim: f64, has: impl Fn(&str) -> bool) -> Value {
        let get = |name: &str| self.get(name);
        let layers =
            get("block_count").as_u64().unwrap_or(0).saturating_sub(mtp_layers(self.metadata));
        let each_layer = || 0..layers.min(u16::MAX.into());
        let has_mlp = |layer: &u64| has(&format!("model.layers.{layer}.mlp.down_proj.weight"));
        let mlp_only_layers = || Vec::from_iter(each_layer().filter(has_mlp));
        let has_qkv_bias = has("model.layers.0.self_attn.q_proj.bias");
        match self.family {
            "llama" if get("expert_count").as_u64() > Some(0) => json!({"model_type": "mixtral"}),
            "granite" | "granitemoe" => json!({
                "attention_multiplier": get("attention.scale"), "embedding_multiplier": get("embedding_scale"),
                "residual_multiplier": get("residual_scale"), "logits_scaling": get("logit_scale"),
            }),
            "qwen2moe" | "qwen3moe" => json!({
                "norm_topk_prob": get("expert_weights_norm").as_bool().unwrap_or(self.family == "qwen3moe"),
                "shared_expert_intermediate_size": get("expert_shared_feed_forward_length"),
                "mlp_only_layers": mlp_only_layers(), "qkv_bias": has_qkv_bias,
            }),
            "glm4moe" => {
                let attention = json!({
                    "partial_rotary_factor": get("rope.dimension_count").as_f64().map_or(0.5, |rotated| rotated / dim),
                    "attention_bias": has_qkv_bias, "use_qk_norm": has("model.layers.0.self_attn.q_norm.weight"),
                });
                with_defaults(&attention, self.sigmoid_experts(layers))
            }
            "deepseek2" => self.deepseek_v3(layers),
            "qwen35" | "qwen35moe" | "qwen3next" => {
                let kind = |layer| match has(&format!("model.layers.{layer}.linear_attn.A_log")) {
                    true => "linear_attention",
                    false => "full_attention",
                };
                let value_heads = get("ssm.time_step_rank").as_u64();
                let value_dim = get("ssm.inner_size").as_u64().zip(value_heads);
                json!({
                    "num_hidden_layers": layers, "layer_types": Vec::from_iter(each_layer().map(kind)),
                    "partial_rotary_factor": get("rope.dimension_count").as_f64().map(|rotated| rotated / dim),
                    "linear_num_key_heads": get("ssm.group_count"), "linear_key_head_dim": get("ssm.state_size"),
                    "linear_num_value_heads": value_heads, "linear_conv_kernel_dim": get("ssm.conv_kernel"),
                    "linear_value_head_dim": value_dim.and_then(|(all, heads)| all.checked_div(heads)),
                    "shared_expert_intermediate_size": get("expert_shared_feed_forward_length"),
                    "norm_topk_prob": get("expert_weights_norm").as_bool().unwrap_or(true),
                    "mlp_only_layers": mlp_only_layers(),
                })
            }
            "gpt-oss" => {
                json!({"sliding_window": get("attention.sliding_window").as_u64().unwrap_or(128)})
            }
            _ => json!({}),
        }
    }
}

/// What `config.json` would say.
pub fn config_json(metadata: &Value, entries: &Entries) -> Result<Value, Flaw> {
    let (family, model_type) = architecture(metadata)?;
    let settings = Settings { metadata, family };
    let get = |name: &str| settings.get(name);
    let has = |name: &str| entries.contains_key(name);
    let needed = ["block_count", "embedding_length", "feed_forward_length", "attention.head_count"];
    // Qwen3.5's models with experts have no other MLP.
    let is_needed = |name: &&str| family != "qwen35moe" || *name != "feed_forward_length";
    if let Some(name) = needed.into_iter().filter(is_needed).find(|name| get(name).is_null()) {
        return Err(Flaw::Inconsistent(format!("it lacks {family}.{name}")));
    }
    let hidden_size = get("embedding_length").as_u64();
    let usual_dim = hidden_size
        .zip(get("attention.head_count").as_u64())
        .and_then(|(all, heads)| all.checked_div(heads));
    let dim = json!(get("attention.key_length").as_u64().or(usual_dim));
    settings.require(&[
        ("rope.scaling.attn_factor", json!(1.0)),
        ("attention.temperature_scale", Value::Null),
        ("attention.causal", json!(true)),
        ("attention.sliding_window_pattern", json!(2)),
        ("rope.freq_base_swa", get("rope.freq_base").clone()),
        // One stands for softmax, and two for sigmoid.
        (
            "expert_gating_func",
            json!(if ["glm4moe", "deepseek2"].contains(&family) { 2 } else { 1 }),
        ),
    ])?;
    if family != "deepseek2" {
        settings.require(&[
            ("attention.value_length", dim.clone()),
            ("rope.scaling.yarn_log_multiplier", json!(0.0)),
        ])?;
    } else if get("expert_gating_func").is_null() {
        let what = "deepseek2 with no expert_gating_func, which is DeepSeek-V2";
        return Err(Flaw::Unsupported(what.into()));
    }
    // Text has the same position in all sections of Qwen3.5's multimodal RoPE.
    if !["qwen35", "qwen35moe"].contains(&family) {
        settings.require(&[("rope.dimension_sections", Value::Null)])?;
    }
    if !["glm4moe", "qwen35", "qwen35moe", "qwen3next", "deepseek2"].contains(&family) {
        settings.require(&[("rope.dimension_count", dim.clone())])?;
    }
    if is_granite(metadata) {
        // Granite's files turn RoPE off with this key.
        settings.require(&[("rope.scaling.finetuned", json!(true))])?;
    }
    if ["qwen2", "qwen3", "qwen35", "granite", "smollm3"].contains(&family) {
        settings.require(&[("expert_count", json!(0))])?;
    }
    if !metadata["prism.hadamard.version"].is_null() {
        return Err(Flaw::Unsupported("weights with a Hadamard rotation (prism.hadamard)".into()));
    }
    if mtp_layers(metadata) > get("block_count").as_u64().unwrap_or(0).min(u8::MAX.into()) {
        settings.require(&[("nextn_predict_layers", Value::Null)])?;
    }
    let common = json!({
        "model_type": model_type, "num_hidden_layers": get("block_count"), "hidden_size": hidden_size,
        "intermediate_size": get("feed_forward_length"), "num_attention_heads": get("attention.head_count"),
        "num_key_value_heads": get("attention.head_count_kv"), "head_dim": dim,
        "vocab_size": entries.get("model.embed_tokens.weight").and_then(|table| table.shape.first()).unwrap_or(&1),
        "max_position_embeddings": get("context_length"), "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
        "rope_theta": get("rope.freq_base"), "rope_scaling": settings.rope_scaling(),
        "tie_word_embeddings": !has("lm_head.weight"),
        "attention_bias": has("model.layers.0.self_attn.o_proj.bias"),
        "mlp_bias": has("model.layers.0.mlp.up_proj.bias").then_some(true),
        "num_experts": get("expert_count"), "num_experts_per_tok": get("expert_used_count"),
        "moe_intermediate_size": get("expert_feed_forward_length"), "routed_scaling_factor": get("expert_weights_scale"),
    });
    Ok(with_defaults(&settings.of_family(dim.as_f64().unwrap_or(1.0), has), common))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yarns_attention_factor_is_read_only_where_transformers_would_have_read_it() {
        for (stored, want) in [(0.878, Value::Null), (1.0, Value::Null), (1.5, json!(1.5))] {
            let metadata = json!({
                "general.architecture": "qwen3", "qwen3.block_count": 1, "qwen3.embedding_length": 8,
                "qwen3.feed_forward_length": 8, "qwen3.attention.head_count": 1,
                "qwen3.rope.scaling.type": "yarn", "qwen3.rope.scaling.factor": 4.0,
                "qwen3.rope.scaling.yarn_attn_factor": stored,
            });
            let config = config_json(&metadata, &Entries::new()).ok().unwrap();
            assert_eq!(config["rope_scaling"]["attention_factor"], want);
        }
    }

    #[test]
    fn deepseek2_has_the_published_settings_that_older_files_lack_and_refuses_version_2() {
        let config = |changes: Value| {
            let metadata = json!({
                "general.architecture": "deepseek2", "deepseek2.block_count": 1, "deepseek2.embedding_length": 8,
                "deepseek2.feed_forward_length": 8, "deepseek2.attention.head_count": 1,
                "deepseek2.expert_gating_func": 2, "deepseek2.expert_count": 256,
            });
            config_json(&with_defaults(&changes, metadata), &Entries::new())
                .map_err(|flaw| flaw.of("m"))
        };
        let kimi = json!({"tokenizer.ggml.pre": "kimi-k2", "deepseek2.expert_count": 384});
        let newer = json!({
            "tokenizer.ggml.pre": "kimi-k2", "deepseek2.expert_group_count": 1,
            "deepseek2.rope.scaling.factor": 4.0, "deepseek2.rope.scaling.yarn_beta_fast": 32,
        });
        for (changes, want) in
            [(json!({}), json!([8, null])), (kimi, json!([null, 1])), (newer, json!([1, 32]))]
        {
            let config = config(changes).unwrap();
            assert_eq!(json!([config["n_group"], config["rope_scaling"]["beta_fast"]]), want);
        }
        for gating in [Value::Null, json!(1)] {
            let refusal = config(json!({"deepseek2.expert_gating_func": gating})).unwrap_err();
            assert!(refusal.to_string().contains("expert_gating_func"), "{refusal}");
        }
    }

    #[test]
    fn linear_scaling_is_read_under_both_of_its_names() {
        for (name, value, factor) in [
            ("scaling.factor", 4.0, json!(4.0)),
            ("scale_linear", 4.0, json!(4.0)),
            ("scaling.factor", 0.0, Value::Null),
        ] {
            let metadata = json!({
                "general.architecture": "llama", "llama.block_count": 1, "llama.embedding_length": 8,
                "llama.feed_forward_length": 8, "llama.attention.head_count": 1,
                format!("llama.rope.{name}"): value,
            });
            let config = config_json(&metadata, &Entries::new()).ok().unwrap();
            assert_eq!(config["rope_scaling"]["factor"], factor);
        }
    }
}
