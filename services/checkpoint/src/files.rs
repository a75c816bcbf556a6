//! Where each tensor's bytes lie in a checkpoint's files.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::slice::from_ref;

use memmap2::{Mmap, MmapOptions};
use safetensors::SafeTensors;
use tandem_kernels::Dtype;

use crate::ModelError;
use crate::source::damaged;
use crate::tiling::Tiled;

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
    /// Set if it has value heads in another order than transformers. Only [`map_part`](Self::map_part) undoes that.
    pub tiled: Option<Tiled>,
    /// Set if it has no bytes of its own, and is put together from these two tensors of a GGUF file.
    pub halves: Option<Box<[Entry; 2]>>,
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
    /// Copies some rows of a tensor of this shape to `out`.
    fn copy_rows(self, stored: &[u8], shape: &[usize], rows: Range<usize>, out: &mut [u8]) {
        let row_bytes = stored.len() / (shape[0] * self.step);
        let first = self.first + rows.start * self.step;
        if !self.is_transposed {
            let stored = stored.chunks(row_bytes).skip(first).step_by(self.step);
            return out
                .chunks_mut(row_bytes)
                .zip(stored)
                .for_each(|(to, from)| to.copy_from_slice(from));
        }
        match row_bytes / shape[1] {
            4 => Self { first, ..self }.transpose::<4>(stored, shape[1], out),
            _ => Self { first, ..self }.transpose::<2>(stored, shape[1], out),
        }
    }

    /// It reads a few stored rows at a time, which stay in the cache meanwhile.
    fn transpose<const BYTES: usize>(self, stored: &[u8], inputs: usize, out: &mut [u8]) {
        const STRIP: usize = 32;
        let stored = stored.as_chunks::<BYTES>().0;
        let columns = stored.len() / inputs;
        let rows = out.as_chunks_mut::<BYTES>().0;
        for start in (0..inputs).step_by(STRIP) {
            for (row, column) in rows.chunks_mut(inputs).zip((self.first..).step_by(self.step)) {
                for input in start..inputs.min(start + STRIP) {
                    row[input] = stored[input * columns + column];
                }
            }
        }
    }
}

/// A tensor's bytes in the host's memory.
pub enum Bytes {
    Mapped(Mmap),
    Made(Vec<u8>),
}

impl Bytes {
    /// The `pieces`, end to end. A single one is not copied.
    pub fn join(pieces: Vec<Self>) -> Self {
        <[Self; 1]>::try_from(pieces).map_or_else(
            |pieces| Self::Made(Vec::from_iter(pieces.iter().map(|piece| &**piece)).concat()),
            |[only]| only,
        )
    }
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
        Self { path: path.into(), bytes, kind, shape, view: None, tiled: None, halves: None }
    }

    /// The type of its values, unless they are quantized.
    pub fn dtype(&self) -> Option<Dtype> {
        match &*self.kind {
            "BF16" => Some(Dtype::Bf16),
            "F16" => Some(Dtype::F16),
            "F32" => Some(Dtype::F32),
            _ => None,
        }
    }

    /// Its rows, one after the other.
    pub fn map(&self) -> Result<Bytes, ModelError> {
        self.map_for(0..self.shape.first().copied().unwrap_or(1))
    }

    /// As [`map`](Self::map), where only some of its first dimension will be read. The rest may be zero.
    pub fn map_for(&self, rows: Range<usize>) -> Result<Bytes, ModelError> {
        let stored = map(&self.path, Some(self.bytes.clone()))?;
        let Some(view) = self.view else { return Ok(Bytes::Mapped(stored)) };
        let mut all = vec![0; stored.len() / view.step];
        let row_bytes = all.len() / self.shape[0];
        let out = &mut all[rows.start * row_bytes..rows.end * row_bytes];
        view.copy_rows(&stored, &self.shape, rows, out);
        Ok(Bytes::Made(all))
    }

    /// Some columns of some rows of a matrix, or of a vector's one row. The columns are whole bytes or blocks.
    pub fn map_part(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Bytes, ModelError> {
        match self.tiled {
            Some(Tiled::Rows(tiling)) => {
                let pieces = tiling.stored(rows).into_iter();
                let pieces = pieces.map(|rows| self.map_stored(rows, from_ref(&columns)));
                Ok(Bytes::join(pieces.collect::<Result<_, _>>()?))
            }
            Some(Tiled::Columns(tiling)) => self.map_stored(rows, &tiling.stored(columns)),
            Some(Tiled::Inputs(_)) | None => self.map_stored(rows, &[columns]),
        }
    }

    /// The input that each of its columns belongs to, unless they are in order once mapped.
    pub fn order(&self) -> Option<Vec<u32>> {
        if let Some(Tiled::Inputs(tiling)) = self.tiled { Some(tiling.order()) } else { None }
    }

    /// Some stored rows, with those `columns` of each end to end.
    fn map_stored(
        &self,
        rows: Range<usize>,
        columns: &[Range<usize>],
    ) -> Result<Bytes, ModelError> {
        let inputs = self.shape[self.shape.len() - 1];
        let stored_rows = self.shape.iter().product::<usize>() / inputs;
        let row_bytes = self.bytes.len() / self.view.map_or(1, |view| view.step) / stored_rows;
        let bytes = rows.start * row_bytes..rows.end * row_bytes;
        let whole_rows = match self.view {
            None => {
                let start = self.bytes.start;
                Bytes::Mapped(map(&self.path, Some(start + bytes.start..start + bytes.end))?)
            }
            Some(_) if self.shape.len() == 1 => self.map()?,
            Some(_) => Bytes::Made(self.map_for(rows)?[bytes].into()),
        };
        if columns[0].len() == inputs {
            return Ok(whole_rows);
        }
        let offset = |column| column * row_bytes / inputs;
        let parts = whole_rows.chunks(row_bytes).flat_map(|row| {
            columns.iter().map(move |part| &row[offset(part.start)..offset(part.end)])
        });
        Ok(Bytes::Made(Vec::from_iter(parts).concat()))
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
