//! Finds a checkpoint's tokenizer.

use std::path::PathBuf;

use serde_json::Value;
use tandem_text::{as_transformers_loads, from_kimi_tiktoken, has_kimi_tokenizer};

use crate::ModelError;
use crate::source::{Source, damaged, read_text};

const TOKENIZER: &str = "tokenizer.json";
const TIKTOKEN: &str = "tiktoken.model";

pub struct TokenizerFile {
    /// The file that it was read from.
    pub path: PathBuf,
    /// In the format of `tokenizer.json`.
    pub json: String,
}

/// `config` is the content of `tokenizer_config.json`, and `model` that of `config.json`.
pub async fn read(
    source: &Source,
    config: &Value,
    model: &Value,
) -> Result<TokenizerFile, ModelError> {
    if has_kimi_tokenizer(config, model) && source.find(TOKENIZER).await?.is_none() {
        let path = source.require(TIKTOKEN).await?;
        let json = from_kimi_tiktoken(&read_text(&path)?, config);
        return Ok(TokenizerFile { json: json.map_err(|cause| damaged(&path, cause))?, path });
    }
    let path = source.require(TOKENIZER).await.map_err(|error| match error {
        ModelError::MissingFile { model, .. } => ModelError::NoTokenizer(model),
        error => error,
    })?;
    let json = as_transformers_loads(read_text(&path)?.trim().into(), config, model);
    Ok(TokenizerFile { path, json })
}
