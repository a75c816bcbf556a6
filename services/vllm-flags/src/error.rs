//! Why a launch line is not served.

/// A fault in a launch line, with its remedy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("{flag} is no flag of vLLM's or Tandem's; the nearest is --{nearest}")]
    Unknown { flag: String, nearest: String },
    #[error("{setting} is not supported: {reason}")]
    Unsupported { setting: String, reason: &'static str },
    #[error("{setting} {problem}")]
    Invalid { setting: String, problem: String },
    #[error("--config {path} is not usable: {cause}")]
    Config { path: String, cause: String },
    #[error("no model is named; run `tandem serve MODEL` with a Hub id, a folder or a GGUF file")]
    NoModel,
}

impl Error {
    pub(crate) fn unsupported(setting: &str, reason: &'static str) -> Self {
        Self::Unsupported { setting: setting.into(), reason }
    }

    pub(crate) fn invalid(setting: &str, problem: &str) -> Self {
        Self::Invalid { setting: setting.into(), problem: problem.into() }
    }
}
