//! A value that is made from files, and made anew when they change.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use encoding_rs_io::DecodeReaderBytesBuilder;
use parking_lot::Mutex;

use crate::TrustError;

const MAX_BYTES: u64 = 4 << 20;
/// The least time between two readings.
const FRESH: Duration = Duration::from_secs(1);

/// In UTF-8, or in what its byte order mark names.
pub fn read(path: &Path) -> Result<String, TrustError> {
    let (mut text, mut decoder) = (String::new(), DecodeReaderBytesBuilder::new());
    let size = File::open(path).and_then(|file| {
        decoder.strip_bom(true).build(file).take(MAX_BYTES + 1).read_to_string(&mut text)
    });
    let cause = match size {
        Ok(size) if size as u64 <= MAX_BYTES => return Ok(text),
        Ok(_) => format!("it is larger than {} MiB", MAX_BYTES >> 20),
        Err(error) => error.to_string(),
    };
    Err(TrustError(format!("cannot read {}: {cause}; name a text file", path.display())))
}

type Make<T> = dyn Fn(&[String]) -> Result<T, TrustError> + Send + Sync;

pub struct Watched<T> {
    paths: Vec<PathBuf>,
    make: Box<Make<T>>,
    state: Mutex<State<T>>,
}

struct State<T> {
    value: Arc<T>,
    /// The texts that were last seen, usable or not, or why there were none.
    seen: Result<Vec<String>, String>,
    at: Instant,
}

impl<T> Watched<T> {
    /// `make` is given the files' texts.
    pub fn open(
        paths: &[&Path],
        make: impl Fn(&[String]) -> Result<T, TrustError> + Send + Sync + 'static,
    ) -> Result<Arc<Self>, TrustError> {
        let texts = paths.iter().map(|path| read(path)).collect::<Result<Vec<_>, _>>()?;
        let state = State { value: Arc::new(make(&texts)?), seen: Ok(texts), at: Instant::now() };
        // A pipe can be read only once.
        let can_change = paths.iter().all(|path| path.is_file());
        let paths = paths.iter().filter(|_| can_change).map(PathBuf::from).collect();
        Ok(Arc::new(Self { paths, make: Box::new(make), state: Mutex::new(state) }))
    }

    /// What the files held when they were last usable.
    pub fn get(&self) -> Arc<T> {
        let mut state = self.state.lock();
        if !self.paths.is_empty() && state.at.elapsed() >= FRESH {
            let now = self.paths.iter().map(|path| read(path).map_err(|error| error.0)).collect();
            state.at = Instant::now();
            if state.seen != now {
                state.seen = now;
                match state.seen.clone().map_err(TrustError).and_then(|texts| (self.make)(&texts)) {
                    Ok(value) => state.value = Arc::new(value),
                    Err(error) => tracing::warn!("{error}. What was read before stays in use"),
                }
            }
        }
        Arc::clone(&state.value)
    }
}
