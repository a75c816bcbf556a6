//! What a checkpoint's files hold, in any format.

use std::path::PathBuf;

use serde_json::Value;
use tandem_text::TextAssets;

use crate::ModelSpec;
use crate::files::Entries;
use crate::tensors::Dialect;

/// What a checkpoint's files say, whatever their format.
pub(crate) struct Contents {
    pub spec: ModelSpec,
    pub text: TextAssets,
    /// The file with the tokenizer.
    pub text_path: PathBuf,
    /// As `config.json` and `generation_config.json` have them.
    pub settings: [Value; 2],
    pub dialect: Dialect,
    /// Absent if the weights have files of their own, which are fetched last.
    pub entries: Option<Entries>,
}
