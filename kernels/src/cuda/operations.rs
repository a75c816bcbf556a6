//! The [`Ops`] operations as launches. Each argument list is that of its kernel.
//!
//! Grids and arguments depend on the rows covered and on nothing else that varies between steps,
//! which is what lets one graph serve many steps.

use super::Cuda;
use super::attention_tiling::AttentionTiling;
use super::grouped_gemm::Experts;
use super::kv::Kv;
use super::launch::{Argument, Kernel, arguments};
use super::limits::NO_WINDOW;
use super::matrix::Matrix;
use super::program::Ending;
use super::routing::Routing;
use super::rows::{Rows, covered};
use super::sampling::SampledTokens;
use super::step::{SplitKv, Step};
use super::tiling_choice::Problem;
use crate::UNLIKELY;
use crate::{Batch, Epilogue, Heads, KvDtype, KvShape, KvStore, Ops, RowSet, SlotList, Softmax};

/// Threads for a row of `width` values, at `each` a thread. It fixes the order of the row's sums.
fn threads_for(width: usize, each: usize) -> usize {
    width.div_ceil(each).next_multiple_of(32).min(1024)
}

impl Cuda {
    /// Records a launch with the kernel's usual threads.
    pub(super) fn launch(&self, kernel: &Kernel, blocks: usize, arguments: &[Argument<'_>]) {
        self.stream_context.lock().record(kernel, [blocks, kernel.threads as usize], arguments);
    }

    /// Merges the splits that attention left among the step's partials. A row's heads start `stride` values after
    /// those of the row before.
    pub(super) fn merge_splits(
        &self,
        step: &Step,
        window: usize,
        is_bidirectional: bool,
        sinks: Option<&Rows>,
        out: &Rows,
        stride: usize,
    ) {
        let Heads { query, dim, .. } = step.shape.heads;
        let row_blocks = (query * dim / 2).div_ceil(self.common.merge.threads as usize);
        let arguments = arguments![
            &step.records,
            &step.partials,
            query,
            dim,
            window,
            usize::from(is_bidirectional),
            sinks.map(Rows::fp32),
            &out.memory,
            stride,
            out.dtype as usize,
        ];
        self.launch(&self.common.merge, covered(step.len()) * row_blocks, arguments);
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
}

/// One layer of a pool that the step was made for.
fn layer_of<'a>(kv: &'a Kv, layer: usize, step: &Step) -> Argument<'a> {
    assert!(kv.shape().heads == step.shape.heads && kv.shape().blocks == step.shape.blocks);
    kv.layer(layer)
}

impl Ops for Cuda {
    fn stage(&self, batch: &Batch, step: &mut Step) {
        let own = Problem::Attention(step.shape.heads, self.kv_dtype);
        let rows = covered(batch.feeds().len());
        step.tiling = *self.choose_variant(&step.tilings, |tuned| *tuned == own, rows, rows);
        let to_fill = SplitKv::ToFill(step.tiling.resident_blocks() * self.gpu().multiprocessors);
        let split_kv = self.forced_split_kv().unwrap_or(to_fill);
        self.defer(step.stage(&mut self.stream_context.lock(), batch, split_kv));
    }

    fn embed(&self, table: &Matrix, step: &Step, sampled: &SampledTokens, out: &mut Rows) {
        assert!(
            step.limits.token <= table.pieces[0].whole_outputs && step.limits.slot <= sampled.slots
        );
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

    fn scale(&self, factor: f32, x: &mut Rows) {
        let arguments = arguments![factor, x.fp32(), x.width, x.stride()];
        self.launch(&self.common.scale, covered(x.len), arguments);
    }

    fn add_scaled(&self, x: &Rows, factor: f32, out: &mut Rows) {
        assert_eq!((x.len, x.width), (out.len, out.width));
        let arguments = arguments![x.fp32(), factor, out.fp32(), x.width, x.stride()];
        self.launch(&self.common.add_scaled, covered(x.len), arguments);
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

    fn rope_and_store(
        &self,
        qkv: &mut Rows,
        angles: Option<&Rows>,
        step: &Step,
        kv: &Kv,
        layer: usize,
    ) {
        let Heads { query, kv: kv_heads, dim } = step.shape.heads;
        assert!(angles.is_none_or(|all| all.width <= dim && step.limits.position <= all.len));
        let warps = qkv.resize(step.len(), step.shape.heads.qkv_width()) * (query + kv_heads);
        let arguments = arguments![
            &step.records,
            qkv.fp32(),
            qkv.stride(),
            angles.map(Rows::fp32),
            angles.map_or(0, Rows::stride),
            layer_of(kv, layer, step),
            query,
            kv_heads,
            dim,
            angles.map_or(0, |angles| angles.width),
            usize::from(kv.dtype == KvDtype::Int8),
        ];
        let kernel = &self.common.rope_store;
        self.launch(kernel, warps.div_ceil(kernel.threads as usize / 32), arguments);
    }

    fn attend(
        &self,
        qkv: &Rows,
        step: &Step,
        kv: &Kv,
        layer: usize,
        softmax: &Softmax<'_, Rows>,
        out: &mut Rows,
    ) {
        let window = softmax.window.unwrap_or(usize::MAX).min(NO_WINDOW);
        let heads @ Heads { query, dim, .. } = step.shape.heads;
        assert!(qkv.width == heads.qkv_width() && qkv.len == step.len());
        let rows = out.resize(step.len(), query * dim);
        assert!(softmax.sinks.is_none_or(|sinks| sinks.width == query && sinks.len > 0));
        let sinks = softmax.sinks.map(Rows::fp32);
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
            usize::from(softmax.is_bidirectional),
            softmax.scale * std::f32::consts::LOG2_E,
            sinks,
            &out.memory,
            out.stride(),
            dtype,
            partials,
        ];
        let mut loaded = kv.attention.iter().map(|(_, loaded)| loaded);
        let (_, kernel) =
            loaded.find(|(own, _)| *own == step.tiling).expect("tuning comes before loading");
        let multiprocessors = self.gpu().multiprocessors;
        match step.tiling {
            // Blocks loop over the tasks. More of them balance better, but each costs a short step time.
            AttentionTiling::Mma => {
                let blocks = multiprocessors * (rows / 8).clamp(step.tiling.resident_blocks(), 16);
                self.launch(kernel, blocks, arguments);
            }
            AttentionTiling::Wgmma => self.defer(kv.tensor_map(layer).map(|map| {
                let maps = [map];
                let arguments = [&arguments[..], &[Argument::TensorMaps(&maps)]].concat();
                self.launch(kernel, multiprocessors, &arguments);
            })),
        }

        let is_bidirectional = softmax.is_bidirectional;
        self.merge_splits(step, window, is_bidirectional, softmax.sinks, out, out.stride());
    }

    fn move_slots(&self, step: &Step, kv: &Kv) {
        let KvShape { layers, heads, blocks } = kv.shape();
        let lists = [SlotList::MovedFrom, SlotList::MovedTo].map(|list| list as usize);
        assert!(lists.iter().all(|list| step.limits.state_slots[*list] <= blocks.tokens()));
        let is_int8 = usize::from(kv.dtype == KvDtype::Int8);
        let arguments = arguments![
            &step.records,
            lists[0],
            lists[1],
            kv.layer(0),
            blocks.0,
            heads.kv,
            heads.dim,
            is_int8
        ];
        self.launch(&self.common.move_slots, layers * heads.kv, arguments);
    }

    fn route(
        &self,
        logits: &Rows,
        selection_bias: Option<&Rows>,
        step: &Step,
        rows: RowSet,
        routing: &mut Routing,
    ) {
        self.launch_routing(logits, selection_bias, step, rows, routing);
    }

    fn grouped_gemm(
        &self,
        x: &Rows,
        experts: &Experts,
        epilogue: &Epilogue<'_, Rows>,
        routing: &Routing,
        out: &mut Rows,
    ) {
        self.defer(self.launch_grouped_gemm(x, experts, epilogue, routing, out));
    }

    fn combine(&self, x: &Rows, routing: &Routing, out: &mut Rows) {
        self.launch_combine(x, routing, out);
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
        self.defer(self.launch_sampling(logits, vocab, step, sampled));
    }
}
