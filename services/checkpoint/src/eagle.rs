//! EAGLE-3 drafts, which draft from their target's hidden states: their configs and tensors, in the
//! original layout and in that of the speculators package.
//!
//! Such a draft is a Llama or a Qwen3 whose first layer takes a token's embedding side by side with
//! a state: the target's at some layers before that token, fused into one, or else its own.

use serde_json::Value;

use crate::config::{Flaw, flag, size};
use crate::files::Entries;
use crate::tensors::Tensors;
use crate::{EagleSpec, ModelError, ModelSpec, families};

const AUX_HIDDEN_LAYERS: &str = "eagle_aux_hidden_state_layer_ids";

/// Reads a `config.json`, if it is that of a draft that reads hidden states.
pub(crate) fn spec(json: &Value) -> Result<Option<ModelSpec>, Flaw> {
    let is_named = json["architectures"][0].as_str().is_some_and(|name| name.contains("Eagle3"));
    let layer = match &json["speculators_model_type"] {
        Value::Null if is_named || !json["draft_vocab_size"].is_null() => json,
        Value::Null => return Ok(None),
        kind if kind == "eagle3" => &json["transformer_layer_config"],
        kind => return Err(Flaw::Draft(format!("a speculator of the kind {kind}"))),
    };
    let mut plain = layer.as_object().cloned().unwrap_or_default();
    plain.remove("architectures");
    plain.entry("model_type").or_insert("llama".into());
    let mut spec = families::read(&plain.into())?;
    // Here a Llama heeds these too.
    if let Some(kinds) =
        layer["layer_types"].as_array().filter(|all| all.len() == spec.layers.len())
    {
        for (layer_spec, kind) in spec.layers.iter_mut().zip(kinds) {
            let window = (kind == "sliding_attention").then(|| size(layer, "sliding_window", None));
            layer_spec.attention_mut().sliding_window = window.transpose()?;
        }
    }
    if json["eagle_config"]["use_aux_hidden_state"] == false {
        return Err(Flaw::Draft("a draft with use_aux_hidden_state = false".into()));
    }
    if flag(json, "norm_before_fc")? && flag(json, "fc_norm")? {
        return Err(Flaw::Inconsistent("norm_before_fc and fc_norm are both set".into()));
    }
    spec.is_tied = false;
    spec.eagle = Some(EagleSpec {
        aux_hidden_layers: aux_hidden_layers(json)?,
        target_hidden_size: size(json, "target_hidden_size", Some(spec.hidden_size))?,
        logits: size(json, "draft_vocab_size", Some(spec.vocab_size))?,
        norms_together: flag(json, "norm_before_fc")?,
        norms_apart: flag(json, "fc_norm")?,
        norms_residual: flag(json, "norm_before_residual")?,
        norms_output: flag(json, "norm_output")?,
    });
    Ok(Some(spec))
}

fn aux_hidden_layers(json: &Value) -> Result<Vec<usize>, Flaw> {
    // The nested list names layers by their outputs, and the other by their inputs.
    let (listed, shift) = match (&json[AUX_HIDDEN_LAYERS], &json["eagle_config"][AUX_HIDDEN_LAYERS])
    {
        (Value::Null, Value::Null) => return Ok(Vec::new()),
        (Value::Null, nested) => (nested, 1),
        (listed, _) => (listed, 0),
    };
    let aux_layer = |id: &Value| Some(usize::from(u16::try_from(id.as_u64()?).ok()?) + shift);
    let aux_hidden_layers = listed.as_array().and_then(|ids| ids.iter().map(aux_layer).collect());
    aux_hidden_layers.ok_or_else(|| {
        Flaw::Inconsistent(format!("{AUX_HIDDEN_LAYERS} is {listed}, not a list of layers"))
    })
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
    let Some(EagleSpec { logits, .. }) = spec.eagle else { return Ok(Vec::new()) };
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
