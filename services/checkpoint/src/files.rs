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
    /// Set if its bytes are not its rows, one after the other.
    pub view: Option<View>,
}

/// Where a tensor's rows lie in bytes that it shares with another.
#[derive(Clone, Copy)]
pub struct View {
    /// Whether its rows are stored as columns.
    pub is_transposed: bool,
    /// Its first row among the stored ones, and how far apart its rows are.
    pub first: usize,
    pub step: usize,
}

impl View {
    fn rows(self, stored: &[u8], shape: &[usize]) -> Vec<u8> {
        let row_bytes = stored.len() / (shape[0] * self.step);
        if !self.is_transposed {
            let rows = stored.chunks(row_bytes).skip(self.first).step_by(self.step);
            return Vec::from_iter(rows).concat();
        }
        match row_bytes / shape[1] {
            4 => self.transpose::<4>(stored, shape[1]),
            _ => self.transpose::<2>(stored, shape[1]),
        }
    }

    /// It reads a few stored rows at a time, which stay in the cache meanwhile.
    fn transpose<const BYTES: usize>(self, stored: &[u8], inputs: usize) -> Vec<u8> {
        const STRIP: usize = 32;
        let stored = stored.as_chunks::<BYTES>().0;
        let columns = stored.len() / inputs;
        let mut rows = vec![[0; BYTES]; stored.len() / self.step];
        for start in (0..inputs).step_by(STRIP) {
            for (row, column) in rows.chunks_mut(inputs).zip((self.first..).step_by(self.step)) {
                for input in start..inputs.min(start + STRIP) {
                    row[input] = stored[input * columns + column];
                }
            }
        }
        rows.into_flattened()
    }
}

/// A tensor's bytes in the host's memory.
pub enum Bytes {
    Mapped(Mmap),
    Made(Vec<u8>),
}

impl std::ops::Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(map) => map,
            Self::Made(bytes) => bytes,
        }
    }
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
    /// A tensor that has these bytes to itself.
    pub fn new(path: &Path, bytes: Range<usize>, kind: String, shape: Vec<usize>) -> Self {
        Self { path: path.into(), bytes, kind, shape, view: None }
    }

    /// Its rows, one after the other.
    pub fn map(&self) -> Result<Bytes, ModelError> {
        let stored = map(&self.path, Some(self.bytes.clone()))?;
        Ok(match self.view {
            Some(view) => Bytes::Made(view.rows(&stored, &self.shape)),
            None => Bytes::Mapped(stored),
        })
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
            (name, Entry::new(path, bytes, kind, info.shape.clone()))
        }));
    }
    Ok(entries)
}
