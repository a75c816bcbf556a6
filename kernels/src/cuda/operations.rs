//! The [`Ops`] operations as launches. Each argument list is that of its kernel.
//!
//! Grids and arguments depend on the rows covered and on nothing else that varies between steps,
//! which is what lets one graph serve many steps.

use std::sync::Arc;

use bytemuck::Zeroable;
use tandem_domain::Sampled;

use super::driver::Memory;
use super::kv::{self, Kv};
use super::launch::{Argument, Kernel, arguments};
use super::matrix::Matrix;
use super::program::Ending;
use super::rows::{Rows, covered};
use super::step::{FORCED_SPLIT_KV, Room, SampledToken, SplitKv, Step};
use super::{Cuda, tiling};
use crate::{Batch, Device, DeviceError, Dtype, Heads, HostMatrix, KvDtype, KvShape, Ops};
use crate::{KvStore, SlotList, UNLIKELY};

/// Blocks of attention that a multiprocessor runs at once.
const RESIDENT_BLOCKS: usize = 2;

/// More keys than any sequence has.
const NO_WINDOW: usize = 1 << 30;

/// Slots for sampled tokens.
pub struct SampledTokens {
    memory: Arc<Memory>,
    slots: usize,
    /// A row of changed logits for each slot, made for the first sample requests.
    shaped: Option<Rows>,
}

/// Threads for a row of `width` values, at `each` a thread. It fixes the order of the row's sums.
fn threads_for(width: usize, each: usize) -> usize {
    width.div_ceil(each).next_multiple_of(32).min(1024)
}

impl Cuda {
    /// Records a launch with the kernel's usual threads.
    pub(super) fn launch(&self, kernel: &Kernel, blocks: usize, arguments: &[Argument<'_>]) {
        self.stream_context.lock().record(kernel, [blocks, kernel.threads as usize], arguments);
    }

    /// Launches a kernel that moves rows to their slots, or from them.
    fn move_states(
        &self,
        kernel: &Kernel,
        rows: &Rows,
        step: &Step,
        list: SlotList,
        states: &Kv,
        layer: usize,
    ) {
        let KvShape { heads, blocks, .. } = states.shape();
        assert!(rows.width <= 2 * heads.kv * heads.dim);
        assert!(step.limits.state_slots[list as usize] <= blocks.tokens());
        let arguments = arguments![
            &step.records,
            list as usize,
            rows.fp32(),
            rows.width,
            rows.stride(),
            states.layer(layer),
            heads.kv,
            heads.dim,
        ];
        self.launch(kernel, covered(rows.len), arguments);
    }

    fn room(&self, rows: usize, context: usize, heads: Heads) -> Room {
        Room { rows, context, heads, device_memory: self.gpu().memory }
    }
}

/// One layer of a pool that the step was made for.
fn layer_of<'a>(kv: &'a Kv, layer: usize, step: &Step) -> Argument<'a> {
    assert!(kv.shape().heads == step.shape.heads && kv.shape().blocks == step.shape.blocks);
    kv.layer(layer)
}

impl Device for Cuda {
    type Matrix = Matrix;
    type Rows = Rows;
    type Kv = Kv;
    type Step = Step;
    type SampledTokens = SampledTokens;

    const ROTATES: bool = false;

    fn kv_dtype(&self) -> KvDtype {
        self.kv_dtype
    }

    fn with_kv_dtype(self, kv_dtype: KvDtype) -> Self {
        Self { kv_dtype, ..self }
    }

    fn kind(&self) -> &str {
        &self.device.kind
    }

    fn describe(&self) -> String {
        self.gpu().to_string()
    }

    fn page_bytes(&self, heads: Heads) -> usize {
        kv::page_bytes(heads, self.kv_dtype)
    }

    fn identity(&self) -> Option<(String, u64)> {
        Some((self.gpu().uuid.clone(), self.gpu().memory))
    }

    fn free_memory(&self) -> Result<Option<u64>, DeviceError> {
        self.device.context.free_memory().map(Some)
    }

    fn step_bytes(&self, rows: usize, context: usize, heads: Heads, vocab: usize) -> u64 {
        // For graphs, code, and the rounding of allocations.
        const UNSEEN: usize = 64 << 20;
        let angles = context * super::rows::stride(heads.dim) * size_of::<f32>();
        let shaped = covered(rows) * super::rows::stride(vocab) * size_of::<f32>();
        let room = self.room(rows, context, heads).bytes();
        (room + angles + shaped + tiling::WORKSPACE_BYTES + UNSEEN) as u64
    }

    fn matrix(&self, parts: &[HostMatrix<'_>]) -> Result<Matrix, DeviceError> {
        let pack = |alike: &[HostMatrix<'_>]| {
            self.pack(alike[0], &Vec::from_iter(alike.iter().flat_map(HostMatrix::rows)))
        };
        let pieces = parts.chunk_by(HostMatrix::is_like).map(pack).collect::<Result<_, _>>()?;
        Ok(Matrix { inputs: parts[0].inputs, is_gated: false, pieces })
    }

    fn gated_matrix(&self, gate: HostMatrix, up: HostMatrix) -> Result<Matrix, DeviceError> {
        let pairs = gate.rows().zip(up.rows()).flat_map(|(gate, up)| [gate, up]);
        assert!(gate.is_like(&up));
        let pieces = vec![self.pack(gate, &Vec::from_iter(pairs))?];
        Ok(Matrix { inputs: gate.inputs, is_gated: true, pieces })
    }

    fn rows(&self, capacity: usize, width: usize) -> Result<Rows, DeviceError> {
        self.operands(capacity, width, Dtype::F32)
    }

    fn operands(&self, capacity: usize, width: usize, dtype: Dtype) -> Result<Rows, DeviceError> {
        Rows::new(&mut self.stream_context.lock(), capacity, width, dtype)
    }

    fn upload(&self, values: &[f32], width: usize) -> Result<Rows, DeviceError> {
        Rows::upload(&mut self.stream_context.lock(), values, width)
    }

    fn kv(&self, shape: KvShape) -> Result<Kv, DeviceError> {
        Kv::new(&self.device, shape, self.kv_dtype)
    }

    fn states(&self, shape: KvShape) -> Result<Kv, DeviceError> {
        Kv::new(&self.device, shape, KvDtype::Bf16)
    }

    fn step(&self, rows: usize, context: usize, shape: KvShape) -> Result<Step, DeviceError> {
        Step::new(&self.device.context, self.room(rows, context, shape.heads), shape)
    }

    fn sampled_tokens(&self, slots: usize) -> Result<SampledTokens, DeviceError> {
        Ok(SampledTokens {
            memory: self.stream_context.lock().zeroed(slots * size_of::<SampledToken>())?,
            slots,
            shaped: None,
        })
    }

    fn read_sampled(
        &self,
        sampled: &SampledTokens,
        count: usize,
    ) -> Result<Vec<Sampled>, DeviceError> {
        let mut read = vec![SampledToken::zeroed(); count];
        self.stream_context.lock().read(&sampled.memory, bytemuck::cast_slice_mut(&mut read))?;
        Ok(read.iter().map(Sampled::from).collect())
    }

    fn download(&self, rows: &Rows) -> Result<Vec<f32>, DeviceError> {
        rows.download(&mut self.stream_context.lock())
    }
}

impl Ops for Cuda {
    fn stage(&self, batch: &Batch, step: &mut Step) {
        let split_kv = match self.forced_tiling.lock().and_then(|index| FORCED_SPLIT_KV.get(index))
        {
            Some((_, forced)) => *forced,
            None => SplitKv::ToFill(RESIDENT_BLOCKS * self.gpu().multiprocessors),
        };
        self.defer(step.stage(&mut self.stream_context.lock(), batch, split_kv));
    }

    fn embed(&self, table: &Matrix, step: &Step, sampled: &SampledTokens, out: &mut Rows) {
        assert!(step.limits.token <= table.outputs() && step.limits.slot <= sampled.slots);
        let rows = out.resize(step.len(), table.inputs);
        self.launch_embedding(table, [&step.records, &sampled.memory], rows, out);
    }

    fn rms_norm(&self, x: &Rows, weight: &Rows, eps: f32, out: &mut Rows) {
        assert!(weight.width == x.width && weight.len > 0);
        let grid = [out.resize(x.len, x.width), threads_for(x.width, 4)];
        let dtype = out.dtype as usize;
        let arguments =
            arguments![x.fp32(), weight.fp32(), x.width, eps, &out.memory, x.stride(), dtype];
        self.stream_context.lock().record(&self.common.norm, grid, arguments);
    }

    fn gemm(&self, x: &Rows, weight: &Matrix, out: &mut Rows) {
        self.multiply(x, weight, out, if weight.is_gated { Ending::Gate } else { Ending::Set });
    }

    fn add_gemm(&self, x: &Rows, weight: &Matrix, out: &mut Rows) {
        assert!(x.len == out.len && !weight.is_gated);
        self.multiply(x, weight, out, Ending::Add);
    }

    fn add_bias(&self, bias: &Rows, x: &mut Rows) {
        assert!(bias.width == x.width && bias.len > 0);
        let arguments = arguments![bias.fp32(), x.fp32(), x.width, x.stride()];
        self.launch(&self.common.add_bias, covered(x.len), arguments);
    }

    fn gate(&self, x: &Rows, out: &mut Rows) {
        let rows = out.resize(x.len, x.width / 2);
        let dtype = out.dtype as usize;
        let arguments =
            arguments![x.fp32(), x.stride(), out.width, &out.memory, out.stride(), dtype];
        self.launch(&self.common.gate, rows, arguments);
    }

    fn norm_heads(&self, qkv: &mut Rows, heads: Heads, weights: &Rows, eps: f32) {
        assert!(qkv.width == heads.qkv_width() && (weights.len, weights.width) == (2, heads.dim));
        let rows = covered(qkv.len);
        let normed = heads.query + heads.kv;
        let arguments = arguments![
            qkv.fp32(),
            qkv.stride(),
            rows,
            weights.fp32(),
            weights.stride(),
            heads.query,
            normed,
            heads.dim,
            eps,
        ];
        let kernel = &self.common.norm_heads;
        self.launch(kernel, (rows * normed).div_ceil(kernel.threads as usize / 32), arguments);
    }

    fn rope_and_store(&self, qkv: &mut Rows, angles: &Rows, step: &Step, kv: &Kv, layer: usize) {
        let Heads { query, kv: kv_heads, dim } = step.shape.heads;
        assert!(angles.width == dim && step.limits.position <= angles.len);
        let warps = qkv.resize(step.len(), step.shape.heads.qkv_width()) * (query + kv_heads);
        let arguments = arguments![
            &step.records,
            qkv.fp32(),
            qkv.stride(),
            angles.fp32(),
            angles.stride(),
            layer_of(kv, layer, step),
            query,
            kv_heads,
            dim,
            usize::from(kv.store.is_none()),
        ];
        let kernel = &self.common.rope_store;
        self.launch(kernel, warps.div_ceil(kernel.threads as usize / 32), arguments);
        if let Some(kernel) = &kv.store {
            let arguments = arguments![
                &step.records,
                qkv.fp32(),
                qkv.stride(),
                layer_of(kv, layer, step),
                query,
                kv_heads,
                dim
            ];
            self.launch(
                kernel,
                (covered(qkv.len) * kv_heads).div_ceil(kernel.threads as usize / 32),
                arguments,
            );
        }
    }

    fn attend(
        &self,
        qkv: &Rows,
        step: &Step,
        kv: &Kv,
        layer: usize,
        window: Option<usize>,
        out: &mut Rows,
    ) {
        let window = window.unwrap_or(usize::MAX).min(NO_WINDOW);
        let heads @ Heads { query, dim, .. } = step.shape.heads;
        assert!(qkv.width == heads.qkv_width() && qkv.len == step.len());
        let rows = out.resize(step.len(), query * dim);
        let records = &step.records;
        let partials = &step.partials;
        let dtype = out.dtype as usize;
        let arguments = arguments![
            records,
            qkv.fp32(),
            qkv.stride(),
            layer_of(kv, layer, step),
            query,
            heads.kv,
            dim,
            window,
            heads.scale() * std::f32::consts::LOG2_E,
            &out.memory,
            out.stride(),
            dtype,
            partials,
        ];
        // Blocks loop over the tasks. More of them balance better, but each costs a short step time.
        let blocks = self.gpu().multiprocessors * (rows / 8).clamp(RESIDENT_BLOCKS, 16);
        self.launch(&kv.attention, blocks, arguments);

        let row_blocks = (query * dim / 2).div_ceil(self.common.merge.threads as usize);
        let arguments =
            arguments![records, partials, query, dim, window, &out.memory, out.stride(), dtype];
        self.launch(&self.common.merge, rows * row_blocks, arguments);
    }

    fn gather(&self, x: &Rows, step: &Step, out: &mut Rows) {
        assert_eq!(x.len, step.len());
        let rows = out.resize(step.requests, x.width);
        let arguments = arguments![&step.records, x.fp32(), out.fp32(), x.stride()];
        self.launch(&self.common.gather, rows, arguments);
    }

    fn scatter_states(&self, x: &Rows, step: &Step, states: &Kv, layer: usize) {
        self.move_states(&self.common.scatter_states, x, step, SlotList::Kept, states, layer);
    }

    fn gather_states(
        &self,
        states: &Kv,
        layer: usize,
        step: &Step,
        list: SlotList,
        out: &mut Rows,
    ) {
        out.resize(step.len(), out.width);
        self.move_states(&self.common.gather_states, out, step, list, states, layer);
    }

    fn copy_columns(&self, x: &Rows, column: usize, out: &mut Rows) {
        assert!(column + x.width <= out.width);
        let rows = out.resize(x.len, out.width);
        let arguments = arguments![x.fp32(), x.width, x.stride(), out.fp32(), column, out.stride()];
        self.launch(&self.common.copy_columns, rows, arguments);
    }

    fn expand_vocab(&self, x: &Rows, columns: &Rows, out: &mut Rows) {
        let rows = out.resize(x.len, columns.width);
        let kernel = &self.common.expand_vocab;
        let from = x.fp32();
        let to = out.fp32();
        let arguments =
            arguments![from, x.stride(), columns.fp32(), UNLIKELY, to, out.width, out.stride()];
        self.launch(kernel, rows * out.width.div_ceil(kernel.threads as usize), arguments);
    }

    fn sample(&self, logits: &Rows, vocab: usize, step: &Step, sampled: &mut SampledTokens) {
        assert!(step.requests <= logits.len && step.limits.slot <= sampled.slots);
        assert!((1..=logits.width).contains(&vocab) && step.limits.given <= vocab);
        let mut stream_context = self.stream_context.lock();
        let kept = sampled.shaped.take().filter(|rows| rows.width >= vocab);
        let shaped = match kept
            .map_or_else(|| Rows::new(&mut stream_context, sampled.slots, vocab, Dtype::F32), Ok)
        {
            Ok(rows) => sampled.shaped.insert(rows),
            Err(error) => return self.defer(Err(error)),
        };
        let grid = [shaped.resize(step.requests, shaped.width), threads_for(logits.width, 16)];
        let records = &step.records;
        let raw = logits.fp32();
        let stride = logits.stride();
        let pitch = shaped.stride();
        let shaped = shaped.fp32();
        let arguments =
            arguments![records, &step.logits_edit_lists, raw, stride, vocab, shaped, pitch];
        stream_context.record(&self.common.edit_logits, grid, arguments);
        let arguments =
            arguments![records, raw, stride, logits.width, vocab, shaped, pitch, &sampled.memory];
        stream_context.record(&self.common.sample, grid, arguments);
    }
}
