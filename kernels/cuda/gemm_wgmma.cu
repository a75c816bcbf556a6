// A GEMM on Hopper's wgmma, with plain or QUANTIZED weights.
//
// The weights are operand a and come from registers, so they keep the layout of the other kernels and
// can be dequantized on the way. The rows are operand b. TMA brings them, and plain weights too. A block
// has WARPS warps, each with TILES tiles and all ROW_TILES x 8 rows.
//
// A step is what one stage of shared memory holds: two slabs, or a chunk. Its halves use two sets of
// registers, so one half is prepared while the tensor cores work on the other.
#include "gemm.cuh"
#include "wgmma.cuh"

#if QUANTIZED
#include "quantized.cuh"

#define STEP_PANELS 2
#define TILE_STEP TILE_CHUNK
#define WEIGHT_PARAMETERS const uint4 *__restrict__ codes, const unsigned char *__restrict__ factors, u32 factor_bytes, u32 blocks
#define WEIGHT_ARGUMENTS {codes, factors, factor_bytes, blocks}

struct Weight {
  Quantized quantized;

  DEVICE u32 steps() const { return quantized.chunks(); }
  DEVICE u32 splits() const { return QUANTIZED_SPLITS; }
  DEVICE u32 steps_in(u32 split) const { return (steps() + QUANTIZED_SPLITS - 1 - split) / QUANTIZED_SPLITS; }
  DEVICE u32 step_after(u32 step) const {
    return step + QUANTIZED_SPLITS < steps() ? step + QUANTIZED_SPLITS : step % QUANTIZED_SPLITS + 1;
  }
  DEVICE void copy(uint4* to, u32 tile, u32 step, u64*) const { quantized.copy_chunk(to, tile, step); }
};

typedef Block TileStep;
#else
#define STEP_PANELS 1
#define TILE_STEP (2 * TILE_SLAB)
#define WEIGHT_PARAMETERS const uint4 *__restrict__ values, u32 slabs, u32 splits
#define WEIGHT_ARGUMENTS values, slabs, splits

struct Weight {
  const uint4* values;
  u32 slabs, split_count;

  DEVICE u32 steps() const { return slabs / 2; }
  DEVICE u32 splits() const { return split_count; }
  DEVICE u32 steps_in(u32) const { return steps() / split_count; }
  DEVICE u32 step_after(u32 step) const { return step + 1; }
  DEVICE void copy(uint4* to, u32 tile, u32 step, u64* mbarrier) const {
    const uint4* from = values + ((u64)tile * steps() + step) * TILE_STEP;
    if (lane() == 0) tma_copy_bytes(to, from, 16 * TILE_STEP, mbarrier);
  }
};

struct TileStep {
  const uint4* fragments;

  DEVICE void load(const uint4* from) { fragments = from; }
  DEVICE uint4 operand(u32 m) const { return fragments[m * FRAGMENT + lane()]; }
};
#endif

// In units of 16 bytes.
#define PANEL (ROW_TILES * 64)
#define STAGE_ROWS (STEP_PANELS * PANEL)
#define STAGE_WEIGHTS (WARPS * TILES * TILE_STEP)
// The wgmmas of one tile in half a step.
#define HALF (2 * STEP_PANELS)
// Whether registers have room for the total of the splits. Otherwise the output holds it.
#define KEEPS_TOTAL (TILES * ROW_TILES <= 16)
#define EACH_TILE UNROLL for (u32 i = 0; i < TILES; i++)
#define EACH_SUM EACH_TILE UNROLL for (u32 j = 0; j < ROW_TILES; j++)

static_assert(KEEPS_TOTAL || !QUANTIZED, "a gated weight's output cannot hold the total");

DEVICE uint4* rows_in(u32 stage) { return shared_memory() + stage * STAGE_ROWS; }

DEVICE uint4* weights_in(u32 stage, u32 i) {
  return rows_in(STAGES) + stage * STAGE_WEIGHTS + (warp() * TILES + i) * TILE_STEP;
}

DEVICE u64* mbarrier_of(u32 stage) { return (u64*)(rows_in(STAGES) + STAGES * STAGE_WEIGHTS) + stage; }

// Starts the wgmmas of half a step, and waits for those of the half before.
DEVICE void multiply_half(float4 (&sums)[TILES][ROW_TILES], uint4 (&a)[TILES][HALF],
                          const TileStep (&of_tiles)[TILES], u32 stage, u32 half) {
  EACH_TILE UNROLL for (u32 m = 0; m < HALF; m++) a[i][m] = of_tiles[i].operand(half * HALF + m);
  pin(a);
  wgmma_fence();
  const u64 b = panel_descriptor(rows_in(stage));
  UNROLL for (u32 m = 0; m < HALF; m++) {
    const u32 within = half * HALF + m;
    EACH_TILE wgmma<DTYPE, ROW_TILES>(sums[i], a[i][m], b + within / 4 * PANEL + within % 4 * 2);
  }
  wgmma_commit();
  wgmma_wait<1>();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    KERNEL(WEIGHT_PARAMETERS, u32 outputs, u32 rows, void* out, u32 out_stride, u32 out_dtype, u32 ending,
           const __grid_constant__ TensorMap x) {
  const Weight weight = {WEIGHT_ARGUMENTS};
  // Neighbouring blocks share their weights, which so cross the memory bus once.
  const u32 row_blocks = (rows + 8 * ROW_TILES - 1) / (8 * ROW_TILES);
  const u32 first_tile = (blockIdx.x / row_blocks * WARPS + warp()) * TILES;
  const u32 first_row = blockIdx.x % row_blocks * 8 * ROW_TILES;

  auto copy_weights = [&](u32 stage, u32 step) {
    EACH_TILE weight.copy(weights_in(stage, i), last_tile_or(first_tile + i, outputs), step, mbarrier_of(stage));
  };
  auto copy_rows = [&](u32 stage, u32 step) {
    if (threadIdx.x > 0) return;
    mbarrier_arrive_expecting(mbarrier_of(stage), 16 * (STAGE_ROWS + (QUANTIZED ? 0 : STAGE_WEIGHTS)));
    UNROLL for (u32 p = 0; p < STEP_PANELS; p++) {
      tma_copy_box(rows_in(stage) + p * PANEL, x, 64 * (step * STEP_PANELS + p), first_row, mbarrier_of(stage));
    }
  };

  if (threadIdx.x < STAGES) mbarrier_init(mbarrier_of(threadIdx.x));
  fence_async_proxy();  // TMA may use the mbarriers.
  __syncthreads();  // The mbarriers are ready.
  ROLLED for (u32 stage = 0, step = 0; stage < STAGES - 1; stage++, step = weight.step_after(step)) {
    if (stage < weight.steps()) copy_weights(stage, step);
    commit_copies();
  }
  await_earlier_kernels();
  // How many steps have been copied, and which is next.
  u32 copied = 0, next_step = 0;
  ROLLED for (; copied < STAGES - 1; copied++, next_step = weight.step_after(next_step)) {
    if (copied < weight.steps()) copy_rows(copied, next_step);
  }

  auto output = [&] { return Output({out, out_stride, out_dtype}, rows, outputs, here(first_tile), here(first_row)); };
  float4 sums[TILES][ROW_TILES], total[TILES][ROW_TILES];
  if (KEEPS_TOTAL) {
    const Output old = output();
    EACH_SUM total[i][j] = ending == ADD ? old.load(i, j) : zeros();
  }
  uint4 a[2][TILES][HALF];
  u32 stage = 0, free_stage = STAGES - 1, parity = 0;
  ROLLED for (u32 split = 0; split < weight.splits(); split++) {
    EACH_SUM sums[i][j] = zeros();
    pin(sums);
    ROLLED for (u32 left = weight.steps_in(split); left > 0; left--) {
      await_copies<STAGES - 2>();
      mbarrier_wait(mbarrier_of(stage), parity);
      TileStep of_tiles[TILES];
      EACH_TILE of_tiles[i].load(weights_in(stage, i));
      multiply_half(sums, a[0], of_tiles, stage, 0);
      __syncthreads();  // Every warp has finished the last step, so its stage is free.
      if (copied < weight.steps()) {
        copy_rows(free_stage, next_step);
        copy_weights(free_stage, next_step);
      }
      commit_copies();
      multiply_half(sums, a[1], of_tiles, stage, 1);

      copied++;
      next_step = weight.step_after(next_step);
      free_stage = stage;
      stage = stage + 1 < STAGES ? stage + 1 : 0;
      parity ^= stage == 0;
    }
    wgmma_wait<0>();  // The split is summed.
    pin(sums);

    const bool adds = QUANTIZED || ending == ADD || split > 0;
    if (KEEPS_TOTAL) {
      EACH_SUM total[i][j] = adds ? add(total[i][j], sums[i][j]) : sums[i][j];
    } else {
      output().finish(sums, ending == GATE ? GATE : adds ? ADD : SET);
    }
  }
  if (KEEPS_TOTAL) output().finish(total, ending == GATE ? GATE : SET);
}
