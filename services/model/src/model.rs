//! A checkpoint loaded on a device, and its revision.

use std::sync::Arc;

use tandem_domain::Digest;
use tandem_kernels::{ARITHMETIC_VERSION, Backend, DeviceError, HostMatrix};

use crate::layout::{Group, Groups};
use crate::weights::Supply;
use crate::{Checkpoint, ModelError, Progress, Weights};

/// A model on a device. Nodes on one device share it.
pub struct Model<B: Backend> {
    /// What was loaded.
    pub checkpoint: Checkpoint,
    /// Names the weights, config, tokenizer, device kind and arithmetic. Equal revisions give
    /// equal tokens and equal KV.
    pub revision: Digest,
    /// The packed weights.
    pub weights: Arc<Weights<B>>,
}

impl<B: Backend> Model<B> {
    /// Packs the checkpoint's weights on `backend`, and hashes them on the way.
    pub fn load(
        backend: &B,
        checkpoint: Checkpoint,
        progress: &Progress,
    ) -> Result<Arc<Self>, ModelError> {
        let Checkpoint { config, tensors, .. } = &checkpoint;
        let groups = Groups::new(config, checkpoint.has_own_output());
        let shapes = groups.shapes(|wanted| tensors.dtype(wanted));
        let mut loader = Loader { checkpoint: &checkpoint, progress, done: 0, digests: Vec::new() };
        let mut weights = Weights::pack(backend, config, (&groups, &shapes), &mut loader)?;
        let mut digests = loader.digests;
        // Some tied checkpoints store the table twice.
        weights.output.take_if(|_| digests[0] == digests[1]);

        let arithmetic = format!("{} {ARITHMETIC_VERSION}, bf16 KV", backend.kind());
        digests.extend([checkpoint.digest(), Digest::of("arithmetic", [arithmetic])]);
        let revision = Digest::of("revision", digests.iter().map(|digest| digest.0));
        Ok(Arc::new(Self { checkpoint, revision, weights: Arc::new(weights) }))
    }
}

struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    progress: &'a Progress,
    done: u64,
    digests: Vec<Digest>,
}

impl Supply for Loader<'_> {
    type Error = ModelError;

    fn lend<T>(
        &mut self,
        group: &Group,
        pack: impl FnOnce(&[HostMatrix<'_>]) -> Result<T, DeviceError>,
    ) -> Result<T, ModelError> {
        let Checkpoint { name, tensors, weight_bytes, .. } = self.checkpoint;
        let packed = tensors.with(group, |parts| {
            let precision = format!("{:?} weights", parts[0].dtype);
            self.digests.push(Digest::of(&precision, parts.iter().map(|part| part.bytes)));
            self.done += parts.iter().map(|part| part.bytes.len() as u64).sum::<u64>();
            pack(parts)
        })??;
        (self.progress)(&format!("loading {name}"), self.done, *weight_bytes);
        Ok(packed)
    }
}
