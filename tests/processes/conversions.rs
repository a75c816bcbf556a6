//! The real model at lower precisions, through the binary.

use std::path::Path;

use tandem_tests::process::command;
use tandem_tests::{REAL_MODEL, fixtures, llama};

/// The answer comes from a prefill and a decode node, with the plain model as its draft.
async fn assert_answers(model: &Path, flags: &str) {
    let mut generate = command(
        env!("CARGO_BIN_EXE_tandem"),
        &["generate", "--device", "cpu", "--draft", REAL_MODEL],
    );
    generate.arg("--model").arg(model).args(flags.split_whitespace());
    let output = generate
        .args(["--temperature", "0", "--max-tokens", "12", "What is the capital of France?"])
        .output()
        .await
        .unwrap();
    let answer = String::from_utf8_lossy(&output.stdout);
    println!("{} {flags}: {answer}", model.display());
    assert!(answer.contains("Paris"), "{}", String::from_utf8_lossy(&output.stderr));
}

#[tokio::test]
async fn it_answers_in_four_bits_with_eight_bit_kv() {
    assert_answers(Path::new(REAL_MODEL), "--quantize int4 --kv-precision int8").await;
}

#[tokio::test]
#[ignore = "needs torch and llama.cpp: make test-full"]
async fn so_do_its_conversions_by_other_tools() {
    for kind in ["BF16", "Q8_0", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K"] {
        assert_answers(&llama::gguf(REAL_MODEL, kind).await.unwrap(), "").await;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut convert = std::process::Command::new("quantizers-python");
    llama::output(
        convert
            .arg(fixtures::path("make_quantized.py"))
            .args(["--convert", REAL_MODEL])
            .arg(folder.path()),
    )
    .unwrap();
    for name in ["fp8", "nvfp4"] {
        assert_answers(&folder.path().join(name), "").await;
    }
}
