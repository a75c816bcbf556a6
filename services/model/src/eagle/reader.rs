//! The two ends of an EAGLE-3 draft's pass: the states that go in, and the state and logits that come out.

use std::sync::Arc;

use tandem_domain::Blocks;
use tandem_kernels::{Backend, Cells, DeviceError, KvShape};

use super::Eagle;
use crate::{Config, Weights};

/// The weights that such a draft has beside its layers.
pub struct Fusion<B: Backend> {
    pub joint_norm: Option<B::Rows>,
    /// One for each tap, or none.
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
    /// A cell for each seat.
    own: B::Kv,
    /// Each of these pairs holds values before a norm, and after.
    tap: [B::Rows; 2],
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
        let (eagle, width) = (parts(weights).0, weights.config.width);
        let two = |width| Ok([backend.rows(rows, width)?, backend.rows(rows, width)?]);
        Ok(Self {
            target,
            own: backend.states(KvShape::of_states(1, width, Blocks::covering(rows)))?,
            tap: two(eagle.target_width)?,
            joined: two(eagle.tap_count() * eagle.target_width)?,
            state: two(width)?,
            input: backend.rows(rows, 2 * width)?,
            trimmed: backend.rows(rows, weights.outputs)?,
            weights: Arc::clone(weights),
        })
    }

    /// Values in all its buffers for one row, with the narrow copies that a device may make.
    pub fn row_values(config: &Config, eagle: &Eagle) -> usize {
        (2 + 3 * eagle.tap_count()) * eagle.target_width + 7 * config.width + eagle.logits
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
        backend.recall(&self.own, 0, step, Cells::Own, &mut self.state[0]);
        if reads_target {
            self.add_fused(backend, step);
        }
        let Self { weights, state: [state, normed], input, .. } = self;
        let (eagle, fusion, eps) = parts(weights);
        backend.rms_norm(residual, &weights.layers[0].attention_norm, eps, normed);
        backend.paste(normed, 0, input);
        backend.rms_norm(state, &fusion.state_norm, eps, normed);
        backend.paste(normed, weights.config.width, input);
        backend.paste(if eagle.norms_residual { normed } else { state }, 0, residual);
    }

    /// A row with no cell gains nothing, since zeros stay zeros all the way.
    fn add_fused(&mut self, backend: &B, step: &B::Step) {
        let Self { weights, target, tap: [tap, tap_normed], joined, state, .. } = self;
        let ((eagle, fusion, eps), [joined, normed]) = (parts(weights), joined);
        for index in 0..eagle.tap_count() {
            backend.recall(target, index, step, Cells::Target, tap);
            let norm = fusion.tap_norms.get(index);
            norm.inspect(|norm| backend.rms_norm(tap, norm, eps, tap_normed));
            let tap = if norm.is_some() { &*tap_normed } else { &*tap };
            backend.paste(tap, index * eagle.target_width, joined);
        }
        fusion.joint_norm.iter().for_each(|norm| backend.rms_norm(joined, norm, eps, normed));
        let joined = if fusion.joint_norm.is_some() { normed } else { joined };
        backend.add_product(joined, &fusion.matrix, &mut state[0]);
    }

    /// Keeps the state of each row that is `drawn` from, and makes its logits.
    pub fn end(&mut self, backend: &B, step: &B::Step, drawn: &B::Rows, logits: &mut B::Rows) {
        let Self { weights, own, state: [_, normed], trimmed, .. } = self;
        let (eagle, fusion, eps) = parts(weights);
        backend.rms_norm(drawn, &weights.final_norm, eps, normed);
        backend.keep(if eagle.norms_output { normed } else { drawn }, step, own, 0);
        backend.product(normed, weights.output(), trimmed);
        backend.spread(trimmed, &fusion.columns, logits);
    }
}
