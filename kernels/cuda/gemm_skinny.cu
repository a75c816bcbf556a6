// A GEMM of few rows, which is bound by reading the weight.
//
// A block takes two tiles and ROW_TILES x 8 rows, so that even a narrow weight has a block for each
// multiprocessor. All eight warps copy, one slab each for a stage. Two warps for each split multiply.
#include "gemm.cuh"

#define SLOTS 8
#define SLOT (2 * TILE_SLAB + ROW_TILES * ROWS_SLAB)

extern "C" __global__ void __launch_bounds__(32 * SLOTS, 1) KERNEL(GEMM_PARAMETERS) {
  const u32 row_blocks = (rows + 8 * ROW_TILES - 1) / (8 * ROW_TILES);
  const u32 first_tile = blockIdx.x / row_blocks * 2;
  const u32 first_row = blockIdx.x % row_blocks * 8 * ROW_TILES;
  // Each split has `share` of a stage's slots, and an even `length` in slabs.
  const u32 share = SLOTS / splits, length = slabs / splits;
  uint4* const stages = shared_memory();

  auto slot_of = [&](u32 round) { return stages + (round % STAGES * SLOTS + warp()) * SLOT; };
  auto within_split = [&](u32 round) { return round * share + warp() % share; };
  auto slab_of = [&](u32 round) { return warp() / share * length + within_split(round); };
  auto copy_weights = [&](u32 round) {
    if (within_split(round) >= length) return;
    UNROLL for (u32 i = 0; i < 4; i++) {
      const uint4* tile = tile_source(weight, outputs, slabs, first_tile + i / 2);
      copy_async(slot_of(round) + i * FRAGMENT + lane(), tile + slab_of(round) * TILE_SLAB + i % 2 * FRAGMENT);
    }
  };
  auto copy_rows = [&](u32 round) {
    if (within_split(round) >= length) return;
    UNROLL for (u32 i = 0; i < ROW_TILES; i++) {
      copy_async(slot_of(round) + 2 * TILE_SLAB + quarter_at(8 * i + lane() / 4, lane() % 4),
                 rows_source(x, x_pitch, rows, first_row + 8 * i) + slab_of(round) * 4);
    }
  };
  UNROLL for (u32 round = 0; round < STAGES - 1; round++) copy_weights(round);
  await_earlier_kernels();
  UNROLL for (u32 round = 0; round < STAGES - 1; round++) {
    copy_rows(round);
    commit_copies();
  }

  const u32 tile = warp() % 2, split = warp() / 2;
  const Output output({out, out_stride, out_dtype}, rows, outputs, first_tile + tile, first_row);
  float4 sums[ROW_TILES], old[ROW_TILES];
  UNROLL for (u32 i = 0; i < ROW_TILES; i++) {
    sums[i] = old[i] = zeros();
    if (ending == ADD && split == 0) old[i] = output.load(0, i);
  }

  ROLLED for (u32 round = 0; round * share < length; round++) {
    await_copies<STAGES - 2>();
    __syncthreads();  // This round's stage has arrived, and the last round's is free.
    copy_weights(round + STAGES - 1);
    copy_rows(round + STAGES - 1);
    commit_copies();
    const u32 ready = split < splits ? min(share, length - round * share) : 0;
    ROLLED for (u32 pair = 0; pair < ready; pair += 2) {
      const uint4* slots = stages + (round % STAGES * SLOTS + split * share + pair) * SLOT;
      uint4 a[2][2], b[2][ROW_TILES];
      UNROLL for (u32 s = 0; s < 2; s++) {
        const uint4* slot = slots + s * SLOT;
        a[s][0] = slot[tile * TILE_SLAB + lane()];
        a[s][1] = slot[tile * TILE_SLAB + FRAGMENT + lane()];
        UNROLL for (u32 i = 0; i < ROW_TILES; i++) {
          b[s][i] = load_matrices(slot + 2 * TILE_SLAB + quarter_at(8 * i + lane() % 8, lane() / 8));
        }
      }
      UNROLL for (u32 s = 0; s < 2; s++) {
        UNROLL for (u32 i = 0; i < ROW_TILES; i++) multiply(sums[i], a[s][0], b[s][i].x, b[s][i].y);
        UNROLL for (u32 i = 0; i < ROW_TILES; i++) multiply(sums[i], a[s][1], b[s][i].z, b[s][i].w);
      }
    }
  }

  float4* const of_threads = (float4*)stages;
  __syncthreads();  // The stages are free.
  UNROLL for (u32 i = 0; i < ROW_TILES; i++) of_threads[i * 32 * SLOTS + threadIdx.x] = sums[i];
  __syncthreads();  // Every split is there.
  if (split > 0) return;
  UNROLL for (u32 i = 0; i < ROW_TILES; i++) {
    float4 total = ending == ADD ? add(old[i], sums[i]) : sums[i];
    ROLLED for (u32 later = 1; later < splits; later++) {
      total = add(total, of_threads[i * 32 * SLOTS + later * 64 + threadIdx.x]);
    }
    if (ending == GATE) {
      output.store_gated(0, i, total);
    } else {
      output.store(0, i, total);
    }
  }
}
