//! The tokenizer and chat template inside a GGUF file, as `tokenizer.json` would have them.

use std::collections::HashMap;

use serde_json::{Map, Value, json};
use tandem_text::{TEKKEN_PATTERN, TextAssets, kimi_split_pattern};

use super::config::is_granite;
use crate::config::Flaw;

const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
const UNUSED: u64 = 5;

/// Control tokens that end an answer, whether or not the file says so.
const ENDS: [&str; 7] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|return|>",
    "<|call|>",
];

/// Qwen2's pattern, except that combining marks count as letters.
const MARKED_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// They split off digits, then Chinese and Japanese, then words with any ASCII punctuation before them.
const DEEPSEEK_V3_PATTERNS: [&str; 3] = [
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
];

/// Longer pieces take no part in merges, which bounds the work of finding those.
const MAX_PIECE_BYTES: usize = 256;

/// The assets, and the tokens that end an answer.
pub fn read(metadata: &Value) -> Result<(TextAssets, Vec<usize>), Flaw> {
    let get = |name: &str| &metadata[format!("tokenizer.ggml.{name}")];
    let strings = |name| {
        let all = get(name)
            .as_array()
            .and_then(|all| all.iter().map(Value::as_str).collect::<Option<Vec<_>>>());
        all.ok_or_else(|| Flaw::Inconsistent(format!("it lacks tokenizer.ggml.{name}")))
    };
    let mut tokens = strings("tokens")?;
    let kinds = get("token_type");
    // Embeddings past the tokenizer are filled with these.
    tokens.truncate((0..tokens.len()).rfind(|id| kinds[id] != UNUSED).map_or(0, |last| last + 1));
    let named = |name: &str| {
        let id = get(&format!("{name}_token_id")).as_u64()? as usize;
        Some((id, *tokens.get(id)?))
    };
    let vocab: Map<_, _> =
        tokens.iter().zip(0..).map(|(token, id)| (token.to_string(), json!(id))).collect();
    let (mut file, usually_starts) = match get("model").as_str() {
        Some("gpt2") => byte_level(&pre_tokenizer(metadata), &strings("merges")?)?,
        Some("llama") => {
            (sentence_piece(&tokens, get("scores"), get("add_space_prefix") != false), true)
        }
        _ => return Err(Flaw::Unsupported(format!("the tokenizer {}", get("model")))),
    };
    file["model"]["vocab"] = vocab.into();
    let added = tokens
        .iter()
        .enumerate()
        .filter(|(id, _)| [UNKNOWN, CONTROL, USER_DEFINED].iter().any(|kind| kinds[id] == *kind));
    file["added_tokens"] = Value::from_iter(added.map(|(id, token)| {
        json!({"id": id, "content": token, "special": kinds[id] != USER_DEFINED, "single_word": false,
            "lstrip": false, "rstrip": false, "normalized": false})
    }));
    if let Some((id, token)) =
        named("bos").filter(|_| get("add_bos_token").as_bool().unwrap_or(usually_starts))
    {
        let start = json!({"SpecialToken": {"id": token, "type_id": 0}});
        let text = json!({"Sequence": {"id": "A", "type_id": 0}});
        file["post_processor"] = json!({"type": "TemplateProcessing", "single": [start, text], "pair": [text],
            "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}}});
    }

    let variables = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];
    let mut config =
        Value::from_iter(variables.map(|(ours, theirs)| {
            (format!("{ours}_token"), named(theirs).map(|(_, token)| token))
        }));
    config["chat_template"] = json!([
        {"name": "default", "template": metadata["tokenizer.chat_template"]},
        {"name": "tool_use", "template": metadata["tokenizer.chat_template.tool_use"]},
    ]);
    let known = (0..tokens.len()).filter(|id| kinds[id] == CONTROL && ENDS.contains(&tokens[*id]));
    let ends = ["eos", "eot", "eom"].into_iter().filter_map(named).map(|(id, _)| id).chain(known);
    Ok((TextAssets::new(file.to_string(), None, &config, &Value::Null), ends.collect()))
}

/// Granite's files say refact, but its own `tokenizer.json` does not split off digits.
fn pre_tokenizer(metadata: &Value) -> Value {
    let name = &metadata["tokenizer.ggml.pre"];
    if is_granite(metadata) && name == "refact" { "gpt-2".into() } else { name.clone() }
}

/// A file holds only the name of the way in which text is split. Also returns whether such models
/// begin a text with a start token.
fn byte_level(name: &Value, merges: &[&str]) -> Result<(Value, bool), Flaw> {
    let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits});
    let step = |pattern: &&str| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let splits =
        |patterns: &[&str]| Value::from_iter(patterns.iter().map(step).chain([bytes(false)]));
    let split = |pattern: &str| splits(&[pattern]);
    let words = |digits: &str| {
        let letters = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
        split(&format!(
            r"{letters}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        ))
    };
    let (steps, is_composed, takes_whole_words) = match name.as_str() {
        Some("llama-bpe" | "llama3" | "llama-v3" | "pixtral" | "smaug-bpe" | "glm4") => {
            (words("{1,3}"), false, true)
        }
        Some("qwen2" | "deepseek-r1-qwen") => (words(""), true, false),
        Some("qwen35") => (split(MARKED_WORDS), true, false),
        Some("deepseek-v3") => (splits(&DEEPSEEK_V3_PATTERNS), false, false),
        Some("kimi-k2") => (split(&kimi_split_pattern()), false, true),
        Some("tekken") => (split(TEKKEN_PATTERN), false, true),
        Some("gpt-4o") => (split(&cased_words()), false, true),
        Some("smollm" | "refact") => {
            (json!([{"type": "Digits", "individual_digits": true}, bytes(true)]), false, false)
        }
        Some("gpt-2") => (json!([bytes(true)]), false, false),
        _ => return Err(Flaw::Unsupported(format!("the pre-tokenizer {name}"))),
    };
    let merges =
        Vec::from_iter(merges.iter().map(|merge| merge.split_once(' ').unwrap_or((merge, ""))));
    let file = json!({
        "normalizer": is_composed.then(|| json!({"type": "NFC"})),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": bytes(true),
        "model": {"type": "BPE", "merges": merges, "ignore_merges": takes_whole_words},
    });
    let lacks_start = ["smaug-bpe", "glm4", "gpt-4o", "kimi-k2"].iter().any(|other| name == other);
    Ok((file, takes_whole_words && !lacks_start))
}

/// Splits words where their case changes, and leaves an English contraction with its word.
fn cased_words() -> String {
    let lead = r"[^\r\n\p{L}\p{N}]?";
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
    let contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
    let others = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    format!("{lead}{upper}*{lower}+{contraction}|{lead}{upper}+{lower}*{contraction}|{others}")
}

/// SentencePiece joins the neighbours whose union has the highest score, which is a list of merges.
fn sentence_piece(tokens: &[&str], scores: &Value, adds_space: bool) -> Value {
    let ids: HashMap<_, _> = tokens.iter().copied().zip(0usize..).collect();
    let mut merges = Vec::new();
    for (id, token) in tokens.iter().enumerate().filter(|(_, token)| token.len() <= MAX_PIECE_BYTES)
    {
        let halves = (1..token.len()).rev().filter_map(|at| token.split_at_checked(at));
        let known =
            halves.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right));
        merges.extend(known.map(|pair| (scores[id].as_f64().unwrap_or(f64::MIN), pair)));
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0));
    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let prepend = json!({"type": "Prepend", "prepend": "▁"});
    let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
    let normalizers = [prepend, replace(" ", "▁")];
    let decoders =
        [replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"}), strip];
    json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers[usize::from(!adds_space)..]},
        "decoder": {"type": "Sequence", "decoders": decoders[..3 + usize::from(adds_space)]},
        "model": {"type": "BPE", "merges": Vec::from_iter(merges.into_iter().map(|(_, pair)| pair)), "byte_fallback": true},
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use tandem_domain::TokenId;
    use tandem_text::Tokenizer;

    use super::*;

    #[test]
    fn qwen35_leaves_a_combining_mark_with_its_letter_and_qwen2_does_not() {
        for (name, want) in [("qwen35", &[3, 2][..]), ("qwen2", &[0, 1, 2])] {
            let metadata = json!({
                "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": name,
                "tokenizer.ggml.tokens": ["q", "Ì", "ģ", "qÌ"], "tokenizer.ggml.merges": ["q Ì"],
            });
            let tokenizer = Tokenizer::new(&read(&metadata).ok().unwrap().0).unwrap();
            let want = Vec::from_iter(want.iter().copied().map(TokenId));
            assert_eq!(tokenizer.encode("q\u{301}", false, 10).unwrap(), want);
        }
    }

    #[test]
    fn deepseek_v3_and_kimi_k2_split_text_as_their_patterns_say() {
        for (name, text, want) in [
            (
                "deepseek-v3",
                "a.b 1234x\u{65e5}y!?",
                &["a", ".b", " ", "123", "4", "x", "\u{65e5}", "y", "!?"][..],
            ),
            (
                "kimi-k2",
                "aB's \u{65e5}y 1234",
                &["a", "B's", " ", "\u{65e5}", "y", " ", "123", "4"],
            ),
        ] {
            let (mut file, _) = byte_level(&name.into(), &[]).ok().unwrap();
            // Each wanted piece is a token, and nothing else is.
            let spell = |piece: &&str| piece.replace(' ', "Ġ").replace('\u{65e5}', "æĹ¥");
            let pieces = Vec::from_iter(BTreeSet::from_iter(want.iter().map(spell)));
            file["model"]["vocab"] = Value::from_iter(pieces.iter().cloned().zip(0..));
            file["model"]["ignore_merges"] = true.into();
            let assets = TextAssets::new(file.to_string(), None, &Value::Null, &Value::Null);
            let tokens = Tokenizer::new(&assets).unwrap().encode(text, false, 99).unwrap();
            let found = tokens.iter().map(|token| pieces[token.0 as usize].clone());
            assert_eq!(Vec::from_iter(found), Vec::from_iter(want.iter().map(spell)));
        }
    }

    #[test]
    fn refact_splits_off_digits_except_in_granite() {
        for (architecture, want) in [("llama", &[2, 1][..]), ("granitemoe", &[0, 0, 1])] {
            let metadata = json!({
                "general.architecture": architecture, "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "refact",
                "tokenizer.ggml.tokens": ["Ġ", "1", "ĠĠ"], "tokenizer.ggml.merges": ["Ġ Ġ"],
            });
            let tokenizer = Tokenizer::new(&read(&metadata).ok().unwrap().0).unwrap();
            let want = Vec::from_iter(want.iter().copied().map(TokenId));
            assert_eq!(tokenizer.encode("  1", false, 10).unwrap(), want);
        }
    }
}
