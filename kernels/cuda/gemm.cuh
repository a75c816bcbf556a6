// What the GEMM kernels share: the weight's layout, the order of the sum, and the output.
//
// A weight is cut into tiles of 16 outputs, and a tile into chunks of inputs. It lies as [tile][chunk]. Row g of
// an mma's operand a is the tile's output 2g, and row g + 8 its output 2g + 1, so a lane's sums are those of
// neighbouring outputs. In a gated weight those are a gate and the value that it gates.
//
// A plain chunk has 128 bytes of each output, as a panel with a line for each row of operand a.
// quantized.cuh describes the others.
//
// The whole weight's shape fixes how many splits its chunks are divided into. A split is summed from zero,
// one mma for each 32 bytes of a row in order, and the splits are added in order, after the old output if
// there is one. A row is one column of operand b, which no other column affects. So every tiling of
// rows and outputs gives the same bits.
#pragma once
#include "math.cuh"

#if QUANTIZED
#include "quantized.cuh"
#else
// How many times 128 bytes of a row meet a chunk.
#define CHUNK_PANELS 1
// What a split's sum is multiplied by.
#define SUM_SCALE 1.0f

// A warp's view of a chunk in shared memory.
struct Chunk {
  const uint4* panel;

  DEVICE void load(const uint4* from) { panel = from; }
  DEVICE uint4 operand(u32 m) const {
    return load_matrices(plus_bytes(panel, 16 * swizzled(lane() % 16, 2 * m + lane() / 16)));
  }
};
#endif

#define EACH_TILE UNROLL for (u32 i = 0; i < TILES; i++)
#define EACH_ROW_TILE UNROLL for (u32 j = 0; j < ROW_TILES; j++)
#define EACH_SUM EACH_TILE EACH_ROW_TILE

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

// Past the last tile or row, a kernel reads that one again and drops the sums.
DEVICE u32 last_tile_or(u32 tile, u32 outputs) { return min(tile, (outputs - 1) / 16); }

// The chunks of each split but the last, which may have fewer.
DEVICE u32 split_length(u32 chunks, u32 splits) { return (chunks + splits - 1) / splits; }

DEVICE float4 zeros() { return make_float4(0.0f, 0.0f, 0.0f, 0.0f); }

DEVICE float4 add(float4 a, float4 b) {
  return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

DEVICE float4 split_sum(float4 sums) {
  if (!QUANTIZED) return sums;
  return make_float4(sums.x * SUM_SCALE, sums.y * SUM_SCALE, sums.z * SUM_SCALE, sums.w * SUM_SCALE);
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

  // The T that two neighbouring outputs become, in rows of so many bytes.
  template <typename T>
  DEVICE T* at(u32 i, u32 down, u32 row_bytes) const {
    char* first = (char*)((T*)to.values + column / 2) + (u64)row * row_bytes;
    return (T*)(first + (u64)down * row_bytes) + 8 * i;
  }

  DEVICE float4 load(int i, int j) const {
    const float2 upper = has(i, 8 * j) ? *at<float2>(i, 8 * j, 4 * to.stride) : make_float2(0.0f, 0.0f);
    const float2 lower = has(i, 8 * j + 1) ? *at<float2>(i, 8 * j + 1, 4 * to.stride) : make_float2(0.0f, 0.0f);
    return make_float4(upper.x, lower.x, upper.y, lower.y);
  }

  // Stores one T for each two neighbouring outputs, which `convert` makes of their sums. With `adds`, those are first
  // added to the old output.
  template <typename T, u32 HEIGHT, u32 WIDTH, typename Convert>
  DEVICE void store(float4 (&sums)[HEIGHT][WIDTH], u32 value_bytes, Convert convert, bool adds = false) const {
    // As many loads come before the stores, to be in flight together, as the registers have room for.
    constexpr u32 BATCH = WIDTH < 16 ? WIDTH : 16;
    const u32 row_bytes = here(value_bytes * to.stride);
    UNROLL for (u32 first = 0; first < HEIGHT * WIDTH; first += BATCH) {
      if (adds) {
        UNROLL for (u32 n = first; n < first + BATCH; n++) {
          float4& sum = sums[n / WIDTH][n % WIDTH];
          sum = add(load(n / WIDTH, n % WIDTH), sum);
        }
      }
      UNROLL for (u32 n = first; n < first + BATCH; n++) {
        const u32 i = n / WIDTH, down = n % WIDTH * 8;
        const float4 sum = sums[i][n % WIDTH];
        store_if(at<T>(i, down, row_bytes), convert(sum.x, sum.z), has(i, down));
        store_if(at<T>(i, down + 1, row_bytes), convert(sum.y, sum.w), has(i, down + 1));
      }
    }
  }

  // Sets, adds or gates all of a warp's sums.
  template <u32 HEIGHT, u32 WIDTH>
  DEVICE void finish(float4 (&sums)[HEIGHT][WIDTH], u32 ending) const {
    if (ending == GATE && to.dtype == F32) {
      return store<float>(sums, 4, [](float gate, float up) { return gated(gate, up); });
    }
    if (ending == GATE) {
      return store<u16>(sums, 2, [](float gate, float up) {
        const float value = gated(gate, up);
        return (u16)(DTYPE == F16 ? pack_f16(value, value) : pack_bf16(value, value));
      });
    }
    // The padding after an odd number of outputs stays zero.
    if (outputs_left % 2 != 0) {
      UNROLL for (u32 n = 0; n < HEIGHT * WIDTH; n++) {
        float4& sum = sums[n / WIDTH][n % WIDTH];
        if (16 * (int)(n / WIDTH) + 1 == outputs_left) sum.z = sum.w = 0.0f;
      }
    }
    // A leaf in a tree of partial sums.
    if (to.dtype == BF16) return store<u32>(sums, 2, [](float x, float y) { return pack_bf16(x, y); });
    store<float2>(sums, 4, [](float x, float y) { return make_float2(x, y); }, ending == ADD);
  }
};
