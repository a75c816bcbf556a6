//! Takes the host's name and all paths out of text that goes into the report.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use regex::{Captures, Regex};

pub struct Redactor {
    /// Folders that are known, and may have spaces or quotes in their names. The longest first.
    folders: Vec<String>,
    path: Regex,
    host: Option<Regex>,
}

impl Redactor {
    /// For this machine, on which these `folders` are in use.
    pub fn here(folders: &[&Path]) -> Self {
        let binary = std::env::current_exe().ok().and_then(|file| Some(file.parent()?.to_owned()));
        let usual = [binary, std::env::home_dir(), std::env::current_dir().ok()];
        let folders = folders.iter().map(PathBuf::from).chain(usual.into_iter().flatten());
        Self::new(&sysinfo::System::host_name().unwrap_or_default(), folders)
    }

    fn new(host: &str, folders: impl IntoIterator<Item = PathBuf>) -> Self {
        let mut folders =
            Vec::from_iter(folders.into_iter().map(|path| path.display().to_string()));
        // The pattern for paths finds the others.
        folders.retain(|folder| {
            folder.contains(|c: char| c.is_whitespace() || "\"'`,:;()[]<>".contains(c))
        });
        folders.sort_by_key(|folder| Reverse(folder.len()));
        // Tools also print a name without its domain. The first part of an address is only a number.
        let short = host.split('.').next().filter(|short| short.parse::<u8>().is_err());
        let names = Vec::from_iter([host].into_iter().chain(short).map(regex::escape));
        let pattern = |text: &str| Regex::new(text).expect("the pattern is valid");
        Self {
            folders,
            path: pattern(r#"(^|[\s"'`=,:;(\[<>])(/[^/\s"'`,:;()\[\]<>][^\s"'`,:;()\[\]<>]*)"#),
            host: (!host.is_empty()).then(|| pattern(&format!(r"\b({})\b", names.join("|")))),
        }
    }

    /// Of a path, only the name of a library or a source file is left.
    pub fn apply(&self, text: &str) -> String {
        let text = self
            .folders
            .iter()
            .fold(text.to_owned(), |text, folder| text.replace(folder, "/known"));
        let text = self.path.replace_all(&text, |found: &Captures<'_>| {
            let name = found[2].rsplit('/').next().unwrap_or_default();
            let is_code = name
                .split('.')
                .skip(1)
                .any(|part| ["so", "py", "rs", "cu", "cuh", "cc"].contains(&part));
            format!("{}{}", &found[1], if is_code { name } else { "<path>" })
        });
        match &self.host {
            Some(host) => host.replace_all(&text, "<host>").into(),
            None => text.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_or_host_name_is_left_and_other_text_stays() {
        let redactor = Redactor::new("gpu-7.corp.example", ["/home/a b/kit (1)".into()]);
        for (text, redacted) in [
            (
                "gpu-7:41:41 [0] NCCL INFO on gpu-7.corp.example",
                "<host>:41:41 [0] NCCL INFO on <host>",
            ),
            ("File \"/opt/a.b/torch/cuda.py\", line 3", "File \"cuda.py\", line 3"),
            ("/home/a.b: denied; PATH=/bin:/srv/x", "<path>: denied; PATH=<path>:<path>"),
            ("in /home/a b/kit (1)/out/log (/usr/lib/libnccl.so.2)", "in <path> (libnccl.so.2)"),
            ("a\n/srv/x\n/srv/y", "a\n<path>\n<path>"),
        ] {
            assert_eq!(redactor.apply(text), redacted);
        }
        let harmless = "8 rows / 1 row, 3 GB/s, http://127.0.0.1:1/v1, NET/Socket, gpu-70";
        assert_eq!(redactor.apply(harmless), harmless);
        assert_eq!(Redactor::new("10.0.0.7", []).apply("10 us on 10.0.0.7"), "10 us on <host>");
    }
}
