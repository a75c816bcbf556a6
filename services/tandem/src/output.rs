//! A file that a long job ends with. Its place is tried before the job, and an earlier file is
//! replaced only by a whole new one.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use tempfile::{Builder, NamedTempFile};

pub struct Output {
    pub path: PathBuf,
    flag: &'static str,
}

impl Output {
    pub fn new(path: &Path, flag: &'static str) -> anyhow::Result<Self> {
        let output = Self { path: path.into(), flag };
        // The reader of a pipe would take a trial for the whole.
        let tried = if path.metadata().is_ok_and(|file| file.file_type().is_fifo()) {
            Ok(())
        } else if output.is_special() {
            File::options().write(true).open(path).map(drop)
        } else {
            output.draft().map(drop)
        };
        tried.map_err(|error| output.explain(&error)).map(|()| output)
    }

    /// Such as `/dev/null` or a link, which has to be written to and not replaced.
    fn is_special(&self) -> bool {
        self.path.symlink_metadata().is_ok_and(|file| !file.is_file())
    }

    fn draft(&self) -> io::Result<NamedTempFile> {
        let folder =
            self.path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)
    }

    fn explain(&self, error: &io::Error) -> anyhow::Error {
        anyhow!(
            "cannot write {}: {}; give {} another path",
            self.path.display(),
            error.kind(),
            self.flag
        )
    }

    pub fn write(&self, fill: impl FnOnce(&File) -> io::Result<()>) -> anyhow::Result<()> {
        let written = match self.is_special() {
            true => File::create(&self.path).and_then(|file| fill(&file)),
            false => self.draft().and_then(|draft| {
                fill(draft.as_file()).and_then(|()| Ok(draft.persist(&self.path).map(drop)?))
            }),
        };
        written.map_err(|error| self.explain(&error))
    }
}
