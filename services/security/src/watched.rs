//! A value that is made from files, and made anew when they change.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::SecurityError;

const MAX_BYTES: u64 = 4 << 20;
/// The least time between two readings.
const FRESH: Duration = Duration::from_secs(1);

/// In UTF-8, or in what its byte order mark names.
pub fn read(path: &Path) -> Result<String, SecurityError> {
    let mut bytes = Vec::new();
    let size = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    let cause = match size {
        Ok(size) if size as u64 <= MAX_BYTES => {
            return Ok(encoding_rs::UTF_8.decode(&bytes).0.into());
        }
        Ok(_) => format!("it is larger than {} MiB", MAX_BYTES >> 20),
        Err(error) => error.to_string(),
    };
    Err(SecurityError(format!("cannot read {}: {cause}; name a text file", path.display())))
}

/// The files' texts, or why each cannot be read.
pub type Texts = [Result<String, SecurityError>];

type Update<T> = dyn Fn(&Texts, &T) -> Option<T> + Send + Sync;

pub struct Watched<T> {
    paths: Vec<PathBuf>,
    update: Box<Update<T>>,
    state: Mutex<State<T>>,
}

struct State<T> {
    value: Arc<T>,
    /// What was last read, usable or not.
    seen: Vec<Result<String, SecurityError>>,
    at: Instant,
}

/// All texts, or the first error.
pub fn all(texts: &Texts) -> Result<Vec<String>, SecurityError> {
    texts.iter().cloned().collect()
}

impl<T> Watched<T> {
    /// `make` is given the files' texts. After a change, `update` is given those and the value so far,
    /// which stays if it returns `None`.
    pub fn open(
        paths: &[&Path],
        make: impl FnOnce(&[String]) -> Result<T, SecurityError>,
        update: impl Fn(&Texts, &T) -> Option<T> + Send + Sync + 'static,
    ) -> Result<Arc<Self>, SecurityError> {
        let seen = Vec::from_iter(paths.iter().map(|path| read(path)));
        let state = State { value: Arc::new(make(&all(&seen)?)?), seen, at: Instant::now() };
        // A pipe can be read only once.
        let can_change = paths.iter().all(|path| path.is_file());
        let paths = paths.iter().filter(|_| can_change).map(PathBuf::from).collect();
        Ok(Arc::new(Self { paths, update: Box::new(update), state: Mutex::new(state) }))
    }

    /// The value for the files as they are now.
    pub fn get(&self) -> Arc<T> {
        let mut state = self.state.lock();
        if !self.paths.is_empty() && state.at.elapsed() >= FRESH {
            let now = Vec::from_iter(self.paths.iter().map(|path| read(path)));
            state.at = Instant::now();
            if state.seen != now {
                if let Some(value) = (self.update)(&now, &state.value) {
                    state.value = Arc::new(value);
                }
                state.seen = now;
            }
        }
        Arc::clone(&state.value)
    }
}
