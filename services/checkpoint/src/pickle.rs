//! Where the tensors of a file from `torch.save` lie. Its pickle is only parsed, never run.

use std::error::Error;
use std::io::{BufReader, Cursor};
use std::path::Path;

use candle_core::pickle::{Object, Stack};
use zip::{CompressionMethod, ZipArchive};

use crate::ModelError;
use crate::files::{self, Entries, Entry};
use crate::source::damaged;

pub fn entries(path: &Path) -> Result<Entries, ModelError> {
    let bytes = files::map(path, None)?;
    // The parser takes the lengths of a pickle's tuples on trust.
    let listed = std::panic::catch_unwind(|| list(path, &bytes).map_err(|error| error.to_string()));
    listed.unwrap_or(Err("it is no state dict".into())).map_err(|cause| damaged(path, cause))
}

fn list(path: &Path, bytes: &[u8]) -> Result<Entries, Box<dyn Error>> {
    let mut archive = ZipArchive::new(Cursor::new(bytes))?;
    let index = archive.file_names().flatten().find(|name| name.ends_with("/data.pkl"));
    let index = index.ok_or("it has no data.pkl")?.into_owned();
    let mut stack = Stack::empty();
    stack.read_loop(&mut BufReader::new(archive.by_name(&index)?))?;
    let Object::Dict(items) = stack.finalize()? else { return Err("it is no state dict".into()) };
    let folder = Path::new(index.trim_end_matches(".pkl"));
    let mut entries = Entries::new();
    // Tensors of a type that the parser lacks, such as truth values, are none that a model needs.
    let tensors =
        items.into_iter().filter_map(|(name, item)| item.into_tensor_info(name, folder).ok()?);
    for tensor in tensors {
        let stored = archive.by_name(&tensor.path)?;
        let layout = &tensor.layout;
        let len =
            layout.dims().iter().fold(tensor.dtype.size_in_bytes(), |n, d| n.saturating_mul(*d));
        let is_plain = stored.compression() == CompressionMethod::Stored
            && layout.is_contiguous()
            && layout.start_offset().saturating_add(len) as u64 <= stored.size();
        let start = stored.data_start().filter(|_| is_plain);
        let start = start.ok_or(format!("{} is not stored in one piece", tensor.name))? as usize;
        let start = start + layout.start_offset();
        let kind = format!("{:?}", tensor.dtype);
        let shape = layout.dims().into();
        entries.insert(tensor.name, Entry::new(path, start..start + len, kind, shape));
    }
    Ok(entries)
}
