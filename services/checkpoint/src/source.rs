//! Where a checkpoint's files are: a folder, or the Hub.

use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use crate::hub::Repository;
use crate::{ModelError, Progress};

/// The file that describes a model.
pub const CONFIG: &str = "config.json";

pub enum Source {
    Folder(PathBuf),
    Hub(Repository),
}

impl Source {
    /// A folder or a file of this name wins over a Hub id. Also returns the name of the GGUF file
    /// within the source, if `name` is one.
    pub async fn open<'a>(
        name: &'a str,
        revision: Option<&str>,
        progress: Progress,
    ) -> Result<(Self, Option<&'a str>), ModelError> {
        let path = Path::new(name);
        if let Some(revision) = revision
            && (path.exists() || !revision.split('/').all(is_hub_name))
        {
            return Err(ModelError::Revision { model: name.into(), revision: revision.into() });
        }
        let is_gguf = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("gguf"));
        let (id, file) = match name.match_indices('/').nth(1).filter(|_| is_gguf) {
            Some((at, _)) => (&name[..at], Some(&name[at + 1..])),
            None => (name, None),
        };
        if path.is_dir() {
            Ok((Self::Folder(name.into()), None))
        } else if path.is_file() && is_gguf {
            Ok((Self::Folder(path.with_file_name("")), name.rsplit('/').next()))
        } else if is_hub_id(id)
            && !Path::new(id).exists()
            && is_gguf == file.is_some()
            && file.is_none_or(|file| file.split('/').all(is_hub_name))
        {
            Ok((
                Self::Hub(Repository::open(id, file.unwrap_or(CONFIG), revision, progress).await?),
                file,
            ))
        } else {
            Err(ModelError::NoSuchFolder(name.into()))
        }
    }

    pub async fn find(&self, file: &str) -> Result<Option<PathBuf>, ModelError> {
        // Names can come from an index file, which must not lead outside the checkpoint.
        if !Path::new(file).components().all(|part| matches!(part, Component::Normal(_))) {
            return Ok(None);
        }
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(file)).filter(|path| path.is_file())),
            Self::Hub(repository) => repository.find(file).await,
        }
    }

    pub async fn require(&self, file: &str) -> Result<PathBuf, ModelError> {
        self.find(file).await?.ok_or_else(|| match self {
            Self::Folder(folder) => {
                ModelError::MissingFile { model: folder.display().to_string(), file: file.into() }
            }
            Self::Hub(repository) => repository.missing(file),
        })
    }

    /// The content of a JSON file, or null if there is none.
    pub async fn optional_json(&self, file: &str) -> Result<Value, ModelError> {
        self.find(file).await?.map_or(Ok(Value::Null), |path| read_json(&path))
    }
}

fn is_hub_name(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_hub_id(name: &str) -> bool {
    name.split_once('/').is_some_and(|(owner, name)| is_hub_name(owner) && is_hub_name(name))
}

pub fn damaged(path: &Path, cause: impl ToString) -> ModelError {
    ModelError::Damaged { path: path.into(), cause: cause.to_string() }
}

/// Reads UTF-8, or whatever a byte-order mark announces, with plain newlines. A file that was
/// saved on Windows thus gives the same revision.
pub fn read_text(path: &Path) -> Result<String, ModelError> {
    let bytes =
        std::fs::read(path).map_err(|cause| ModelError::Unreadable { path: path.into(), cause })?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.replace("\r\n", "\n")),
        (_, _, true) => Err(damaged(path, "it is not UTF-8 text")),
    }
}

pub fn read_json(path: &Path) -> Result<Value, ModelError> {
    match serde_json::from_str(&read_text(path)?) {
        Ok(Value::Object(fields)) if fields.contains_key("error") => {
            Err(damaged(path, "it is a server's error message"))
        }
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(damaged(path, "it is not a JSON object")),
        Err(error) => Err(damaged(path, format!("invalid JSON: {error}"))),
    }
}
