//! Tokenizers as transformers loads them, and long texts as the tokenizers library encodes them.

use std::path::Path;

use serde_json::{Value, json};
use tandem_domain::TokenId;
use tandem_tests::cluster::open;
use tandem_tests::fixtures::path;
use tandem_tests::scripted::assets;
use tandem_tests::tiny::{Tiny, edit_json};
use tandem_text::{TextAssets, TextError, Tokenizer, as_transformers_loads};

async fn tokenizer(model: &Path) -> Tokenizer {
    Tokenizer::new(&open(model).await.unwrap().text).unwrap()
}

fn ids(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    tokenizer.encode(text, true, usize::MAX).unwrap().iter().map(|token| token.0).collect()
}

#[tokio::test]
async fn a_text_that_is_encoded_in_parts_has_the_ids_of_the_whole() {
    let pieces = [
        "the",
        "The",
        " ",
        " ",
        "   ",
        "\n",
        "\n\n",
        "'s",
        "1",
        "2345",
        "é",
        "漢字",
        "🦀",
        "!?",
        "<s>",
        "</s>",
        "<|im_end|>",
        "\t",
        "e\u{301}",
        "==========",
    ];
    let mut all = vec![assets(None).await];
    for name in ["spm", "llama-bpe"] {
        all.push(open(&path(&format!("gguf/tokenizer-{name}.gguf"))).await.unwrap().text);
    }
    for (assets, seed) in all.iter().zip(0..) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let text = String::from_iter((0..120_000).map(|_| pieces[rng.usize(..pieces.len())]));
        let library: tokenizers::Tokenizer = assets.tokenizer.parse().unwrap();
        let want = library.encode_fast(&*text, true).unwrap();
        assert!(text.len() > 5 * (64 << 10));
        assert!(ids(&Tokenizer::new(assets).unwrap(), &text) == want.get_ids(), "{seed}");
    }
}

#[tokio::test]
async fn a_text_that_cannot_be_cut_into_parts_is_refused() {
    let tokenizer = Tokenizer::new(&assets(None).await).unwrap();
    for run in ["a", " ", "7", "漢"] {
        let outcome = tokenizer.encode(&run.repeat(2 << 20), false, usize::MAX);
        assert!(matches!(outcome, Err(TextError::LongRun)), "{run}");
    }
}

#[tokio::test]
async fn tokens_that_only_the_tokenizers_config_has_are_added() {
    let folder = Tiny::default().write();
    let added = json!({
        "0": {"content": "<s>", "special": true},
        "101": {"content": "<|turn|>", "special": true},
        "100": {"content": "<think>", "special": false},
    });
    edit_json(
        &folder.path().join("tokenizer_config.json"),
        &json!({"added_tokens_decoder": added}),
    );
    let tokenizer = tokenizer(folder.path()).await;
    assert_eq!(ids(&tokenizer, "<|turn|><think><s>"), [101, 100, 0]);
    assert_eq!([100, 101].map(|id| tokenizer.is_special(TokenId(id))), [false, true]);
}

#[test]
fn mistrals_pattern_is_mended_where_the_checkpoint_asks() {
    let words = ["aB", "a", "B"].map(String::from).into_iter();
    let vocab: Value = words.chain((0..100_000).map(|n| format!("x{n}"))).zip(0..).collect();
    let split = json!({"type": "Split", "pattern": {"Regex": r"\p{L}+"}, "behavior": "Isolated", "invert": false});
    let file = json!({
        "added_tokens": [],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split]},
        "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false},
        "model": {"type": "BPE", "vocab": vocab, "merges": [["a", "B"]]},
    });
    for (asks, family, want) in
        [(true, "mistral", &[1, 2][..]), (false, "mistral", &[0]), (true, "llama", &[0])]
    {
        let config = json!({"fix_mistral_regex": asks});
        let loaded =
            as_transformers_loads(file.to_string(), &config, &json!({"model_type": family}));
        let tokenizer = Tokenizer::new(&TextAssets::new(loaded, None, &config, &Value::Null));
        assert_eq!(ids(&tokenizer.unwrap(), "aB"), want, "{asks} in {family}");
    }
}

#[tokio::test]
async fn a_gguf_file_may_give_llama_3s_tokenizer_another_name() {
    let original = path("gguf/tokenizer-llama-bpe.gguf");
    let whole = std::fs::read(&original).unwrap();
    let text = "It's 12345  o'clock,\n wörld!";
    let want = ids(&tokenizer(&original).await, text);
    let string = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let find = |text: &str| {
        let bytes = string(text);
        let start = whole.windows(bytes.len()).position(|window| window == bytes).unwrap();
        start..start + bytes.len()
    };
    let file = tempfile::Builder::new().suffix(".gguf").tempfile().unwrap();
    for name in ["pixtral", "smaug-bpe"] {
        // A key that is not read makes up for the name's length, so that the tensors stay in place.
        let key = format!("tokenizer.chat_template{}", "_".repeat("llama-bpe".len() - name.len()));
        let mut edits = [(find("llama-bpe"), name), (find("tokenizer.chat_template"), &key)];
        edits.sort_by_key(|(range, _)| std::cmp::Reverse(range.start));
        let mut renamed = whole.clone();
        for (range, text) in edits {
            renamed.splice(range, string(text));
        }
        std::fs::write(&file, renamed).unwrap();
        assert!(want.ends_with(&ids(&tokenizer(file.path()).await, text)[1..]), "{name}");
    }
}
