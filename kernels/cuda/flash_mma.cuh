// A warp's two products with a stage of shared memory, on mma.
#pragma once
#include "flash.cuh"
#include "key_panels.cuh"

// Adds the products with the keys' values from 16 d on. `own` is this thread's lane.
DEVICE void add_key_products(Scores& scores, uint4 queries, const uint4* keys, u32 own, u32 d) {
  UNROLL for (u32 k = 0; k < KEYS / 16; k++) {
    const uint4 b = load_matrices(keys + piece_at(16 * k + own / 16 * 8 + own % 8, 2 * d + own / 8 % 2));
    mma_bf16(scores[2 * k], queries, b.x, b.y);
    mma_bf16(scores[2 * k + 1], queries, b.z, b.w);
  }
}

// Adds MIXED values of each key from 16 `first` on, times their weights.
DEVICE void multiply_values(Values& sums, const Scores& scores, const uint4* values, u32 first) {
  const u32 own = here(threadIdx.x) % 32;
  UNROLL for (u32 k = 0; k < KEYS / 16; k++) {
    const uint4 weights = weight_operand(scores, k);
    UNROLL for (u32 d = 0; d < MIXED / 16; d++) {
      const uint4 b = load_matrices_transposed(values + piece_at(16 * k + own % 16, 2 * (first + d) + own / 16));
      mma_bf16(sums[2 * d], weights, b.x, b.y);
      mma_bf16(sums[2 * d + 1], weights, b.z, b.w);
    }
  }
}
