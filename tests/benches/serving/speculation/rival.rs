//! llama.cpp's speculation, with the same pair and the draft in Q8_0.

use std::process::Command;

use anyhow::Context;
use tandem_kernels::cpu::Cpu;
use tandem_tests::REAL_MODEL as DRAFT;
use tandem_tests::llama::{gguf, home, output};

use super::rendered;
use crate::TARGET;

/// The most tokens that it drafts, and the confidence below which it stops.
pub const SETTINGS: [(&str, &str); 4] = [("3", "0"), ("5", "0"), ("8", "0.5"), ("16", "0.75")];

/// The tokens of a greedy answer, and the seconds of their decoding.
pub async fn ask(
    prompt: &str,
    max_tokens: u32,
    (length, confidence): (&str, &str),
) -> anyhow::Result<[f64; 2]> {
    let threads = Cpu::available_threads().to_string();
    let max_tokens = max_tokens.to_string();
    let mut command = Command::new(home().join("build/bin/llama-speculative-simple"));
    command.arg("-m").arg(gguf(TARGET, "BF16").await?).arg("-md").arg(gguf(DRAFT, "Q8_0").await?);
    command.args([
        "--spec-type",
        "draft-simple",
        "--spec-draft-n-max",
        length,
        "--spec-draft-p-min",
        confidence,
    ]);
    command.args(["-t", &threads, "-c", "2048", "-n", &max_tokens, "--temp", "0", "--top-k", "1"]);
    let printed =
        output(command.args(["--no-escape", "-p", &rendered(prompt)]).current_dir(home()))?;
    let line = printed
        .lines()
        .rev()
        .find_map(|line| line.split_once("decoded "))
        .map_or("", |(_, rest)| rest);
    let mut figures = line.split_whitespace().filter_map(|word| word.parse().ok());
    figures
        .next()
        .zip(figures.next())
        .map(Into::into)
        .with_context(|| format!("llama.cpp printed no rate: {printed}"))
}
