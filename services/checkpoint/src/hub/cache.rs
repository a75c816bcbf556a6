//! One model's folder in the cache that the Hub's other clients use too.
//!
//! `blobs/ETAG` has a file's bytes, `snapshots/COMMIT/NAME` links to it, `refs/BRANCH` names a commit,
//! and `.no_exist/COMMIT/NAME` records that a commit lacks a file.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub struct Cache {
    root: PathBuf,
    /// Such as `models--owner--name`.
    name: String,
}

fn with_parents(path: PathBuf) -> io::Result<PathBuf> {
    fs::create_dir_all(path.parent().unwrap_or(&path)).map(|()| path)
}

pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Cache {
    pub fn new(id: &str) -> Self {
        Self {
            root: hf_hub::resolve_cache_dir(),
            name: format!("models--{}", id.replace('/', "--")),
        }
    }

    fn path(&self, kind: &str) -> PathBuf {
        self.root.join(&self.name).join(kind)
    }

    /// The commit that a revision was last seen at.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        match is_commit(revision) {
            true => Some(revision.into()),
            false => Some(fs::read_to_string(self.path("refs").join(revision)).ok()?.trim().into()),
        }
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if is_commit(revision) {
            Ok(())
        } else {
            fs::write(with_parents(self.path("refs").join(revision))?, commit)
        }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.path("snapshots").join(commit)
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.path(".no_exist").join(commit).join(file)
    }

    pub fn lacks(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).exists()
    }

    pub fn note_absent(&self, commit: &str, file: &str) -> io::Result<()> {
        fs::write(with_parents(self.absence(commit, file))?, "")
    }

    pub fn blob(&self, etag: &str) -> io::Result<PathBuf> {
        with_parents(self.path("blobs").join(etag))
    }

    /// Makes a blob the content of a file. The link is relative, so that the cache can be moved.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> io::Result<PathBuf> {
        let path = with_parents(self.snapshot(commit).join(file))?;
        let target = Path::new(&"../".repeat(1 + file.split('/').count())).join("blobs").join(etag);
        let _ = fs::remove_file(&path);
        std::os::unix::fs::symlink(target, &path).map(|()| path)
    }

    /// Waits for a lock. A cache that cannot be written needs none.
    pub async fn lock(&self, name: &str) -> Option<File> {
        let path =
            with_parents(self.root.join(".locks").join(&self.name).join(format!("{name}.lock")));
        let file = File::create(path.ok()?).ok()?;
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Some(file)
    }
}
