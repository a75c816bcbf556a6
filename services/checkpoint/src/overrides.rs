//! What the operator sets in place of a checkpoint's own settings.

use std::path::PathBuf;

use serde_json::{Map, Value};
use tandem_text::TextAssets;

use crate::rope::place_of;
use crate::source::read_text;
use crate::{ModelError, Quantize, defaults};

const ROPE_SCALINGS: [&str; 2] = ["rope_scaling", "rope_parameters"];
/// The settings of `config.json` that may be replaced.
const CONFIG_KEYS: [&str; 4] =
    ["rope_scaling", "rope_parameters", "rope_theta", "max_position_embeddings"];
/// The settings of `generation_config.json` that may be replaced.
const GENERATION_KEYS: [&str; 6] =
    ["temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens"];
/// The variables that every request sets.
const REQUEST_VARIABLES: [&str; 3] = ["messages", "tools", "add_generation_prompt"];

/// What the operator sets in place of the checkpoint's own.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// The branch, tag or commit of a model on the Hub.
    pub hub_revision: Option<String>,
    /// A file with the chat template.
    pub chat_template: Option<PathBuf>,
    /// The chat template's variables, for requests that do not set them.
    pub template_variables: Map<String, Value>,
    /// Settings of `config.json`.
    pub config: Map<String, Value>,
    /// Settings of `generation_config.json`. Null removes one.
    pub generation_config: Map<String, Value>,
    /// A shorter context.
    pub context: Option<usize>,
    /// What clients call the model. The first is the one that is reported.
    pub names: Vec<String>,
    /// A lower precision.
    pub quantize: Option<Quantize>,
    /// For a draft: make logits only for the ids below this, which are the most frequent.
    pub logits: Option<usize>,
    /// A method with which vLLM would quantize a plain checkpoint. Only a quantized one is then taken.
    pub expected_quantization: Option<String>,
}

impl Overrides {
    /// Reads a value for [`config`](Self::config).
    pub fn parse_config(text: &str) -> Result<Map<String, Value>, String> {
        let mut settings = object(text)?;
        // vLLM takes those of a model with a vision tower under this name.
        if let Some(Value::Object(nested)) = settings.get("text_config").cloned() {
            settings.remove("text_config");
            settings.extend(nested);
        }
        with_only(settings, &CONFIG_KEYS)
    }

    /// Reads a value for [`generation_config`](Self::generation_config).
    pub fn parse_generation_config(text: &str) -> Result<Map<String, Value>, String> {
        let settings = with_only(object(text)?, &GENERATION_KEYS)?;
        defaults::read(&settings.clone().into())?;
        Ok(settings)
    }

    /// Reads a value for [`template_variables`](Self::template_variables).
    pub fn parse_template_variables(text: &str) -> Result<Map<String, Value>, String> {
        let variables = object(text)?;
        for name in variables.keys() {
            let is_identifier = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
                && name.starts_with(|c: char| !c.is_ascii_digit());
            if !is_identifier || REQUEST_VARIABLES.contains(&name.as_str()) {
                return Err(format!("{name:?} is no variable that can have a default"));
            }
        }
        Ok(variables)
    }

    pub(crate) fn apply_to_config(&self, json: &mut Value) {
        let json = if json["text_config"].is_object() { &mut json["text_config"] } else { json };
        let has = |key: &str| self.config.contains_key(key);
        // These two may stand within a scaling, where they would be lost with it or hide a new value.
        for key in ["rope_theta", "partial_rotary_factor"] {
            if !ROPE_SCALINGS.into_iter().any(has) && !has(key) {
                continue;
            }
            let value = place_of(json, key)[key].clone();
            for scaling in ROPE_SCALINGS {
                let scaling = json.get_mut(scaling).and_then(Value::as_object_mut);
                scaling.map(|scaling| scaling.remove(key));
            }
            json[key] = value;
        }
        if ROPE_SCALINGS.into_iter().any(has) {
            ROPE_SCALINGS.into_iter().for_each(|scaling| json[scaling] = Value::Null);
        }
        self.config.iter().for_each(|(key, value)| json[key] = value.clone());
    }

    pub(crate) fn apply_to_generation_config(&self, json: &mut Value) {
        if self.generation_config.contains_key("temperature") {
            // If it is false, it means a temperature of zero.
            json["do_sample"] = Value::Null;
        }
        self.generation_config.iter().for_each(|(key, value)| json[key] = value.clone());
    }

    /// The defaults become the template's first statements, and so reach routers and the revision with it.
    pub(crate) fn apply_to_templates(&self, text: &mut TextAssets) -> Result<(), ModelError> {
        if let Some(path) = &self.chat_template {
            let unusable = |cause: String| ModelError::Template { path: path.clone(), cause };
            let source = read_text(path).map_err(|error| match error {
                ModelError::Unreadable { cause, .. } => unusable(cause.to_string()),
                _ => unusable("it is not UTF-8 text".into()),
            })?;
            text.replace_template(source).map_err(unusable)?;
        }
        for (name, value) in &self.template_variables {
            let is_given = format!("{name} is defined and {name} is not none");
            let default = jinja_literal(value);
            let statement = format!("{{% set {name} = {name} if {is_given} else {default} %}}\n");
            // The date is read through this function.
            let reader = if name == "template_date" { "strftime_now" } else { name };
            let mut is_read = false;
            for source in text.chat_template.iter_mut().chain(&mut text.tool_template) {
                if source.contains(reader) || source.contains(name) {
                    source.insert_str(0, &statement);
                    is_read = true;
                }
            }
            if !is_read {
                tracing::warn!("the chat template never reads {name}, so its default does nothing");
            }
        }
        Ok(())
    }
}

fn object(text: &str) -> Result<Map<String, Value>, String> {
    match serde_json::from_str(text) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err("give a JSON object".into()),
        Err(error) => Err(format!("give a JSON object ({error})")),
    }
}

fn with_only(object: Map<String, Value>, keys: &[&str]) -> Result<Map<String, Value>, String> {
    match object.keys().find(|key| !keys.contains(&key.as_str())) {
        Some(key) => Err(format!("{key:?} is not supported; set only {}", keys.join(", "))),
        None => Ok(object),
    }
}

/// Jinja writes values as JSON does, apart from null.
fn jinja_literal(value: &Value) -> String {
    match value {
        Value::Null => "none".into(),
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(jinja_literal)).join(", "))
        }
        Value::Object(fields) => {
            let field = |(key, value): (&String, &Value)| {
                format!("{}: {}", Value::from(key.as_str()), jinja_literal(value))
            };
            format!("{{{}}}", Vec::from_iter(fields.iter().map(field)).join(", "))
        }
        scalar => scalar.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Rope;

    #[test]
    fn a_new_rope_setting_counts_wherever_the_config_has_the_old_one() {
        let linear = json!({"rope_type": "linear", "factor": 2.0});
        let yarn = json!({"rope_type": "yarn", "factor": 4.0});
        let rope = |json: &Value| format!("{:?}", Rope::read(json, 64, 16).ok().unwrap());
        for config in [
            json!({"rope_theta": 500.0, "rope_scaling": linear}),
            json!({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
        ] {
            for (changes, theta, scaling) in [
                (json!({"rope_scaling": yarn}), 500.0, &yarn),
                (json!({"rope_parameters": yarn}), 500.0, &yarn),
                (json!({"rope_theta": 900.0}), 900.0, &linear),
            ] {
                let changes = Overrides::parse_config(&changes.to_string()).unwrap();
                let mut json = config.clone();
                Overrides { config: changes, ..Overrides::default() }.apply_to_config(&mut json);
                let wanted = json!({"rope_theta": theta, "rope_scaling": scaling});
                assert_eq!(rope(&json), rope(&wanted));
            }
        }
    }

    #[test]
    fn a_model_with_a_vision_tower_takes_them_for_its_text_in_either_spelling() {
        let yarn =
            json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64});
        let flat = json!({"rope_parameters": yarn});
        for changes in [json!({"text_config": flat}), flat] {
            let mut json = json!({"model_type": "qwen3_5", "text_config": {
                "hidden_size": 8, "intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": 4,
                "num_attention_heads": 4, "max_position_embeddings": 64,
                "rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5},
            }});
            let config = Overrides::parse_config(&changes.to_string()).unwrap();
            Overrides { config, ..Overrides::default() }.apply_to_config(&mut json);
            let spec = crate::families::read(&json).ok().unwrap();
            assert_eq!((spec.context, spec.rotary_dim()), (256, 128));
        }
    }

    #[test]
    fn a_new_temperature_ends_greedy_decoding_and_null_removes_a_setting() {
        let changes = r#"{"temperature": 0.5, "top_k": null}"#;
        let generation_config = Overrides::parse_generation_config(changes).unwrap();
        let mut json = json!({"do_sample": false, "top_k": 20, "top_p": 0.75});
        Overrides { generation_config, ..Overrides::default() }
            .apply_to_generation_config(&mut json);
        let sampling = defaults::read(&json).unwrap().sampling;
        assert_eq!((sampling.temperature, sampling.top_k, sampling.top_p), (0.5, 0, 0.75));
    }

    #[test]
    fn what_cannot_be_overridden_is_refused_by_name() {
        for (outcome, cause) in [
            (Overrides::parse_config(r#"{"architectures": []}"#), "\"architectures\""),
            (Overrides::parse_config("[]"), "JSON object"),
            (Overrides::parse_generation_config(r#"{"temprature": 1}"#), "\"temprature\""),
            (Overrides::parse_generation_config(r#"{"top_p": 7}"#), "top_p"),
            (Overrides::parse_template_variables(r#"{"messages": []}"#), "\"messages\""),
            (Overrides::parse_template_variables(r#"{"a %}": 1}"#), "\"a %}\""),
        ] {
            let refusal = outcome.unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
}
