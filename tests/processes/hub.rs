//! Downloads, from a stand-in for the Hub on loopback.

use std::path::{Path, PathBuf};

use tandem_tests::cluster::port;
use tandem_tests::fixtures;
use tandem_tests::tiny::Tiny;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::{path, refuse, succeed, tandem};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

const TAGGED_COMMIT: &str = "89abcdef0123456789abcdef0123456789abcdef";

/// Serves `folder` as `acme/open`, with its subfolder `v1` as that tag, and as `acme/gated` to the
/// holder of a token. No other model exists.
async fn answer(stream: TcpStream, folder: PathBuf) -> std::io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut head = String::new();
    while stream.read_line(&mut head).await? > 2 {}
    let (method, target) = head.split_once(" /").unwrap();
    let (model, commit, file) =
        match target.split(' ').next().unwrap().split('/').collect::<Vec<_>>()[..] {
            ["acme", model, "resolve", "main" | COMMIT, file] => (model, COMMIT, file),
            ["acme", model, "resolve", "v1" | TAGGED_COMMIT, file] => (model, TAGGED_COMMIT, file),
            _ => ("", "", ""),
        };
    let folder = if commit == TAGGED_COMMIT { folder.join("v1") } else { folder };
    let (status, body) = match (model, std::fs::read(folder.join(file))) {
        ("open", Ok(body)) => (200, body),
        ("gated", _) if !head.contains("Bearer hf_test") => (403, Vec::new()),
        ("gated", Ok(body)) => (200, body),
        _ => (404, Vec::new()),
    };
    let head = format!(
        "HTTP/1.1 {status} -\r\ncontent-length: {}\r\netag: \"{commit}{file}\"\r\nx-repo-commit: {commit}\r\n\
         connection: close\r\n\r\n",
        body.len()
    );
    stream.write_all(&[head.as_bytes(), if method == "GET" { &body } else { &[] }].concat()).await
}

pub async fn hub(folder: &Path) -> (tokio::task::JoinHandle<()>, String) {
    let (listener, address) = port().await;
    let folder = folder.to_owned();
    let server = tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(answer(stream, folder.clone()));
        }
    });
    (server, address)
}

pub fn generate(model: &str, hub: &str, home: &TempDir) -> tokio::process::Command {
    let mut command = tandem(&["generate", "Hello", "--max-tokens", "20", "--model", model]);
    command.env_clear().env("HF_ENDPOINT", format!("http://{hub}")).env("HF_HOME", home.path());
    command
}

#[tokio::test]
async fn a_sharded_model_is_downloaded_then_mended_when_damaged_and_then_needs_no_hub() {
    let model = Tiny { shards: 3, ..Tiny::default() }.write();
    let home = TempDir::new().unwrap();
    let (server, address) = hub(model.path()).await;
    let (want, _) = succeed(generate(path(&model), &address, &home)).await;
    assert_eq!(succeed(generate("acme/open", &address, &home)).await.0, want);

    let snapshot = home.path().join("hub/models--acme--open/snapshots").join(COMMIT);
    std::fs::write(snapshot.join("model-00002-of-00003.safetensors"), "503").unwrap();
    assert_eq!(succeed(generate("acme/open", &address, &home)).await.0, want);

    server.abort();
    assert!(server.await.is_err());
    assert_eq!(succeed(generate("acme/open", &address, &home)).await.0, want);
    refuse(generate("acme/other", &address, &home), "cannot download", "check the network").await;
}

#[tokio::test]
async fn an_unknown_or_gated_model_is_explained() {
    let home = TempDir::new().unwrap();
    let (_server, address) = hub(home.path()).await;
    refuse(generate("acme/typo", &address, &home), "no model acme/typo", "check the spelling")
        .await;
    refuse(generate("acme/gated", &address, &home), "acme/gated, which is gated", "HF_TOKEN").await;
}

#[tokio::test]
async fn a_token_opens_a_gated_model_at_a_chosen_revision_which_then_works_offline() {
    let model = Tiny::default().write();
    let tagged = Tiny { seed: 2, ..Tiny::default() }.write();
    let home = TempDir::new().unwrap();
    std::os::unix::fs::symlink(tagged.path(), model.path().join("v1")).unwrap();
    let (_server, address) = hub(model.path()).await;
    let at = |revision: &str, variable: (&str, &str)| {
        let mut command = generate("acme/gated", &address, &home);
        command.args(["--hub-revision", revision]).env(variable.0, variable.1);
        command
    };
    let token = ("HF_TOKEN", "hf_test");
    let offline = ("HF_HUB_OFFLINE", "1");
    let (want, _) = succeed(generate(path(&tagged), &address, &home)).await;
    refuse(at("v1", offline), "HF_HUB_OFFLINE is set", "give a folder").await;
    assert_eq!(succeed(at("v1", token)).await.0, want);
    assert_ne!(succeed(at("main", token)).await.0, want);
    for revision in ["v1", TAGGED_COMMIT] {
        assert_eq!(succeed(at(revision, offline)).await.0, want);
    }
    for revision in ["v2", "../v1"] {
        refuse(at(revision, token), "has no revision", "a branch, tag or commit").await;
    }
}

#[tokio::test]
async fn a_gguf_model_in_two_files_is_downloaded_by_the_first_and_then_needs_no_hub() {
    let folder = TempDir::new().unwrap();
    let home = TempDir::new().unwrap();
    let file = fixtures::path("gguf/tokenizer-spm.gguf");
    // The first lists no tensor and one more key, and the second has all the tensors.
    let whole = std::fs::read(&file).unwrap();
    let count = [&11u64.to_le_bytes()[..], b"split.count", &[2, 0, 0, 0, 2, 0]].concat();
    let first =
        [&whole[..8], &[0; 8], &[whole[16] + 1], &whole[17..24], &count, &whole[24..]].concat();
    std::fs::write(folder.path().join("m-00001-of-00002.gguf"), first).unwrap();
    std::fs::write(folder.path().join("m-00002-of-00002.gguf"), whole).unwrap();
    let (server, address) = hub(folder.path()).await;
    let (want, _) = succeed(generate(file.to_str().unwrap(), &address, &home)).await;
    let name = "acme/open/m-00001-of-00002.gguf";
    assert_eq!(succeed(generate(name, &address, &home)).await.0, want);
    refuse(generate("acme/open/typo.gguf", &address, &home), "the .gguf file named", "spelling")
        .await;

    server.abort();
    assert!(server.await.is_err());
    assert_eq!(succeed(generate(name, &address, &home)).await.0, want);
}

#[tokio::test]
async fn serve_downloads_with_the_token_and_into_the_folder_of_its_flags() {
    let model = Tiny::default().write();
    let (_hub, address) = hub(model.path()).await;
    let home = TempDir::new().unwrap();
    let downloads = TempDir::new().unwrap();
    let line = format!("serve acme/gated --hf-token hf_test --download-dir {}", path(&downloads));
    let mut serve = crate::vllm::run(&line);
    serve.env("HF_ENDPOINT", format!("http://{address}")).env("HF_HOME", home.path());
    serve.env("HF_TOKEN", "hf_other").env("NO_PROXY", "*").env_remove("HF_HUB_OFFLINE");
    let _server = tandem_tests::process::Server::start(serve).await;
    let snapshot = downloads.path().join("models--acme--gated/snapshots").join(COMMIT);
    assert!(snapshot.join("model.safetensors").exists());
}
