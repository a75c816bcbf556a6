//! The KV pool, and the rotation of queries and keys on their way into it.
//!
//! A page holds, for each head, its keys as `[dim][slot]` and its values as `[slot][padded dim]`,
//! so that lanes are tokens when attention scores and dimensions when it mixes. With eight bits,
//! the scales of the keys follow, then those of the values.

use std::iter::repeat;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::RwLockWriteGuard;
use parking_lot::{MappedRwLockReadGuard, MappedRwLockWriteGuard, RwLock, RwLockReadGuard};
use tandem_domain::{BLOCK_TOKENS, BlockId};

use super::simd::Simd;
use crate::host::{Buffer, Rows};
use crate::math::{self, BF16_NAN, LANES, from_bf16, to_bf16};
use crate::quant::quantize_head;
use crate::states::STATE_DIM;
use crate::{DeviceError, Heads, KvDtype, KvShape, KvStore, Region, Slot};

const _: () = assert!(BLOCK_TOKENS == LANES);

/// Sixteen bfloat16 values.
pub type Line = [u16; LANES];

/// Lines that hold one token's values for one head.
pub fn value_lines(heads: Heads) -> usize {
    heads.dim.div_ceil(LANES)
}

/// Lines that one head takes in a page.
#[inline(always)]
pub fn head_lines(heads: Heads, dtype: KvDtype) -> usize {
    let vectors = heads.dim + BLOCK_TOKENS * value_lines(heads);
    if dtype == KvDtype::Int8 { vectors / 2 + 2 } else { vectors }
}

/// One stored value.
pub trait Element: bytemuck::Pod {
    const DTYPE: KvDtype;
    fn load<S: Simd>(simd: S, from: &[Self; LANES]) -> S::V;
}

impl Element for u16 {
    const DTYPE: KvDtype = KvDtype::Bf16;
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[u16; LANES]) -> S::V {
        simd.load_bf16(from)
    }
}

impl Element for i8 {
    const DTYPE: KvDtype = KvDtype::Int8;
    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[i8; LANES]) -> S::V {
        simd.load_i8(from)
    }
}

/// A pool of pages in one region of memory. Each page has a lock, which lets transfers use pages
/// while a step uses others.
pub struct Kv {
    shape: KvShape,
    pub(super) dtype: KvDtype,
    locks: Arc<[RwLock<()>]>,
    first: NonNull<Line>,
    /// Lines from one page to the next.
    pitch: usize,
    memory: Arc<Buffer<Line>>,
}

// SAFETY: `first` points into memory that the pool owns, and a page is reached only under its lock.
unsafe impl Send for Kv {}
// SAFETY: as above.
unsafe impl Sync for Kv {}

impl Kv {
    pub(super) fn new(shape: KvShape, dtype: KvDtype) -> Result<Self, DeviceError> {
        let pages = shape.layers * shape.blocks.0;
        let pitch = shape.heads.kv * head_lines(shape.heads, dtype);
        let mut memory = Buffer::new(pages.saturating_mul(pitch))?;
        let first = NonNull::from(&mut *memory).cast();
        let locks = (0..pages).map(|_| RwLock::new(())).collect();
        Ok(Self { shape, dtype, locks, first, pitch, memory: Arc::new(memory) })
    }

    fn locate(&self, layer: usize, block: BlockId) -> (&RwLock<()>, NonNull<[Line]>) {
        assert!(layer < self.shape.layers && block.index() < self.shape.blocks.0);
        let page = layer * self.shape.blocks.0 + block.index();
        let len = self.shape.heads.kv * head_lines(self.shape.heads, self.dtype);
        // SAFETY: the page exists, by the assertion.
        let start = unsafe { self.first.add(page * self.pitch) };
        (&self.locks[page], NonNull::slice_from_raw_parts(start, len))
    }

    pub(super) fn page(&self, layer: usize, block: BlockId) -> MappedRwLockReadGuard<'_, [Line]> {
        let (lock, page) = self.locate(layer, block);
        // SAFETY: the guard keeps writers off this page.
        RwLockReadGuard::map(lock.read_recursive(), |()| unsafe { page.as_ref() })
    }

    pub(super) fn page_mut(
        &self,
        layer: usize,
        block: BlockId,
    ) -> MappedRwLockWriteGuard<'_, [Line]> {
        let (lock, mut page) = self.locate(layer, block);
        // SAFETY: the guard keeps everyone else off this page.
        RwLockWriteGuard::map(lock.write(), |()| unsafe { page.as_mut() })
    }

    /// Copies one token's keys and values within a layer.
    pub(super) fn move_slot(&self, layer: usize, from: Slot, to: Slot) {
        match self.dtype {
            KvDtype::Bf16 => self.move_elements::<u16>(layer, from, to),
            KvDtype::Int8 => self.move_elements::<i8>(layer, from, to),
        }
    }

    fn move_elements<E: Element + Default>(&self, layer: usize, from: Slot, to: Slot) {
        let heads = self.shape.heads;
        let lines = head_lines(heads, E::DTYPE);
        let scale_lines = if E::DTYPE == KvDtype::Int8 { 2 } else { 0 };
        let (from_block, from_slot) = from.place();
        let (to_block, to_slot) = to.place();
        let mut elements = Vec::with_capacity(2 * heads.kv * heads.dim);
        let mut scales = Vec::new();
        for head in self.page(layer, from_block).chunks_exact(lines) {
            let (codes, of_scales) = head.split_at(lines - scale_lines);
            let codes: &[E] = bytemuck::cast_slice(codes);
            let (keys, values) = codes.as_chunks::<LANES>().0.split_at(heads.dim);
            elements.extend(keys.iter().map(|line| line[from_slot]));
            elements.extend(&values[from_slot * value_lines(heads)..].as_flattened()[..heads.dim]);
            scales.extend(of_scales.iter().map(|line| line[from_slot]));
        }
        let mut scales = scales.into_iter();
        let page = &mut *self.page_mut(layer, to_block);
        for (head, own) in page.chunks_exact_mut(lines).zip(elements.chunks_exact(2 * heads.dim)) {
            let (codes, of_scales) = head.split_at_mut(lines - scale_lines);
            let codes: &mut [E] = bytemuck::cast_slice_mut(codes);
            let (key, value) = own.split_at(heads.dim);
            store(
                codes.as_chunks_mut().0,
                heads,
                to_slot,
                key.iter().copied(),
                value.iter().copied(),
            );
            of_scales.iter_mut().zip(&mut scales).for_each(|(line, scale)| line[to_slot] = scale);
        }
    }

    /// Stores a row in a pool of states.
    pub(super) fn scatter_states(&self, layer: usize, state_slot: Slot, row: &[f32]) {
        let (block, slot) = state_slot.place();
        let heads = self.shape.heads;
        let page = &mut *self.page_mut(layer, block);
        let stored = page.chunks_exact_mut(head_lines(heads, self.dtype));
        for (stored, part) in stored.zip(row.chunks(2 * STATE_DIM)) {
            let quantized = part.iter().map(|x| to_bf16(*x));
            store(
                stored,
                heads,
                slot,
                quantized.clone().take(STATE_DIM),
                quantized.skip(STATE_DIM),
            );
        }
    }

    /// Reads such a row.
    pub(super) fn gather_states(&self, layer: usize, state_slot: Slot, row: &mut [f32]) {
        let (block, slot) = state_slot.place();
        let heads = self.shape.heads;
        let page = &*self.page(layer, block);
        let stored = page.chunks_exact(head_lines(heads, self.dtype));
        for (stored, part) in stored.zip(row.chunks_mut(2 * STATE_DIM)) {
            let (keys, values) = stored.split_at(STATE_DIM);
            let values = values[slot * value_lines(heads)..].as_flattened();
            let stored = keys.iter().map(|line| &line[slot]).chain(values);
            part.iter_mut().zip(stored).for_each(|(x, stored)| *x = from_bf16(*stored));
        }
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
            into.copy_from_slice(bytemuck::cast_slice(&self.page(layer, *block)));
        }
        Ok(())
    }

    fn write(&self, layer: usize, blocks: &[BlockId], from: &[u8]) -> Result<(), DeviceError> {
        for (block, from) in blocks.iter().zip(from.chunks(self.page_bytes())) {
            bytemuck::cast_slice_mut(&mut self.page_mut(layer, *block)).copy_from_slice(from);
        }
        Ok(())
    }

    fn checksum(&self, layer: usize, blocks: &[BlockId]) -> Result<u32, DeviceError> {
        let mut hasher = crc32fast::Hasher::new();
        blocks
            .iter()
            .for_each(|block| hasher.update(bytemuck::cast_slice(&self.page(layer, *block))));
        Ok(hasher.finalize())
    }

    fn region(&self) -> Option<Region> {
        let page_pitch = self.pitch * size_of::<Line>();
        Some(Region { address: self.first.as_ptr().expose_provenance(), page_pitch, gpu: None })
    }

    fn view(&self, heads: Range<usize>) -> Option<Arc<dyn KvStore>> {
        let shape = self.shape.of_view(&heads);
        let first =
            self.first.as_ptr().wrapping_add(heads.start * head_lines(shape.heads, self.dtype));
        let locks = Arc::clone(&self.locks);
        let memory = Arc::clone(&self.memory);
        Some(Arc::new(Self { shape, locks, first: NonNull::new(first)?, memory, ..*self }))
    }

    fn lend(&self, layer: usize, blocks: &[BlockId], read: &mut dyn FnMut(&[&[u8]])) {
        let pages: Vec<_> = blocks.iter().map(|block| self.page(layer, *block)).collect();
        read(&Vec::from_iter(pages.iter().map(|page| bytemuck::cast_slice(page))));
    }

    fn lend_mut(&self, layer: usize, blocks: &[BlockId], write: &mut dyn FnMut(&mut [&mut [u8]])) {
        let mut pages: Vec<_> = blocks.iter().map(|block| self.page_mut(layer, *block)).collect();
        write(&mut Vec::from_iter(pages.iter_mut().map(|page| bytemuck::cast_slice_mut(page))));
    }

    fn poison(&self, block: BlockId, slot: usize) -> Result<(), DeviceError> {
        let heads = self.shape.heads;
        for layer in 0..self.shape.layers {
            for head in self.page_mut(layer, block).chunks_mut(head_lines(heads, self.dtype)) {
                if let (KvDtype::Int8, [.., keys, values]) = (self.dtype, &mut *head) {
                    [keys, values].into_iter().for_each(|scales| scales[slot..].fill(BF16_NAN));
                    continue;
                }
                let (keys, values) = head.split_at_mut(heads.dim);
                keys.iter_mut().for_each(|line| line[slot..].fill(BF16_NAN));
                values[slot * value_lines(heads)..].fill([BF16_NAN; LANES]);
            }
        }
        Ok(())
    }
}

/// The size of one block's keys and values in one layer.
pub fn page_bytes(heads: Heads, dtype: KvDtype) -> usize {
    heads.kv * head_lines(heads, dtype) * size_of::<Line>()
}

/// Rotates the queries and keys of rows at these `positions`, and stores their keys and values in one
/// page, from `first_slot` on.
#[inline(always)]
pub fn rope_and_store(
    rows: &mut [f32],
    positions: impl Iterator<Item = usize>,
    first_slot: usize,
    angles: Option<&Rows>,
    heads: Heads,
    dtype: KvDtype,
    page: &mut [Line],
) {
    let half = angles.map_or(0, |angles| angles.width / 2);
    let rows = rows.chunks_exact_mut(heads.qkv_width());
    for ((position, slot), row) in positions.zip(first_slot..).zip(rows) {
        let (cos, sin) = angles.map_or(&[][..], |all| all.row(position)).split_at(half);
        for head in row[..heads.value_at(0)].chunks_exact_mut(heads.dim) {
            let (low, high) = head.split_at_mut(half);
            for ((a, b), (cos, sin)) in low.iter_mut().zip(high).zip(cos.iter().zip(sin)) {
                (*a, *b) = math::rotate(*a, *b, *cos, *sin);
            }
        }
        for (head, stored) in page.chunks_exact_mut(head_lines(heads, dtype)).enumerate() {
            let key = &row[heads.key_at(head)..][..heads.dim];
            let value = &row[heads.value_at(head)..][..heads.dim];
            if let (KvDtype::Int8, [codes @ .., key_scales, value_scales]) = (dtype, &mut *stored) {
                let key = quantize_head(key);
                let value = quantize_head(value);
                key_scales[slot] = key.1;
                value_scales[slot] = value.1;
                store(bytemuck::cast_slice_mut(codes), heads, slot, key.0, value.0);
            } else {
                store(
                    stored,
                    heads,
                    slot,
                    key.iter().map(|x| to_bf16(*x)),
                    value.iter().map(|x| to_bf16(*x)),
                );
            }
        }
    }
}

/// Writes every byte of the slot, padding included, since a handoff sends them all.
#[inline(always)]
pub(super) fn store<E: Copy + Default>(
    head: &mut [[E; LANES]],
    heads: Heads,
    slot: usize,
    key: impl Iterator<Item = E>,
    value: impl Iterator<Item = E>,
) {
    let (keys, values) = head.split_at_mut(heads.dim);
    for (line, x) in keys.iter_mut().zip(key.chain(repeat(E::default()))) {
        line[slot] = x;
    }
    let values = &mut values[slot * value_lines(heads)..][..value_lines(heads)];
    for (to, x) in values.as_flattened_mut().iter_mut().zip(value.chain(repeat(E::default()))) {
        *to = x;
    }
}
