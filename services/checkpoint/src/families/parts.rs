//! What several families read from their configs in the same way.

use serde_json::Value;
use tandem_kernels::{Heads, MAX_ACTIVE_EXPERTS, MAX_EXPERTS, MAX_HEAD_DIM, Router};

use crate::config::{Flaw, MAX_DIMENSION, field, flag, positive, size};
use crate::rope::{Rope, place_of};
use crate::spec::{AttentionSpec, DenseSpec, Ffn, LayerSpec, Mixer, ModelSpec, Multipliers};

/// Far above any real model's, and low enough that the layers' specs take little memory.
const MAX_LAYERS: usize = 4096;

/// Plain attention. Without a `default_head_dim`, the heads divide the hidden size among them.
pub fn attention(json: &Value, default_head_dim: Option<usize>) -> Result<AttentionSpec, Flaw> {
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

pub fn mlp(json: &Value) -> Result<DenseSpec, Flaw> {
    Ok(DenseSpec { intermediate_size: size(json, "intermediate_size", None)?, bias: false })
}

/// Attention whose four projections have biases if `attention_bias` says so.
pub fn biased_attention(
    json: &Value,
    default_head_dim: Option<usize>,
) -> Result<AttentionSpec, Flaw> {
    let bias = flag(json, "attention_bias")?;
    Ok(AttentionSpec { qkv_bias: bias, output_bias: bias, ..attention(json, default_head_dim)? })
}

/// An MLP whose projections have biases if `mlp_bias` says so.
pub fn biased_mlp(json: &Value) -> Result<Ffn, Flaw> {
    Ok(Ffn::Dense(DenseSpec { bias: flag(json, "mlp_bias")?, ..mlp(json)? }))
}

/// A softmax over the best experts. transformers takes their number under any of these names.
pub fn router(json: &Value, default_experts: usize, default_active: usize) -> Result<Router, Flaw> {
    let names = ["num_experts", "n_routed_experts", "num_local_experts"];
    let name = names.into_iter().find(|name| !json[name].is_null()).unwrap_or(names[0]);
    let experts = size(json, name, Some(default_experts))?;
    let active = size(json, "num_experts_per_tok", Some(default_active))?;
    if experts > MAX_EXPERTS {
        return Err(Flaw::Unsupported(format!("{name} = {experts}, more than {MAX_EXPERTS}")));
    }
    if active > MAX_ACTIVE_EXPERTS {
        let what = format!("num_experts_per_tok = {active}, more than {MAX_ACTIVE_EXPERTS}");
        return Err(Flaw::Unsupported(what));
    }
    if active > experts {
        let what = format!("num_experts_per_tok is {active}, but {name} is only {experts}");
        return Err(Flaw::Inconsistent(what));
    }
    Ok(Router::top_k(experts, active))
}

/// A model whose layers are all alike, and whose RoPE turns whole heads.
pub fn uniform_model(
    json: &Value,
    attention: AttentionSpec,
    ffn: Ffn,
    default_context: usize,
) -> Result<ModelSpec, Flaw> {
    let name = "partial_rotary_factor";
    let place = place_of(json, name);
    if !place[name].is_null() && place[name] != 1.0 {
        return Err(Flaw::setting(place, name));
    }
    partial_rope_model(json, attention, ffn, default_context)
}

/// A model whose layers are all alike, and which heeds `partial_rotary_factor`.
pub fn partial_rope_model(
    json: &Value,
    attention: AttentionSpec,
    ffn: Ffn,
    default_context: usize,
) -> Result<ModelSpec, Flaw> {
    let context = size(json, "max_position_embeddings", Some(default_context))?;
    let rope = Rope::read(json, context, attention.heads.dim)?;
    let layers = size(json, "num_hidden_layers", None)?;
    if layers > MAX_LAYERS {
        let what = format!("num_hidden_layers is {layers}, and may be at most {MAX_LAYERS}");
        return Err(Flaw::Inconsistent(what));
    }
    Ok(ModelSpec {
        layers: vec![LayerSpec { mixer: Mixer::Attention(attention), ffn }; layers],
        hidden_size: size(json, "hidden_size", None)?,
        vocab_size: size(json, "vocab_size", None)?,
        context: rope.stretched_context().unwrap_or(0).clamp(context, MAX_DIMENSION as usize),
        norm_eps: positive(json, "rms_norm_eps", Some(1e-6))? as f32,
        rope,
        is_tied: flag(json, "tie_word_embeddings")?,
        norms_add_one: false,
        multipliers: None,
        mtp_layers: None,
        speculator: None,
    })
}

/// A model with Granite's four multipliers.
pub fn granite_model(json: &Value, ffn: Ffn) -> Result<ModelSpec, Flaw> {
    let factor = |name| positive(json, name, Some(1.0)).map(|factor| factor as f32);
    let scale = Some(factor("attention_multiplier")?);
    let attention = AttentionSpec { scale, ..biased_attention(json, None)? };
    let multipliers = Some(Multipliers {
        embedding: factor("embedding_multiplier")?,
        residual: factor("residual_multiplier")?,
        logits_divisor: factor("logits_scaling")?,
    });
    Ok(ModelSpec { multipliers, ..uniform_model(json, attention, ffn, 2048)? })
}

/// The attention of each layer that has any.
pub fn attentions(spec: &mut ModelSpec) -> impl Iterator<Item = &mut AttentionSpec> {
    spec.layers.iter_mut().filter_map(LayerSpec::attention_mut)
}

/// An absent window is the default one, and only a null one is none.
fn sliding_window(json: &Value) -> Result<Option<usize>, Flaw> {
    let is_null = json.get("sliding_window") == Some(&Value::Null);
    (!is_null).then(|| size(json, "sliding_window", Some(4096))).transpose()
}

/// Gives all layers the window, in a family for which transformers does not read `layer_types`.
pub fn with_uniform_window(mut spec: ModelSpec, json: &Value) -> Result<ModelSpec, Flaw> {
    let window = sliding_window(json)?;
    attentions(&mut spec).for_each(|attention| attention.sliding_window = window);
    Ok(spec)
}

/// Gives a window to the layers that `layer_types` marks, or else to those that `slides` picks by index.
pub fn with_sliding_windows(
    mut spec: ModelSpec,
    json: &Value,
    slides: impl Fn(usize) -> bool,
) -> Result<ModelSpec, Flaw> {
    let Some(window) = sliding_window(json)? else { return Ok(spec) };
    let layers = spec.layers.len();
    let is_sliding = |kind: &Value| match kind.as_str()? {
        "sliding_attention" => Some(true),
        "full_attention" => Some(false),
        _ => None,
    };
    let listed = |value: &Value| {
        value.as_array().filter(|kinds| kinds.len() == layers)?.iter().map(is_sliding).collect()
    };
    let default = Vec::from_iter((0..layers).map(slides));
    let wanted = "full_attention or sliding_attention for each layer";
    let marks = field(json, "layer_types", Some(default), listed, wanted)?;
    for (attention, is_sliding) in attentions(&mut spec).zip(marks) {
        attention.sliding_window = is_sliding.then_some(window);
    }
    Ok(spec)
}

/// As [`with_sliding_windows`], in a family that has them only if `use_sliding_window` is set.
pub fn with_optional_windows(
    spec: ModelSpec,
    json: &Value,
    slides: impl Fn(usize) -> bool,
) -> Result<ModelSpec, Flaw> {
    if flag(json, "use_sliding_window")? {
        with_sliding_windows(spec, json, slides)
    } else {
        Ok(spec)
    }
}
