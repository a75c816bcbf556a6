//! Which target a trained draft was made for.

use serde_json::{Value, json};

use crate::config::Flaw;

/// The key in a `config.json` under which a draft that was trained here has its [`Origin`].
pub const ORIGIN_KEY: &str = "tandem";

/// Set there if the draft's embeddings are a copy of its target's, which other programs expect to find.
/// The copy is not loaded.
pub const COPIES_EMBEDDINGS: &str = "copies_embeddings";

pub(crate) const ORIGIN_VERSION: u64 = 1;

/// The target that a draft was trained for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub(crate) name: String,
    pub(crate) vocabulary: String,
    /// Of the final norm, which training moves and quantizing leaves alone.
    pub(crate) weights: String,
}

impl Origin {
    /// As a config has it.
    pub fn to_json(&self) -> Value {
        let Self { name, vocabulary, weights } = self;
        json!({"version": ORIGIN_VERSION, "target": name, "vocabulary": vocabulary, "weights": weights})
    }

    pub(crate) fn read(config: &Value) -> Result<Option<Self>, Flaw> {
        let json = &config[ORIGIN_KEY];
        let text = |name: &str| json[name].as_str().map(String::from);
        match (json["version"].as_u64(), ["target", "vocabulary", "weights"].map(text)) {
            _ if json.is_null() => Ok(None),
            (Some(ORIGIN_VERSION), [Some(name), Some(vocabulary), Some(weights)]) => {
                Ok(Some(Self { name, vocabulary, weights }))
            }
            (Some(version @ 2..), _) => Err(Flaw::Later(version)),
            _ => Err(Flaw::Inconsistent(format!("\"{ORIGIN_KEY}\" in config.json is incomplete"))),
        }
    }
}
