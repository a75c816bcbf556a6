//! The forward pass over a batch: embedding, decoder layers, logits and sampling.

use std::collections::BTreeSet;
use std::sync::Arc;

use tandem_checkpoint::{ModelSpec, Rank, SpeculatorKind};
use tandem_domain::{BlockId, Blocks, Sampler, TokenId};
use tandem_kernels::{
    Batch, CommunicatorOf, DeviceError, Feed, KvStore, LEAVES, Ops, Recurrence, RowSet, Slot,
    SlotList, Transport,
};

use crate::Weights;
use crate::block_draft::BlockDraft;
use crate::decoder::Buffers;
use crate::eagle::EagleDraft;
use crate::ffn::FfnPass;
use crate::kv_pools::{KvBlocks, KvLayer, KvPools, PoolKind};
use crate::parallel::{Allocator, OwnColumns};
use crate::pass::Pass;
use crate::speculator::{self, AuxHiddenStates};

/// How hidden states pass from a target to its draft.
pub enum Link<'a, B: Ops> {
    /// They do not.
    None,
    /// This model keeps those of these [auxiliary layers](tandem_checkpoint::SpeculatorSpec::aux_hidden_layers), in a
    /// pool beside its KV.
    Keeps(&'a [usize]),
    /// This model reads them from such a pool.
    Reads(Arc<B::Kv>),
}

/// What a model has room for.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The most rows in a batch.
    pub rows: usize,
    /// The sizes of its pools.
    pub blocks: KvBlocks,
}

/// How the host gives a pass to the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Submission {
    /// A layer at a time, unless the pass is short and samples.
    Paced,
    /// Whole, with no wait for the device.
    Whole,
}

/// One rank of a model, with a KV pool and all the buffers of a step, allocated once. All ranks of a group
/// make the same calls, each on a thread of its own, and each samples the same tokens.
pub struct Transformer<B: Ops> {
    weights: Arc<Weights<B>>,
    /// Absent in a group of one rank.
    communicator: Option<CommunicatorOf<B>>,
    /// Ids from here on are never sampled.
    vocab: usize,
    /// The most rows in a batch.
    rows: usize,
    pools: KvPools<B>,
    angles: B::Rows,
    hidden: B::Rows,
    buffers: Buffers<B>,
    /// The hidden states of the rows that sample.
    sampled_hidden: B::Rows,
    logits: B::Rows,
    logit_columns: OwnColumns<B>,
    aux_states: Option<AuxHiddenStates<B>>,
    eagle: Option<EagleDraft<B>>,
    block_draft: Option<BlockDraft<B>>,
}

impl<B: Ops> Transformer<B> {
    /// Prepares a whole model for batches of up to `rows` rows over a pool of `blocks`, which sample among the ids
    /// below `vocab` into `sampled`.
    pub fn new(
        backend: &B,
        weights: Arc<Weights<B>>,
        vocab: usize,
        rows: usize,
        blocks: Blocks,
        sampled: &mut B::SampledTokens,
    ) -> Result<Self, DeviceError> {
        let recurrent = weights.spec.recurrent_pools(blocks);
        let capacity = Capacity { rows, blocks: KvBlocks { recurrent, ..KvBlocks::whole(blocks) } };
        Self::of_rank(backend, None, weights, vocab, Link::None, capacity, sampled)
    }

    /// Prepares a rank of a model, which may record hidden states or read them.
    pub fn of_rank(
        backend: &B,
        communicator: Option<&CommunicatorOf<B>>,
        weights: Arc<Weights<B>>,
        vocab: usize,
        link: Link<'_, B>,
        Capacity { rows, blocks }: Capacity,
        sampled: &mut B::SampledTokens,
    ) -> Result<Self, DeviceError> {
        assert_eq!(communicator.map_or(1, |all| all.width()), weights.rank.sharding.width);
        let allocator = &Allocator { backend, communicator, rank: weights.rank, rows };
        let spec = &weights.spec;
        let context = spec.context.min(blocks.whole.tokens());
        let rotary_dim = spec.rotary_dim();
        let mut aux_states = None;
        let mut eagle = None;
        let mut block_draft = None;
        match (link, &weights.speculator) {
            (Link::None | Link::Keeps([]), None) => {}
            (Link::Keeps(layers), None) => {
                aux_states =
                    Some(AuxHiddenStates::new(allocator, layers, spec.hidden_size, blocks.whole)?);
            }
            (Link::Reads(states), Some(own)) => {
                let own = Arc::clone(own);
                match own.spec.kind {
                    SpeculatorKind::Eagle(_) | SpeculatorKind::Mtp(_) => {
                        eagle =
                            Some(EagleDraft::new(allocator, spec, own, states, weights.outputs)?);
                    }
                    SpeculatorKind::Block(spec) => {
                        block_draft =
                            Some(BlockDraft::new(allocator, spec, own, states, weights.outputs)?);
                    }
                }
            }
            _ => panic!("speculators read states, and no other model does"),
        }
        let logit_columns = match weights.speculator {
            Some(_) => OwnColumns::ALL,
            None => allocator.output_columns(weights.outputs)?,
        };
        let mut transformer = Self {
            communicator: communicator.cloned(),
            logit_columns,
            aux_states,
            eagle,
            block_draft,
            pools: KvPools::new(allocator, spec, blocks, context)?,
            angles: backend.upload(&spec.rope.angles(rotary_dim, context), rotary_dim)?,
            hidden: backend.rows(rows, spec.hidden_size)?,
            buffers: Buffers::new(allocator, spec, blocks, weights.operands)?,
            sampled_hidden: backend.rows(rows, spec.hidden_size)?,
            logits: backend.rows(rows, weights.logits())?,
            vocab: vocab.min(weights.logits()),
            rows,
            weights,
        };
        transformer.build_graphs(backend, sampled)?;
        Ok(transformer)
    }

    /// Bytes that a rank's buffers take at most for each row of a step, apart from the backend's own.
    pub fn row_bytes(spec: &ModelSpec, rank: Rank) -> usize {
        let own = 2 * spec.hidden_size + spec.vocab_size;
        let mut row = own + Buffers::<B>::row_values(spec, rank) + speculator::row_values(spec);
        let width = rank.sharding.width;
        if width > 1 {
            // Whatever is gathered has a shard, and room for all ranks' shards on their way.
            let mixed = spec.layers.iter().map(|layer| layer.mixer.output_width());
            let inputs =
                BTreeSet::from_iter(mixed).iter().sum::<usize>() + spec.active_intermediate_size();
            row += (inputs + 3 * spec.hidden_size + spec.vocab_size) * (width + 2) / width;
        }
        if rank.sharding.sums_partials() {
            row += LEAVES / width * spec.hidden_size;
        }
        row * size_of::<f32>()
    }

    /// Bytes that a rank's buffers take at most, apart from its pool.
    pub fn bytes(backend: &B, spec: &ModelSpec, rank: Rank, rows: usize) -> u64 {
        let heads = rank.step_heads(spec);
        let padded = backend.graph_rows().iter().find(|padded| **padded >= rows).unwrap_or(&rows);
        let step_bytes = |vocab| backend.step_bytes(rows, spec.context, heads, vocab);
        // A pool of windows has a step of its own, and a null block.
        let of_windows =
            spec.freed_window().map_or(0, |_| step_bytes(0) + rank.block_bytes(spec, backend));
        let recurrent = spec.recurrent_bytes(rank).map_or(0, |bytes| bytes.least());
        (Self::row_bytes(spec, rank) * padded + recurrent) as u64
            + step_bytes(spec.vocab_size)
            + of_windows
    }

    /// It samples among the ids below this.
    pub fn vocab(&self) -> usize {
        self.vocab
    }

    /// The KV pool that keeps all tokens.
    pub fn kv(&self) -> &Arc<B::Kv> {
        &self.pools.whole.kv
    }

    /// The KV pool that keeps only windows. With one, each sequence of a batch needs a table in it.
    pub fn window_kv(&self) -> Option<&Arc<B::Kv>> {
        self.pools.windows.as_ref().map(|pool| &pool.kv)
    }

    /// The pool of snapshots of recurrent state. With one, each sequence of a batch needs a recurrence.
    pub fn snapshots(&self) -> Option<&Arc<B::Kv>> {
        self.pools.snapshots.as_ref()
    }

    /// Where each decoder layer keeps its KV or its state.
    pub fn kv_layers(&self) -> &[KvLayer] {
        &self.pools.layers
    }

    /// The pool of the states that it keeps, with a layer for each auxiliary layer. Each pass writes to the
    /// batch's [kept](SlotList::Kept) slots.
    pub fn states(&self) -> Option<&Arc<B::Kv>> {
        self.aux_states.as_ref().map(|states| &states.pool)
    }

    /// The logits of the latest pass that sampled, a row for each sampled token.
    pub fn logits(&self) -> &B::Rows {
        &self.logits
    }

    /// For each token that a block draft sampled in its latest pass, the logit of its acceptance, if it estimates that.
    pub fn confidence(&self) -> Option<&B::Rows> {
        self.block_draft.as_ref()?.confidence()
    }

    /// Starts one pass over `batch`, and its sampling. See [`Self::start_layers`].
    pub fn forward(
        &mut self,
        backend: &B,
        batch: &Batch,
        sampled: &mut B::SampledTokens,
        stored: impl FnMut(usize) -> Result<(), DeviceError>,
    ) -> Result<usize, DeviceError> {
        let reported = self.start_layers(backend, batch, sampled, Submission::Paced, stored)?;
        self.start_sampling(backend, batch, sampled)?;
        Ok(reported)
    }

    /// Starts the decoder layers of a pass. A block draft's batch either has [blocks](Batch::set_block)
    /// whose last rows all sample, or samples nothing and stores the KV of its rows' [states](SlotList::Target).
    ///
    /// If the pass goes a layer at a time, `stored` is called with each layer once its KV is in every rank's pool,
    /// while later ones compute. Returns how many layers were reported. The others are stored once all ranks have
    /// finished.
    pub fn start_layers(
        &mut self,
        backend: &B,
        batch: &Batch,
        sampled: &B::SampledTokens,
        submission: Submission,
        mut stored: impl FnMut(usize) -> Result<(), DeviceError>,
    ) -> Result<usize, DeviceError> {
        let samples = !batch.sample_requests().is_empty();
        if self.block_draft.is_some() && !samples {
            self.store_context(backend, batch)?;
            backend.submit();
            return Ok(0);
        }
        let is_short = backend.graph_rows().last() >= Some(&batch.feeds().len());
        let is_whole = submission == Submission::Whole || (samples && is_short);
        let communicator = self.communicator.clone();
        // Another rank's KV is known to be stored once a collective that follows it has ended.
        let lag = B::LEAD + usize::from(communicator.is_some());
        let mut reported = 0;
        self.layers(backend, batch, sampled, |layer| {
            if !is_whole {
                backend.wait(B::LEAD)?;
                communicator.iter().try_for_each(|communicator| communicator.check())?;
                let end = (layer + 1).saturating_sub(lag);
                (reported..end).try_for_each(&mut stored)?;
                reported = end;
            }
            Ok(())
        })?;
        backend.submit();
        Ok(reported)
    }

    /// Gives the pass whose layers were started last the logits edits that its batch has gained since.
    pub fn stage_logits_edits(&mut self, backend: &B, batch: &Batch) {
        backend.stage(batch, &mut self.pools.whole.step);
    }

    /// Starts the logits and the sampling of the pass whose layers were started last.
    pub fn start_sampling(
        &mut self,
        backend: &B,
        batch: &Batch,
        sampled: &mut B::SampledTokens,
    ) -> Result<(), DeviceError> {
        if batch.sample_requests().is_empty() {
            return Ok(());
        }
        self.sample(backend, batch, sampled, || {
            backend.submit();
            Ok(())
        })
    }

    /// Starts the batch's [moves](Ops::move_slots) in one of its pools.
    pub fn move_slots(&mut self, backend: &B, kind: PoolKind, batch: &Batch) {
        let KvPools { whole, windows, .. } = &mut self.pools;
        let pool = windows.as_mut().filter(|_| kind == PoolKind::Windows).unwrap_or(whole);
        let states = self.aux_states.as_ref().filter(|_| kind == PoolKind::States);
        backend.stage(batch, &mut pool.step);
        backend.move_slots(&pool.step, states.map_or(&pool.kv, |states| &states.pool));
        backend.submit();
    }

    /// Starts to store the snapshots of a batch whose recurrences have no rows.
    pub fn store_snapshots(&mut self, backend: &B, batch: &Batch) {
        let buffers = self.buffers.mixer.delta.as_mut().expect("the model has recurrent state");
        backend.stage(batch, &mut self.pools.whole.step);
        buffers.store_snapshots(backend, &self.pools);
        backend.submit();
    }

    /// Builds a CUDA graph for whole passes of every size, on a backend that has graphs.
    pub fn build_graphs(
        &mut self,
        backend: &B,
        sampled: &mut B::SampledTokens,
    ) -> Result<(), DeviceError> {
        let communicator = self.communicator.clone();
        if communicator
            .as_ref()
            .is_some_and(|communicator| !communicator.transport().is_capturable())
        {
            return backend.wait(0);
        }
        let traffic = communicator.as_ref().map(|communicator| communicator.traffic());
        for replayed in backend.graph_rows() {
            self.build_pass_graphs(backend, self.rows.min(*replayed), sampled)?;
            if *replayed >= self.rows {
                break;
            }
        }
        if let Some((communicator, traffic)) = communicator.zip(traffic) {
            communicator.reset_traffic(traffic);
        }
        backend.wait(0)
    }

    fn build_pass_graphs(
        &mut self,
        backend: &B,
        rows: usize,
        sampled: &mut B::SampledTokens,
    ) -> Result<(), DeviceError> {
        let sampler = Sampler::GREEDY;
        let block = self.weights.spec.block();
        let (size, tokens) = block.map_or((1, 1), |block| (block.size, block.tokens()));
        let mut batch = Batch::default();
        if block.is_some() {
            (0..rows).for_each(|_| batch.push(0, [Feed::Token(TokenId(0))], &[BlockId(0)]));
            self.store_context(backend, &batch)?;
            backend.build_graph()?;
            batch.clear();
        }
        if rows < size || self.kv().shape().blocks.tokens().min(self.weights.spec.context) < size {
            return Ok(());
        }
        let table = vec![BlockId(0); Blocks::covering(size).0];
        for slot in (0..rows / size).map(|sequence| sequence * tokens) {
            batch.push(0, vec![Feed::Token(TokenId(0)); size], &table);
            batch.push_window_table(&table);
            if self.snapshots().is_some() {
                batch.push_recurrence(Recurrence {
                    rows: slot..slot + 1,
                    logged: vec![0],
                    ..Recurrence::default()
                });
            }
            batch.sample(sampler, slot..slot + tokens);
        }
        if self.eagle.is_some() {
            self.layers(backend, &batch, sampled, |_| Ok(()))?;
            backend.build_graph()?;
            batch.add_slots(SlotList::Target, [Some(Slot::nth(0))]);
        }
        self.layers(backend, &batch, sampled, |_| Ok(()))?;
        backend.build_graph()?;
        self.sample(backend, &batch, sampled, || backend.build_graph())
    }

    /// Stores a block draft's keys and values for the target's states.
    fn store_context(&mut self, backend: &B, batch: &Batch) -> Result<(), DeviceError> {
        let Self { weights, pools, angles, hidden, buffers, block_draft, .. } = self;
        pools.stage(backend, batch);
        let draft = block_draft.as_mut().expect("only a block draft has a context");
        let context = draft.context(backend, &pools.whole.step);
        for (index, layer) in weights.layers.iter().enumerate() {
            let pass = &mut Pass {
                backend,
                pools,
                angles,
                kv_only_layer: Some(index),
                on_kv_write: &mut |_| Ok(()),
            };
            layer.mix_add(pass, &mut buffers.mixer, &mut buffers.residual, context, hidden)?;
        }
        Ok(())
    }

    /// `on_kv_write` is called with each layer as soon as the write of its KV is queued.
    fn layers(
        &mut self,
        backend: &B,
        batch: &Batch,
        sampled: &B::SampledTokens,
        mut on_kv_write: impl FnMut(usize) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let shortened_layer = self.shortened_layer();
        let Self { weights, pools, angles, hidden, buffers, aux_states, eagle, .. } = self;
        pools.stage(backend, batch);
        let step = &pools.whole.step;
        backend.embed(&weights.embedding, step, sampled, hidden);
        if let Some(communicator) = &self.communicator {
            backend.merge(communicator, hidden);
        }
        if let Some(multipliers) = weights.spec.multipliers {
            backend.scale(multipliers.embedding, hidden);
        }
        if let Some(eagle) = eagle {
            let reads_target = batch.state_slots(SlotList::Target).iter().any(Option::is_some);
            eagle.load_states(backend, step, reads_target);
        }
        let mut record = |layer, hidden: &B::Rows| {
            aux_states.iter_mut().for_each(|states| states.record(backend, step, layer, hidden));
        };
        let kv_only_layer = shortened_layer.filter(|_| batch.sample_requests().is_empty());
        let on_kv_write = &mut on_kv_write;
        let pass = &mut Pass { backend, pools, angles, kv_only_layer, on_kv_write };
        let ffn_pass = &FfnPass { backend, step, rows: RowSet::All };
        for (index, layer) in weights.layers.iter().enumerate() {
            record(index, hidden);
            match eagle {
                Some(eagle) if index == 0 => eagle.attention_block(layer, pass, buffers, hidden)?,
                _ => layer.mixer_block(pass, buffers, hidden)?,
            }
            if shortened_layer != Some(index) {
                layer.ffn_block(ffn_pass, buffers, hidden);
            }
        }
        record(weights.layers.len(), hidden);
        Ok(())
    }

    /// The last layer, if only the rows that sample need its output. Its feed-forward network then runs on those alone.
    fn shortened_layer(&self) -> Option<usize> {
        let layers = self.weights.layers.len();
        let records_output = self.aux_states.iter().any(|states| states.layers.contains(&layers));
        (!records_output).then_some(layers - 1)
    }

    /// Calls `end_piece` after the work for each staging of the step.
    fn sample(
        &mut self,
        backend: &B,
        batch: &Batch,
        sampled: &mut B::SampledTokens,
        end_piece: impl Fn() -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let shortened_layer = self.shortened_layer();
        let Self { weights, vocab, pools, buffers, sampled_hidden: hidden, logits, .. } = self;
        let step = &pools.whole.step;
        backend.gather(&self.hidden, step, hidden);
        if let Some(index) = shortened_layer {
            let pass = &FfnPass { backend, step, rows: RowSet::Sampled };
            weights.layers[index].ffn_block(pass, buffers, hidden);
        }
        if let Some(draft) = &mut self.block_draft {
            weights.final_norm.forward(backend, hidden, draft.final_states());
            draft.block_logits(backend, weights.lm_head());
            for stage in 0..draft.stages() {
                end_piece()?;
                draft.stage_logits(backend, batch, stage, &mut pools.whole.step, sampled, logits);
                backend.sample(logits, *vocab, &pools.whole.step, sampled);
            }
            draft.estimate_confidence(backend);
            return end_piece();
        }
        if let Some(eagle) = &mut self.eagle {
            eagle.logits(backend, step, &weights.final_norm, weights.lm_head(), hidden, logits);
        } else {
            let normed = weights.final_norm.forward(backend, hidden, &mut buffers.normed);
            self.logit_columns
                .compute(backend, logits, |own| backend.gemm(normed, weights.lm_head(), own));
        }
        backend.sample(logits, *vocab, step, sampled);
        end_piece()
    }
}
