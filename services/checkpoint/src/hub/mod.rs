//! Files from the Hugging Face Hub. Only a file that has come whole enters the cache.

mod cache;
mod http;
mod xet;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde_json::Value;

use self::cache::Cache;
use self::http::{Failure, Http, Metadata, is_set};
use crate::{ModelError, Progress};

/// The file with a model's weights, unless they are in shards.
pub const WEIGHTS: &str = "model.safetensors";
pub const PICKLED_WEIGHTS: &str = "pytorch_model.bin";
pub const WEIGHT_INDEX: &str = "model.safetensors.index.json";

/// How long the Hub may take to say whether it has a file.
const ANSWER: Duration = Duration::from_secs(30);
/// The wait for the Hub's answer about a model that is already downloaded, whose start should not wait for the network.
const ANSWER_IF_CACHED: Duration = Duration::from_secs(2);
/// Attempts in a row that may bring nothing. The pause between two doubles each time.
const ATTEMPTS: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// The longest that the Hub may ask a client to wait. Its limits are for five minutes at a time.
const LONGEST_WAIT: Duration = Duration::from_secs(330);

/// Whether a snapshot has all of its weights, and not only their index.
fn has_all_weights(snapshot: &Path) -> bool {
    let has = |file: &str| snapshot.join(file).exists();
    let index: Option<Value> = fs::read(snapshot.join(WEIGHT_INDEX))
        .ok()
        .and_then(|text| serde_json::from_slice(&text).ok());
    match index.as_ref().and_then(|index| index["weight_map"].as_object()) {
        Some(shards) => shards.values().filter_map(Value::as_str).all(has),
        None => has(WEIGHTS) || has(PICKLED_WEIGHTS),
    }
}

/// Tries again after a transient failure. `size` gives the bytes so far, whose growth renews the attempts.
async fn with_retries<T, F: Future<Output = Result<T, Failure>>>(
    size: impl Fn() -> u64,
    attempt: impl Fn() -> F,
) -> Result<T, Failure> {
    let mut failures = 0;
    let mut most = size();
    loop {
        let (cause, wait) = match attempt().await {
            Err(Failure::Transient { cause, wait }) => (cause, wait),
            outcome => return outcome,
        };
        failures = if size() > most { 1 } else { failures + 1 };
        most = most.max(size());
        match wait {
            Some(wait) if wait > LONGEST_WAIT => {
                return Err(Failure::Fatal(format!(
                    "{cause}, and asks to wait {} s",
                    wait.as_secs()
                )));
            }
            _ if failures == ATTEMPTS => return Err(Failure::Fatal(cause)),
            Some(wait) => tracing::info!("{cause}; waiting {} s, as it asks", wait.as_secs()),
            None => {}
        }
        tokio::time::sleep(wait.unwrap_or_default().max(FIRST_PAUSE * (1 << (failures - 1)))).await;
    }
}

/// One commit of one model, so that an upload midway cannot mix two versions.
pub struct Repository {
    id: String,
    commit: String,
    cache: Cache,
    /// Made when it is first needed, since that reads the system's certificates.
    http: OnceLock<Http>,
    /// Whether the cache already had all the weights. They are fetched last, so it has the rest too.
    is_whole: bool,
    is_offline: bool,
    /// A quick question about a whole model has failed, so no more are asked.
    is_hub_away: AtomicBool,
    progress: Progress,
    /// Makes nodes that start together take turns, so that the first downloads and the others find the files.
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
        let cache = Cache::new(id);
        let _lock = cache.lock("tandem").await;
        let branch = revision.unwrap_or("main");
        let cached =
            cache.commit_of(branch).filter(|commit| cache.snapshot(commit).join(first).exists());
        let mut repo = Self {
            id: id.into(),
            is_whole: cached
                .as_ref()
                .is_some_and(|commit| has_all_weights(&cache.snapshot(commit))),
            commit: cached.clone().unwrap_or(branch.into()),
            cache,
            http: OnceLock::new(),
            is_offline: is_set("HF_HUB_OFFLINE"),
            is_hub_away: AtomicBool::new(false),
            progress,
            _lock,
        };
        if cached.is_some() {
            return Ok(repo);
        } else if repo.is_offline {
            return Err(repo.missing(first));
        }
        let pin = async {
            let metadata = repo.metadata(first).await?;
            repo.fetch(first, &metadata, false).await?;
            repo.cache.set_commit(branch, &metadata.commit)?;
            Ok(metadata.commit)
        };
        repo.commit = pin.await.map_err(|failure| match (failure, revision) {
            (Failure::NotFound(_), Some(revision)) => {
                ModelError::Revision { model: id.into(), revision: revision.into() }
            }
            (Failure::NotFound(_), None) => ModelError::Unknown(id.into()),
            (failure, _) => repo.explain(first, failure),
        })?;
        Ok(repo)
    }

    fn explain(&self, file: &str, failure: Failure) -> ModelError {
        match failure {
            Failure::NotFound(_) => self.missing(file),
            Failure::Denied => ModelError::Denied(self.id.clone()),
            Failure::Transient { cause, .. } | Failure::Fatal(cause) => {
                ModelError::Download { model: self.id.clone(), file: file.into(), cause }
            }
        }
    }

    /// The cached path of a file that the model may lack. Unless the model is whole, a failure of the
    /// Hub is an error, so that no download loses a small file and still succeeds.
    pub async fn find(&self, file: &str) -> Result<Option<PathBuf>, ModelError> {
        let path = self.cache.snapshot(&self.commit).join(file);
        if path.exists() {
            return Ok(Some(path));
        } else if self.is_offline
            || self.is_hub_away.load(Ordering::Relaxed)
            || self.cache.lacks(&self.commit, file)
        {
            return Ok(None);
        }
        let metadata = if self.is_whole {
            self.ask_once(file, ANSWER_IF_CACHED).await
        } else {
            self.metadata(file).await
        };
        let fetched = match metadata {
            Ok(metadata) => self.fetch(file, &metadata, false).await,
            Err(Failure::NotFound(commit)) => {
                // Without a commit the answer may be a proxy's, which must not last.
                let _ = commit.map(|commit| self.cache.note_absent(&commit, file));
                return Ok(None);
            }
            Err(_) if self.is_whole => {
                self.is_hub_away.store(true, Ordering::Relaxed);
                return Ok(None);
            }
            Err(failure) => Err(failure),
        };
        fetched.map(Some).map_err(|failure| self.explain(file, failure))
    }

    /// Why a file that the model needs was not found.
    pub fn missing(&self, file: &str) -> ModelError {
        let cause = match (self.is_offline, self.is_hub_away.load(Ordering::Relaxed)) {
            (true, _) => "it is not cached, and HF_HUB_OFFLINE is set",
            (_, true) => "it is not cached, and the Hub does not answer",
            _ => return ModelError::MissingFile { model: self.id.clone(), file: file.into() },
        };
        self.explain(file, Failure::Fatal(cause.into()))
    }

    /// Whether a damaged file is one of the Hub's, and may be fetched.
    pub fn can_repair(&self, path: &Path) -> bool {
        !self.is_offline && path.starts_with(self.cache.snapshot(&self.commit))
    }

    /// Downloads such a file again.
    pub async fn repair(&self, path: &Path) -> Result<(), ModelError> {
        let file =
            path.strip_prefix(self.cache.snapshot(&self.commit)).unwrap_or(path).to_string_lossy();
        tracing::warn!("the cached {file} of {} is damaged, and is downloaded again", self.id);
        let fetch = async { self.fetch(&file, &self.metadata(&file).await?, true).await };
        fetch.await.map(drop).map_err(|failure| self.explain(&file, failure))
    }

    fn http(&self) -> Result<&Http, Failure> {
        match self.http.get() {
            Some(http) => Ok(http),
            None => Http::new().map(|http| self.http.get_or_init(|| http)),
        }
    }

    async fn ask_once(&self, file: &str, patience: Duration) -> Result<Metadata, Failure> {
        let http = self.http()?;
        http.metadata(&http.url(&self.id, &self.commit, file), patience).await
    }

    async fn metadata(&self, file: &str) -> Result<Metadata, Failure> {
        with_retries(|| 0, || self.ask_once(file, ANSWER)).await
    }

    /// Puts a file in its snapshot. Its blob is downloaded if it is missing, has another size or `is_damaged`.
    async fn fetch(
        &self,
        file: &str,
        metadata: &Metadata,
        is_damaged: bool,
    ) -> Result<PathBuf, Failure> {
        let Metadata { commit, etag, size, has_xet } = metadata;
        let blob = self.cache.blob(etag)?;
        let len = |path: &Path| path.metadata().ok().map(|found| found.len());
        let is_present = || len(&blob).is_some_and(|len| size.is_none_or(|size| size == len));
        if is_present() && !is_damaged {
            return Ok(self.cache.link(commit, file, etag)?);
        }
        let label = format!("downloading {}/{file}", self.id);
        let report = Arc::clone(&self.progress);
        let total = size.unwrap_or(0);
        let progress = move |done| report(&label, done, total);
        if *has_xet && !is_set("HF_HUB_DISABLE_XET") {
            match xet::download(&self.id, commit, file, progress.clone()).await {
                Ok(()) if is_present() => return Ok(self.cache.link(commit, file, etag)?),
                Ok(()) => {
                    tracing::warn!("Xet gave a {file} of the wrong size, so it comes over HTTP")
                }
                Err(error) => tracing::warn!("Xet failed ({error}), so {file} comes over HTTP"),
            }
        }
        let _lock = self.cache.lock(etag).await;
        let partial = blob.with_added_extension("incomplete");
        let http = self.http()?;
        let url = http.url(&self.id, commit, file);
        with_retries(
            || len(&partial).unwrap_or(0),
            || http.download(&url, metadata, &partial, &progress),
        )
        .await?;
        fs::rename(&partial, &blob)?;
        Ok(self.cache.link(commit, file, etag)?)
    }
}
