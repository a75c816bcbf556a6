//! The forward pass.

use std::sync::Arc;

use tandem_domain::{BlockId, Blocks, NoiseKey, Sampler, Sampling, TokenId};
use tandem_kernels::{Backend, Batch, DeviceError, Feed, KvShape, Slot, SlotList};

use crate::eagle::Reader;
use crate::weights::Layer;
use crate::{Config, Weights};

/// How hidden states pass from a target to its draft.
pub enum Link<'a, B: Backend> {
    /// They do not.
    None,
    /// This model keeps those of these [auxiliary layers](crate::Eagle::aux_hidden_layers), in a
    /// pool beside its KV.
    Keeps(&'a [usize]),
    /// This model reads them from such a pool.
    Reads(Arc<B::Kv>),
}

/// A model with a KV pool and all the buffers of a step, allocated once.
pub struct Transformer<B: Backend> {
    weights: Arc<Weights<B>>,
    /// Ids from here on are never drawn.
    vocab: usize,
    /// The most in a batch.
    rows: usize,
    kv: Arc<B::Kv>,
    step: B::Step,
    angles: B::Rows,
    residual: B::Rows,
    normed: B::Rows,
    qkv: B::Rows,
    attended: B::Rows,
    inner: Inner<B>,
    drawn: B::Rows,
    logits: B::Rows,
    aux_hidden_layers: Option<AuxHiddenStates<B>>,
    reader: Option<Reader<B>>,
}

/// The states that a target keeps.
struct AuxHiddenStates<B: Backend> {
    layers: Vec<usize>,
    states: Arc<B::Kv>,
}

impl<B: Backend> AuxHiddenStates<B> {
    fn scatter_states(&self, backend: &B, step: &B::Step, layer: usize, residual: &B::Rows) {
        for (index, _) in
            self.layers.iter().enumerate().filter(|(_, aux_layer)| **aux_layer == layer)
        {
            backend.scatter_states(residual, step, &self.states, index);
        }
    }
}

/// The rows inside a feed-forward network.
struct Inner<B: Backend> {
    /// Only where it has biases.
    ungated: Option<B::Rows>,
    activated: B::Rows,
}

impl<B: Backend> Inner<B> {
    fn feed_forward(
        &mut self,
        backend: &B,
        layer: &Layer<B>,
        eps: f32,
        normed: &mut B::Rows,
        residual: &mut B::Rows,
    ) {
        backend.rms_norm(residual, &layer.mlp_norm, eps, normed);
        layer.gate_up.set(backend, normed, self.ungated.as_mut().unwrap_or(&mut self.activated));
        if let Some(ungated) = &self.ungated {
            backend.gate(ungated, &mut self.activated);
        }
        layer.down.add(backend, &self.activated, residual);
    }
}

impl<B: Backend> Transformer<B> {
    /// Prepares for batches of up to `rows` rows over a pool of `blocks`, which draw among the ids
    /// below `vocab` into `sampled`.
    pub fn new(
        backend: &B,
        weights: Arc<Weights<B>>,
        vocab: usize,
        rows: usize,
        blocks: Blocks,
        sampled: &mut B::SampledTokens,
    ) -> Result<Self, DeviceError> {
        Self::linked(backend, weights, vocab, Link::None, rows, blocks, sampled)
    }

    /// The same, with a `link`. An EAGLE-3 draft cannot do without.
    pub fn linked(
        backend: &B,
        weights: Arc<Weights<B>>,
        vocab: usize,
        link: Link<'_, B>,
        rows: usize,
        blocks: Blocks,
        sampled: &mut B::SampledTokens,
    ) -> Result<Self, DeviceError> {
        let config = &weights.config;
        let Config { layers, hidden_size, intermediate_size, heads, .. } = *config;
        let shape = KvShape { layers, heads, blocks };
        let context = config.context.min(blocks.tokens());
        assert_eq!(weights.fusion.is_some(), matches!(link, Link::Reads(_)));
        let (aux_hidden_layers, reader) = match link {
            Link::None | Link::Keeps([]) => (None, None),
            Link::Keeps(layers) => {
                let states =
                    backend.states(KvShape::of_states(layers.len(), hidden_size, blocks))?;
                (Some(AuxHiddenStates { layers: layers.into(), states: Arc::new(states) }), None)
            }
            Link::Reads(states) => (None, Some(Reader::new(backend, &weights, states, rows)?)),
        };
        let mut runner = Self {
            aux_hidden_layers,
            reader,
            kv: Arc::new(backend.kv(shape)?),
            step: backend.step(rows, context, shape)?,
            angles: backend.upload(&config.rope.angles(heads.dim, context), heads.dim)?,
            residual: backend.rows(rows, hidden_size)?,
            normed: backend.operands(rows, hidden_size, weights.operands)?,
            qkv: backend.rows(rows, heads.qkv_width())?,
            attended: backend.operands(rows, heads.query * heads.dim, weights.operands)?,
            inner: Inner {
                ungated: config
                    .switches
                    .mlp_bias
                    .then(|| backend.rows(rows, 2 * intermediate_size))
                    .transpose()?,
                activated: backend.operands(rows, intermediate_size, weights.operands)?,
            },
            drawn: backend.rows(rows, hidden_size)?,
            logits: backend.rows(rows, weights.logits())?,
            vocab: vocab.min(weights.logits()),
            rows,
            weights,
        };
        runner.build_graph(backend, sampled)?;
        Ok(runner)
    }

    /// Bytes that a runner takes at most, apart from its pool.
    pub fn bytes(backend: &B, config: &Config, rows: usize) -> u64 {
        let Config { hidden_size, intermediate_size, heads, embeddings, context, .. } = *config;
        let inner = intermediate_size * if config.switches.mlp_bias { 3 } else { 1 };
        let row =
            3 * hidden_size + heads.qkv_width() + heads.query * heads.dim + inner + embeddings;
        let eagle = config.switches.eagle.as_ref();
        let row = row + eagle.map_or(0, |eagle| Reader::<B>::row_values(config, eagle));
        let padded = backend.graph_rows().iter().find(|padded| **padded >= rows).unwrap_or(&rows);
        (row * padded * size_of::<f32>()) as u64
            + backend.step_bytes(rows, context, heads, embeddings)
    }

    /// It draws among the ids below this.
    pub fn vocab(&self) -> usize {
        self.vocab
    }

    /// The KV pool.
    pub fn kv(&self) -> &Arc<B::Kv> {
        &self.kv
    }

    /// The pool of the states that it keeps, with a layer for each auxiliary layer. Each pass writes to the
    /// batch's [kept](SlotList::Kept) slots.
    pub fn states(&self) -> Option<&Arc<B::Kv>> {
        self.aux_hidden_layers.as_ref().map(|aux_hidden_layers| &aux_hidden_layers.states)
    }

    /// Those of the latest pass that drew, a row for each draw.
    pub fn logits(&self) -> &B::Rows {
        &self.logits
    }

    /// Starts one pass over `batch`, and its draws.
    ///
    /// A pass that is short and draws goes to the device whole. Any other goes a layer at a time,
    /// and `stored` is called with each layer once its KV is in the pool, while later ones compute.
    /// Returns how many layers were reported. The others are stored once the device has finished.
    pub fn forward(
        &mut self,
        backend: &B,
        batch: &Batch,
        sampled: &mut B::SampledTokens,
        mut stored: impl FnMut(usize),
    ) -> Result<usize, DeviceError> {
        let draws = !batch.sample_requests().is_empty();
        let is_whole = draws && backend.graph_rows().last() >= Some(&batch.feeds().len());
        let mut reported = 0;
        self.layers(backend, batch, sampled, |layer| {
            if !is_whole {
                backend.wait(B::LEAD)?;
                (reported..(layer + 1).saturating_sub(B::LEAD)).for_each(&mut stored);
                reported = (layer + 1).saturating_sub(B::LEAD);
            }
            Ok(())
        })?;
        backend.submit();
        if draws {
            self.draw(backend, sampled);
            backend.submit();
        }
        Ok(reported)
    }

    /// Has whole passes of every size made ready for replay.
    pub fn build_graph(
        &mut self,
        backend: &B,
        sampled: &mut B::SampledTokens,
    ) -> Result<(), DeviceError> {
        for replayed in backend.graph_rows() {
            self.build_pass_graphs(backend, self.rows.min(*replayed), sampled)?;
            if *replayed >= self.rows {
                break;
            }
        }
        backend.wait(0)
    }

    fn build_pass_graphs(
        &mut self,
        backend: &B,
        rows: usize,
        sampled: &mut B::SampledTokens,
    ) -> Result<(), DeviceError> {
        let sampler = Sampler { sampling: Sampling::GREEDY, key: NoiseKey(0), top_logprobs: 0 };
        let mut batch = Batch::default();
        for slot in 0..rows {
            batch.push(0, [Feed::Token(TokenId(0))], &[BlockId(0)]);
            batch.sample(sampler, slot..slot + 1);
        }
        if self.reader.is_some() {
            self.layers(backend, &batch, sampled, |_| Ok(()))?;
            backend.build_graph()?;
            batch.add_slots(SlotList::Target, [Some(Slot::nth(0))]);
        }
        self.layers(backend, &batch, sampled, |_| Ok(()))?;
        backend.build_graph()?;
        self.draw(backend, sampled);
        backend.build_graph()
    }

    /// `storing` is called with each layer as soon as the write of its KV is queued.
    fn layers(
        &mut self,
        backend: &B,
        batch: &Batch,
        sampled: &B::SampledTokens,
        mut storing: impl FnMut(usize) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let runs_whole = self.keeps_output();
        let Self { weights, kv, step, angles, residual, normed, qkv, attended, inner, .. } = self;
        let Config { norm_eps: eps, heads, .. } = weights.config;
        backend.stage(batch, step);
        backend.embed(&weights.embedding, step, sampled, residual);
        for (index, layer) in weights.layers.iter().enumerate() {
            self.aux_hidden_layers.iter().for_each(|aux_hidden_layers| {
                aux_hidden_layers.scatter_states(backend, step, index, residual)
            });
            if let (Some(reader), 0) = (&mut self.reader, index) {
                let reads_target = batch.state_slots(SlotList::Target).iter().any(Option::is_some);
                reader.begin(backend, step, reads_target, residual);
                layer.qkv.set(backend, &reader.input, qkv);
            } else {
                backend.rms_norm(residual, &layer.attention_norm, eps, normed);
                layer.qkv.set(backend, normed, qkv);
            }
            if let Some(norms) = &layer.head_norms {
                backend.norm_heads(qkv, heads, norms, eps);
            }
            backend.rope_and_store(qkv, angles, step, kv, index);
            storing(index)?;
            let is_cut = index + 1 == weights.layers.len() && !runs_whole;
            if is_cut && batch.sample_requests().is_empty() {
                break;
            }
            backend.attend(qkv, step, kv, index, weights.config.window(index), attended);
            layer.attention_out.add(backend, attended, residual);
            if !is_cut {
                inner.feed_forward(backend, layer, eps, normed, residual);
            }
        }
        let output = weights.layers.len();
        self.aux_hidden_layers.iter().for_each(|aux_hidden_layers| {
            aux_hidden_layers.scatter_states(backend, step, output, residual)
        });
        Ok(())
    }

    /// Whether the last layer's output is kept, and so needed for every row.
    fn keeps_output(&self) -> bool {
        self.aux_hidden_layers.as_ref().is_some_and(|aux_hidden_layers| {
            aux_hidden_layers.layers.contains(&self.weights.layers.len())
        })
    }

    /// Usually only rows that draw need the last layer's feed-forward network, so it runs here.
    fn draw(&mut self, backend: &B, sampled: &mut B::SampledTokens) {
        let is_finished = self.keeps_output();
        let Self { weights, vocab, step, residual, normed, inner, drawn, logits, .. } = self;
        let last = &weights.layers[weights.layers.len() - 1];
        let eps = weights.config.norm_eps;
        backend.gather(residual, step, drawn);
        if !is_finished {
            inner.feed_forward(backend, last, eps, normed, drawn);
        }
        if let Some(reader) = &mut self.reader {
            reader.end(backend, step, drawn, logits);
        } else {
            backend.rms_norm(drawn, &weights.final_norm, eps, normed);
            backend.gemm(normed, weights.output(), logits);
        }
        backend.sample(logits, *vocab, step, sampled);
    }
}
