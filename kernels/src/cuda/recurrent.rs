//! The [`RecurrentOps`] operations as launches. Each argument list is that of its kernel.

use super::Cuda;
use super::launch::{Argument, Kernel, arguments};
use super::recurrent_programs::{RecurrentKernel, THREAD_CHANNELS, TILE_COLUMNS};
use super::rows::{Rows, covered};
use super::step::Step;
use crate::{DeltaHeads, KvStore, MAX_CONV_SIZE, MAX_DELTA_DIM, RecurrentOps, RecurrentState};

/// Blocks of the delta rule loop over its tasks. So many times those that fit a GPU at once even out long tasks and
/// short ones. More would cost a prefill time, since most of them find no task there.
const WAVES: usize = 4;

type State<'a> = RecurrentState<'a, Cuda>;

/// The layer's snapshots, once it is certain that the step's recurrences stay within the state.
fn snapshots<'a>(state: &'a State<'_>, step: &Step) -> Argument<'a> {
    let heads = state.heads;
    assert!(
        heads.key_dim.max(heads.value_dim) <= MAX_DELTA_DIM && heads.conv_size <= MAX_CONV_SIZE
    );
    assert_eq!(state.snapshots.page_bytes(), heads.snapshot_bytes());
    assert_eq!(state.log.width, heads.log_width());
    assert!(step.recurrences.entries <= state.log.capacity);
    assert!(step.recurrences.blocks <= state.snapshots.shape().blocks.0);
    state.snapshots.layer(state.layer)
}

/// The last arguments of the convolution and of the delta rule.
fn sizes(heads: DeltaHeads) -> [Argument<'static>; 6] {
    let DeltaHeads { key, value, key_dim, value_dim, conv_size } = heads;
    [key, value, key_dim, value_dim, conv_size, heads.snapshot_head_pitch()].map(Argument::from)
}

/// What the delta rule reads and writes if the step has rows.
struct DeltaRows<'a> {
    qkv: &'a Rows,
    projected: &'a Rows,
    rates: &'a Rows,
    out: &'a Rows,
}

impl Cuda {
    /// Loads a kernel when it is first needed, since most models need none of these. A failure is kept for the next wait.
    fn recurrent_kernel(&self, kernel: RecurrentKernel) -> Option<&Kernel> {
        let loaded = &self.recurrent_kernels[kernel as usize];
        if loaded.get().is_none() {
            self.defer(self.device.kernel(kernel.program()).map(|kernel| _ = loaded.set(kernel)));
        }
        loaded.get().map(|kernel| &**kernel)
    }

    fn launch_delta_rule(&self, rows: Option<&DeltaRows<'_>>, step: &Step, state: &State<'_>) {
        let heads = state.heads;
        let Some(kernel) = self.recurrent_kernel(RecurrentKernel::delta_rule(heads)) else {
            return;
        };
        let arguments = arguments![
            &step.records,
            rows.map(|rows| rows.qkv.fp32()),
            rows.map_or(0, |rows| rows.qkv.stride()),
            rows.map(|rows| rows.projected.fp32()),
            rows.map_or(0, |rows| rows.projected.stride()),
            rows.map(|rows| rows.rates.fp32()),
            rows.map_or(0, |rows| rows.rates.stride()),
            snapshots(state, step),
            state.log.fp32(),
            state.log.stride(),
            rows.map(|rows| rows.out.fp32()),
            rows.map_or(0, |rows| rows.out.stride()),
        ];
        // The grid is the same for every step that a graph covers, so it allows for a sequence in each row.
        let sequences = rows.map_or(step.recurrences.len(), |_| covered(step.len()).max(1));
        let tasks = sequences * heads.value * heads.value_dim.div_ceil(TILE_COLUMNS);
        let blocks = tasks.min(WAVES * kernel.resident_blocks * self.gpu().multiprocessors);
        self.launch(kernel, blocks, &[&arguments[..], &sizes(heads)].concat());
    }
}

impl RecurrentOps for Cuda {
    fn causal_conv(
        &self,
        projected: &Rows,
        weight: &Rows,
        step: &Step,
        state: &mut State<'_>,
        out: &mut Rows,
    ) {
        let heads = state.heads;
        assert_eq!((projected.len, projected.width), (step.len(), heads.projected_width()));
        assert_eq!((weight.len, weight.width), (heads.conv_size, heads.channels()));
        assert_eq!(step.recurrences.rows(), step.len(), "each span has a recurrence");
        let rows = out.resize(step.len(), heads.channels());
        let Some(kernel) = self.recurrent_kernel(RecurrentKernel::Conv) else { return };
        let arguments = arguments![
            &step.records,
            projected.fp32(),
            projected.stride(),
            weight.fp32(),
            snapshots(state, step),
            state.log.fp32(),
            state.log.stride(),
            out.fp32(),
            out.stride(),
        ];
        let row_blocks = heads.channels().div_ceil(THREAD_CHANNELS * kernel.threads as usize);
        self.launch(kernel, rows * row_blocks, &[&arguments[..], &sizes(heads)].concat());
    }

    fn gated_delta_rule(
        &self,
        qkv: &mut Rows,
        projected: &Rows,
        rates: &Rows,
        step: &Step,
        state: &mut State<'_>,
        out: &mut Rows,
    ) {
        let heads = state.heads;
        assert_eq!((qkv.len, qkv.width), (step.len(), heads.channels()));
        assert_eq!((projected.len, projected.width), (step.len(), heads.projected_width()));
        assert_eq!((rates.len, rates.width), (2, heads.value));
        out.resize(step.len(), heads.value_width());
        self.launch_delta_rule(Some(&DeltaRows { qkv, projected, rates, out }), step, state);
    }

    fn store_snapshots(&self, step: &Step, state: &mut State<'_>) {
        assert_eq!(step.recurrences.rows(), 0);
        self.launch_delta_rule(None, step, state);
    }

    fn gated_norm(
        &self,
        x: &Rows,
        projected: &Rows,
        heads: DeltaHeads,
        weight: &Rows,
        eps: f32,
        out: &mut Rows,
    ) {
        assert_eq!((projected.len, projected.width), (x.len, heads.projected_width()));
        assert_eq!((x.width, weight.width), (heads.value_width(), heads.value_dim));
        assert!(weight.len > 0 && heads.value_dim <= MAX_DELTA_DIM);
        let rows = out.resize(x.len, x.width);
        let Some(kernel) = self.recurrent_kernel(RecurrentKernel::GatedNorm) else { return };
        let arguments = arguments![
            x.fp32(),
            rows,
            projected.fp32(),
            projected.stride(),
            heads.channels(),
            weight.fp32(),
            heads.value,
            heads.value_dim,
            eps,
            &out.memory,
            out.stride(),
            out.dtype as usize,
        ];
        self.launch(kernel, (rows * heads.value).div_ceil(kernel.threads as usize / 32), arguments);
    }

    fn sigmoid_gate(&self, x: &Rows, gate: &Rows, out: &mut Rows) {
        assert_eq!((gate.len, gate.width), (x.len, x.width));
        let rows = out.resize(x.len, x.width);
        let Some(kernel) = self.recurrent_kernel(RecurrentKernel::SigmoidGate) else { return };
        let dtype = out.dtype as usize;
        let arguments =
            arguments![x.fp32(), gate.fp32(), x.width, &out.memory, out.stride(), dtype];
        self.launch(kernel, rows * x.width.div_ceil(kernel.threads as usize), arguments);
    }
}
