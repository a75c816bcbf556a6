//! A buffer and a stream for a library that moves device memory, such as NCCL. The library never
//! sees a pool, so however it fails, it cannot write to one.

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use tandem_domain::BlockId;

use super::driver::{Memory, Stream};
use super::kv::Kv;
use crate::{DeviceError, KvStore};

/// Holds pages end to end, on the GPU of a pool. Its owner uses it for one thing at a time.
pub struct NcclStagingBuffer {
    /// First, so that it is waited for before the memory is dropped.
    stream: Stream,
    memory: Arc<Memory>,
}

fn on_gpu(store: &dyn KvStore) -> Result<&Kv, DeviceError> {
    let kv = (store.inner().unwrap_or(store) as &dyn Any).downcast_ref();
    kv.ok_or_else(|| DeviceError::Unavailable("the KV is not on a GPU".into()))
}

impl NcclStagingBuffer {
    /// With room for `bytes`, which should be no more than a few MiB or one page.
    pub fn new(beside: &dyn KvStore, bytes: usize) -> Result<Self, DeviceError> {
        let context = &on_gpu(beside)?.staging.lock().stream.context.clone();
        Ok(Self { stream: Stream::urgent(context)?, memory: Memory::new(context, bytes)? })
    }

    /// Takes in pages, and waits.
    pub fn load(
        &self,
        from: &dyn KvStore,
        layer: usize,
        blocks: &[BlockId],
    ) -> Result<(), DeviceError> {
        let kv = on_gpu(from)?;
        let staging = &mut *kv.staging.lock();
        staging.pack(kv.pages(layer), blocks)?;
        self.stream.fetch(
            &self.memory,
            &staging.stream,
            &staging.device,
            blocks.len() * kv.page_bytes(),
        )
    }

    /// Puts its pages into blocks, and waits.
    pub fn unload(
        &self,
        to: &dyn KvStore,
        layer: usize,
        blocks: &[BlockId],
    ) -> Result<(), DeviceError> {
        let kv = on_gpu(to)?;
        let staging = &mut *kv.staging.lock();
        staging.stream.fetch(
            &staging.device,
            &self.stream,
            &self.memory,
            blocks.len() * kv.page_bytes(),
        )?;
        staging.unpack(kv.pages(layer), blocks)
    }

    /// Makes the GPU current on this thread, and gives the address of the first `bytes` and the
    /// stream.
    pub fn enter(&self, bytes: usize) -> Result<[*mut c_void; 2], DeviceError> {
        self.stream.context.enter()?;
        let address = std::ptr::without_provenance_mut(self.memory.at(0, bytes) as usize);
        Ok([address, self.stream.raw.0.cast()])
    }

    /// Whether the stream has finished its work. It does not wait.
    pub fn is_idle(&self) -> Result<bool, DeviceError> {
        let context = &self.stream.context;
        // SAFETY: the stream is alive.
        match context.attempt(|| unsafe { sys::cuStreamQuery(self.stream.raw.0) }) {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => context.call("moving KV", || result).map(|()| true),
        }
    }
}
