//! Kimi K2's `tiktoken.model`, against the tiktoken library.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tandem_domain::TokenId;
use tandem_tests::cluster::open;
use tandem_tests::fixtures;
use tandem_tests::tiny::{Tiny, edit_json};
use tandem_text::Tokenizer;
use tempfile::TempDir;

/// The ordinary tokens of the fixture.
const ORDINARY: u32 = 756;

/// A checkpoint whose only tokenizer is the one in `source`.
fn checkpoint(source: &Path) -> TempDir {
    let folder = Tiny { layers: 1, embeddings: 1024, ..Tiny::default() }.write();
    fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    for name in ["tiktoken.model", "tokenizer_config.json"] {
        fs::copy(source.join(name), folder.path().join(name)).unwrap();
    }
    folder
}

/// `TEST_TIKTOKEN` names another folder that `make_tiktoken.py --folder` has written cases for.
#[tokio::test]
async fn texts_have_tiktokens_ids_and_come_back_from_them() {
    let source =
        std::env::var_os("TEST_TIKTOKEN").map_or(fixtures::path("kimi_tokenizer"), PathBuf::from);
    let tokenizer = Tokenizer::new(&open(checkpoint(&source).path()).await.unwrap().text).unwrap();
    let cases: Vec<Value> =
        serde_json::from_slice(&fs::read(source.join("cases.json")).unwrap()).unwrap();
    assert!(cases.len() >= 30);
    for case in cases {
        let text = case["text"].as_str().unwrap();
        let tokens = tokenizer.encode(text, true, usize::MAX).unwrap();
        assert_eq!(Value::from_iter(tokens.iter().map(|token| token.0)), case["ids"], "{text:?}");
        assert_eq!(tokenizer.decode(&tokens), text);
    }
}

#[tokio::test]
async fn reserved_ids_are_special_and_both_end_tokens_count() {
    let folder = checkpoint(&fixtures::path("kimi_tokenizer"));
    edit_json(&folder.path().join("config.json"), &json!({"eos_token_id": ORDINARY + 1}));
    let generation = json!({"eos_token_id": ORDINARY + 2}).to_string();
    fs::write(folder.path().join("generation_config.json"), generation).unwrap();
    let checkpoint = open(folder.path()).await.unwrap();
    let tokenizer = Tokenizer::new(&checkpoint.text).unwrap();
    assert_eq!(tokenizer.decode(&checkpoint.end_tokens), "[EOS]<|im_end|>");
    assert_eq!(checkpoint.vocab as u32, ORDINARY + 256);
    let is_special = |offset| tokenizer.is_special(TokenId(ORDINARY + offset));
    assert_eq!([0, 3, 13, 255].map(is_special), [true, true, false, true]);
}

#[tokio::test]
async fn a_damaged_vocabulary_or_another_familys_is_refused_before_the_weights_are_read() {
    let whole = fs::read_to_string(fixtures::path("kimi_tokenizer/tiktoken.model")).unwrap();
    let cut_at_a_line = whole.split_inclusive('\n').take(300).collect();
    for (file, content, cause) in [
        ("tiktoken.model", "version https://git-lfs".into(), "line 1 is not a token"),
        ("tiktoken.model", String::new(), "no token for the byte 0"),
        ("tiktoken.model", whole.replacen("AQ==", "AA==", 1), "a token twice"),
        ("tiktoken.model", cut_at_a_line, "it has 300 tokens"),
        ("tokenizer_config.json", "{}".into(), "has no tokenizer.json"),
    ] {
        let folder = checkpoint(&fixtures::path("kimi_tokenizer"));
        fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        fs::write(folder.path().join(file), content).unwrap();
        let message = open(folder.path()).await.err().expect(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
}
