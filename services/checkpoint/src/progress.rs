//! Reports of downloads and loading.

/// Told how far a long job has come: its name, the bytes done, and the bytes in all.
pub type Progress = std::sync::Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

/// Reports no progress.
pub fn quiet() -> Progress {
    std::sync::Arc::new(|_, _, _| {})
}
