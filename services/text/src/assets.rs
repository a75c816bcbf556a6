//! What a checkpoint says about text.

use std::collections::BTreeMap;

use serde_json::Value;

/// All that a router needs in order to turn a model's text into tokens and back.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TextAssets {
    /// The content of `tokenizer.json`.
    pub tokenizer: String,
    /// The Jinja source of the chat template.
    pub chat_template: Option<String>,
    /// Template variables such as `bos_token`, with their text.
    pub special_tokens: BTreeMap<String, String>,
}

impl TextAssets {
    /// Gathers the assets from `tokenizer.json`, `chat_template.jinja`, `tokenizer_config.json`
    /// and `special_tokens_map.json`. Where two of them speak of one thing, the earlier counts.
    pub fn new(tokenizer: String, template: Option<String>, config: &Value, map: &Value) -> Self {
        let configured = match &config["chat_template"] {
            Value::Array(named) => {
                named.iter().find(|t| t["name"] == "default").map(|t| &t["template"])
            }
            single => Some(single),
        };
        let chat_template = template.or_else(|| Some(configured?.as_str()?.to_owned()));
        let chat_template = chat_template.filter(|source| !source.trim().is_empty());
        let fields = [map, config].into_iter().filter_map(Value::as_object).flatten();
        let special_tokens = fields
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| {
                let text = token.as_str().or(token["content"].as_str())?;
                Some((name.clone(), text.to_owned()))
            })
            .collect();
        Self { tokenizer, chat_template, special_tokens }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn special_tokens_may_be_objects_and_templates_a_named_list() {
        let config = json!({
            "add_bos_token": true, "bos_token": {"content": "<s>"}, "pad_token": null,
            "chat_template": [{"name": "tool_use", "template": "t"}, {"name": "default", "template": "d"}],
        });
        let map = json!({"bos_token": "old", "eos_token": "</s>"});
        let assets = TextAssets::new(String::new(), None, &config, &map);
        assert_eq!(assets.chat_template.as_deref(), Some("d"));
        assert_eq!(json!(assets.special_tokens), json!({"bos_token": "<s>", "eos_token": "</s>"}));
        let assets = TextAssets::new(String::new(), Some("file".into()), &config, &map);
        assert_eq!(assets.chat_template.as_deref(), Some("file"));
    }
}
