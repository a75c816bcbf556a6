//! The families that are mixtures of experts.

use serde_json::{Value, json};
use tandem_kernels::{Activation, ExpertGroups, MAX_ACTIVE_EXPERTS, Router, Scoring};

use super::parts::{attention, biased_attention, granite_model, mlp, partial_rope_model, router};
use super::parts::{
    uniform_model, with_optional_windows, with_sliding_windows, with_uniform_window,
};
use crate::config::{Flaw, count, counts, flag, positive, size, with_defaults};
use crate::published::method_name;
use crate::spec::{AttentionSpec, DenseSpec, ExpertsSpec, Ffn, ModelSpec};

pub fn granite_moe(json: &Value) -> Result<ModelSpec, Flaw> {
    let experts = ExpertsSpec::plain(router(json, 8, 2)?, mlp(json)?.intermediate_size);
    granite_model(json, Ffn::Experts(experts))
}

pub fn mixtral(json: &Value) -> Result<ModelSpec, Flaw> {
    let defaults = json!({
        "num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": null,
    });
    let json = &with_defaults(json, defaults);
    let experts = ExpertsSpec::plain(router(json, 8, 2)?, mlp(json)?.intermediate_size);
    let spec = uniform_model(json, attention(json, None)?, Ffn::Experts(experts), 131_072)?;
    with_uniform_window(spec, json)
}

pub fn qwen2_moe(json: &Value) -> Result<ModelSpec, Flaw> {
    let json = &with_defaults(json, json!({"num_key_value_heads": 16, "qkv_bias": true}));
    let attention = AttentionSpec { qkv_bias: flag(json, "qkv_bias")?, ..attention(json, None)? };
    let experts = with_gated_shared(qwen_experts(json, router(json, 60, 4)?, 1408)?, json, 5632)?;
    let end = count(json, "max_window_layers", 28)?;
    let slides = |layer: usize| layer.is_multiple_of(2) && layer < end;
    with_optional_windows(qwen_model(json, attention, experts)?, json, slides)
}

pub fn qwen3_moe(json: &Value) -> Result<ModelSpec, Flaw> {
    let json = &with_defaults(json, json!({"num_key_value_heads": 4}));
    let attention = AttentionSpec { qk_norm: true, ..biased_attention(json, None)? };
    let experts = qwen_experts(json, router(json, 128, 8)?, 768)?;
    let spec = qwen_model(json, attention, experts)?;
    if flag(json, "use_sliding_window")? { with_uniform_window(spec, json) } else { Ok(spec) }
}

pub(super) fn qwen_experts(
    json: &Value,
    router: Router,
    default_size: usize,
) -> Result<ExpertsSpec, Flaw> {
    let router = Router { renormalizes: flag(json, "norm_topk_prob")?, ..router };
    Ok(ExpertsSpec::plain(router, size(json, "moe_intermediate_size", Some(default_size))?))
}

/// Adds a shared expert that the sigmoid of a projection weighs.
pub(super) fn with_gated_shared(
    experts: ExpertsSpec,
    json: &Value,
    default_size: usize,
) -> Result<ExpertsSpec, Flaw> {
    let intermediate_size = size(json, "shared_expert_intermediate_size", Some(default_size))?;
    let shared = Some(DenseSpec { intermediate_size, bias: false });
    Ok(ExpertsSpec { shared, gates_shared: true, ..experts })
}

fn qwen_model(
    json: &Value,
    attention: AttentionSpec,
    experts: ExpertsSpec,
) -> Result<ModelSpec, Flaw> {
    with_qwen_dense_layers(uniform_model(json, attention, Ffn::Experts(experts), 32_768)?, json)
}

/// Takes the experts from the layers that `decoder_sparse_step` skips or `mlp_only_layers` lists.
pub(super) fn with_qwen_dense_layers(spec: ModelSpec, json: &Value) -> Result<ModelSpec, Flaw> {
    let step = size(json, "decoder_sparse_step", Some(1))?;
    let listed = counts(json, "mlp_only_layers")?;
    with_dense_layers(spec, json, |layer| {
        listed.contains(&layer) || !(layer + 1).is_multiple_of(step)
    })
}

pub fn glm4_moe(json: &Value) -> Result<ModelSpec, Flaw> {
    let defaults = json!({
        "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "norm_topk_prob": true,
    });
    let json = &with_defaults(json, defaults);
    let qkv_bias = flag(json, "attention_bias")?;
    let qk_norm = flag(json, "use_qk_norm")?;
    let attention = AttentionSpec { qkv_bias, qk_norm, ..attention(json, None)? };
    let experts = sigmoid_experts(json, router(json, 128, 8)?)?;
    let spec = partial_rope_model(json, attention, Ffn::Experts(experts), 131_072)?;
    with_first_dense_and_mtp_layers(spec, json)
}

/// Experts as DeepSeek-V3 routes them, beside any shared ones.
pub(super) fn sigmoid_experts(json: &Value, router: Router) -> Result<ExpertsSpec, Flaw> {
    let each = size(json, "moe_intermediate_size", Some(1408))?;
    let intermediate_size = each * count(json, "n_shared_experts", 1)?;
    Ok(ExpertsSpec {
        has_selection_bias: true,
        shared: (intermediate_size > 0).then_some(DenseSpec { intermediate_size, bias: false }),
        ..ExpertsSpec::plain(sigmoid_router(json, router)?, each)
    })
}

/// Takes the experts from the first layers, and counts the MTP layers that follow the last.
pub(super) fn with_first_dense_and_mtp_layers(
    spec: ModelSpec,
    json: &Value,
) -> Result<ModelSpec, Flaw> {
    let mtp_layers = Some(count(json, "num_nextn_predict_layers", 1)?).filter(|layers| *layers > 0);
    let first_sparse = count(json, "first_k_dense_replace", 1)?;
    with_dense_layers(ModelSpec { mtp_layers, ..spec }, json, |layer| layer < first_sparse)
}

/// Sigmoid scores, among the best groups of experts.
fn sigmoid_router(json: &Value, router: Router) -> Result<Router, Flaw> {
    let Router { experts, active, .. } = router;
    let count = size(json, "n_group", Some(1))?;
    let kept = size(json, "topk_group", Some(1))?;
    if count > 1
        && (count > MAX_ACTIVE_EXPERTS || !experts.is_multiple_of(count) || experts / count < 2)
    {
        return Err(Flaw::Unsupported(format!("n_group = {count} for {experts} experts")));
    }
    if kept > count || kept * experts / count < active {
        let what =
            format!("topk_group is {kept} of {count} groups, and {active} experts are active");
        return Err(Flaw::Inconsistent(what));
    }
    Ok(Router {
        scoring: Scoring::Sigmoid,
        renormalizes: flag(json, "norm_topk_prob")?,
        groups: (kept < count).then_some(ExpertGroups { count, kept }),
        scale: positive(json, "routed_scaling_factor", Some(1.0))? as f32,
        ..router
    })
}

pub fn gpt_oss(json: &Value) -> Result<ModelSpec, Flaw> {
    // ModelOpt leaves these experts fused with inputs before outputs, and only plain weights are read so.
    if method_name(&json["quantization_config"]).as_deref() == Some("modelopt") {
        return Err(Flaw::Unsupported("gpt-oss's fused experts as ModelOpt quantizes them".into()));
    }
    let defaults = json!({
        "num_key_value_heads": 8, "rope_theta": 150_000, "rms_norm_eps": 1e-5, "attention_bias": true,
        "sliding_window": 128,
    });
    let json = &mut with_defaults(json, defaults);
    if json["rope_scaling"].is_null() && json["rope_parameters"].is_null() {
        json["rope_scaling"] = json!({
            "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096,
        });
    }
    let attention = AttentionSpec { has_sinks: true, ..biased_attention(json, Some(64))? };
    let alpha = positive(json, "swiglu_alpha", Some(1.702))? as f32;
    let limit = positive(json, "swiglu_limit", Some(7.0))? as f32;
    let experts = ExpertsSpec {
        activation: Activation::ClampedSwiGlu { alpha, limit },
        bias: true,
        ..ExpertsSpec::plain(router(json, 128, 4)?, mlp(json)?.intermediate_size)
    };
    let spec = uniform_model(json, attention, Ffn::Experts(experts), 131_072)?;
    with_sliding_windows(spec, json, |layer| layer.is_multiple_of(2))
}

/// Gives one MLP in place of experts to the layers that `is_dense` picks by index.
fn with_dense_layers(
    mut spec: ModelSpec,
    json: &Value,
    is_dense: impl Fn(usize) -> bool,
) -> Result<ModelSpec, Flaw> {
    for (_, layer) in spec.layers.iter_mut().enumerate().filter(|(index, _)| is_dense(*index)) {
        layer.ffn = Ffn::Dense(mlp(json)?);
    }
    Ok(spec)
}
