//! What the layers of one forward pass share.

use tandem_kernels::{DeviceError, Ops};

use crate::kv_pools::KvPools;

pub struct Pass<'a, B: Ops> {
    pub backend: &'a B,
    pub pools: &'a KvPools<B>,
    pub angles: &'a B::Rows,
    /// A layer whose output nothing reads, so that it only has to write its KV or its state.
    pub kv_only_layer: Option<usize>,
    /// Called with each layer as soon as that write is queued.
    pub on_kv_write: &'a mut dyn FnMut(usize) -> Result<(), DeviceError>,
}

impl<B: Ops> Pass<'_, B> {
    /// Reports that a layer has queued the write of its KV or its state. Returns whether its output is wanted too.
    pub fn end_write(&mut self, layer: usize) -> Result<bool, DeviceError> {
        (self.on_kv_write)(layer)?;
        Ok(self.kv_only_layer != Some(layer))
    }
}
