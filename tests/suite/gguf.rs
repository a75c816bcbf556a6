//! GGUF files that the gguf package wrote, whole and damaged.

use serde_json::Value;
use tandem_checkpoint::quiet;
use tandem_domain::TokenId;
use tandem_engine::{Draft, LoadedModels};
use tandem_tests::cluster::{cpu, open};
use tandem_tests::fixtures::{Family, path};
use tandem_text::Tokenizer;

use crate::quantized::{assert_decodes, error};

#[tokio::test]
async fn every_tensor_type_decodes_to_exactly_what_the_gguf_package_gives() {
    assert_decodes(&open(&path("gguf/types.gguf")).await.unwrap(), &path("gguf/types.json"));
}

#[tokio::test]
async fn every_family_matches_the_model_that_it_was_converted_from() {
    let plain = [
        "llama3",
        "qwen2",
        "qwen3",
        "granite",
        "smollm3",
        "granitemoe",
        "mixtral",
        "qwen2moe",
        "glm4moe",
        "qwen35moe",
        "qwen3next",
        "qwen3next-older",
        "deepseek2",
        "deepseek2-older",
    ];
    let quantized = ["types", "qwen3moe", "gpt-oss", "qwen35"];
    for name in plain.into_iter().chain(quantized) {
        let checkpoint = open(&path(&format!("gguf/{name}.gguf"))).await.unwrap();
        let error = error(&checkpoint, &Family::expecting(&format!("gguf/{name}.safetensors")));
        println!("{name}: largest error {error:.4}");
        assert!(
            error
                < if quantized.contains(&name) {
                    Family::QUANTIZED_TOLERANCE
                } else {
                    Family::TOLERANCE
                },
            "{name}"
        );
    }
}

#[tokio::test]
async fn the_tokenizer_inside_a_file_encodes_as_the_original_does() {
    let cases: Value =
        serde_json::from_slice(&std::fs::read(path("gguf/tokenizers.json")).unwrap()).unwrap();
    assert_eq!(cases.as_object().unwrap().len(), 6);
    for (file, cases) in cases.as_object().unwrap() {
        let checkpoint = open(&path(&format!("gguf/{file}"))).await.unwrap();
        let tokenizer = Tokenizer::new(&checkpoint.text).unwrap();
        assert!(
            checkpoint.text.chat_template.is_some()
                && checkpoint.text.special_tokens.contains_key("bos_token")
        );
        assert!(
            checkpoint
                .end_tokens
                .contains(&tokenizer.id_of(&checkpoint.text.special_tokens["eos_token"]).unwrap())
        );
        for case in cases.as_array().unwrap() {
            let text = case["text"].as_str().unwrap();
            let want = serde_json::from_value::<Vec<u32>>(case["ids"].clone()).unwrap();
            assert_eq!(
                tokenizer.encode(text, true, 999).unwrap(),
                Vec::from_iter(want.into_iter().map(TokenId)),
                "{file}: {text:?}"
            );
        }
        let text = "Hello  wörld,\n 😀 12";
        assert_eq!(tokenizer.decode(&tokenizer.encode(text, false, 999).unwrap()), text);
    }
}

/// The offset just after the first place that has `text`.
fn after(bytes: &[u8], text: &str) -> usize {
    bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() + text.len()
}

#[tokio::test]
async fn what_is_not_supported_or_lies_about_its_size_is_refused_with_the_cause() {
    let whole = std::fs::read(path("gguf/qwen2.gguf")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("A model.GGUF");
    let huge = &(1u64 << 60).to_le_bytes()[..];
    let tensor = after(&whole, "token_embd.weight");
    for (at, bytes, cause) in [
        (0, &b"vers"[..], "does not begin with GGUF"),
        (4, &[0, 0, 0, 3], "its version"),
        (8, huge, "claims 1152921504606846976 tensors"),
        (16, huge, "keys"),
        (24, huge, "bytes in a string"),
        (after(&whole, "tokenizer.ggml.tokens") + 8, huge, "values in a list"),
        (tensor, &[200], "200 dimensions"),
        (tensor + 4, huge, "does not hold \"token_embd.weight\""),
        (tensor + 24, huge, "does not hold"),
        (tensor + 20, &[2], "is not where the tensor before it ends"),
        (tensor + 20, &[10], "Q2_K for \"token_embd.weight\""),
        (tensor + 20, &[23], "IQ4_XS for"),
        (tensor + 20, &[99], "the type 99"),
        (tensor - 11, b"type", "the tensor \"token_type.weight\""),
        (after(&whole, "qwen2") - 5, b"gemma", "the architecture \"gemma\""),
        (after(&whole, "gpt-2") - 5, b"viper", "the pre-tokenizer \"viper\""),
        (after(&whole, "gpt2") - 4, b"bert", "the tokenizer \"bert\""),
    ] {
        let mut damaged = whole.clone();
        damaged[at..][..bytes.len()].copy_from_slice(bytes);
        std::fs::write(&file, damaged).unwrap();
        let message = open(&file).await.err().expect(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
    for len in [0, 3, 30, tensor, whole.len() - 40] {
        std::fs::write(&file, &whole[..len]).unwrap();
        assert!(open(&file).await.err().unwrap().to_string().contains("truncated or damaged"));
    }
}

#[tokio::test]
async fn a_file_with_a_damaged_header_is_loaded_or_refused_but_never_panics() {
    let rng = &mut fastrand::Rng::with_seed(1);
    let folder = tempfile::tempdir().unwrap();
    let mut loaded = 0;
    let file = folder.path().join("model.gguf");
    for (name, rounds) in
        [("qwen2", 700), ("llama3", 700), ("types", 300), ("tokenizer-spm", 100), ("qwen35", 150)]
    {
        let whole = std::fs::read(path(&format!("gguf/{name}.gguf"))).unwrap();
        let header = after(&whole, "blk.0.ffn_down.weight") + 600;
        for _ in 0..rounds {
            let mut damaged = whole.clone();
            for _ in 0..rng.usize(1..3) {
                let byte = &mut damaged[rng.usize(..header)];
                *byte = [0, 1, 0xff, *byte ^ 1 << rng.u32(..8)][rng.usize(..4)];
            }
            std::fs::write(&file, damaged).unwrap();
            loaded += usize::from(open(&file).await.is_ok_and(|model| {
                LoadedModels::load(cpu(), model, Draft::None, &quiet()).is_ok()
            }));
        }
    }
    assert!((100..1200).contains(&loaded), "{loaded}");
}
