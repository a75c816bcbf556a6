// The grouped GEMM of a mixture of experts, with plain or quantized weights.
//
// A block takes one tile of the plan, which has up to ROWS assignments of one expert. Each of its warps has TILES
// tiles of that expert's outputs. Experts lie one after the other, in whole tiles, in the layout of gemm.cuh.
//
// An output is one chain of mmas over all inputs in order, so every tiling gives the same bits.
#include "mma_pipeline.cuh"
#include "routing.cuh"

// `pieces` is the length of a row's inputs, in units of 16 bytes. `outputs` counts both halves of a gated
// weight. `uses` assignments in a row read the same row of `x`. A `limit` of zero means plain SwiGLU.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    KERNEL(const uint4* __restrict__ weight, u32 chunks, u32 pieces, u32 outputs, Plan* plan, const u32* sorted,
           const uint4* x, u32 x_pitch, u32 uses, const float* __restrict__ biases, u32 bias_stride, void* out,
           u32 out_stride, u32 out_dtype, u32 ending, float alpha, float limit) {
  await_earlier_kernels_as_gemm();
  // Neighbouring blocks share their rows. An expert's other row tiles find its weights in the L2 cache.
  const u32 expert_tiles = (outputs + 15) / 16;
  const u32 blocks_across = (expert_tiles + WARPS * TILES - 1) / (WARPS * TILES);
  if (blockIdx.x / blocks_across >= plan->tiles) return;
  const RowTile row_tile = plan->tile(blockIdx.x / blocks_across);
  const u32 count = row_tile.count, first_tile = (blockIdx.x % blocks_across * WARPS + warp()) * TILES;
  const u32* const assignments = sorted + row_tile.first;

  MmaPipeline pipeline;
  EACH_TILE {
    const u32 tile = row_tile.expert * expert_tiles + last_tile_or(first_tile + i, outputs);
    pipeline.set_tile(i, weight + (u64)tile * chunks * TILE_CHUNK);
  }
  const u32 rounds = (chunks + STEP - 1) / STEP;
  pipeline.set_run(chunks, pieces);
  pipeline.start_weights(rounds);
  // Past the last assignment, a tile has that one's row again.
  UNROLL for (u32 n = 0; n < ROW_COPIES; n++) {
    pipeline.set_row(n, x + (u64)(assignments[min(copied_row(n), count - 1)] / uses) * x_pitch);
  }
  pipeline.start_rows(rounds);
  pipeline.await_first_stage();
  Sums sums;
  EACH_SUM sums[i][j] = zeros();
  if (ROWS > 16 && 2 * count <= ROWS) {
    pipeline.multiply_rounds<ROWS / 2>(rounds, sums);
  } else {
    pipeline.multiply_rounds(rounds, sums);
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
      const float4 total = split_sum(sums[i][j]);
      store(8 * j + lane() % 4 * 2, total.x, total.z);
      store(8 * j + lane() % 4 * 2 + 1, total.y, total.w);
    }
  }
}
