//! Plain rotation, KV storage and attention.

use std::ops::Range;

use parking_lot::Mutex;
use tandem_domain::{BLOCK_TOKENS, BlockId};

use super::sums::{lane_sum, largest};
use crate::host::Rows;
use crate::math::{self, BF16_NAN, exp, from_bf16, to_bf16};
use crate::quant::quantize_head;
use crate::{ATTENTION_SPLIT, Batch, DeviceError, Heads, KvDtype, KvShape, KvStore, Slot, Softmax};

/// For each layer, block and slot: the keys of all heads, then their values, all in bfloat16. With
/// eight bits, each head's whole numbers are followed by their scale.
pub struct Kv {
    shape: KvShape,
    pub(super) dtype: KvDtype,
    values: Mutex<Vec<u16>>,
}

/// A key or a value of one head, and its scale.
pub(super) type Stored = (Vec<f32>, f32);

fn head_width(heads: Heads, dtype: KvDtype) -> usize {
    heads.dim + usize::from(dtype == KvDtype::Int8)
}

pub(super) fn page_bytes(heads: Heads, dtype: KvDtype) -> usize {
    BLOCK_TOKENS * 2 * heads.kv * head_width(heads, dtype) * size_of::<u16>()
}

impl Kv {
    pub(super) fn new(shape: KvShape, dtype: KvDtype) -> Self {
        let len = shape.layers * shape.blocks.0 * page_bytes(shape.heads, dtype) / 2;
        Self { shape, dtype, values: Mutex::new(vec![0; len]) }
    }

    fn slots(&self, layer: usize, block: BlockId, slots: Range<usize>) -> Range<usize> {
        let width = 2 * self.shape.heads.kv * head_width(self.shape.heads, self.dtype);
        let first = (layer * self.shape.blocks.0 + block.index()) * BLOCK_TOKENS;
        (first + slots.start) * width..(first + slots.end) * width
    }

    /// The keys and values of one token.
    pub(super) fn token(&self, layer: usize, (block, slot): (BlockId, usize)) -> Vec<Stored> {
        let range = self.slots(layer, block, slot..slot + 1);
        let heads = self.shape.heads;
        let head = |stored: &[u16]| {
            let scale = stored.get(heads.dim).copied().map_or(1.0, from_bf16);
            (stored[..heads.dim].iter().copied().map(from_bf16).collect(), scale)
        };
        self.values.lock()[range].chunks(head_width(heads, self.dtype)).map(head).collect()
    }

    /// Sets what [`token`](Self::token) returns, but for rounding to bfloat16.
    pub(super) fn set_token(&self, layer: usize, slot: Slot, heads: &[Stored]) {
        let (block, slot) = slot.place();
        let stored = &mut self.values.lock()[self.slots(layer, block, slot..slot + 1)];
        let width = head_width(self.shape.heads, self.dtype);
        for (to, (values, scale)) in stored.chunks_mut(width).zip(heads) {
            to.iter_mut().zip(values.iter().chain([scale])).for_each(|(to, x)| *to = to_bf16(*x));
        }
    }

    pub(super) fn scatter_states(&self, layer: usize, state_slot: Slot, row: &[f32]) {
        let (block, slot) = state_slot.place();
        let stored = &mut self.values.lock()[self.slots(layer, block, slot..slot + 1)];
        stored.iter_mut().zip(row).for_each(|(stored, x)| *stored = to_bf16(*x));
    }

    pub(super) fn gather_states(&self, layer: usize, state_slot: Slot, row: &mut [f32]) {
        let (block, slot) = state_slot.place();
        let stored = &self.values.lock()[self.slots(layer, block, slot..slot + 1)];
        row.iter_mut().zip(stored).for_each(|(x, stored)| *x = from_bf16(*stored));
    }

    pub(super) fn move_slot(&self, from: Slot, to: Slot) {
        for layer in 0..self.shape.layers {
            let [from, to] = [from, to]
                .map(Slot::place)
                .map(|(block, slot)| self.slots(layer, block, slot..slot + 1));
            self.values.lock().copy_within(from, to.start);
        }
    }

    fn encode(&self, head: &[f32]) -> Vec<u16> {
        if self.dtype == KvDtype::Bf16 {
            return head.iter().copied().map(to_bf16).collect();
        }
        let (codes, scale) = quantize_head(head);
        codes.map(|code| to_bf16(code.into())).chain([scale]).collect()
    }
}

impl KvStore for Kv {
    fn shape(&self) -> KvShape {
        self.shape
    }

    fn page_bytes(&self) -> usize {
        page_bytes(self.shape.heads, self.dtype)
    }

    fn read(&self, layer: usize, blocks: &[BlockId], into: &mut [u8]) -> Result<(), DeviceError> {
        for (block, into) in blocks.iter().zip(into.chunks_mut(self.page_bytes())) {
            let page = &self.values.lock()[self.slots(layer, *block, 0..BLOCK_TOKENS)];
            into.copy_from_slice(bytemuck::cast_slice(page));
        }
        Ok(())
    }

    fn write(&self, layer: usize, blocks: &[BlockId], from: &[u8]) -> Result<(), DeviceError> {
        for (block, from) in blocks.iter().zip(from.chunks(self.page_bytes())) {
            let page = &mut self.values.lock()[self.slots(layer, *block, 0..BLOCK_TOKENS)];
            bytemuck::cast_slice_mut(page).copy_from_slice(from);
        }
        Ok(())
    }

    fn poison(&self, block: BlockId, slot: usize) -> Result<(), DeviceError> {
        for layer in 0..self.shape.layers {
            self.values.lock()[self.slots(layer, block, slot..BLOCK_TOKENS)].fill(BF16_NAN);
        }
        Ok(())
    }
}

pub(super) fn rope_and_store(
    qkv: &mut Rows,
    angles: Option<&Rows>,
    batch: &Batch,
    kv: &Kv,
    layer: usize,
) {
    let heads = kv.shape.heads;
    let half = angles.map_or(0, |angles| angles.width / 2);
    let mut rows = qkv.resize_rows(qkv.len);
    for span in batch.spans() {
        for (index, row) in span.rows.clone().zip(&mut rows) {
            let position = batch.path(index).position();
            let (cos, sin) = angles.map_or(&[][..], |all| all.row(position)).split_at(half);
            for head in row[..heads.value_at(0)].chunks_mut(heads.dim) {
                for i in 0..half {
                    (head[i], head[half + i]) =
                        math::rotate(head[i], head[half + i], cos[i], sin[i]);
                }
            }
            let (block, slot) = batch.slot(span, span.place(index)).place();
            let stored = &mut kv.values.lock()[kv.slots(layer, block, slot..slot + 1)];
            let encoded = row[heads.key_at(0)..].chunks(heads.dim).flat_map(|head| kv.encode(head));
            stored.iter_mut().zip(encoded).for_each(|(to, bits)| *to = bits);
        }
    }
}

pub(super) fn attend(
    qkv: &Rows,
    batch: &Batch,
    kv: &Kv,
    layer: usize,
    softmax: &Softmax<'_, Rows>,
    out: &mut Rows,
) {
    let heads = kv.shape.heads;
    let mut outs = out.resize_rows(qkv.len);
    for span in batch.spans() {
        let token = |place| kv.token(layer, batch.slot(span, place).place());
        let tokens = Vec::from_iter((0..span.end()).map(token));
        for (row, out) in span.rows.clone().zip(&mut outs) {
            let Range { start: first, end } = batch.visible(span, row, softmax);
            for (head, out) in out.chunks_mut(heads.dim).enumerate() {
                let key_at = head / (heads.query / heads.kv);
                let visible: Vec<_> = (0..end)
                    .map(|position| &tokens[batch.path(row).place(position)])
                    .map(|token| (&token[key_at], &token[heads.kv + key_at]))
                    .collect();
                let query = &qkv.row(row)[head * heads.dim..][..heads.dim];
                let sink = softmax.sinks.map(|sinks| sinks.row(0)[head]);
                attend_one(query, &visible, first, softmax.scale, sink, out);
            }
        }
    }
}

/// Each split of the keys is summed from nothing, and the splits are merged in order. Keys before
/// position `first` take no part, and the others keep their splits and their lanes. A `sink` comes
/// before the first split.
pub(super) fn attend_one(
    query: &[f32],
    visible: &[(&Stored, &Stored)],
    first: usize,
    scale: f32,
    sink: Option<f32>,
    out: &mut [f32],
) {
    let mut peak = sink.unwrap_or(f32::NEG_INFINITY);
    let mut total = f32::from(sink.is_some());
    out.fill(0.0);
    for (index, split) in visible.chunks(ATTENTION_SPLIT).enumerate().skip(first / ATTENTION_SPLIT)
    {
        let skipped = first.saturating_sub(index * ATTENTION_SPLIT);
        let split = &split[skipped..];
        let dot = |key: &[f32]| query.iter().zip(key).fold(0.0, |sum, (q, k)| q.mul_add(*k, sum));
        let scores: Vec<f32> = split.iter().map(|(key, _)| dot(&key.0) * key.1 * scale).collect();
        let split_peak = largest(&scores);
        let weights: Vec<f32> = scores.iter().map(|score| exp(score - split_peak)).collect();

        let merged_peak = math::max(peak, split_peak);
        let old = exp(peak - merged_peak);
        let new = exp(split_peak - merged_peak);
        for (i, out) in out.iter_mut().enumerate() {
            let terms = weights.iter().zip(split);
            let sum = terms
                .fold(0.0, |sum, (weight, (_, value))| (weight * value.1).mul_add(value.0[i], sum));
            *out = sum.mul_add(new, *out * old);
        }
        total =
            lane_sum(std::iter::repeat_n(0.0, skipped).chain(weights)).mul_add(new, total * old);
        peak = merged_peak;
    }
    out.iter_mut().for_each(|out| *out /= total);
}
