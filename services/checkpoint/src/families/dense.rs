//! The families with one MLP in each layer.

use serde_json::{Value, json};

use super::parts::{attention, biased_attention, biased_mlp, granite_model, mlp, uniform_model};
use super::parts::{attentions, with_optional_windows, with_sliding_windows};
use crate::config::{Flaw, count, counts, size, with_defaults};
use crate::spec::{AttentionSpec, Ffn, ModelSpec};

pub fn llama(json: &Value) -> Result<ModelSpec, Flaw> {
    uniform_model(json, biased_attention(json, None)?, biased_mlp(json)?, 2048)
}

pub fn mistral(json: &Value) -> Result<ModelSpec, Flaw> {
    let spec = uniform_model(json, attention(json, None)?, Ffn::Dense(mlp(json)?), 131_072)?;
    with_sliding_windows(spec, json, |_| true)
}

pub fn qwen2(json: &Value) -> Result<ModelSpec, Flaw> {
    qwen(json, AttentionSpec { qkv_bias: true, ..attention(json, None)? })
}

pub fn qwen3(json: &Value) -> Result<ModelSpec, Flaw> {
    qwen(json, AttentionSpec { qk_norm: true, ..biased_attention(json, Some(128))? })
}

fn qwen(json: &Value, attention: AttentionSpec) -> Result<ModelSpec, Flaw> {
    let spec = uniform_model(json, attention, Ffn::Dense(mlp(json)?), 32_768)?;
    let first = count(json, "max_window_layers", 28)?;
    with_optional_windows(spec, json, |layer| layer >= first)
}

pub fn granite(json: &Value) -> Result<ModelSpec, Flaw> {
    granite_model(json, biased_mlp(json)?)
}

pub fn smollm3(json: &Value) -> Result<ModelSpec, Flaw> {
    let defaults = json!({
        "num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true, "sliding_window": null,
    });
    let json = &with_defaults(json, defaults);
    let mut spec = uniform_model(json, biased_attention(json, None)?, biased_mlp(json)?, 32_768)?;
    let interval = size(json, "no_rope_layer_interval", Some(4))?;
    // Despite its name, this list has a one for each layer that has RoPE.
    let listed = counts(json, "no_rope_layers")?;
    if (1..spec.layers.len()).contains(&listed.len()) {
        return Err(Flaw::Inconsistent("no_rope_layers does not list every layer".into()));
    }
    let lacks_rope = |layer: usize| match listed.get(layer) {
        Some(has_rope) => *has_rope == 0,
        None => (layer + 1).is_multiple_of(interval),
    };
    for (index, attention) in attentions(&mut spec).enumerate() {
        attention.lacks_rope = lacks_rope(index);
    }
    with_optional_windows(spec, json, lacks_rope)
}
