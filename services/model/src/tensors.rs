//! The tensors in a checkpoint's safetensors files.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use candle_core::DType;
use candle_core::safetensors::MmapedSafetensors;
use tandem_kernels::{Dtype, HostMatrix};

use crate::ModelError;
use crate::source::damaged;

/// A tensor that the config calls for.
pub struct Wanted {
    pub name: String,
    pub shape: Vec<usize>,
}

#[derive(Clone)]
struct Entry {
    file: usize,
    dtype: Result<Dtype, String>,
    shape: Vec<usize>,
}

/// What the headers of the files list.
#[derive(Clone)]
pub struct Tensors {
    model: String,
    files: Vec<PathBuf>,
    entries: HashMap<String, Entry>,
}

/// Maps a file and checks its header against its length.
fn map(path: &Path) -> Result<MmapedSafetensors, ModelError> {
    std::fs::File::open(path)
        .map_err(|cause| ModelError::Unreadable { path: path.into(), cause })?;
    #[allow(unsafe_code, reason = "candle maps the file, which saves a copy of every weight")]
    // SAFETY: the mapping is read-only and lasts only while one weight is packed. Rewriting a
    // checkpoint while it loads is not supported.
    let mapped = unsafe { MmapedSafetensors::new(path) };
    mapped.map_err(|error| damaged(path, root_cause(&error)))
}

fn root_cause(error: &candle_core::Error) -> String {
    use candle_core::Error::{WithBacktrace, WithPath};
    match error {
        WithPath { inner, .. } | WithBacktrace { inner, .. } => root_cause(inner),
        error => error.to_string(),
    }
}

impl Tensors {
    pub fn open(model: &str, files: Vec<PathBuf>) -> Result<Self, ModelError> {
        let mut entries = HashMap::new();
        for (file, path) in files.iter().enumerate() {
            for (name, view) in map(path)?.tensors() {
                let dtype = match DType::try_from(view.dtype()) {
                    Ok(DType::BF16) => Ok(Dtype::Bf16),
                    Ok(DType::F16) => Ok(Dtype::F16),
                    Ok(DType::F32) => Ok(Dtype::F32),
                    _ => Err(format!("{:?}", view.dtype())),
                };
                entries.insert(name, Entry { file, dtype, shape: view.shape().into() });
            }
        }
        Ok(Self { model: model.into(), files, entries })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    fn entry(&self, wanted: &Wanted) -> Result<(usize, Dtype), ModelError> {
        let (Wanted { name, shape }, model) = (wanted, self.model.clone());
        match self.entries.get(name) {
            None => {
                Err(ModelError::Inconsistent { model, what: format!("it has no tensor {name}") })
            }
            Some(Entry { dtype: Err(dtype), .. }) => {
                Err(ModelError::Unsupported { model, what: format!("{dtype} for {name}") })
            }
            Some(entry) if entry.shape != *shape => {
                let what =
                    format!("{name} is {:?}, but config.json makes it {shape:?}", entry.shape);
                Err(ModelError::Inconsistent { model, what })
            }
            Some(Entry { file, dtype: Ok(dtype), .. }) => Ok((*file, *dtype)),
        }
    }

    /// The precision of a tensor that has been checked.
    pub fn dtype(&self, wanted: &Wanted) -> Dtype {
        self.entry(wanted).expect("opening a checkpoint checks its tensors").1
    }

    /// Checks that the tensors are there, with their shapes and in one precision, and returns
    /// their size in bytes.
    pub fn check(&self, group: &[Wanted]) -> Result<u64, ModelError> {
        let (_, dtype) = self.entry(&group[0])?;
        let mut bytes = 0;
        for wanted in group {
            if self.entry(wanted)?.1 != dtype {
                let what =
                    format!("different precisions for {} and {}", group[0].name, wanted.name);
                return Err(ModelError::Unsupported { model: self.model.clone(), what });
            }
            bytes += (wanted.shape.iter().product::<usize>() * dtype.bytes()) as u64;
        }
        Ok(bytes)
    }

    /// Lends the tensors to `read`. They are unmapped afterwards, so that a checkpoint is never
    /// resident twice.
    pub fn with<R>(
        &self,
        group: &[Wanted],
        read: impl FnOnce(&[HostMatrix<'_>]) -> R,
    ) -> Result<R, ModelError> {
        let mut mapped = Vec::new();
        for wanted in group {
            let (file, dtype) = self.entry(wanted)?;
            mapped.push((map(&self.files[file])?, &self.files[file], dtype));
        }
        let mut matrices = Vec::new();
        for (Wanted { name, shape }, (file, path, dtype)) in group.iter().zip(&mapped) {
            let view = file.get(name).map_err(|error| damaged(path, root_cause(&error)))?;
            matrices.push(HostMatrix {
                dtype: *dtype,
                inputs: shape[shape.len() - 1],
                bytes: view.data(),
            });
        }
        Ok(read(&matrices))
    }
}
