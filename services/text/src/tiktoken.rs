//! Kimi K2's `tiktoken.model`, as the `tokenizer.json` that gives the same ids.

use std::collections::HashMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Map, Value, json};

use crate::pieces::byte_alphabet;

/// The ids after the ordinary tokens. `tokenizer_config.json` names some of them.
const RESERVED_TOKENS: usize = 256;
/// Bounds the work of finding a token's merge. Kimi's longest token has 256 bytes.
const MAX_TOKEN_BYTES: usize = 1024;

/// Han text stays apart from other letters, whose words are split where their case changes.
pub fn kimi_split_pattern() -> String {
    let lead = r"[^\r\n\p{L}\p{N}]?";
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]";
    let contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
    let words = format!("{lead}{upper}*{lower}+{contraction}|{lead}{upper}+{lower}*{contraction}");
    let others = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    format!(r"\p{{Han}}+|{words}|{others}")
}

/// Whether a checkpoint with this `tokenizer_config.json` and `config.json` has Kimi's tokenizer.
/// A `tiktoken.model` does not say how text is split, so no other family's can be read.
pub fn has_kimi_tokenizer(config: &Value, model: &Value) -> bool {
    let class = config["auto_map"]["AutoTokenizer"][0].as_str().unwrap_or_default();
    model["model_type"] == "kimi_k2" || class.ends_with("tokenization_kimi.TikTokenTokenizer")
}

/// The `tokenizer.json` for the text of `tiktoken.model` and for `tokenizer_config.json`, or what is wrong with them.
pub fn from_kimi_tiktoken(file: &str, config: &Value) -> Result<String, String> {
    let tokens = read_tokens(file)?;
    let ranks = HashMap::<&[u8], usize>::from_iter(tokens.iter().map(Vec::as_slice).zip(0..));
    if ranks.len() < tokens.len() {
        return Err("it has a token twice".into());
    }
    if let Some(byte) = (0..=u8::MAX).find(|byte| !ranks.contains_key(&[*byte][..])) {
        return Err(format!("it has no token for the byte {byte}"));
    }
    let letters = HashMap::<u8, char>::from_iter(byte_alphabet().into_iter().map(|(c, b)| (b, c)));
    let spell = |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| letters[byte]));
    let vocab = Map::from_iter(tokens.iter().zip(0..).map(|(token, id)| (spell(token), json!(id))));
    let merges = tokens.iter().filter_map(|token| {
        let (left, right) = token.split_at(last_merge(token, &ranks)?);
        Some([spell(left), spell(right)])
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let split = json!({"type": "Split", "pattern": {"Regex": kimi_split_pattern()}, "behavior": "Isolated", "invert": false});
    let mut file = json!({
        "added_tokens": reserved_tokens(tokens.len(), config)?,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "decoder": bytes,
        // tiktoken takes a word that is a token as a whole, whether or not merges lead to it.
        "model": {"type": "BPE", "ignore_merges": true, "merges": Vec::from_iter(merges)},
    });
    file["model"]["vocab"] = vocab.into();
    Ok(file.to_string())
}

/// Each line has a token in Base64 and its rank, which is also its id.
fn read_tokens(file: &str) -> Result<Vec<Vec<u8>>, String> {
    let read = |line: &str, rank: usize| {
        let (token, written_rank) = line.split_once(' ')?;
        let token = STANDARD.decode(token).ok()?;
        let is_valid =
            (1..=MAX_TOKEN_BYTES).contains(&token.len()) && written_rank.parse() == Ok(rank);
        is_valid.then_some(token)
    };
    let lines = file.trim_end().lines().enumerate();
    lines
        .map(|(rank, line)| {
            let fault = || format!("line {} is not a token in Base64 with rank {rank}", rank + 1);
            read(line, rank).ok_or_else(fault)
        })
        .collect()
}

/// Where the two parts meet from which tiktoken makes `token`, if it ever does.
///
/// tiktoken joins the neighbours whose union has the lowest rank. The merges inside a token do not
/// depend on the text around it, so every token has one last merge, and a list of those is the same BPE.
fn last_merge(token: &[u8], ranks: &HashMap<&[u8], usize>) -> Option<usize> {
    let mut bounds = Vec::from_iter(0..=token.len());
    while bounds.len() > 3 {
        let unions = bounds.windows(3).map(|pair| ranks.get(&token[pair[0]..pair[2]]));
        let (_, first) = unions.zip(0..).filter_map(|(rank, first)| Some((rank?, first))).min()?;
        bounds.remove(first + 1);
    }
    (bounds.len() == 3).then(|| bounds[1])
}

/// The entries of `added_tokens`, from the id `first` on.
fn reserved_tokens(first: usize, config: &Value) -> Result<Vec<Value>, String> {
    let ids = first..first + RESERVED_TOKENS;
    let named = config["added_tokens_decoder"].as_object().filter(|named| !named.is_empty());
    let named = named.ok_or("tokenizer_config.json has no added_tokens_decoder for it")?;
    if let Some(id) = named.keys().find(|id| !id.parse().is_ok_and(|id| ids.contains(&id))) {
        return Err(format!(
            "it has {first} tokens, which does not fit the added token {id} of tokenizer_config.json"
        ));
    }
    let entry = |id: usize| {
        let token = named.get(&id.to_string()).unwrap_or(&Value::Null);
        let content = token["content"].as_str();
        let content = content.map_or_else(|| format!("<|reserved_token_{id}|>"), String::from);
        json!({"id": id, "content": content, "special": token["special"] != false,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    Ok(ids.map(entry).collect())
}
