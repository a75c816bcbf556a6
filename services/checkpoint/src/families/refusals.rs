//! Names what a config asks for and the forward pass lacks.

use serde_json::{Value, json};
use tandem_kernels::{Activation, Scoring};

use crate::config::Flaw;
use crate::spec::ModelSpec;

const INDEXER: (&str, &str) = ("index_topk", "a sparse-attention indexer");

/// Settings that show a part which no family here has.
const MISSING_PARTS: [(&str, &str); 11] = [
    INDEXER,
    ("compress_rates", "compressed attention"),
    ("compress_ratios", "compressed attention"),
    ("hc_mult", "hyper-connections"),
    ("linear_attn_config", "Kimi's delta attention"),
    ("mamba_d_state", "state-space layers"),
    ("ssm_state_size", "state-space layers"),
    ("attention_chunk_size", "chunked attention"),
    ("attn_logit_softcapping", "soft-capped attention"),
    ("final_logit_softcapping", "soft-capped logits"),
    ("vision_config", "a vision tower"),
];

pub fn unknown_architecture(json: &Value, architecture: &Value) -> Flaw {
    let is_set = |name: &str| !json[name].is_null() || !json["text_config"][name].is_null();
    let parts = MISSING_PARTS.iter().filter(|(name, _)| is_set(name));
    let parts = Vec::from_iter(parts.map(|(name, part)| format!("{part} ({name})")));
    let with = if parts.is_empty() { "" } else { " with " };
    Flaw::Unsupported(format!("the architecture {architecture}{with}{}", parts.join(" and ")))
}

/// Refuses the first setting that is neither absent nor its given value.
pub fn require(json: &Value, supported: &[(&str, Value)]) -> Result<(), Flaw> {
    let is_same = |ours: &Value, theirs: &Value| match (ours.as_f64(), theirs.as_f64()) {
        (Some(ours), Some(theirs)) => ours as f32 == theirs as f32,
        _ => ours == theirs,
    };
    let differs =
        |(name, value): &&(&str, Value)| !json[name].is_null() && !is_same(value, &json[name]);
    supported.iter().find(differs).map_or(Ok(()), |(name, _)| Err(Flaw::setting(json, name)))
}

/// Those that no family supports.
pub fn refuse_unsupported_settings(json: &Value) -> Result<(), Flaw> {
    // Some converters give such a model the architecture of its relative that has none.
    let (name, part) = INDEXER;
    if !json[name].is_null() {
        return Err(Flaw::Unsupported(format!("{part} ({name})")));
    }
    let supported = [
        ("hidden_act", json!("silu")),
        ("rope_interleaved", json!(false)),
        ("position_embedding_type", json!("rope")),
        ("dual_chunk_attention_config", Value::Null),
        ("attn_logit_softcapping", Value::Null),
        ("final_logit_softcapping", Value::Null),
        ("clip_qkv", Value::Null),
    ];
    require(json, &supported)
}

/// Those that only other families of experts read. Servers differ on them, so they must agree with the spec.
pub fn refuse_unheeded_settings(json: &Value, spec: &ModelSpec) -> Result<(), Flaw> {
    let Some(experts) = spec.experts() else { return Ok(()) };
    let router = experts.router;
    let is_sigmoid = router.scoring == Scoring::Sigmoid;
    let scoring = json!(if is_sigmoid { "sigmoid" } else { "softmax" });
    let shared_size = experts.shared.map_or(0, |shared| shared.intermediate_size);
    let kinds = spec.layers.iter().map(|layer| match layer.sliding_window() {
        Some(_) => "sliding_attention",
        None if layer.delta_heads().is_some() => "linear_attention",
        None => "full_attention",
    });
    let mut supported = vec![
        ("layer_types", Value::from_iter(kinds)),
        ("scoring_func", scoring.clone()),
        ("score_function", scoring),
        ("topk_method", json!(if is_sigmoid { "noaux_tc" } else { "greedy" })),
        ("norm_topk_prob", json!(router.renormalizes)),
        ("routed_scaling_factor", json!(router.scale)),
        ("experts_per_token", json!(router.active)),
        ("n_shared_experts", json!(shared_size / experts.intermediate_size)),
        ("shared_expert_intermediate_size", json!(shared_size)),
        ("shared_intermediate_size", json!(shared_size)),
        ("moe_layer_freq", json!(1)),
        ("mlp_bias", json!(experts.bias)),
    ];
    if !is_sigmoid {
        supported.push(("n_group", json!(1)));
    }
    if experts.activation == Activation::SwiGlu {
        supported.push(("swiglu_limit", Value::Null));
    }
    require(json, &supported)
}
