//! One record of a workload file.

use super::Session;

/// A session, with its format and its line. Its time is from the file's own origin.
pub struct Entry {
    pub line: u64,
    pub format: &'static str,
    pub session: Session,
}
