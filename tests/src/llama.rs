//! llama.cpp's tools, and the GGUF files that they make.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};

use crate::cluster::open;

/// Where `scripts/tools.sh llama` builds it.
pub fn home() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../.tools/llama.cpp")
}

/// What a command prints.
pub fn output(command: &mut Command) -> anyhow::Result<String> {
    let output = command.output().with_context(|| {
        format!("cannot run {:?}; run `scripts/tools.sh llama`", command.get_program())
    })?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned()
        + &String::from_utf8_lossy(&output.stderr))
}

/// A Hub model as a GGUF file of this type, which is made once.
pub async fn gguf(model: &str, kind: &str) -> anyhow::Result<PathBuf> {
    let file = |kind: &str| home().join(format!("{}-{kind}.gguf", model.replace('/', "--")));
    let unfinished = file("unfinished");
    if !file("BF16").exists() {
        let script = home().join("convert_hf_to_gguf.py");
        let folder = open(Path::new(model)).await?.folder;
        output(
            Command::new("quantizers-python")
                .args([&script, &folder])
                .args(["--outtype", "bf16", "--outfile"])
                .arg(&unfinished),
        )?;
        std::fs::rename(&unfinished, file("BF16"))?;
    }
    quantized_gguf(&file("BF16"), kind)
}

/// A GGUF file in bfloat16 as one of this type, which is made once beside it.
pub fn quantized_gguf(plain: &Path, kind: &str) -> anyhow::Result<PathBuf> {
    if kind == "BF16" {
        return Ok(plain.into());
    }
    let file = plain.with_extension(format!("{kind}.gguf"));
    if !file.exists() {
        let unfinished = plain.with_extension("unfinished");
        let quantize = home().join("build/bin/llama-quantize");
        output(Command::new(quantize).args([plain, &unfinished]).arg(kind))?;
        std::fs::rename(&unfinished, &file)?;
    }
    Ok(file)
}
