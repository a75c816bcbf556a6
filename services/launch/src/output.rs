//! A file that a long job ends with. Its place is tried before the job, and an earlier file is
//! replaced only if the user named it, and only by a whole new one.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use tempfile::{Builder, NamedTempFile};

/// A file that a flag names, which a command will write.
pub struct Output {
    /// Where it goes.
    pub path: PathBuf,
    flag: &'static str,
    /// Whether the user gave the path. If not, a file that is there stays, and this one gets a number.
    is_named: bool,
}

impl Output {
    /// Checks the path before the work begins. Errors name the `flag`.
    pub fn new(path: &Path, flag: &'static str) -> anyhow::Result<Self> {
        let output = Self { path: path.into(), flag, is_named: true };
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

    /// At `path`, or at the first of `NAME-2.EXT`, `NAME-3.EXT` and so on that is free when it is written.
    pub fn unnamed(path: &Path, flag: &'static str) -> anyhow::Result<Self> {
        let output = Self { path: path.into(), flag, is_named: false };
        output.draft().map_err(|error| output.explain(&error))?;
        Ok(output)
    }

    /// Whether the user gave the path.
    pub fn is_named(&self) -> bool {
        self.is_named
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

    /// Returns where it was written.
    pub fn write(&self, fill: impl FnOnce(&File) -> io::Result<()>) -> anyhow::Result<PathBuf> {
        let write = || {
            if self.is_named && self.is_special() {
                return fill(&File::create(&self.path)?).map(|()| self.path.clone());
            }
            let draft = self.draft()?;
            fill(draft.as_file())?;
            if !self.is_named {
                return persist_beside(draft, &self.path);
            }
            draft.persist(&self.path)?;
            Ok(self.path.clone())
        };
        write().map_err(|error| self.explain(&error))
    }
}

fn persist_beside(mut draft: NamedTempFile, wanted: &Path) -> io::Result<PathBuf> {
    let mut path = wanted.to_owned();
    for number in 2.. {
        match draft.persist_noclobber(&path) {
            Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => draft = taken.file,
            outcome => return Ok(outcome.map(|_| path)?),
        }
        let mut name = wanted.file_stem().unwrap_or_default().to_owned();
        name.push(format!("-{number}"));
        path = wanted
            .with_file_name(name)
            .with_added_extension(wanted.extension().unwrap_or_default());
    }
    Err(io::ErrorKind::AlreadyExists.into())
}
