//! The report's folder. It gets five files at most, each of which is replaced only by a whole one.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};
use tandem_launch::output::Output;
use tandem_loadtest::stored::{self, Stored};

use super::redact::Redactor;
use super::summary::Summary;

pub const SUMMARY: &str = "summary.json";
/// All that the workers and their tools printed.
pub const LOG: &str = "log.txt";
pub const PROFILE: &str = "profile.json";
pub const NCU_REPORT: &str = "ncu.txt";
pub const TENSOR_CORES: &str = "tensor-cores.safetensors";

const MAX_FILE_BYTES: usize = 16 << 20;

pub struct Folder {
    pub path: PathBuf,
    pub redactor: Redactor,
}

impl Folder {
    pub fn new(path: &Path, scratch: &Path) -> Self {
        Self { path: path.into(), redactor: Redactor::here(&[path, scratch]) }
    }

    /// Makes the folder, tries it, and returns the summary that an earlier call left there.
    pub fn prepare(&self) -> anyhow::Result<Option<Summary>> {
        let shown = self.path.display();
        std::fs::create_dir_all(&self.path).map_err(|error| {
            anyhow!("cannot make {shown}: {}; give --out another path", error.kind())
        })?;
        self.output(SUMMARY)?;
        let files = [SUMMARY, LOG, PROFILE, NCU_REPORT, TENSOR_CORES];
        let Some(taken) = files.into_iter().find(|name| self.path.join(name).exists()) else {
            return Ok(None);
        };
        match self.read_summary() {
            Ok(summary) => Ok(Some(summary)),
            Err(why) if taken == SUMMARY => bail!("{why}, or give --out an empty folder"),
            Err(_) => bail!(
                "{shown} has a {taken} that this kit cannot add to; give --out an empty folder"
            ),
        }
    }

    pub fn read_summary(&self) -> anyhow::Result<Summary> {
        Ok(stored::read(&self.path.join(SUMMARY))?)
    }

    fn output(&self, name: &str) -> anyhow::Result<Output> {
        Output::new(&self.path.join(name), "--out")
    }

    pub fn write_stored(&self, name: &str, content: &impl Stored) -> anyhow::Result<()> {
        self.output(name)?.write(|file| stored::write_indented(content, file)).map(drop)
    }

    pub fn write_bytes(&self, name: &str, bytes: &[u8]) -> anyhow::Result<()> {
        assert!(bytes.len() <= MAX_FILE_BYTES);
        self.output(name)?.write(|mut file| file.write_all(bytes)).map(drop)
    }

    /// Redacts the text, and leaves out its middle if it is too long.
    pub fn write_text(&self, name: &str, text: &str) -> anyhow::Result<()> {
        self.write_bytes(name, shorten(&self.redactor.apply(text), MAX_FILE_BYTES).as_bytes())
    }
}

fn shorten(text: &str, most_bytes: usize) -> String {
    const GAP: &str = "\n[...]\n";
    if text.len() <= most_bytes {
        return text.into();
    }
    let half = (most_bytes - GAP.len()) / 2;
    let start = &text[..text.floor_char_boundary(half)];
    let end = &text[text.ceil_char_boundary(text.len() - half)..];
    format!("{start}{GAP}{end}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_long_text_keeps_its_start_and_its_end() {
        assert_eq!(super::shorten("short", 13), "short");
        assert_eq!(super::shorten("ééééééééé", 13), "é\n[...]\né");
    }
}
