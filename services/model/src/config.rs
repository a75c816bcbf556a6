//! `config.json`, reduced to what the forward pass needs. A setting that would change the
//! arithmetic and that the forward pass lacks is refused, never ignored.

use serde_json::Value;
use tandem_kernels::{Heads, MAX_HEAD_DIM};

use crate::ModelError;

/// Above any real dimension, and low enough that no product of two can overflow.
const MAX_DIMENSION: u64 = 1 << 24;

/// The shape of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// Transformer layers.
    pub layers: usize,
    /// Values in the residual stream.
    pub width: usize,
    /// Values inside the feed-forward network.
    pub inner_width: usize,
    /// Attention heads.
    pub heads: Heads,
    /// Rows of the embedding table, which may be padded past the tokenizer.
    pub embeddings: usize,
    /// The most positions.
    pub context: usize,
    /// Added to the mean square in each norm.
    pub norm_eps: f32,
    /// The base of the rotary frequencies.
    pub rope_theta: f64,
    /// Whether the embedding table also serves as the output layer.
    pub is_tied: bool,
}

impl Config {
    /// Reads the config of the model called `model`. Defaults are those of transformers.
    pub fn parse(model: &str, json: &Value) -> Result<Self, ModelError> {
        if let Some(what) = unsupported(json) {
            return Err(ModelError::Unsupported { model: model.into(), what });
        }
        Self::read(json).map_err(|what| ModelError::Inconsistent { model: model.into(), what })
    }

    fn read(json: &Value) -> Result<Self, String> {
        let size = |name: &str, default: Option<usize>| match &json[name] {
            Value::Null => default.ok_or_else(|| format!("config.json lacks {name}")),
            value => {
                (value.as_u64().filter(|n| (1..=MAX_DIMENSION).contains(n)).map(|n| n as usize))
                    .ok_or_else(|| format!("{name} is {value}, not a whole number from 1 to 2^24"))
            }
        };
        let number = |name: &str, value: &Value, default: f64| match value {
            Value::Null => Ok(default),
            value => (value.as_f64().filter(|x| *x > 0.0))
                .ok_or_else(|| format!("{name} is {value}, not a positive number")),
        };
        let (width, query) = (size("hidden_size", None)?, size("num_attention_heads", None)?);
        let kv = size("num_key_value_heads", Some(query))?;
        let dim = size("head_dim", Some(width / query))?;
        if query % kv != 0 {
            return Err(format!("{query} attention heads cannot share {kv} key and value heads"));
        }
        if dim % 2 != 0 || !(2..=MAX_HEAD_DIM).contains(&dim) {
            return Err(format!("heads have size {dim}, not an even size up to {MAX_HEAD_DIM}"));
        }
        let theta = ROPE_KEYS.iter().find_map(|key| json[key].get("rope_theta"));
        Ok(Self {
            layers: size("num_hidden_layers", None)?,
            width,
            inner_width: size("intermediate_size", None)?,
            heads: Heads { query, kv, dim },
            embeddings: size("vocab_size", None)?,
            context: size("max_position_embeddings", Some(2048))?,
            norm_eps: number("rms_norm_eps", &json["rms_norm_eps"], 1e-6)? as f32,
            rope_theta: number("rope_theta", theta.unwrap_or(&json["rope_theta"]), 10_000.0)?,
            is_tied: json["tie_word_embeddings"] == true,
        })
    }

    /// The fields as bytes, for the revision.
    pub(crate) fn identity(&self) -> Vec<u8> {
        let Self { layers, width, inner_width, heads, embeddings, context, .. } = *self;
        let sizes =
            [layers, width, inner_width, heads.query, heads.kv, heads.dim, embeddings, context];
        let numbers = [f64::from(self.norm_eps), self.rope_theta].map(f64::to_bits);
        sizes
            .map(|size| size as u64)
            .into_iter()
            .chain(numbers)
            .flat_map(u64::to_le_bytes)
            .collect()
    }
}

const ROPE_KEYS: [&str; 2] = ["rope_scaling", "rope_parameters"];

fn unsupported(json: &Value) -> Option<String> {
    let architecture = json["architectures"].get(0).unwrap_or(&json["model_type"]);
    if architecture != "LlamaForCausalLM" && architecture != "llama" {
        return Some(format!("the architecture {architecture}"));
    }
    if !json["quantization_config"].is_null() {
        return Some(format!("the quantization {}", json["quantization_config"]["quant_method"]));
    }
    for rope in ROPE_KEYS.map(|key| &json[key]) {
        let kind = rope.get("rope_type").or(rope.get("type"));
        if let Some(kind) = kind.filter(|kind| *kind != "default") {
            return Some(format!("the RoPE scaling {kind}"));
        }
    }
    let plain: [(&str, Value); 5] = [
        ("hidden_act", "silu".into()),
        ("attention_bias", false.into()),
        ("mlp_bias", false.into()),
        ("rope_interleaved", false.into()),
        ("partial_rotary_factor", 1.0.into()),
    ];
    let differs = |(name, plain): &(&str, Value)| {
        let value = &json[name];
        !value.is_null()
            && value != plain
            && (value.as_f64() != plain.as_f64() || !value.is_number())
    };
    plain.into_iter().find(differs).map(|(name, _)| format!("{name} = {}", json[name]))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(changes: Value) -> Result<Config, ModelError> {
        let mut config = json!({
            "model_type": "llama", "hidden_size": 64, "num_attention_heads": 4,
            "num_hidden_layers": 2, "intermediate_size": 96, "vocab_size": 100,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        Config::parse("m", &config)
    }

    #[test]
    fn rope_theta_is_found_in_either_place_and_null_means_unset() {
        let nested = json!({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}});
        assert_eq!(parse(nested).unwrap().rope_theta, 5e5);
        let flat = json!({"rope_theta": 7, "rope_scaling": null, "head_dim": null, "partial_rotary_factor": 1});
        let config = parse(flat).unwrap();
        assert_eq!((config.rope_theta, config.heads), (7.0, Heads { query: 4, kv: 4, dim: 16 }));
    }

    #[test]
    fn what_the_forward_pass_lacks_or_makes_no_sense_is_refused_by_name() {
        for (changes, cause) in [
            (json!({"architectures": ["GPT2LMHeadModel"]}), "GPT2LMHeadModel"),
            (json!({"rope_scaling": {"type": "dynamic"}}), "dynamic"),
            (json!({"rope_parameters": {"rope_type": "longrope"}}), "longrope"),
            (json!({"quantization_config": {"quant_method": "awq"}}), "awq"),
            (json!({"attention_bias": true}), "attention_bias"),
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
