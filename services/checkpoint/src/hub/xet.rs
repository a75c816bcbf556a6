//! Downloads over Xet, the Hub's faster protocol for large files, which hf-hub speaks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError};
use tokio::sync::Notify;

/// How long a download may make no progress.
const STALL: Duration = Duration::from_secs(120);

struct Reporter {
    progress: Box<dyn Fn(u64) + Send + Sync>,
    done: AtomicU64,
    moved: Notify,
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let done = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                files[0].bytes_completed
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed, ..
            }) => *bytes_completed,
            _ => return,
        };
        // Some reports come on a timer, whether or not bytes arrive.
        if self.done.swap(done, Ordering::Relaxed) != done {
            self.moved.notify_one();
        }
        (self.progress)(done);
    }
}

/// Puts the file in the cache, in place of any that is there.
pub async fn download(
    id: &str,
    commit: &str,
    file: &str,
    progress: impl Fn(u64) + Send + Sync + 'static,
) -> Result<(), HFError> {
    let (owner, name) = hf_hub::split_id(id);
    let model = HFClient::new()?.model(owner, name);
    let reporter = Arc::new(Reporter {
        progress: Box::new(progress),
        done: AtomicU64::new(0),
        moved: Notify::new(),
    });
    let request = model.download_file().filename(file).revision(commit).force_download(true);
    let silence =
        async { while tokio::time::timeout(STALL, reporter.moved.notified()).await.is_ok() {} };
    tokio::select! {
        outcome = request.progress(Arc::clone(&reporter)).send() => outcome.map(drop),
        () = silence => Err(HFError::Other(format!("nothing came for {STALL:?}"))),
    }
}
