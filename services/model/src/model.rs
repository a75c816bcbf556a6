//! A checkpoint loaded on a device, and its revision.

use std::sync::Arc;

use tandem_checkpoint::layout::{ExpertLinears, Group};
use tandem_checkpoint::{Checkpoint, Converter, Loaded, ModelError, Progress};
use tandem_domain::Digest;
use tandem_kernels::{ARITHMETIC_VERSION, DeviceError, Dtype, HostMatrix, Ops, Weight};

use crate::weights::{TensorSource, Weights};

/// A model on a device. Nodes on one device share it.
pub struct Model<B: Ops> {
    /// What was loaded.
    pub checkpoint: Checkpoint,
    /// Names the weights, spec, tokenizer, precisions, device kind and arithmetic. Equal revisions give
    /// equal tokens and equal KV.
    pub revision: Digest,
    /// The packed weights.
    pub weights: Arc<Weights<B>>,
}

impl<B: Ops> Model<B> {
    /// Packs the checkpoint's weights on `backend`, and hashes them on the way.
    pub fn load(
        backend: &B,
        checkpoint: Checkpoint,
        progress: &Progress,
    ) -> Result<Arc<Self>, ModelError> {
        if checkpoint.spec.eagle.is_some() {
            return Err(ModelError::OnlyDraft(checkpoint.name));
        }
        Self::pack(backend, checkpoint, None, progress)
    }

    /// Loads a draft of this model, which may share its embedding table.
    pub fn load_draft(
        &self,
        backend: &B,
        draft: Checkpoint,
        progress: &Progress,
    ) -> Result<Arc<Self>, ModelError> {
        Self::pack(backend, draft.paired_with(&self.checkpoint)?, Some(&self.weights), progress)
    }

    fn pack(
        backend: &B,
        checkpoint: Checkpoint,
        target: Option<&Weights<B>>,
        progress: &Progress,
    ) -> Result<Arc<Self>, ModelError> {
        let spec = &checkpoint.spec;
        let mut converter = Converter::default();
        converter.rotates = B::ROTATES;
        let groups = checkpoint.groups();
        let mut loader = Loader {
            checkpoint: &checkpoint,
            progress,
            converter,
            done: 0,
            digests: Vec::new(),
            operands: None,
        };
        let mut weights =
            Weights::pack(backend, spec, &groups, &checkpoint.tokens, target, &mut loader)?;
        let mut digests = loader.digests;
        // Some tied checkpoints store the table twice.
        weights.output.take_if(|_| groups.fusion.is_none() && digests[0] == digests[1]);

        let arithmetic =
            format!("{} {ARITHMETIC_VERSION}, {:?} KV", backend.kind(), backend.kv_dtype());
        digests.extend([checkpoint.digest(), Digest::of("arithmetic", [arithmetic])]);
        let revision = Digest::of("revision", digests.iter().map(|digest| digest.0));
        Ok(Arc::new(Self { checkpoint, revision, weights: Arc::new(weights) }))
    }
}

struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    progress: &'a Progress,
    converter: Converter,
    done: u64,
    operands: Option<Dtype>,
    digests: Vec<Digest>,
}

impl TensorSource for Loader<'_> {
    type Error = ModelError;

    fn operands(&self) -> Dtype {
        self.operands.unwrap_or(Dtype::F32)
    }

    fn experts_weight(&self, linears: &ExpertLinears) -> Result<Weight, ModelError> {
        self.checkpoint.experts_weight(linears, &self.converter)
    }

    fn lend<T>(
        &mut self,
        group: &Group,
        pack: impl FnOnce(&[HostMatrix<'_>]) -> Result<T, DeviceError>,
    ) -> Result<T, ModelError> {
        let Checkpoint { name, weight_bytes, .. } = self.checkpoint;
        let loaded = group
            .iter()
            .map(|wanted| self.checkpoint.load(wanted, &self.converter))
            .collect::<Result<Vec<_>, _>>()?;
        let parts = Vec::from_iter(loaded.iter().map(Loaded::host));
        let ways = Vec::from_iter(parts.iter().map(|part| (part.format, part.order)));
        self.digests.push(Digest::of(&format!("{ways:?}"), parts.iter().map(|part| part.bytes)));
        self.done += parts
            .iter()
            .map(|part| (part.rows().len() * part.format.packed_bytes(part.inputs)) as u64)
            .sum::<u64>();
        if group[0].shape.len() == 2 {
            for (format, order) in ways {
                let is_alike =
                    order.is_none() && self.operands.is_none_or(|dtype| dtype == format.operands());
                self.operands = Some(if is_alike { format.operands() } else { Dtype::F32 });
            }
        }
        let packed = pack(&parts)?;
        (self.progress)(&format!("loading {name}"), self.done, *weight_bytes);
        Ok(packed)
    }
}
