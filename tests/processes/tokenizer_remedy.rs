//! What a user is told to do about a checkpoint that has no `tokenizer.json`.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tandem_tests::cluster::open;
use tandem_tests::{REAL_MODEL, llama};
use tandem_text::Tokenizer;

#[tokio::test]
#[ignore = "needs transformers: make test-full"]
async fn the_command_in_the_error_gives_the_models_tokenizer() {
    let original = open(Path::new(REAL_MODEL)).await.unwrap();
    let folder = tempfile::tempdir().unwrap();
    for name in ["config.json", "tokenizer_config.json", "model.safetensors"] {
        std::os::unix::fs::symlink(original.folder.join(name), folder.path().join(name)).unwrap();
    }
    // The two files that older checkpoints have in its place.
    let file: Value = serde_json::from_str(&original.text.tokenizer).unwrap();
    let merges = file["model"]["merges"].as_array().unwrap().iter();
    let merges = Vec::from_iter(merges.map(|merge| merge.as_str().unwrap())).join("\n");
    fs::write(folder.path().join("merges.txt"), merges).unwrap();
    fs::write(folder.path().join("vocab.json"), file["model"]["vocab"].to_string()).unwrap();

    let message = open(folder.path()).await.err().unwrap().to_string();
    let (_, arguments) = message.split_once("in the folder: python").unwrap();
    let mut shell = std::process::Command::new("sh");
    shell.arg("-c").arg(format!("torch-python{arguments}")).current_dir(folder.path());
    llama::output(&mut shell).unwrap();

    let mended = open(folder.path()).await.unwrap();
    let [want, got] = [original, mended].map(|checkpoint| {
        let tokenizer = Tokenizer::new(&checkpoint.text).unwrap();
        tokenizer.encode("<|im_start|>High tide is at 9:12 in 潮汐.\n", true, 99).unwrap()
    });
    assert_eq!(got, want);
}
