//! Checkpoints as people have them, whole or not.

use std::fs;
use std::path::Path;

use candle_core::{DType, Tensor};
use serde_json::json;
use tandem_domain::{Digest, TokenId};
use tandem_engine::Draft;
use tandem_tests::cluster::{cpu, load_models, open};
use tandem_tests::tiny::{Tiny, edit_json};

async fn revision(folder: &Path) -> Digest {
    load_models(cpu(), folder, Draft::None).await.target.revision
}

/// Rewrites the default tiny model's weights with one tensor set or removed.
fn with_tensor(folder: &Path, name: &str, tensor: Option<Tensor>) {
    let mut tensors: std::collections::HashMap<_, _> =
        Tiny::default().tensors().into_iter().collect();
    tensors.remove(name);
    tensors.extend(tensor.map(|tensor| (name.to_owned(), tensor)));
    candle_core::safetensors::save(&tensors, folder.join("model.safetensors")).unwrap();
}

#[tokio::test]
async fn the_revision_follows_weights_and_config_but_not_how_files_are_split_or_saved() {
    let base = Tiny::default();
    let want = revision(base.write().path()).await;
    assert_eq!(revision(Tiny { shards: 4, ..base }.write().path()).await, want);
    for other in
        [Tiny { seed: 2, ..base }, Tiny { context: 99, ..base }, Tiny { dtype: DType::F32, ..base }]
    {
        assert_ne!(revision(other.write().path()).await, want);
    }

    let folder = base.write();
    let windows = |name| {
        format!(
            "\u{feff}{}\r\n",
            fs::read_to_string(folder.path().join(name)).unwrap().replace('\n', "\r\n")
        )
    };
    for name in ["config.json", "tokenizer.json"] {
        fs::write(folder.path().join(name), windows(name)).unwrap();
    }
    let utf16: Vec<u8> =
        windows("tokenizer_config.json").encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(folder.path().join("tokenizer_config.json"), utf16).unwrap();
    assert_eq!(revision(folder.path()).await, want);
}

#[tokio::test]
async fn end_tokens_are_gathered_from_every_file_that_names_some() {
    let folder = Tiny::default().write();
    edit_json(&folder.path().join("config.json"), &json!({"eos_token_id": [7, 8]}));
    fs::write(folder.path().join("generation_config.json"), r#"{"eos_token_id": 9}"#).unwrap();
    assert_eq!(open(folder.path()).await.unwrap().end_tokens, [1, 7, 8, 9].map(TokenId));
}

#[tokio::test]
async fn ministral_is_a_mistral_and_an_eagle_draft_may_have_its_targets_type() {
    let model = Tiny::default();
    let config_as = async |folder: &Path, architecture: &str, kind: &str| {
        let names = json!({"architectures": [architecture], "model_type": kind});
        edit_json(&folder.join("config.json"), &names);
        format!("{:?}", open(folder).await.unwrap().spec)
    };
    let folder = model.write();
    let windows = json!({"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention", "sliding_attention"]});
    edit_json(&folder.path().join("config.json"), &windows);
    assert_eq!(
        config_as(folder.path(), "MinistralForCausalLM", "ministral").await,
        config_as(folder.path(), "MistralForCausalLM", "mistral").await
    );

    let draft = tandem_tests::eagle::random(&model, &[0, 1, 2]);
    assert_eq!(
        config_as(draft.path(), "Qwen2ForCausalLMEagle3", "qwen2").await,
        config_as(draft.path(), "LlamaForCausalLMEagle3", "llama").await
    );
}

#[tokio::test]
async fn a_checkpoint_at_odds_with_itself_is_refused_with_the_cause() {
    let table = || Tiny::default().tensors().remove("lm_head.weight");
    let config = |folder: &Path, changes| edit_json(&folder.join("config.json"), &changes);
    type Spoil<'a> = &'a dyn Fn(&Path);
    let cases: [(&str, Spoil); 9] = [
        ("no tensor lm_head.weight", &|f| with_tensor(f, "lm_head.weight", None)),
        ("U8 for lm_head.weight", &|f| {
            with_tensor(f, "lm_head.weight", table().unwrap().to_dtype(DType::U8).ok())
        }),
        ("no place for the tensor model.layers.0.mlp.up_proj.bias", &|f| {
            with_tensor(f, "model.layers.0.mlp.up_proj.bias", table())
        }),
        ("no tensor model.layers.3.", &|f| config(f, json!({"num_hidden_layers": 4000}))),
        ("[104, 48], but its config makes it [104, 64]", &|f| {
            config(f, json!({"hidden_size": 64}))
        }),
        ("has no tokenizer.json", &|f| fs::remove_file(f.join("tokenizer.json")).unwrap()),
        ("has no model.safetensors", &|f| fs::remove_file(f.join("model.safetensors")).unwrap()),
        ("config.json is truncated or damaged", &|f| {
            fs::write(f.join("config.json"), "{\"a\"").unwrap()
        }),
        ("model.safetensors is truncated or damaged", &|f| {
            fs::write(f.join("model.safetensors"), "version https://git-lfs").unwrap()
        }),
    ];
    for (cause, spoil) in cases {
        let folder = Tiny::default().write();
        spoil(folder.path());
        let message = open(folder.path()).await.err().expect(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[tokio::test]
async fn a_file_cut_anywhere_is_refused() {
    let folder = Tiny { shards: 2, ..Tiny::default() }.write();
    let path = folder.path().join("model-00002-of-00002.safetensors");
    let whole = fs::read(&path).unwrap();
    for len in [0, 7, 8, 200, whole.len() / 2, whole.len() - 1] {
        fs::write(&path, &whole[..len]).unwrap();
        let message = open(folder.path()).await.err().unwrap().to_string();
        assert!(message.contains("00002-of-00002.safetensors is truncated"), "{message}");
    }
}

#[tokio::test]
async fn an_index_cannot_name_files_outside_its_folder() {
    let folder = Tiny { shards: 2, ..Tiny::default() }.write();
    let elsewhere = Tiny::default().write();
    let map = json!({"weight_map": {"lm_head.weight": elsewhere.path().join("model.safetensors")}});
    edit_json(&folder.path().join("model.safetensors.index.json"), &map);
    assert!(open(folder.path()).await.err().unwrap().to_string().contains("has no /"));
}
