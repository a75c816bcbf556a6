//! The model families. Each is one function from its `config.json` to a [`ModelSpec`].
//!
//! A family heeds only the fields that transformers reads for it, with the same defaults. A setting
//! that would change the arithmetic and that the forward pass lacks is refused, never ignored.

use serde_json::Value;
use tandem_kernels::{Heads, MAX_HEAD_DIM};

use crate::config::{Flaw, MAX_DIMENSION, field, flag, positive, size};
use crate::rope::Rope;
use crate::spec::{AttentionSpec, DenseSpec, Ffn, LayerSpec, Mixer, ModelSpec};

/// Far above any real model's, and low enough that the layers' specs take little memory.
const MAX_LAYERS: usize = 4096;

pub fn read(json: &Value) -> Result<ModelSpec, Flaw> {
    let architecture = json["architectures"].get(0).unwrap_or(&json["model_type"]);
    let family = match architecture.as_str() {
        Some("LlamaForCausalLM" | "llama") => llama,
        Some("MistralForCausalLM" | "mistral" | "MinistralForCausalLM" | "ministral") => mistral,
        Some("Qwen2ForCausalLM" | "qwen2") => qwen2,
        Some("Qwen3ForCausalLM" | "qwen3") => qwen3,
        _ => return Err(Flaw::Unsupported(format!("the architecture {architecture}"))),
    };
    refuse_unsupported_settings(json)?;
    family(json)
}

fn llama(json: &Value) -> Result<ModelSpec, Flaw> {
    let bias = flag(json, "attention_bias")?;
    let attention = AttentionSpec { qkv_bias: bias, output_bias: bias, ..attention(json, None)? };
    let mlp = DenseSpec { bias: flag(json, "mlp_bias")?, ..mlp(json)? };
    uniform_model(json, attention, mlp, 2048)
}

fn mistral(json: &Value) -> Result<ModelSpec, Flaw> {
    let spec = uniform_model(json, attention(json, None)?, mlp(json)?, 131_072)?;
    with_sliding_windows(spec, json, 0)
}

fn qwen2(json: &Value) -> Result<ModelSpec, Flaw> {
    let attention = AttentionSpec { qkv_bias: true, ..attention(json, None)? };
    with_qwen_windows(uniform_model(json, attention, mlp(json)?, 32_768)?, json)
}

fn qwen3(json: &Value) -> Result<ModelSpec, Flaw> {
    let bias = flag(json, "attention_bias")?;
    let plain = attention(json, Some(128))?;
    let attention = AttentionSpec { qkv_bias: bias, output_bias: bias, qk_norm: true, ..plain };
    with_qwen_windows(uniform_model(json, attention, mlp(json)?, 32_768)?, json)
}

fn refuse_unsupported_settings(json: &Value) -> Result<(), Flaw> {
    let supported: [(&str, Value); 3] = [
        ("hidden_act", "silu".into()),
        ("rope_interleaved", false.into()),
        ("dual_chunk_attention_config", Value::Null),
    ];
    let other =
        supported.iter().find(|(name, value)| !json[name].is_null() && json[name] != *value);
    other.map_or(Ok(()), |(name, _)| Err(Flaw::setting(json, name)))
}

/// Plain attention. Without a `default_head_dim`, the heads divide the hidden size among them.
fn attention(json: &Value, default_head_dim: Option<usize>) -> Result<AttentionSpec, Flaw> {
    let hidden_size = size(json, "hidden_size", None)?;
    let query = size(json, "num_attention_heads", None)?;
    let kv = size(json, "num_key_value_heads", Some(query))?;
    let dim = size(json, "head_dim", default_head_dim.or(Some(hidden_size / query)))?;
    if query % kv != 0 {
        let what = format!("{query} attention heads cannot share {kv} key and value heads");
        return Err(Flaw::Inconsistent(what));
    }
    if dim % 2 != 0 || !(2..=MAX_HEAD_DIM).contains(&dim) {
        let what = format!("heads have size {dim}, not an even size up to {MAX_HEAD_DIM}");
        return Err(Flaw::Inconsistent(what));
    }
    Ok(AttentionSpec::plain(Heads { query, kv, dim }))
}

fn mlp(json: &Value) -> Result<DenseSpec, Flaw> {
    Ok(DenseSpec { intermediate_size: size(json, "intermediate_size", None)?, bias: false })
}

/// A model whose layers are all alike.
fn uniform_model(
    json: &Value,
    attention: AttentionSpec,
    mlp: DenseSpec,
    default_context: usize,
) -> Result<ModelSpec, Flaw> {
    let context = size(json, "max_position_embeddings", Some(default_context))?;
    let rope = Rope::read(json, context)?;
    let layers = size(json, "num_hidden_layers", None)?;
    if layers > MAX_LAYERS {
        let what = format!("num_hidden_layers is {layers}, and may be at most {MAX_LAYERS}");
        return Err(Flaw::Inconsistent(what));
    }
    Ok(ModelSpec {
        layers: vec![
            LayerSpec { mixer: Mixer::Attention(attention), ffn: Ffn::Dense(mlp) };
            layers
        ],
        hidden_size: size(json, "hidden_size", None)?,
        vocab_size: size(json, "vocab_size", None)?,
        context: rope.stretched_context().unwrap_or(0).clamp(context, MAX_DIMENSION as usize),
        norm_eps: positive(json, "rms_norm_eps", Some(1e-6))? as f32,
        rope,
        is_tied: flag(json, "tie_word_embeddings")?,
        eagle: None,
    })
}

fn with_qwen_windows(spec: ModelSpec, json: &Value) -> Result<ModelSpec, Flaw> {
    if !flag(json, "use_sliding_window")? {
        return Ok(spec);
    }
    let count = |value: &Value| value.as_u64().map(|first| first as usize);
    let first = field(json, "max_window_layers", Some(28), count, "a whole number")?;
    with_sliding_windows(spec, json, first)
}

/// Gives a window to the layers that `layer_types` marks, or else to those from `first` on.
fn with_sliding_windows(
    mut spec: ModelSpec,
    json: &Value,
    first: usize,
) -> Result<ModelSpec, Flaw> {
    // An absent window is the default one, and only a null one is none.
    if json.get("sliding_window") == Some(&Value::Null) {
        return Ok(spec);
    }
    let window = size(json, "sliding_window", Some(4096))?;
    let layers = spec.layers.len();
    let is_sliding = |kind: &Value| match kind.as_str()? {
        "sliding_attention" => Some(true),
        "full_attention" => Some(false),
        _ => None,
    };
    let listed = |value: &Value| {
        value.as_array().filter(|kinds| kinds.len() == layers)?.iter().map(is_sliding).collect()
    };
    let default = Vec::from_iter((0..layers).map(|index| index >= first));
    let wanted = "full_attention or sliding_attention for each layer";
    let marks = field(json, "layer_types", Some(default), listed, wanted)?;
    for (layer, is_sliding) in spec.layers.iter_mut().zip(marks) {
        layer.attention_mut().sliding_window = is_sliding.then_some(window);
    }
    Ok(spec)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::ModelError;

    fn parse(changes: Value) -> Result<ModelSpec, ModelError> {
        let mut config = json!({
            "model_type": "llama", "hidden_size": 64, "num_attention_heads": 4,
            "num_hidden_layers": 2, "intermediate_size": 96, "vocab_size": 100,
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
                .map(|spec| [0, 1].map(|index| spec.layers[index].attention().sliding_window))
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
            (json!({"num_attention_heads": 0}), "num_attention_heads"),
            (json!({"num_key_value_heads": 3}), "cannot share"),
            (json!({"hidden_size": null}), "lacks hidden_size"),
        ] {
            let message = parse(changes).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
