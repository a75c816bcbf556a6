//! Drafts that read their target's hidden states: their configs and tensors. EAGLE-3 comes in its original
//! layout or that of the speculators package, and DFlash and DSpark in the latter.
//!
//! An EAGLE-3 draft is a Llama or a Qwen3 whose first layer takes a token's embedding side by side with
//! a state: the target's at some layers before that token, fused into one, or else its own. A block draft is a
//! Qwen3 whose keys and values for earlier tokens come from such fused states in every layer.

use serde_json::Value;

use crate::config::{Flaw, count, field, flag, size};
use crate::files::Entries;
use crate::tensors::Tensors;
use crate::{
    BlockSpec, EagleSpec, ModelError, ModelSpec, SpeculatorKind, SpeculatorSpec, families,
};

const EAGLE_AUX_LAYERS: &str = "eagle_aux_hidden_state_layer_ids";
const BLOCK_AUX_LAYERS: &str = "aux_hidden_state_layer_ids";

/// The most rows in a block.
const LARGEST_BLOCK: usize = 32;

/// Reads a `config.json`, if it is that of a draft that reads hidden states.
pub(crate) fn spec(json: &Value) -> Result<Option<ModelSpec>, Flaw> {
    let is_named = json["architectures"][0].as_str().is_some_and(|name| name.contains("Eagle3"));
    let layer = &json["transformer_layer_config"];
    match &json["speculators_model_type"] {
        Value::Null if is_named || !json["draft_vocab_size"].is_null() => eagle(json, json),
        Value::Null => return Ok(None),
        kind if kind == "eagle3" => eagle(json, layer),
        kind if kind == "dflash" || kind == "dspark" => block(json, layer, kind == "dspark"),
        kind => Err(Flaw::Draft(format!("a speculator of the kind {kind}"))),
    }
    .map(Some)
}

/// The layers of a draft, which are of the `family` unless they name another.
fn layers(layer: &Value, family: &str) -> Result<ModelSpec, Flaw> {
    let mut plain = layer.as_object().cloned().unwrap_or_default();
    plain.remove("architectures");
    plain.entry("model_type").or_insert(family.into());
    let mut spec = families::read(&plain.into())?;
    // Here a Llama heeds these too.
    if let Some(kinds) =
        layer["layer_types"].as_array().filter(|all| all.len() == spec.layers.len())
    {
        for (attention, kind) in families::attentions(&mut spec).zip(kinds) {
            let window = (kind == "sliding_attention").then(|| size(layer, "sliding_window", None));
            attention.sliding_window = window.transpose()?;
        }
    }
    spec.is_tied = false;
    Ok(spec)
}

fn eagle(json: &Value, layer: &Value) -> Result<ModelSpec, Flaw> {
    let mut spec = layers(layer, "llama")?;
    if json["eagle_config"]["use_aux_hidden_state"] == false {
        return Err(Flaw::Draft("a draft with use_aux_hidden_state = false".into()));
    }
    if flag(json, "norm_before_fc")? && flag(json, "fc_norm")? {
        return Err(Flaw::Inconsistent("norm_before_fc and fc_norm are both set".into()));
    }
    // The nested list names layers by their outputs, and the other by their inputs.
    let aux_hidden_layers = match (&json[EAGLE_AUX_LAYERS], &json["eagle_config"]) {
        (Value::Null, nested) if nested[EAGLE_AUX_LAYERS].is_null() => Vec::new(),
        (Value::Null, nested) => aux_hidden_layers(nested, EAGLE_AUX_LAYERS, 1)?,
        _ => aux_hidden_layers(json, EAGLE_AUX_LAYERS, 0)?,
    };
    spec.speculator = Some(SpeculatorSpec {
        aux_hidden_layers,
        target_hidden_size: size(json, "target_hidden_size", Some(spec.hidden_size))?,
        logits: size(json, "draft_vocab_size", Some(spec.vocab_size))?,
        kind: SpeculatorKind::Eagle(EagleSpec {
            norms_together: flag(json, "norm_before_fc")?,
            norms_apart: flag(json, "fc_norm")?,
            norms_residual: flag(json, "norm_before_residual")?,
            norms_output: flag(json, "norm_output")?,
        }),
    });
    Ok(spec)
}

fn block(json: &Value, layer: &Value, is_dspark: bool) -> Result<ModelSpec, Flaw> {
    let mut spec = layers(layer, "qwen3")?;
    let windows_are_bidirectional = flag(json, "sliding_window_non_causal")?;
    for attention in families::attentions(&mut spec) {
        attention.qk_norm = true;
        attention.qkv_bias = flag(layer, "attention_bias")?;
        attention.output_bias = attention.qkv_bias;
        attention.is_bidirectional =
            attention.sliding_window.is_none() || windows_are_bidirectional;
        // Its window counts the tokens before the anchor, and ours includes the anchor.
        attention.sliding_window = attention.sliding_window.map(|window| window + 1);
    }
    // These are on by default in DSpark.
    let switch = |name| if json[name].is_null() { Ok(is_dspark) } else { flag(json, name) };
    let markov_rank = if is_dspark { count(json, "markov_rank", 256)? } else { 0 };
    let head = &json["markov_head_type"];
    if markov_rank > 0 && !head.is_null() && head != "vanilla" {
        return Err(Flaw::Draft(format!("a draft with markov_head_type = {head}")));
    }
    let has_confidence = is_dspark && switch("enable_confidence_head")?;
    let of_markov = if switch("confidence_head_with_markov")? { markov_rank } else { 0 };
    let block = BlockSpec {
        size: size(json, "block_size", Some(8))?,
        mask_token: field(
            json,
            "mask_token_id",
            None,
            |id| id.as_u64()?.try_into().ok(),
            "a token id",
        )?,
        samples_from_anchor: switch("sample_from_anchor")?,
        markov_rank,
        confidence_inputs: if has_confidence { spec.hidden_size + of_markov } else { 0 },
    };
    if block.tokens() < 2 || block.size > LARGEST_BLOCK {
        let what = format!(
            "block_size is {}, but a block has to draft 2 tokens or more in at most {LARGEST_BLOCK} rows",
            block.size
        );
        return Err(Flaw::Inconsistent(what));
    }
    if block.mask_token as usize >= spec.vocab_size {
        let what = format!(
            "mask_token_id is {}, but it has only {} tokens",
            block.mask_token, spec.vocab_size
        );
        return Err(Flaw::Inconsistent(what));
    }
    spec.speculator = Some(SpeculatorSpec {
        aux_hidden_layers: aux_hidden_layers(json, BLOCK_AUX_LAYERS, 0)?,
        target_hidden_size: spec.hidden_size,
        logits: size(json, "draft_vocab_size", Some(32_000))?,
        kind: SpeculatorKind::Block(block),
    });
    Ok(spec)
}

/// The layers that a field lists, each plus `shift`.
fn aux_hidden_layers(json: &Value, name: &str, shift: usize) -> Result<Vec<usize>, Flaw> {
    let listed = &json[name];
    let aux_layer = |id: &Value| Some(usize::from(u16::try_from(id.as_u64()?).ok()?) + shift);
    let aux_hidden_layers = listed.as_array().and_then(|ids| ids.iter().map(aux_layer).collect());
    aux_hidden_layers
        .ok_or_else(|| Flaw::Inconsistent(format!("{name} is {listed}, not a list of layers")))
}

/// Gives the tensors the names that they have in any other model.
pub(crate) fn rename(entries: Entries) -> Entries {
    let usual = |name: &str| {
        let name = name.strip_prefix("model.").unwrap_or(name).replace("midlayer.", "layers.0.");
        let is_inner = ["layers.", "norm.", "embed_tokens."].iter().any(|n| name.starts_with(n));
        if is_inner { format!("model.{name}") } else { name }
    };
    entries.into_iter().map(|(name, entry)| (usual(&name), entry)).collect()
}

/// The token of each logit.
pub(crate) fn tokens(spec: &ModelSpec, tensors: &Tensors) -> Result<Vec<u32>, ModelError> {
    let Some(SpeculatorSpec { logits, .. }) = spec.speculator else { return Ok(Vec::new()) };
    let blame = |what: String| Flaw::Inconsistent(what).of(&tensors.model);
    let Some(entry) = tensors.entries.get("d2t") else {
        let what = format!("it has logits for {logits} tokens, but no tensor d2t that says which");
        let all = (logits == spec.vocab_size).then(|| (0..logits as u32).collect());
        return all.ok_or_else(|| blame(what));
    };
    let bytes = entry.map()?;
    let offsets: Vec<i64> = match &*entry.kind {
        "I64" => bytes.as_chunks().0.iter().map(|b| i64::from_le_bytes(*b)).collect(),
        "I32" => bytes.as_chunks().0.iter().map(|b| i32::from_le_bytes(*b).into()).collect(),
        _ => Vec::new(),
    };
    let token = |(column, offset): (i64, i64)| {
        u32::try_from(column.checked_add(offset)?)
            .ok()
            .filter(|id| (*id as usize) < spec.vocab_size)
    };
    let tokens: Option<Vec<_>> = (0..).zip(offsets).map(token).collect();
    let what = format!("d2t does not lead from {logits} logits to {} tokens", spec.vocab_size);
    tokens.filter(|tokens| tokens.len() == logits).ok_or_else(|| blame(what))
}
