//! A checkpoint loaded on a device, and its revision.

use std::sync::Arc;

use tandem_checkpoint::layout::{ExpertLinears, Group};
use tandem_checkpoint::{Checkpoint, Converter, Loaded, ModelError, Progress, Rank, Sharding};
use tandem_domain::Digest;
use tandem_kernels::{
    ARITHMETIC_VERSION, DeviceError, Dtype, HostMatrix, Ops, Weight, side_by_side,
};

use crate::digest::TensorHash;
use crate::weights::{TensorSource, Weights};

/// A model on one device, or divided among several. Nodes on the same devices share it.
pub struct Model<B: Ops> {
    /// What was loaded.
    pub checkpoint: Checkpoint,
    /// Names the weights, spec, tokenizer, precisions, device kind and arithmetic, but not the width. Equal
    /// revisions give equal tokens and equal KV.
    pub revision: Digest,
    /// Each rank's packed weights.
    pub weights: Vec<Arc<Weights<B>>>,
    /// The bytes that each rank has loaded.
    pub weight_bytes: Vec<u64>,
}

impl<B: Ops> Model<B> {
    /// Packs the checkpoint's weights on `backend`, and hashes them on the way.
    pub fn load(
        backend: &B,
        checkpoint: Checkpoint,
        progress: &Progress,
    ) -> Result<Arc<Self>, ModelError> {
        Self::load_on_ranks(std::slice::from_ref(backend), checkpoint, progress)
    }

    /// Has each of the `backends` read and pack its shard of a target.
    pub fn load_on_ranks(
        backends: &[B],
        checkpoint: Checkpoint,
        progress: &Progress,
    ) -> Result<Arc<Self>, ModelError> {
        if checkpoint.spec.speculator.is_some() {
            return Err(ModelError::OnlyDraft(checkpoint.name));
        }
        let sharding = checkpoint.target_sharding(backends.len(), B::SUMS_PARTIALS)?;
        Self::pack(backends, checkpoint, sharding, None, progress)
    }

    /// Loads a draft of this model on the same `backends`. It may share the target's embedding table.
    pub fn load_draft(
        &self,
        backends: &[B],
        draft: Checkpoint,
        progress: &Progress,
    ) -> Result<Arc<Self>, ModelError> {
        let draft = draft.paired_with(&self.checkpoint)?;
        let sharding = draft.draft_sharding(backends.len())?;
        Self::pack(backends, draft, sharding, Some(self), progress)
    }

    fn pack(
        backends: &[B],
        checkpoint: Checkpoint,
        sharding: Sharding,
        target: Option<&Self>,
        progress: &Progress,
    ) -> Result<Arc<Self>, ModelError> {
        let mut converter = Converter::default();
        converter.rotates = B::ROTATES;
        if backends.len() > 1 {
            // A rank's thread may be bound to one NUMA node.
            converter.start()?;
        }
        let part = if backends.len() > 1 { "each rank's part of " } else { "" };
        let task = format!("loading {part}{}", checkpoint.name);
        let load_rank = |(backend, rank): (&B, Rank)| {
            backend.bind_thread();
            let mut loader = Loader {
                checkpoint: &checkpoint,
                progress: (rank.index == 0).then_some((progress, &task)),
                converter: &converter,
                total: checkpoint.rank_weight_bytes(rank)?,
                done: 0,
                hashes: Vec::new(),
                operands: None,
            };
            let groups = checkpoint.groups().of_rank(rank);
            let target = target.map(|target| &*target.weights[rank.index]);
            let tokens = &checkpoint.tokens;
            let weights =
                Weights::pack(backend, &checkpoint.spec, &groups, tokens, target, &mut loader)?;
            Ok::<_, ModelError>(LoadedRank { weights, hashes: loader.hashes, bytes: loader.done })
        };
        let ranks = side_by_side(backends.iter().zip(sharding.ranks()), load_rank);
        let mut ranks = ranks.into_iter().collect::<Result<Vec<_>, _>>()?;
        let mut hashes = ranks[0].hashes.clone();
        for rank in &ranks[1..] {
            hashes.iter_mut().zip(&rank.hashes).for_each(|(sum, part)| sum.add(part));
        }
        // Some tied checkpoints store the table twice.
        if checkpoint.spec.speculator.is_none() && hashes[0] == hashes[1] {
            ranks.iter_mut().for_each(|rank| rank.weights.output = None);
        }

        let backend = &backends[0];
        let arithmetic =
            format!("{} {ARITHMETIC_VERSION}, {:?} KV", backend.kind(), backend.kv_dtype());
        let others = [checkpoint.digest(), Digest::of("arithmetic", [arithmetic])];
        let digests = hashes.iter().map(TensorHash::digest).chain(others);
        let revision = Digest::of("revision", digests.map(|digest| digest.0));
        let weight_bytes = ranks.iter().map(|rank| rank.bytes).collect();
        let weights = ranks.into_iter().map(|rank| Arc::new(rank.weights)).collect();
        Ok(Arc::new(Self { checkpoint, revision, weights, weight_bytes }))
    }
}

struct LoadedRank<B: Ops> {
    weights: Weights<B>,
    hashes: Vec<TensorHash>,
    bytes: u64,
}

/// Reads one rank's tensors.
struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    /// With the name of the task. Only the first rank reports.
    progress: Option<(&'a Progress, &'a str)>,
    converter: &'a Converter,
    total: u64,
    done: u64,
    operands: Option<Dtype>,
    hashes: Vec<TensorHash>,
}

impl TensorSource for Loader<'_> {
    type Error = ModelError;

    fn operands(&self) -> Dtype {
        self.operands.unwrap_or(Dtype::F32)
    }

    fn experts_weight(&self, linears: &ExpertLinears) -> Result<Weight, ModelError> {
        self.checkpoint.experts_weight(linears, self.converter)
    }

    fn lend<T>(
        &mut self,
        group: &Group,
        pack: impl FnOnce(&[HostMatrix<'_>]) -> Result<T, DeviceError>,
    ) -> Result<T, ModelError> {
        let loaded = group
            .iter()
            .map(|wanted| self.checkpoint.load(wanted, self.converter))
            .collect::<Result<Vec<_>, _>>()?;
        let parts = Vec::from_iter(loaded.iter().map(Loaded::host));
        let named = Vec::from_iter(group.iter().zip(parts.iter().copied()));
        self.hashes.extend(
            named.chunk_by(|a, b| a.0.name == b.0.name && a.0.runs == b.0.runs).map(TensorHash::of),
        );
        self.done += parts
            .iter()
            .map(|part| (part.rows().len() * part.format.packed_bytes(part.inputs)) as u64)
            .sum::<u64>();
        if group[0].shape.len() == 2 {
            for &HostMatrix { format, order, .. } in &parts {
                let is_alike =
                    order.is_none() && self.operands.is_none_or(|dtype| dtype == format.operands());
                self.operands = Some(if is_alike { format.operands() } else { Dtype::F32 });
            }
        }
        let packed = pack(&parts)?;
        if let Some((progress, task)) = self.progress {
            progress(task, self.done, self.total);
        }
        Ok(packed)
    }
}
