//! The two ends of an EAGLE-3 draft's pass: the states that go in, and the state and logits that come out.

use std::sync::Arc;

use tandem_domain::Blocks;
use tandem_kernels::{Backend, DeviceError, KvShape, SlotList};

use super::Eagle;
use crate::{Config, Weights};

/// The weights that such a draft has beside its layers.
pub struct Fusion<B: Backend> {
    pub joint_norm: Option<B::Rows>,
    /// One for each auxiliary layer, or none.
    pub tap_norms: Vec<B::Rows>,
    pub matrix: B::Matrix,
    pub state_norm: B::Rows,
    /// For each token, the column of its logit, or −1.
    pub columns: B::Rows,
}

/// Its pools of states and its buffers.
pub struct Reader<B: Backend> {
    weights: Arc<Weights<B>>,
    target: Arc<B::Kv>,
    /// A slot for each sequence that drafts.
    own: B::Kv,
    /// Each of these pairs holds values before a norm, and after.
    aux_layer: [B::Rows; 2],
    joined: [B::Rows; 2],
    state: [B::Rows; 2],
    /// What the first layer makes its queries, keys and values of.
    pub input: B::Rows,
    trimmed: B::Rows,
}

fn parts<B: Backend>(weights: &Weights<B>) -> (&Eagle, &Fusion<B>, f32) {
    let both = weights.config.switches.eagle.as_ref().zip(weights.fusion.as_ref());
    let (eagle, fusion) = both.expect("only an EAGLE-3 draft has a reader");
    (eagle, fusion, weights.config.norm_eps)
}

impl<B: Backend> Reader<B> {
    pub fn new(
        backend: &B,
        weights: &Arc<Weights<B>>,
        target: Arc<B::Kv>,
        rows: usize,
    ) -> Result<Self, DeviceError> {
        let eagle = parts(weights).0;
        let hidden_size = weights.config.hidden_size;
        let two = |size| Ok([backend.rows(rows, size)?, backend.rows(rows, size)?]);
        Ok(Self {
            target,
            own: backend.states(KvShape::of_states(1, hidden_size, Blocks::covering(rows)))?,
            aux_layer: two(eagle.target_hidden_size)?,
            joined: two(eagle.aux_layer_count() * eagle.target_hidden_size)?,
            state: two(hidden_size)?,
            input: backend.rows(rows, 2 * hidden_size)?,
            trimmed: backend.rows(rows, weights.outputs)?,
            weights: Arc::clone(weights),
        })
    }

    /// Values in all its buffers for one row, with the 16-bit copies that a device may make.
    pub fn row_values(config: &Config, eagle: &Eagle) -> usize {
        (2 + 3 * eagle.aux_layer_count()) * eagle.target_hidden_size
            + 7 * config.hidden_size
            + eagle.logits
    }

    /// Makes the [input](Self::input), and replaces the embeddings in `residual` with states. The
    /// target's are looked at only if `reads_target`.
    pub fn begin(
        &mut self,
        backend: &B,
        step: &B::Step,
        reads_target: bool,
        residual: &mut B::Rows,
    ) {
        backend.gather_states(&self.own, 0, step, SlotList::Own, &mut self.state[0]);
        if reads_target {
            self.add_fused(backend, step);
        }
        let Self { weights, state: [state, normed], input, .. } = self;
        let (eagle, fusion, eps) = parts(weights);
        backend.rms_norm(residual, &weights.layers[0].attention_norm, eps, normed);
        backend.copy_columns(normed, 0, input);
        backend.rms_norm(state, &fusion.state_norm, eps, normed);
        backend.copy_columns(normed, weights.config.hidden_size, input);
        backend.copy_columns(if eagle.norms_residual { normed } else { state }, 0, residual);
    }

    /// A row with no slot gains nothing, since zeros stay zeros all the way.
    fn add_fused(&mut self, backend: &B, step: &B::Step) {
        let Self { weights, target, aux_layer: [aux_layer, tap_normed], joined, state, .. } = self;
        let (eagle, fusion, eps) = parts(weights);
        let [joined, normed] = joined;
        for index in 0..eagle.aux_layer_count() {
            backend.gather_states(target, index, step, SlotList::Target, aux_layer);
            let norm = fusion.tap_norms.get(index);
            norm.inspect(|norm| backend.rms_norm(aux_layer, norm, eps, tap_normed));
            let aux_layer = if norm.is_some() { &*tap_normed } else { &*aux_layer };
            backend.copy_columns(aux_layer, index * eagle.target_hidden_size, joined);
        }
        fusion.joint_norm.iter().for_each(|norm| backend.rms_norm(joined, norm, eps, normed));
        let joined = if fusion.joint_norm.is_some() { normed } else { joined };
        backend.add_gemm(joined, &fusion.matrix, &mut state[0]);
    }

    /// Keeps the state of each row that is `drawn` from, and makes its logits.
    pub fn end(&mut self, backend: &B, step: &B::Step, drawn: &B::Rows, logits: &mut B::Rows) {
        let Self { weights, own, state: [_, normed], trimmed, .. } = self;
        let (eagle, fusion, eps) = parts(weights);
        backend.rms_norm(drawn, &weights.final_norm, eps, normed);
        backend.scatter_states(if eagle.norms_output { normed } else { drawn }, step, own, 0);
        backend.gemm(normed, weights.output(), trimmed);
        backend.expand_vocab(trimmed, &fusion.columns, logits);
    }
}
