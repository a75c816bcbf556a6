//! Files from the Hugging Face Hub, through the cache that its other clients use.

use std::error::Error;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError};
use tokio::sync::Notify;

use crate::source::{PICKLED_WEIGHTS, WEIGHT_INDEX, WEIGHTS};
use crate::{ModelError, Progress};

/// How long the Hub may take to answer.
const ANSWER: Duration = Duration::from_secs(30);
/// The same for a model that is already downloaded, whose start should not wait for the network.
const ANSWER_IF_CACHED: Duration = Duration::from_secs(2);
/// How long a download that has begun may make no progress.
const STALL: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Cache,
    CacheOrHub,
    Hub,
}

/// One commit of one model, so that an upload midway cannot mix two versions.
pub struct Repository {
    client: HFClient,
    id: String,
    commit: String,
    /// Whether the cache already had the weights, or their index.
    is_cached: bool,
    /// Why only the cache is used from here on.
    offline: OnceLock<String>,
    progress: Progress,
    _lock: Option<File>,
}

impl Repository {
    /// Takes the cached commit of `revision`, so that a restart never changes the weights by
    /// itself, or else the newest. It is found by the `first` file that the model needs.
    pub async fn open(
        id: &str,
        first: &str,
        revision: Option<&str>,
        progress: Progress,
    ) -> Result<Self, ModelError> {
        let failed = |error| match (explain(id, first, error), revision) {
            (ModelError::Unknown(model), Some(revision)) => {
                ModelError::Revision { model, revision: revision.into() }
            }
            (error, _) => error,
        };
        let client = HFClient::new().map_err(failed)?;
        let (_lock, offline) = (lock(client.cache_dir(), id).await, OnceLock::new());
        let switch = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        if ["1", "on", "yes", "true"].contains(&switch.as_str()) {
            offline.get_or_init(|| "it is not cached, and HF_HUB_OFFLINE is set".into());
        }
        let (id, commit) = (id.to_owned(), revision.unwrap_or("main").into());
        let mut repo = Self { client, id, commit, is_cached: false, offline, progress, _lock };
        let config = match repo.download(first, Origin::Cache).await {
            Ok(path) => path,
            Err(_) if repo.offline.get().is_some() => return Err(repo.missing(first)),
            Err(_) => repo.download(first, Origin::CacheOrHub).await.map_err(failed)?,
        };
        // The cache keeps a file at snapshots/<commit>/<name>.
        if let Some(commit) =
            config.ancestors().nth(first.split('/').count()).and_then(Path::file_name)
        {
            repo.commit = commit.to_string_lossy().into();
        }
        if [WEIGHTS, WEIGHT_INDEX, PICKLED_WEIGHTS]
            .iter()
            .any(|file| config.with_file_name(file).exists())
        {
            repo.client = HFClient::builder().retry_max_attempts(0).build().map_err(failed)?;
            repo.is_cached = true;
        }
        Ok(repo)
    }

    /// The cached path of a file that the model may lack. Once the Hub has failed, only the cache
    /// counts here, for the weights too, which are asked for last. A first download therefore
    /// cannot lose a small file and still succeed.
    pub async fn find(&self, file: &str) -> Result<Option<PathBuf>, ModelError> {
        let origin = if self.offline.get().is_some() { Origin::Cache } else { Origin::CacheOrHub };
        match self.download(file, origin).await {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(error) => {
                let cause = match explain(&self.id, file, error) {
                    ModelError::Download { cause, .. } => cause,
                    refusal if self.is_cached => refusal.to_string(),
                    refusal => return Err(refusal),
                };
                self.offline.get_or_init(|| cause);
                Ok(None)
            }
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

    /// Downloads a damaged file of the cache again. Returns whether that worked.
    pub async fn repair(&self, path: &Path) -> bool {
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        self.offline.get().is_none() && self.download(&file, Origin::Hub).await.is_ok()
    }

    async fn download(&self, file: &str, origin: Origin) -> Result<PathBuf, HFError> {
        let (owner, name) = hf_hub::split_id(&self.id);
        let model = self.client.model(owner, name);
        let reporter = Arc::new(Reporter {
            label: format!("downloading {}/{file}", self.id),
            progress: Arc::clone(&self.progress),
            done: AtomicU64::new(0),
            moved: Notify::new(),
        });
        // Weights and repairs are always worth the full wait.
        let is_weights = [".safetensors", ".gguf", ".bin"].iter().any(|end| file.ends_with(end));
        let is_lookup = origin != Origin::Hub && !is_weights;
        let answer = if self.is_cached && is_lookup { ANSWER_IF_CACHED } else { ANSWER };
        loop {
            let request = (model.download_file().filename(file).revision(&self.commit))
                .local_files_only(origin == Origin::Cache)
                .force_download(origin == Origin::Hub)
                .progress(Arc::clone(&reporter));
            let silence = async {
                let mut limit = answer;
                while tokio::time::timeout(limit, reporter.moved.notified()).await.is_ok() {
                    limit = STALL;
                }
                limit
            };
            let outcome = tokio::select! {
                outcome = request.send() => outcome,
                limit = silence => Err(HFError::Other(format!("nothing came for {limit:?}"))),
            };
            if !matches!(outcome, Err(HFError::CacheLockTimeout { .. })) {
                return outcome;
            }
            tracing::info!("waiting for another program to download {file}");
        }
    }
}

/// Makes nodes that start together take turns, so that the first downloads and the others find
/// the files cached. A cache that cannot be written needs no lock.
async fn lock(cache: &Path, id: &str) -> Option<File> {
    let folder = cache.join(".locks");
    std::fs::create_dir_all(&folder).ok()?;
    let file = File::create(folder.join(format!("tandem--{}.lock", id.replace('/', "--")))).ok()?;
    while let Err(std::fs::TryLockError::WouldBlock) = file.try_lock() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Some(file)
}

fn explain(id: &str, file: &str, error: HFError) -> ModelError {
    match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => ModelError::Denied(id.into()),
        HFError::RepoNotFound { .. }
        | HFError::RevisionNotFound { .. }
        | HFError::EntryNotFound { .. } => ModelError::Unknown(id.into()),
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
    done: AtomicU64,
    moved: Notify,
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => (*bytes_completed, *total_bytes),
            ProgressEvent::Download(DownloadEvent::Start { .. }) => return self.moved.notify_one(),
            _ => return,
        };
        // Some reports come on a timer, whether or not bytes arrive.
        if self.done.swap(done, Ordering::Relaxed) != done {
            self.moved.notify_one();
        }
        (self.progress)(&self.label, done, total);
    }
}
