//! Why a run cannot begin or go on.

use std::io;
use std::path::PathBuf;

use bytesize::ByteSize;
use tandem_checkpoint::ModelError;

/// Why a run cannot begin or go on.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("{0} is not empty; give --out a new folder, or add --overwrite")]
    Taken(PathBuf),
    #[error("{0} holds a run that was cut short; add --resume to go on with it, or --overwrite")]
    Unfinished(PathBuf),
    #[error("{0} holds a model that `tandem distill` did not write; give --out another folder")]
    Foreign(PathBuf),
    #[error("{0} holds the model or the draft that this run reads; give --out another folder")]
    Source(PathBuf),
    #[error("another run is writing to {0}; wait for it, or give --out another folder")]
    Busy(PathBuf),
    #[error(
        "{0} holds no run that was cut short; leave out --resume, or to train a finished draft \
         further, give it as --draft"
    )]
    NothingToResume(PathBuf),
    #[error("the run in {folder} had another {flag}; give the same one, or use --overwrite")]
    OtherJob { folder: PathBuf, flag: String },
    #[error("{path} has version {version}, from a later Tandem; upgrade, or use --overwrite")]
    Later { path: PathBuf, version: u64 },
    #[error(
        "the disk of {folder} has {free} free, and this run needs at least {needed}; make room, or \
         give --out another place"
    )]
    NoRoom { folder: PathBuf, free: ByteSize, needed: ByteSize },
    #[error("cannot use {path}: {cause}; mend that, or give --out another place")]
    File { path: PathBuf, cause: io::Error },
    #[error("{path} is damaged ({cause}); begin again with --overwrite")]
    Damaged { path: PathBuf, cause: String },
    #[error("{0} is a GGUF file, which cannot be trained; give --draft its safetensors version")]
    Gguf(String),
    #[error("{name} has {part}, which cannot be trained; leave out --draft to train a new one")]
    Untrainable { name: String, part: &'static str },
    #[error(
        "too few answers were written to train on; give more --time, or prompts that get answers"
    )]
    NoAnswers,
    #[error("the loss is no longer finite; {0} holds the best draft from before that")]
    Diverged(PathBuf),
    #[error("cannot start the threads for training: {0}; lower --threads")]
    Threads(#[from] rayon::ThreadPoolBuildError),
    #[error(transparent)]
    Model(#[from] ModelError),
    #[error("training failed: {0}; please report this")]
    Tensor(#[from] candle_core::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
