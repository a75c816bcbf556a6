// What the GEMM kernels share: the weight's layout, the order of the sum, and the output.
//
// A weight is cut into tiles of 16 outputs and slabs of 64 bytes of inputs, and lies as
// [tile][slab][half of the slab][lane]: 16 bytes that are the lane's part of an mma's operand a.
// Row g of that operand is the tile's output 2g, and row g + 8 its output 2g + 1, so a lane holds
// neighbouring outputs. In a gated weight those are a gate and the value that it gates.
//
// The whole weight's shape fixes how many splits its slabs are divided into. A split is summed from zero,
// one mma for each half slab in order, and the splits are added in order, after the old output if
// there is one. A row is one column of operand b, which no other column affects. So every tiling of
// rows and outputs gives the same bits.
#pragma once
#include "math.cuh"

// In units of 16 bytes: one operand of a warp, and a slab of a tile or of eight rows.
#define FRAGMENT 32
#define TILE_SLAB (2 * FRAGMENT)
#define ROWS_SLAB FRAGMENT

#define GEMM_PARAMETERS                                                                       \
  const uint4 *__restrict__ weight, u32 outputs, u32 slabs, u32 splits,                          \
      const uint4 *x, u32 x_pitch, u32 rows, void *out, u32 out_stride,             \
      u32 out_dtype, u32 ending

DEVICE void multiply(float4& sums, uint4 a, u32 b0, u32 b1) {
#if DTYPE == BF16
  mma_bf16(sums, a, b0, b1);
#elif DTYPE == F16
  mma_f16(sums, a, b0, b1);
#else
  // Each factor as the sum of two tf32 values, which together keep 21 of its 24 bits.
  auto high = [](u32 x) { return x & 0xffffe000u; };
  auto low = [&](u32 x) {
    return high(__float_as_uint(__uint_as_float(x) - __uint_as_float(high(x))));
  };
  const uint4 a_high = make_uint4(high(a.x), high(a.y), high(a.z), high(a.w));
  mma_tf32(sums, make_uint4(low(a.x), low(a.y), low(a.z), low(a.w)), high(b0), high(b1));
  mma_tf32(sums, a_high, low(b0), low(b1));
  mma_tf32(sums, a_high, high(b0), high(b1));
#endif
}

// Where a quarter of a row's slab lies in shared memory. The same quarter of eight neighbouring
// rows, which ldmatrix reads at once, falls in eight different groups of banks.
DEVICE u32 quarter_at(u32 row, u32 quarter) { return row * 4 + (quarter ^ (row / 2 % 4)); }

// Past the last tile or row, a kernel reads that one again and drops the sums.
DEVICE u32 last_tile_or(u32 tile, u32 outputs) { return min(tile, (outputs - 1) / 16); }

// Where this lane copies from, in a tile's or eight rows' first slab.
DEVICE const uint4* tile_source(const uint4* weight, u32 outputs, u32 slabs, u32 tile) {
  return weight + (u64)last_tile_or(tile, outputs) * slabs * TILE_SLAB + lane();
}

DEVICE const uint4* rows_source(const uint4* x, u32 pitch, u32 rows, u32 first_row) {
  return x + (u64)min(first_row + lane() / 4, rows - 1) * pitch + lane() % 4;
}

DEVICE float4 zeros() { return make_float4(0.0f, 0.0f, 0.0f, 0.0f); }

DEVICE float4 add(float4 a, float4 b) {
  return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

// A lane's part of the output, from a warp's first tile and row on. Its functions take the sums of
// that warp's tile `i` and eight rows `j`.
struct Output {
  Rows to;
  u32 row, column;
  int rows_left, outputs_left;

  DEVICE Output(Rows to, u32 rows, u32 outputs, u32 first_tile, u32 first_row)
      : to(to),
        row(first_row + lane() % 4 * 2),
        column(first_tile * 16 + lane() / 4 * 2),
        rows_left((int)(rows - row)),
        outputs_left((int)(outputs - column)) {}

  DEVICE bool has(int i, int down) const { return 16 * i < outputs_left && down < rows_left; }
  DEVICE float2* pair(u32 i, u32 down) const {
    return (float2*)((float*)to.values + (u64)(row + down) * to.stride + column) + 8 * i;
  }

  DEVICE float4 load(int i, int j) const {
    const float2 upper = has(i, 8 * j) ? *pair(i, 8 * j) : make_float2(0.0f, 0.0f);
    const float2 lower = has(i, 8 * j + 1) ? *pair(i, 8 * j + 1) : make_float2(0.0f, 0.0f);
    return make_float4(upper.x, lower.x, upper.y, lower.y);
  }

  DEVICE void store(int i, int j, float4 sums) const {
    if (16 * i + 1 == outputs_left) sums.z = sums.w = 0.0f;
    if (to.dtype == BF16) {  // A leaf in a tree of partial sums.
      u32* const pairs = (u32*)((u16*)to.values + (u64)(row + 8 * j) * to.stride + column) + 8 * i;
      if (has(i, 8 * j)) pairs[0] = pack_bf16(sums.x, sums.z);
      if (has(i, 8 * j + 1)) pairs[to.stride / 2] = pack_bf16(sums.y, sums.w);
      return;
    }
    if (has(i, 8 * j)) *pair(i, 8 * j) = make_float2(sums.x, sums.z);
    if (has(i, 8 * j + 1)) *pair(i, 8 * j + 1) = make_float2(sums.y, sums.w);
  }

  DEVICE void store_gated(int i, int j, float4 sums) const {
    if (has(i, 8 * j)) to.store(row + 8 * j, column / 2 + 8 * i, gated(sums.x, sums.z));
    if (has(i, 8 * j + 1)) to.store(row + 8 * j + 1, column / 2 + 8 * i, gated(sums.y, sums.w));
  }

  // Sets, adds or gates all of a warp's sums. All loads come before the stores, to be in flight together.
  template <u32 HEIGHT, u32 WIDTH>
  DEVICE void finish(float4 (&sums)[HEIGHT][WIDTH], u32 ending) const {
    if (ending == GATE) {
      UNROLL for (u32 n = 0; n < HEIGHT * WIDTH; n++) store_gated(n / WIDTH, n % WIDTH, sums[n / WIDTH][n % WIDTH]);
      return;
    }
    if (ending == ADD) {
      UNROLL for (u32 n = 0; n < HEIGHT * WIDTH; n++) {
        float4& sum = sums[n / WIDTH][n % WIDTH];
        sum = add(load(n / WIDTH, n % WIDTH), sum);
      }
    }
    UNROLL for (u32 n = 0; n < HEIGHT * WIDTH; n++) store(n / WIDTH, n % WIDTH, sums[n / WIDTH][n % WIDTH]);
  }
};
