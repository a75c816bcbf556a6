// A GEMM of many rows with a plain weight, which is bound by the tensor cores.
//
// A block has WARPS_ACROSS x WARPS_DOWN warps, each with TILES tiles and ROW_TILES x 8 rows. Slabs, which are
// half chunks, pass through STAGES stages of shared memory, and half slabs through two sets of registers.
//
// With `ways` of 1 a block does all the splits, and adds each to the output. With `ways` equal to
// `splits` each has a block of its own, and the block that finishes last adds them up.
#include "gemm.cuh"

#define WARPS (WARPS_ACROSS * WARPS_DOWN)
#define BLOCK_TILES (WARPS_ACROSS * TILES)
#define BLOCK_ROWS (WARPS_DOWN * ROW_TILES * 8)
#define WEIGHT_COPIES (2 * BLOCK_TILES / WARPS)
#define ROW_COPIES (BLOCK_ROWS / 8 / WARPS)
// In units of 16 bytes: a slab of eight rows, and of a tile.
#define ROWS_SLAB 32
#define TILE_SLAB 64
#define STAGE (BLOCK_TILES * TILE_SLAB + BLOCK_ROWS / 8 * ROWS_SLAB)

typedef float4 Sums[TILES][ROW_TILES];

// Where a quarter of a row's slab lies in shared memory. The same quarter of eight neighbouring
// rows, which ldmatrix reads at once, falls in eight different groups of banks.
DEVICE u32 quarter_at(u32 row, u32 quarter) { return row * 4 + (quarter ^ (row / 2 % 4)); }

// A warp's operands for half a slab. Each `b` serves 16 rows.
struct Operands {
  uint4 a[TILES];
  uint4 b[ROW_TILES / 2];

  DEVICE void load(const uint4* stage, u32 half) {
    const uint4* tiles = stage + warp() % WARPS_ACROSS * TILES * TILE_SLAB;
    EACH_TILE a[i] = load_matrices(tiles + i * TILE_SLAB + quarter_at(lane() % 16, 2 * half + lane() / 16));
    const u32 row = warp() / WARPS_ACROSS * ROW_TILES * 8 + lane() / 16 * 8 + lane() % 8;
    const uint4* rows = stage + BLOCK_TILES * TILE_SLAB + quarter_at(row, 2 * half + lane() / 8 % 2);
    UNROLL for (u32 j = 0; j < ROW_TILES / 2; j++) b[j] = load_matrices(rows + 2 * j * ROWS_SLAB);
  }

  DEVICE void multiply_into(Sums& sums) const {
    EACH_SUM {
      const uint4 pair = b[j / 2];
      multiply(sums[i][j], a[i], j % 2 ? pair.z : pair.x, j % 2 ? pair.w : pair.y);
    }
  }
};

DEVICE float4* partial(float4* partials, u32 block, u32 i, u32 j) {
  float4* first = partials + (u64)block * TILES * ROW_TILES * 32 * WARPS + threadIdx.x;
  return first + (i * ROW_TILES + j) * 32 * WARPS;
}

// Leaves this block's split where the others find it. Returns whether they all have.
DEVICE bool is_last_to_arrive(const Sums& sums, float4* partials, u32* arrivals, u32 ways) {
  EACH_SUM *partial(partials, blockIdx.x, i, j) = sums[i][j];
  __threadfence();  // The sums are visible before the arrival is.
  __syncthreads();  // Every thread has left its sums, and the stages are free.
  u32* earlier = (u32*)shared_memory();
  // The count wraps to zero, ready for the next launch.
  if (threadIdx.x == 0) *earlier = atomicInc(arrivals + blockIdx.x / ways, ways - 1);
  __syncthreads();  // The count is there.
  __threadfence();
  return *earlier == ways - 1;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    KERNEL(const uint4* __restrict__ weight, u32 outputs, u32 chunks, u32 splits, const uint4* x, u32 x_pitch,
           u32 rows, void* out, u32 out_stride, u32 out_dtype, u32 ending, u32 ways, float4* partials,
           u32* arrivals) {
  // Neighbouring blocks share their weights, which so cross the memory bus once.
  const u32 row_blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS, place = blockIdx.x / ways;
  const u32 block_tile = place / row_blocks * BLOCK_TILES, block_row = place % row_blocks * BLOCK_ROWS;
  const u32 length = 2 * chunks / splits, count = 2 * chunks / ways, first_slab = blockIdx.x % ways * count;

  const uint4 *weights_from[WEIGHT_COPIES], *rows_from[ROW_COPIES];
  UNROLL for (u32 i = 0; i < WEIGHT_COPIES; i++) {
    const u32 tile = last_tile_or(block_tile + (i * WARPS + warp()) / 2, outputs);
    weights_from[i] = weight + ((u64)tile * chunks + first_slab / 2) * TILE_CHUNK;
  }
  UNROLL for (u32 i = 0; i < ROW_COPIES; i++) {
    const u32 row = min(block_row + 8 * (i * WARPS + warp()) + lane() / 4, rows - 1);
    rows_from[i] = x + (u64)row * x_pitch + first_slab * 4 + lane() % 4;
  }
  auto stage = [](u32 slab) { return shared_memory() + slab % STAGES * STAGE; };
  // Called for each slab in turn.
  auto fill = [&](u32 slab) {
    if (slab < count) {
      uint4* to = stage(slab) + quarter_at(threadIdx.x / 4, lane() % 4);
      const u32 piece = slab / 2 * TILE_CHUNK + swizzled(threadIdx.x / 4 % 16, slab % 2 * 4 + lane() % 4);
      UNROLL for (u32 i = 0; i < WEIGHT_COPIES; i++) copy_async(to + i * WARPS * ROWS_SLAB, weights_from[i] + piece);
      to += BLOCK_TILES * TILE_SLAB;
      UNROLL for (u32 i = 0; i < ROW_COPIES; i++) {
        copy_async(to + i * WARPS * ROWS_SLAB, rows_from[i]);
        rows_from[i] += 4;
      }
    }
    commit_copies();
  };
  await_earlier_kernels_as_gemm();
  UNROLL for (u32 slab = 0; slab < STAGES - 1; slab++) fill(slab);
  await_copies<STAGES - 2>();
  __syncthreads();  // The first slab has arrived.

  ROLLED for (u32 start = 0; start < count; start += length) {
    Operands first, second;
    first.load(stage(start), 0);
    Sums sums;
    EACH_SUM sums[i][j] = zeros();
    ROLLED for (u32 slab = start; slab < start + length; slab++) {
      second.load(stage(slab), 1);
      fill(slab + STAGES - 1);
      first.multiply_into(sums);
      await_copies<STAGES - 2>();
      __syncthreads();  // The next slab has arrived, and this one's stage is free.
      if (slab + 1 < start + length) first.load(stage(slab + 1), 0);
      second.multiply_into(sums);
    }

    const Output output({out, out_stride, out_dtype}, rows, outputs,
                        here(block_tile) + warp() % WARPS_ACROSS * TILES,
                        here(block_row) + warp() / WARPS_ACROSS * ROW_TILES * 8);
    if (ways > 1) {
      if (!is_last_to_arrive(sums, partials, arrivals, ways)) return;
      EACH_TILE {
        auto part = [&](u32 way, u32 j) { return __ldcg(partial(partials, place * ways + way, i, j)); };
        EACH_ROW_TILE sums[i][j] = part(0, j);
        if (ending == ADD) {
          EACH_ROW_TILE sums[i][j] = add(output.load(i, j), sums[i][j]);
        }
        ROLLED for (u32 way = 1; way < ways; way++) {
          EACH_ROW_TILE sums[i][j] = add(sums[i][j], part(way, j));
        }
      }
    }
    output.finish(sums, ways > 1 ? SET : start > 0 ? ADD : ending);
  }
}
