//! Writes and reads a latent in a page, where its two halves lie as a key and a value do.

use super::kv::{Element, Line, store, value_lines};
use super::simd::Simd;
use crate::math::{LANES, from_bf16, to_bf16};
use crate::quant::quantize_head;
use crate::{KvDtype, LatentHeads};

/// `latent` is padded with zeros to its stored width.
#[inline(always)]
pub fn write(heads: &LatentHeads, dtype: KvDtype, latent: &[f32], page: &mut [Line], slot: usize) {
    let pool = heads.pool_heads();
    if let (KvDtype::Int8, [codes @ .., compressed_scales, rotated_scales]) = (dtype, &mut *page) {
        let (compressed, compressed_scale) = quantize_head(&latent[..heads.rope_at()]);
        let (rotated, rotated_scale) = quantize_head(&latent[heads.rope_at()..]);
        compressed_scales[slot] = compressed_scale;
        rotated_scales[slot] = rotated_scale;
        let all = Vec::from_iter(compressed.chain(rotated));
        let [first, second] = [&all[..pool.dim], &all[pool.dim..]].map(|half| half.iter().copied());
        store(bytemuck::cast_slice_mut(codes), pool, slot, first, second);
    } else {
        let halves = [&latent[..pool.dim], &latent[pool.dim..]];
        let [first, second] = halves.map(|half| half.iter().map(|x| to_bf16(*x)));
        store(page, pool, slot, first, second);
    }
}

/// Sets `latent`, which has the stored width.
#[inline(always)]
pub fn read<S: Simd, E: Element>(
    simd: S,
    heads: &LatentHeads,
    page: &[Line],
    slot: usize,
    latent: &mut [f32],
) {
    let pool = heads.pool_heads();
    let elements: &[E] = bytemuck::cast_slice(page);
    let (by_dim, by_slot) = elements.as_chunks::<LANES>().0.split_at(pool.dim);
    let (first, second) = latent.split_at_mut(pool.dim);
    for (to, lines) in first.chunks_mut(LANES).zip(by_dim.chunks(LANES)) {
        let mut vector = [E::zeroed(); LANES];
        vector.iter_mut().zip(lines).for_each(|(to, line)| *to = line[slot % LANES]);
        widen(simd, &vector, to);
    }
    for (to, vector) in second.chunks_mut(LANES).zip(&by_slot[slot * value_lines(pool)..]) {
        widen(simd, vector, to);
    }
    if let (KvDtype::Int8, [.., compressed_scales, rotated_scales]) = (E::DTYPE, page) {
        let (compressed, rotated) = latent.split_at_mut(heads.rope_at());
        for (part, scales) in [(compressed, compressed_scales), (rotated, rotated_scales)] {
            let scale = from_bf16(scales[slot]);
            for x in part {
                *x = from_bf16(to_bf16(*x * scale));
            }
        }
    }
}

/// Fills `to` from the leading lanes of a vector.
#[inline(always)]
fn widen<S: Simd, E: Element>(simd: S, vector: &[E; LANES], to: &mut [f32]) {
    let wide = E::load(simd, vector);
    match to.first_chunk_mut() {
        Some(whole) => simd.store(wide, whole),
        None => {
            let mut lanes = [0.0; LANES];
            simd.store(wide, &mut lanes);
            to.copy_from_slice(&lanes[..to.len()]);
        }
    }
}
