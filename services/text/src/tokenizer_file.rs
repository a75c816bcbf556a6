//! The changes that transformers makes to `tokenizer.json` as it loads a checkpoint.

use serde_json::{Value, json};

/// How Mistral's own tokenizer splits text. Their older checkpoints have Llama 3's pattern in its place.
pub const TEKKEN_PATTERN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

const FLAGS: [&str; 5] = ["single_word", "lstrip", "rstrip", "normalized", "special"];

/// An entry of `added_tokens`. The tokenizers library numbers new ones itself, in order.
fn added_token(token: &Value, is_named: bool) -> Option<Value> {
    let content = token.as_str().or(token["content"].as_str()).filter(|text| !text.is_empty())?;
    let is_special = is_named || token["special"] == true;
    let mut entry = json!({"id": 0, "content": content, "special": is_special});
    for flag in &FLAGS[..4] {
        entry[flag] = token[flag].as_bool().unwrap_or(*flag == "normalized" && !is_special).into();
    }
    Some(entry)
}

/// Adds the tokens that `tokenizer_config.json` has, or gives them its flags. Returns whether any changed.
fn add_tokens(file: &mut Value, config: &Value) -> bool {
    let fields = || config.as_object().into_iter().flatten();
    let singles = fields().filter(|(name, _)| name.ends_with("_token")).map(|(_, token)| token);
    let singles = Vec::from_iter(singles.filter_map(|token| added_token(token, true)));
    let lists =
        ["additional_special_tokens", "extra_special_tokens"].map(|name| config[name].as_array());
    let listed = lists.into_iter().flatten().flatten().filter_map(|token| added_token(token, true));

    let mut decoder =
        Vec::from_iter(config["added_tokens_decoder"].as_object().into_iter().flatten());
    decoder.sort_by_key(|(id, _)| id.parse::<u64>().ok());
    let decoded = decoder.into_iter().filter_map(|(id, token)| {
        let is_named = singles.iter().any(|single| single["content"] == token["content"]);
        let mut entry = added_token(token, is_named)?;
        entry["id"] = id.parse::<u32>().ok()?.into();
        Some((entry, true))
    });

    let mut tokens = file["added_tokens"].as_array().cloned().unwrap_or_default();
    let places =
        tokens.iter().enumerate().map(|(place, token)| (token["content"].to_string(), place));
    let mut places = std::collections::HashMap::<_, _>::from_iter(places);
    let mut has_changed = false;
    for (entry, sets_flags) in
        decoded.chain(singles.iter().cloned().chain(listed).map(|entry| (entry, false)))
    {
        let place = *places.entry(entry["content"].to_string()).or_insert(tokens.len());
        match tokens.get_mut(place) {
            None => tokens.push(entry),
            Some(known) if sets_flags && FLAGS.iter().any(|flag| known[flag] != entry[flag]) => {
                *known = entry
            }
            Some(_) => continue,
        }
        has_changed = true;
    }
    file["added_tokens"] = tokens.into();
    has_changed
}

/// Mends the pattern where the checkpoint asks for that and is one of those that need it.
fn mend_mistral_pattern(file: &mut Value, config: &Value, model: &Value) -> bool {
    let version = model["transformers_version"]
        .as_str()
        .and_then(|text| text.split('.').next()?.parse().ok());
    let is_affected = matches!(model["model_type"].as_str(), Some("mistral" | "ministral"))
        && version.is_none_or(|major: u32| major < 5)
        && file["model"]["vocab"].as_object().is_some_and(|vocab| vocab.len() > 100_000);
    let first_step = file.pointer_mut("/pre_tokenizer/pretokenizers/0");
    let Some(step) = first_step.filter(|_| is_affected && config["fix_mistral_regex"] == true)
    else {
        return false;
    };
    *step = json!({"type": "Split", "pattern": {"Regex": TEKKEN_PATTERN}, "behavior": "Isolated", "invert": false});
    true
}

/// `tokenizer.json` with what `tokenizer_config.json` and `config.json` change in it. If that is
/// nothing, the text stays as it is, and so does the model's revision.
pub fn as_transformers_loads(tokenizer: String, config: &Value, model: &Value) -> String {
    // A file that is no JSON object is reported when the tokenizer is built.
    let Ok(mut file @ Value::Object(_)) = serde_json::from_str(&tokenizer) else {
        return tokenizer;
    };
    let has_new_tokens = add_tokens(&mut file, config);
    let has_new_pattern = mend_mistral_pattern(&mut file, config, model);
    if has_new_tokens || has_new_pattern { file.to_string() } else { tokenizer }
}
