//! Files from the Hugging Face Hub, through the cache that its other clients use.

use std::error::Error;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError};
use tokio::sync::Notify;

use crate::{ModelError, Progress};

/// How long the Hub may take over the first small file before the cache is used instead.
const FIRST_ANSWER: Duration = Duration::from_secs(20);
/// How long any other download may make no progress.
const STALL: Duration = Duration::from_secs(120);

/// One commit of one model, so that an upload midway cannot mix two versions.
pub struct Repository {
    client: HFClient,
    id: String,
    commit: String,
    /// Why only the cache is used from here on.
    offline: OnceLock<String>,
    progress: Progress,
}

impl Repository {
    /// Finds the newest commit of `id`, or the cached one if the Hub cannot be reached.
    pub async fn open(id: &str, progress: Progress) -> Result<Self, ModelError> {
        const FILE: &str = "config.json";
        let client = HFClient::new().map_err(|error| explain(id, FILE, error))?;
        let offline = OnceLock::new();
        let switch = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        if ["1", "on", "yes", "true"].contains(&switch.as_str()) {
            offline.get_or_init(|| "it is not cached, and HF_HUB_OFFLINE is set".into());
        }
        let mut repo = Self { client, id: id.into(), commit: "main".into(), offline, progress };
        let config = match repo.download(FILE, FIRST_ANSWER).await {
            Ok(path) => path,
            Err(HFError::LocalEntryNotFound { .. }) => return Err(repo.missing(FILE)),
            Err(error) => {
                repo.offline.get_or_init(|| error.to_string());
                repo.download(FILE, STALL).await.map_err(|_| explain(id, FILE, error))?
            }
        };
        // The cache keeps a file at snapshots/<commit>/<name>.
        if let Some(commit) = config.parent().and_then(|folder| folder.file_name()) {
            repo.commit = commit.to_string_lossy().into();
        }
        Ok(repo)
    }

    /// The cached path of `file`, or `None` if it is not to be had. Once the Hub has failed, only
    /// the cache counts. Weights are asked for last, so a first download cannot lose a small file
    /// this way and still succeed.
    pub async fn fetch(&self, file: &str) -> Result<Option<PathBuf>, ModelError> {
        match self.download(file, STALL).await {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => match explain(&self.id, file, error) {
                ModelError::Download { cause, .. } => {
                    self.offline.get_or_init(|| cause);
                    Ok(None)
                }
                refusal => Err(refusal),
            },
        }
    }

    /// Why a file that the model needs was not found.
    pub fn missing(&self, file: &str) -> ModelError {
        let (model, file) = (self.id.clone(), file.into());
        match self.offline.get() {
            Some(cause) => ModelError::Download { model, file, cause: cause.clone() },
            None => ModelError::MissingFile { model, file },
        }
    }

    async fn download(&self, file: &str, patience: Duration) -> Result<PathBuf, HFError> {
        let (owner, name) = hf_hub::split_id(&self.id);
        let model = self.client.model(owner, name);
        let reporter = Arc::new(Reporter {
            label: format!("downloading {}/{file}", self.id),
            progress: Arc::clone(&self.progress),
            moved: Notify::new(),
        });
        loop {
            let request = model.download_file().filename(file).revision(&self.commit);
            let request = request
                .local_files_only(self.offline.get().is_some())
                .progress(Arc::clone(&reporter));
            let stall = async {
                while tokio::time::timeout(patience, reporter.moved.notified()).await.is_ok() {}
            };
            let outcome = tokio::select! {
                outcome = request.send() => outcome,
                () = stall => Err(HFError::Other(format!("no answer for {patience:?}"))),
            };
            if !matches!(outcome, Err(HFError::CacheLockTimeout { .. })) {
                return outcome;
            }
            tracing::info!("waiting for another process to download {file}");
        }
    }
}

fn explain(id: &str, file: &str, error: HFError) -> ModelError {
    match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => ModelError::Denied(id.into()),
        HFError::RepoNotFound { .. } | HFError::EntryNotFound { .. } => {
            ModelError::Unknown(id.into())
        }
        HFError::Request { source, .. } => {
            let causes =
                std::iter::successors(Some(&source as &dyn Error), |error| (*error).source());
            let cause = causes.last().map(ToString::to_string).unwrap_or_default();
            ModelError::Download { model: id.into(), file: file.into(), cause }
        }
        error => {
            ModelError::Download { model: id.into(), file: file.into(), cause: error.to_string() }
        }
    }
}

struct Reporter {
    label: String,
    progress: Progress,
    moved: Notify,
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        self.moved.notify_one();
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => (*bytes_completed, *total_bytes),
            _ => return,
        };
        (self.progress)(&self.label, done, total);
    }
}
