//! The families that mix gated delta-rule layers with attention.

use serde_json::{Value, json};
use tandem_kernels::{DeltaHeads, MAX_CONV_SIZE, MAX_DELTA_DIM};

use super::moe::{qwen_experts, with_gated_shared, with_qwen_dense_layers};
use super::parts::{biased_attention, mlp, partial_rope_model, router};
use super::refusals::require;
use crate::config::{Flaw, field, size, with_defaults};
use crate::spec::{AttentionSpec, DeltaSpec, ExpertsSpec, Ffn, Mixer, ModelSpec};

pub fn qwen3_5(json: &Value) -> Result<ModelSpec, Flaw> {
    let json = &with_defaults(json, json!({"num_key_value_heads": 4}));
    let delta = delta(json)?;
    hybrid_model(json, delta, Ffn::Dense(mlp(json)?))
}

pub fn qwen3_5_moe(json: &Value) -> Result<ModelSpec, Flaw> {
    require(json, &[("mlp_only_layers", json!([])), ("decoder_sparse_step", json!(1))])?;
    let json = &with_defaults(json, json!({"num_key_value_heads": 2}));
    let each = size(json, "moe_intermediate_size", Some(512))?;
    let experts = with_gated_shared(ExpertsSpec::plain(router(json, 256, 8)?, each), json, 512)?;
    let delta = delta(json)?;
    hybrid_model(json, delta, Ffn::Experts(experts))
}

pub fn qwen3_next(json: &Value) -> Result<ModelSpec, Flaw> {
    let json = &with_defaults(json, json!({"num_key_value_heads": 2, "norm_topk_prob": true}));
    let experts = with_gated_shared(qwen_experts(json, router(json, 512, 10)?, 512)?, json, 512)?;
    let delta = DeltaSpec { has_fused_projections: true, ..delta(json)? };
    with_qwen_dense_layers(hybrid_model(json, delta, Ffn::Experts(experts))?, json)
}

/// Text has the same position in all of multimodal RoPE's sections, which makes that plain RoPE.
fn hybrid_model(json: &Value, delta: DeltaSpec, ffn: Ffn) -> Result<ModelSpec, Flaw> {
    let supported = [
        ("attn_output_gate", json!(true)),
        ("output_gate_type", json!("swish")),
        ("use_sliding_window", json!(false)),
    ];
    require(json, &supported)?;
    let json = &with_defaults(json, json!({"partial_rotary_factor": 0.25}));
    let attention =
        AttentionSpec { qk_norm: true, gates_output: true, ..biased_attention(json, Some(256))? };
    let mut spec = partial_rope_model(json, attention, ffn, 32_768)?;
    let marks = recurrent_marks(json, spec.layers.len())?;
    for (layer, _) in spec.layers.iter_mut().zip(marks).filter(|(_, is_recurrent)| *is_recurrent) {
        layer.mixer = Mixer::GatedDelta(delta);
    }
    // Cached prefixes are found by the blocks of KV.
    if spec.kv_layers() == 0 {
        return Err(Flaw::Unsupported("layer_types with no full_attention layer".into()));
    }
    Ok(ModelSpec { norms_add_one: true, ..spec })
}

/// For each of so many `layers`, whether it has the delta rule.
fn recurrent_marks(json: &Value, layers: usize) -> Result<Vec<bool>, Flaw> {
    let is_recurrent = |kind: &Value| match kind.as_str()? {
        "linear_attention" => Some(true),
        "full_attention" => Some(false),
        _ => None,
    };
    let listed = |value: &Value| {
        value.as_array().filter(|kinds| kinds.len() == layers)?.iter().map(is_recurrent).collect()
    };
    let interval = size(json, "full_attention_interval", Some(4))?;
    let default = Vec::from_iter((1..=layers).map(|layer| !layer.is_multiple_of(interval)));
    let wanted = "linear_attention or full_attention for each layer";
    field(json, "layer_types", Some(default), listed, wanted)
}

fn delta(json: &Value) -> Result<DeltaSpec, Flaw> {
    let head_dim = |name| match size(json, name, Some(128))? {
        dim if dim <= MAX_DELTA_DIM && dim.is_multiple_of(2) => Ok(dim),
        dim => Err(Flaw::Unsupported(format!(
            "{name} = {dim}, not an even size up to {MAX_DELTA_DIM}"
        ))),
    };
    let heads = DeltaHeads {
        key: size(json, "linear_num_key_heads", Some(16))?,
        value: size(json, "linear_num_value_heads", Some(32))?,
        key_dim: head_dim("linear_key_head_dim")?,
        value_dim: head_dim("linear_value_head_dim")?,
        conv_size: size(json, "linear_conv_kernel_dim", Some(4))?,
    };
    let DeltaHeads { key, value, conv_size, .. } = heads;
    if !value.is_multiple_of(key) {
        let what = format!("linear_num_value_heads = {value} cannot share {key} key heads");
        return Err(Flaw::Inconsistent(what));
    }
    if !(2..=MAX_CONV_SIZE).contains(&conv_size) {
        let what = format!("linear_conv_kernel_dim = {conv_size}, not from 2 to {MAX_CONV_SIZE}");
        return Err(Flaw::Unsupported(what));
    }
    Ok(DeltaSpec { heads, has_fused_projections: false, has_split_qkvz: false })
}
