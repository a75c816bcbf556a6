//! What a checkpoint says about text.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::template::Template;

/// All that a router needs in order to turn a model's text into tokens and back.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TextAssets {
    /// The content of `tokenizer.json`.
    pub tokenizer: String,
    /// The Jinja source of the chat template.
    pub chat_template: Option<String>,
    /// That of another for conversations with tools, where the model has two.
    pub tool_template: Option<String>,
    /// Template variables such as `bos_token`, with their text.
    pub special_tokens: BTreeMap<String, String>,
}

impl TextAssets {
    /// Gathers the assets from `tokenizer.json`, `chat_template.jinja`, `tokenizer_config.json`
    /// and `special_tokens_map.json`. Where two of them speak of one thing, the earlier counts.
    pub fn new(tokenizer: String, template: Option<String>, config: &Value, map: &Value) -> Self {
        let configured = &config["chat_template"];
        let named = |name: &str| {
            let entry = configured.as_array()?.iter().find(|entry| entry["name"] == name)?;
            entry["template"].as_str().map(String::from)
        };
        let tool_template = named("tool_use").filter(|_| template.is_none());
        let chat_template =
            template.or_else(|| configured.as_str().map(String::from).or(named("default")));
        let chat_template = chat_template.filter(|source| !source.trim().is_empty());
        let fields = [map, config].into_iter().filter_map(Value::as_object).flatten();
        let special_tokens = fields
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| {
                let text = token.as_str().or(token["content"].as_str())?;
                Some((name.clone(), text.to_owned()))
            })
            .collect();
        Self { tokenizer, chat_template, tool_template, special_tokens }
    }

    /// Puts `source` in place of the model's templates, or says what is wrong with it.
    pub fn replace_template(&mut self, source: String) -> Result<(), String> {
        if !source.contains("messages") {
            return Err("it never reads `messages`".into());
        }
        Template::unmarked(&source, &self.special_tokens).check()?;
        self.chat_template = Some(source);
        self.tool_template = None;
        Ok(())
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
        assert_eq!(assets.tool_template.as_deref(), Some("t"));
        assert_eq!(json!(assets.special_tokens), json!({"bos_token": "<s>", "eos_token": "</s>"}));
        let assets = TextAssets::new(String::new(), Some("file".into()), &config, &map);
        assert_eq!(assets.chat_template.as_deref(), Some("file"));
    }
}
