//! Tuning results in the kernel cache, and the lock that keeps timings on one GPU apart.
//!
//! A file's first line has its format, its version and a digest of the JSON that follows.

use std::fs::{File, TryLockError};
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tandem_domain::Digest;
use tandem_kernels::Device;
use tandem_kernels::cuda::{Cuda, Tuning};

const FORMAT: &str = "tandem-tuning 1";

/// After this, the holder of a lock is taken to be stuck.
const LOCK_PATIENCE: Duration = Duration::from_secs(600);

/// Other processes wait for it until it is dropped.
pub struct GpuLock {
    _file: File,
}

/// The files of one GPU. Without a folder that can be written, each start times the variants again.
pub struct Cache {
    folder: Option<PathBuf>,
    /// GPUs of one model share it.
    results: String,
    lock: String,
}

/// A damaged name could be that of a variant that was never checked.
fn header(json: &str) -> String {
    format!("{FORMAT} {}", Digest::of("tuning", [json]))
}

impl Cache {
    pub fn of(gpu: &Cuda) -> Self {
        let (uuid, _) = gpu.identity().expect("a GPU has one");
        Self {
            folder: gpu.kernel_cache().map(|folder| folder.join("tuning")),
            results: format!("sm_{}-{}", gpu.gpu().capability, gpu.tuning_key()),
            lock: format!("{uuid}.lock"),
        }
    }

    /// Nothing if the file is absent, damaged or of another version.
    pub fn read(&self) -> Tuning {
        let read = || {
            let text = std::fs::read_to_string(self.folder.as_ref()?.join(&self.results)).ok()?;
            let (_, json) = text.split_once('\n').filter(|(first, json)| *first == header(json))?;
            serde_json::from_str(json).ok()
        };
        read().unwrap_or_default()
    }

    /// Adds to the file, so that no reader sees a part of it. If another GPU's results are lost in a
    /// race, they are only timed again.
    pub fn add(&self, found: &Tuning) {
        let Some(folder) = &self.folder else { return };
        let mut all = self.read();
        all.merge(found.clone());
        let json = serde_json::to_string(&all).expect("results are plain data");
        let write = || {
            std::fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            write!(file, "{}\n{json}", header(&json))?;
            file.persist(folder.join(&self.results)).map_err(std::io::Error::from)
        };
        if let Err(error) = write() {
            tracing::warn!(
                "cannot keep the timings of kernels in {}: {error}; every start takes them until \
                 --kernel-cache names a writable folder",
                folder.display()
            );
        }
    }

    /// For timing.
    pub fn lock_exclusive(&self) -> Option<GpuLock> {
        self.lock(File::try_lock)
    }

    /// For other work on the GPU.
    pub fn lock_shared(&self) -> Option<GpuLock> {
        self.lock(File::try_lock_shared)
    }

    /// Going on without the lock costs at most the accuracy of a timing.
    fn lock(&self, try_lock: fn(&File) -> Result<(), TryLockError>) -> Option<GpuLock> {
        let folder = self.folder.as_ref()?;
        std::fs::create_dir_all(folder).ok()?;
        let path = folder.join(&self.lock);
        let file = File::options().read(true).append(true).create(true).open(path).ok()?;
        let start = Instant::now();
        let mut has_said = false;
        loop {
            match try_lock(&file) {
                Ok(()) => return Some(GpuLock { _file: file }),
                Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_PATIENCE => {}
                Err(_) => return None,
            }
            if !std::mem::replace(&mut has_said, true) {
                tracing::info!("waiting for another process that is starting on the same GPU");
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}
