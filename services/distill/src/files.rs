//! Files that a kill leaves either whole or as they were.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError};
use tandem_kernels::math::to_bf16;

use crate::{Error, Result};

/// Blames `path`.
pub fn at(path: &Path) -> impl FnOnce(io::Error) -> Error {
    |cause| Error::File { path: path.into(), cause }
}

pub fn damaged<E: ToString>(path: &Path) -> impl FnOnce(E) -> Error {
    |cause| Error::Damaged { path: path.into(), cause: cause.to_string() }
}

/// A tensor as a file has it.
pub struct Stored {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Stored {
    pub fn new<T: bytemuck::Pod>(name: &str, dtype: Dtype, values: &[T]) -> Self {
        let bytes = bytemuck::cast_slice(values).into();
        Self { name: name.into(), dtype, shape: vec![values.len()], bytes }
    }

    pub fn bf16(name: &str, shape: &[usize], values: &[f32]) -> Self {
        let halves = Vec::from_iter(values.iter().copied().map(to_bf16));
        Self { shape: shape.into(), ..Self::new(name, Dtype::BF16, &halves) }
    }
}

/// Writes by way of a file at `scratch`, which is on the same disk.
pub struct Writer {
    pub scratch: PathBuf,
}

impl Writer {
    pub fn bytes(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let write = || {
            fs::write(&self.scratch, bytes)?;
            File::open(&self.scratch)?.sync_data()?;
            fs::rename(&self.scratch, path)
        };
        write().inspect_err(|_| _ = fs::remove_file(&self.scratch)).map_err(at(path))
    }

    pub fn tensors(&self, path: &Path, tensors: &[Stored]) -> Result<()> {
        let serialize = || -> Result<_, SafeTensorError> {
            let views = tensors.iter().map(|Stored { name, dtype, shape, bytes }| {
                TensorView::new(*dtype, shape.clone(), bytes).map(|view| (name, view))
            });
            // transformers asks for this mark.
            let marks = [("format".into(), "pt".into())].into();
            safetensors::serialize(views.collect::<Result<Vec<_>, _>>()?, Some(marks))
        };
        self.bytes(path, &serialize().map_err(candle_core::Error::wrap)?)
    }
}
