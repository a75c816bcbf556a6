//! Where each tensor's bytes lie in a checkpoint's files.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::{Mmap, MmapOptions};
use safetensors::SafeTensors;

use crate::ModelError;
use crate::source::damaged;

/// One tensor, whose bytes its file is known to have.
#[derive(Clone)]
pub struct Entry {
    pub path: PathBuf,
    pub bytes: Range<usize>,
    /// Its type, as its file format names that.
    pub kind: String,
    /// The slowest dimension first.
    pub shape: Vec<usize>,
}

/// By name.
pub type Entries = HashMap<String, Entry>;

/// Maps some bytes of a file, or all. They are resident only while the map lasts.
pub fn map(path: &Path, bytes: Option<Range<usize>>) -> Result<Mmap, ModelError> {
    let unreadable = |cause| ModelError::Unreadable { path: path.into(), cause };
    let file = File::open(path).map_err(unreadable)?;
    let len = file.metadata().map_err(unreadable)?.len() as usize;
    let bytes = bytes.unwrap_or(0..len);
    if bytes.end > len {
        return Err(damaged(path, "it became shorter while it was read"));
    }
    #[allow(unsafe_code, reason = "mapping saves a copy of every weight")]
    // SAFETY: the mapping is read-only and lasts only while one weight is packed. Rewriting a
    // checkpoint while it loads is not supported.
    unsafe { MmapOptions::new().offset(bytes.start as u64).len(bytes.len()).map(&file) }
        .map_err(unreadable)
}

impl Entry {
    pub fn map(&self) -> Result<Mmap, ModelError> {
        map(&self.path, Some(self.bytes.clone()))
    }
}

/// Reads the headers of safetensors files, and checks each against its file's length.
pub fn safetensors(files: &[PathBuf]) -> Result<Entries, ModelError> {
    let mut entries = Entries::new();
    for path in files {
        let (header, listed) =
            SafeTensors::read_metadata(&map(path, None)?).map_err(|error| damaged(path, error))?;
        let start = size_of::<u64>() + header;
        entries.extend(listed.tensors().into_iter().map(|(name, info)| {
            let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
            let kind = format!("{:?}", info.dtype);
            (name, Entry { path: path.clone(), bytes, kind, shape: info.shape.clone() })
        }));
    }
    Ok(entries)
}
