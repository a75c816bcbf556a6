// What the kernels of latent attention share: RoPE, and where a latent lies in its pool.
#pragma once
#include "step.cuh"

// Value `i` of `x` once that is rotated by a row of angles. The first value of each pair comes first.
DEVICE float rotated_value(const float* x, const float* angles, u32 dim, u32 is_interleaved, u32 i) {
  const u32 half = dim / 2, pair = i % half;
  const float a = x[is_interleaved ? 2 * pair : pair], b = x[is_interleaved ? 2 * pair + 1 : half + pair];
  const float cosine = angles[pair], sine = angles[half + pair];
  return i < half ? fmaf(a, cosine, -(b * sine)) : fmaf(b, cosine, a * sine);
}

// One token's latent: its compressed KV, and from a multiple of eight values on its rotated key. The two halves
// of that are the key and the value of the pool's only head.
struct StoredLatent {
  Pages pages;
  u32 block, slot;

  DEVICE StoredLatent(Pages pages, u32 pool_slot)
      : pages(pages), block(pool_slot / BLOCK_TOKENS), slot(pool_slot % BLOCK_TOKENS) {}

  DEVICE u32 offset(u32 column) const { return column < pages.pitch ? column : column + (BLOCK_TOKENS - 1) * pages.pitch; }
  DEVICE u16* value(u32 column) const { return pages.key(block, 0, slot) + offset(column); }
  DEVICE signed char* code(u32 column) const { return Int8Pages(pages).of(block, 0, slot) + offset(column); }
  DEVICE u16* scale(bool of_rotated) const { return Int8Pages(pages).scale(block, 0, of_rotated * BLOCK_TOKENS + slot); }
};
