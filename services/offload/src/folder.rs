//! A folder of Tandem's own. All calls go through its descriptor, and none follows a symbolic link.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use crate::file_name::TEMPORARY_SUFFIX;

const FILE_MODE: Mode = Mode::RUSR.union(Mode::WUSR);
/// Without `NONBLOCK`, opening a FIFO would wait for its other end.
const OPEN_FLAGS: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

/// Where a disk tier keeps its records. Any call may take for ever.
pub trait Files: Send + Sync {
    /// Fills the slices with a file of just their length.
    fn read(&self, name: &str, into: &mut [IoSliceMut<'_>]) -> io::Result<()>;
    /// Writes a whole file, or leaves nothing.
    fn write(&self, name: &str, from: &mut [IoSlice<'_>]) -> io::Result<()>;
    /// Removes a file, if it is there.
    fn remove(&self, name: &str);
}

pub struct Folder {
    directory: File,
    /// The lock that keeps other nodes out, for as long as any folder under it is in use.
    pub lock: Option<Arc<File>>,
}

impl Folder {
    /// Opens or makes the folder `name` in `parent`, for this user alone.
    pub fn open(parent: impl AsFd, name: &str) -> io::Result<Self> {
        match fs::mkdirat(&parent, name, Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        let directory = fs::openat(&parent, name, OPEN_FLAGS | OFlags::DIRECTORY, Mode::empty())?;
        // Its owner could plant blocks with right checksums and wrong contents.
        if fs::fstat(&directory)?.st_uid != rustix::process::geteuid().as_raw() {
            return Err(io::Error::other("it belongs to another user"));
        }
        fs::fchmod(&directory, Mode::RWXU)?;
        Ok(Self { directory: directory.into(), lock: None })
    }

    pub fn directory(&self) -> &File {
        &self.directory
    }

    /// Opens a file for writing, and makes it if it is not there.
    pub fn create(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OPEN_FLAGS | OFlags::WRONLY | OFlags::CREATE;
        let file = fs::openat(&self.directory, name, flags, FILE_MODE)?;
        // The umask may have taken the owner's own rights away.
        fs::fchmod(&file, FILE_MODE)?;
        Ok(file.into())
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::Dir::read_from(&self.directory)? {
            names.extend(entry?.file_name().to_str().map(str::to_owned));
        }
        Ok(names)
    }

    /// What is under a name, if anything is.
    pub fn stat(&self, name: &str) -> Option<Stat> {
        fs::statat(&self.directory, name, AtFlags::SYMLINK_NOFOLLOW).ok()
    }

    /// Takes back the rights that others were given, as Kubernetes gives them to a volume's group.
    pub fn make_private(&self, name: &str, stat: &Stat) {
        if Mode::from_raw_mode(stat.st_mode) != FILE_MODE {
            let _ = fs::chmodat(&self.directory, name, FILE_MODE, AtFlags::empty());
        }
    }
}

pub fn is_regular(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile
}

impl Files for Folder {
    fn read(&self, name: &str, mut into: &mut [IoSliceMut<'_>]) -> io::Result<()> {
        let file = File::from(fs::openat(&self.directory, name, OPEN_FLAGS, Mode::empty())?);
        let bytes = into.iter().map(|slice| slice.len()).sum();
        let metadata = file.metadata()?;
        if !metadata.is_file() || metadata.len() != bytes as u64 {
            return Err(io::Error::other("it is not a file of a block's length"));
        }
        transfer(&file, bytes, || {
            (&file).read_vectored(into).inspect(|read| IoSliceMut::advance_slices(&mut into, *read))
        })
    }

    /// Nothing is synced, since a load checks what a crash has left.
    fn write(&self, name: &str, mut from: &mut [IoSlice<'_>]) -> io::Result<()> {
        if self.stat(name).is_some_and(|stat| !is_regular(&stat)) {
            return Err(io::Error::other("something that is no file has a block's name"));
        }
        let temporary = format!("{name}{TEMPORARY_SUFFIX}");
        let file = self.create(&temporary, OFlags::EXCL)?;
        let bytes = from.iter().map(|slice| slice.len()).sum();
        let written = transfer(&file, bytes, || {
            (&file).write_vectored(from).inspect(|sent| IoSlice::advance_slices(&mut from, *sent))
        });
        let rename = || Ok(fs::renameat(&self.directory, &temporary, &self.directory, name)?);
        written.and_then(|()| rename()).inspect_err(|_| self.remove(&temporary))
    }

    /// Tandem writes only regular files, so it leaves anything else.
    fn remove(&self, name: &str) {
        if self.stat(name).is_some_and(|stat| is_regular(&stat)) {
            let _ = fs::unlinkat(&self.directory, name, AtFlags::empty());
        }
    }
}

/// Repeats a read or a write until it has moved so many `bytes`. It uses direct I/O where the filesystem has
/// that, which saves a copy and keeps the tier out of the container's page cache.
fn transfer(
    file: &File,
    mut bytes: usize,
    mut call: impl FnMut() -> io::Result<usize>,
) -> io::Result<()> {
    let mut is_direct = start_direct_io(file);
    while bytes > 0 {
        match call() {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(moved) => bytes -= moved,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            // The filesystem wants another alignment.
            Err(error) if error.kind() == ErrorKind::InvalidInput && is_direct => {
                is_direct = false;
                fs::fcntl_setfl(file, OFlags::empty())?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(target_os = "linux")]
fn start_direct_io(file: &File) -> bool {
    fs::fcntl_setfl(file, OFlags::DIRECT).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn start_direct_io(_file: &File) -> bool {
    false
}
