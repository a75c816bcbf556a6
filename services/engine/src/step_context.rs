//! What the target and the proposer share in a step: a queue on the device, a batch and the sampler's state.

use std::collections::HashMap;
use std::ops::Range;

use tandem_domain::{Sampled, SeqId};
use tandem_kernels::{Batch, DeviceError, Ops};
use tandem_model::Transformer;

use crate::LogitsProcessor;
use crate::device_arbiter::DeviceLease;

pub struct StepContext<B: Ops> {
    /// This runner's own queue on the models' device.
    pub backend: B,
    pub lease: DeviceLease,
    pub sampled: B::SampledTokens,
    pub batch: Batch,
    /// For the sequences whose logits are changed.
    pub processors: HashMap<SeqId, LogitsProcessor>,
}

impl<B: Ops> StepContext<B> {
    /// Starts a pass over the batch, and calls `on_layer` with each layer whose KV is stored meanwhile.
    /// Returns the other layers, which are stored once the device has finished.
    pub fn forward(
        &mut self,
        model: &mut Transformer<B>,
        mut on_layer: impl FnMut(usize),
    ) -> Result<Range<usize>, DeviceError> {
        let Self { backend, lease, sampled, batch, .. } = self;
        if batch.feeds().is_empty() {
            return Ok(0..0);
        }
        lease.acquire();
        let reported = model.forward(backend, batch, sampled, |layer| {
            on_layer(layer);
            lease.acquire();
        })?;
        Ok(reported..model.kv_layers().len())
    }

    /// Waits for the device, and divides the sampled tokens into runs of these lengths.
    pub fn read_sampled(
        &self,
        counts: impl Iterator<Item = usize> + Clone,
    ) -> Result<Vec<Vec<Sampled>>, DeviceError> {
        let mut sampled =
            self.backend.read_sampled(&self.sampled, counts.clone().sum())?.into_iter();
        Ok(counts.map(|count| sampled.by_ref().take(count).collect()).collect())
    }
}
