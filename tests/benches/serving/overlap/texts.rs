//! What the simulated model writes: arrays of JSON records, in a real tokenizer's tokens.

use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Value, json};
use tandem_domain::TokenId;
use tandem_text::Tokenizer;

const SCRIPTS: usize = 256;
/// They take more tokens than any answer has.
const RECORDS: usize = 60;
const STATES: [&str; 4] = ["open", "closed", "waiting", "rejected"];

pub fn schema() -> Value {
    let properties = json!({
        "id": {"type": "integer"},
        "title": {"type": "string"},
        "state": {"enum": STATES},
        "labels": {"type": "array", "items": {"type": "string"}},
        "is_urgent": {"type": "boolean"},
        "summary": {"type": "string"},
    });
    let required = Vec::from_iter(properties.as_object().into_iter().flat_map(|all| all.keys()));
    let record = json!({
        "type": "object", "properties": properties, "required": required, "additionalProperties": false,
    });
    json!({"type": "array", "items": record})
}

/// Texts that follow the [`schema`], with random words in their strings.
pub fn scripts(tokenizer: &Tokenizer) -> anyhow::Result<Arc<[Vec<TokenId>]>> {
    let prose = include_str!("../../../fixtures/texts/prose.txt");
    let is_word = |word: &&str| word.chars().all(|letter| letter.is_ascii_alphabetic());
    let words = Vec::from_iter(prose.split_whitespace().filter(is_word));
    let phrase = |rng: &mut Rng, len| {
        Vec::from_iter((0..len).map(|_| words[rng.usize(..words.len())])).join(" ")
    };
    let script = |seed| {
        let rng = &mut Rng::with_seed(seed as u64);
        let record = |_| {
            json!({
                "id": rng.u32(..1000),
                "title": phrase(rng, 3),
                "state": STATES[rng.usize(..STATES.len())],
                "labels": [phrase(rng, 1), phrase(rng, 1)],
                "is_urgent": rng.bool(),
                "summary": phrase(rng, 8),
            })
        };
        let text = Value::from_iter((0..RECORDS).map(record)).to_string();
        Ok(tokenizer.encode(&text, false, text.len())?)
    };
    (0..SCRIPTS).map(script).collect()
}
