// The grouped GEMM of a mixture of experts, with plain or quantized weights.
//
// A block takes one tile of the plan, which has up to ROW_TILES x 8 assignments of one expert. Each of its
// warps has TILES tiles of that expert's outputs. Experts lie one after the other, in whole tiles, in the
// layout of gemm.cuh or quantized.cuh. Inputs pass through STAGES stages of shared memory, a chunk at a time.
//
// An output is one chain of mmas over all inputs in order, so every tiling gives the same bits.
#include "gemm.cuh"
#include "routing.cuh"
#if QUANTIZED
#include "quantized.cuh"
#define ROW_PIECES 16
#else
// A chunk is two slabs.
#define TILE_CHUNK (2 * TILE_SLAB)
#define ROW_PIECES 8
#endif

// In units of 16 bytes.
#define STAGE_WEIGHTS (WARPS * TILES * TILE_CHUNK)
#define STAGE (STAGE_WEIGHTS + 8 * ROW_TILES * ROW_PIECES)
// Rows of which the block's threads copy a chunk at once, and how often they do so for a stage.
#define COPIED_ROWS (32 * WARPS / ROW_PIECES)
#define ROW_COPIES (8 * ROW_TILES / COPIED_ROWS)
#define EACH_TILE UNROLL for (u32 i = 0; i < TILES; i++)
#define EACH_ROW_TILE UNROLL for (u32 j = 0; j < ROW_TILES; j++) if (8 * j < count)

typedef float4 Sums[TILES][ROW_TILES];

// Where 16 bytes of a row's chunk lie in a stage. Those that eight lanes read at once fall in eight
// different groups of banks.
DEVICE u32 row_piece_at(u32 row, u32 piece) {
  const u32 swizzle = QUANTIZED ? piece / 8 + row % 2 * 2 : row % 8;
  return STAGE_WEIGHTS + row * ROW_PIECES + (piece ^ swizzle);
}

DEVICE void multiply_chunk(Sums& sums, const uint4* stage, u32 count) {
  const uint4* weights = stage + warp() * TILES * TILE_CHUNK;
#if QUANTIZED
  Block blocks[TILES];
  EACH_TILE blocks[i].load(weights + i * TILE_CHUNK);
  UNROLL for (u32 quarter = 0; quarter < 4; quarter++) {
    uint4 low[TILES], high[TILES];
    EACH_TILE {
      low[i] = blocks[i].operand(2 * quarter);
      high[i] = blocks[i].operand(2 * quarter + 1);
    }
    EACH_ROW_TILE {
      const uint4 b = stage[row_piece_at(8 * j + lane() / 4, lane() % 4 * 4 + quarter)];
      EACH_TILE mma_bf16(sums[i][j], low[i], b.x, b.y);
      EACH_TILE mma_bf16(sums[i][j], high[i], b.z, b.w);
    }
  }
#else
  UNROLL for (u32 slab = 0; slab < 2; slab++) {
    uint4 low[TILES], high[TILES];
    EACH_TILE {
      low[i] = weights[i * TILE_CHUNK + slab * TILE_SLAB + lane()];
      high[i] = weights[i * TILE_CHUNK + slab * TILE_SLAB + FRAGMENT + lane()];
    }
    EACH_ROW_TILE {
      const uint4 b = load_matrices(stage + row_piece_at(8 * j + lane() % 8, 4 * slab + lane() / 8));
      EACH_TILE multiply(sums[i][j], low[i], b.x, b.y);
      EACH_TILE multiply(sums[i][j], high[i], b.z, b.w);
    }
  }
#endif
}

// `length` counts blocks of quantized weights, and slabs of others. `outputs` counts both halves of a gated
// weight. `uses` assignments in a row read the same row of `x`. A `limit` of zero means plain SwiGLU.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    KERNEL(const uint4* __restrict__ codes, const unsigned char* __restrict__ factors, u32 factor_bytes,
           u32 length, u32 outputs, Plan* plan, const u32* sorted, const uint4* x, u32 x_pitch, u32 uses,
           const float* __restrict__ biases, u32 bias_stride, void* out, u32 out_stride, u32 out_dtype,
           u32 ending, float alpha, float limit) {
  await_earlier_kernels();
  // Neighbouring blocks share their rows. An expert's other row tiles find its weights in the L2 cache.
  const u32 expert_tiles = (outputs + 15) / 16;
  const u32 blocks_across = (expert_tiles + WARPS * TILES - 1) / (WARPS * TILES);
  if (blockIdx.x / blocks_across >= plan->tiles) return;
  const RowTile row_tile = plan->tile(blockIdx.x / blocks_across);
  const u32 count = row_tile.count, first_tile = (blockIdx.x % blocks_across * WARPS + warp()) * TILES;
  const u32* const assignments = sorted + row_tile.first;

  // Past the last assignment, a tile has that one's row again.
  u32 source_rows[ROW_COPIES];
  UNROLL for (u32 n = 0; n < ROW_COPIES; n++) {
    source_rows[n] = assignments[min(n * COPIED_ROWS + threadIdx.x / ROW_PIECES, count - 1)] / uses;
  }
  const u32 chunks = QUANTIZED ? (length + 3) / 4 : length / 2;
  auto stage_of = [](u32 chunk) { return shared_memory() + chunk % STAGES * STAGE; };
  auto fill = [&](u32 chunk) {
    if (chunk < chunks) {
      EACH_TILE {
        const u32 tile = row_tile.expert * expert_tiles + last_tile_or(first_tile + i, outputs);
        uint4* to = stage_of(chunk) + (warp() * TILES + i) * TILE_CHUNK;
#if QUANTIZED
        Quantized{codes, factors, factor_bytes, length}.copy_chunk(to, tile, chunk);
#else
        const uint4* from = codes + ((u64)tile * chunks + chunk) * TILE_CHUNK + lane();
        UNROLL for (u32 part = 0; part < 4; part++) copy_async(to + part * FRAGMENT + lane(), from + part * FRAGMENT);
#endif
      }
      // The last chunk of a quantized weight may reach past the end of a row.
      const u32 piece = threadIdx.x % ROW_PIECES, column = chunk * ROW_PIECES + piece;
      const bool is_inside = column < 4 * length;
      UNROLL for (u32 n = 0; n < ROW_COPIES; n++) {
        // An mma reads eight rows, however few of them are assignments.
        if (n * COPIED_ROWS / 8 * 8 >= count) break;
        copy_async_or_zero(stage_of(chunk) + row_piece_at(n * COPIED_ROWS + threadIdx.x / ROW_PIECES, piece),
                           x + (u64)source_rows[n] * x_pitch + (is_inside ? column : 0), is_inside);
      }
    }
    commit_copies();
  };
  ROLLED for (u32 chunk = 0; chunk < STAGES - 1; chunk++) fill(chunk);

  Sums sums;
  EACH_TILE {
    UNROLL for (u32 j = 0; j < ROW_TILES; j++) sums[i][j] = zeros();
  }
  ROLLED for (u32 chunk = 0; chunk < chunks; chunk++) {
    await_copies<STAGES - 2>();
    __syncthreads();  // This chunk has arrived, and the last one's stage is free.
    fill(chunk + STAGES - 1);
    multiply_chunk(sums, stage_of(chunk), count);
  }

  const Rows to = {out, out_stride, out_dtype};
  EACH_TILE {
    // A lane has two neighbouring outputs, which in a gated weight are a gate and what it gates.
    const u32 output = (first_tile + i) * 16 + lane() / 4 * 2;
    if (output >= outputs) continue;
    const bool has_second = output + 1 < outputs;
    float first_bias = 0.0f, second_bias = 0.0f;
    if (biases) {
      const float* bias = biases + (u64)row_tile.expert * bias_stride;
      first_bias = bias[ending == GATE ? output / 2 : output];
      if (has_second) second_bias = bias[ending == GATE ? (outputs + output) / 2 : output + 1];
    }
    auto store = [&](u32 place, float first, float second) {
      if (place >= count) return;
      first += first_bias;
      second += second_bias;
      if (ending != GATE) {
        to.store(assignments[place], output, first, has_second ? second : 0.0f);
      } else {
        to.store(assignments[place], output / 2, limit > 0.0f ? clamped_gated(first, second, alpha, limit) : gated(first, second));
      }
    };
    EACH_ROW_TILE {
      store(8 * j + lane() % 4 * 2, sums[i][j].x, sums[i][j].z);
      store(8 * j + lane() % 4 * 2 + 1, sums[i][j].y, sums[i][j].w);
    }
  }
}
