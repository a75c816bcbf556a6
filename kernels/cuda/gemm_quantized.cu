// A GEMM with quantized weights, which are dequantized to bfloat16 on their way to the tensor cores.
//
// A block takes TILES tiles and ROW_TILES x 8 rows, with a warp for each split. Each warp has STAGES
// chunks in flight, in a ring of its own, and reads the rows through the L1 cache.
#include "gemm.cuh"
#include "quantized.cuh"

#define WARPS QUANTIZED_SPLITS
// How many quarters of a chunk the loads of the rows are ahead, as far as registers allow.
#define AHEAD (ROW_TILES <= 2 ? 4 : 1)

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    KERNEL(const uint4* __restrict__ codes, const unsigned char* __restrict__ factors, u32 factor_bytes,
           u32 blocks, u32 outputs, const uint4* x, u32 x_pitch, u32 rows, void* out, u32 out_stride,
           u32 out_dtype, u32 ending) {
  const Quantized weight = {codes, factors, factor_bytes, blocks};
  const u32 row_blocks = (rows + 8 * ROW_TILES - 1) / (8 * ROW_TILES);
  const u32 first_tile = blockIdx.x / row_blocks * TILES;
  const u32 first_row = blockIdx.x % row_blocks * 8 * ROW_TILES;

  auto stage_of = [](u32 round) { return shared_memory() + (round % STAGES * WARPS + warp()) * TILES * TILE_CHUNK; };
  auto chunk_of = [](u32 round) { return round * WARPS + warp(); };
  auto copy_weights = [&](u32 round) {
    if (chunk_of(round) < weight.chunks()) {
      UNROLL for (u32 i = 0; i < TILES; i++) {
        weight.copy_chunk(stage_of(round) + i * TILE_CHUNK, last_tile_or(first_tile + i, outputs), chunk_of(round));
      }
    }
    commit_copies();
  };
  UNROLL for (u32 round = 0; round < STAGES; round++) copy_weights(round);
  await_earlier_kernels();

  uint4 b[AHEAD][ROW_TILES];
  auto load_rows = [&](u32 round, u32 quarter) {
    const u32 block = 4 * chunk_of(round) + lane() % 4;
    // The registers have room for the addresses of a few rows only.
    const u32 own_row = (AHEAD > 1 ? first_row : here(first_row)) + lane() / 4;
    UNROLL for (u32 j = 0; j < ROW_TILES; j++) {
      const uint4* row = x + (u64)min(own_row + 8 * j, rows - 1) * x_pitch;
      b[quarter % AHEAD][j] = block < blocks ? row[4 * block + quarter] : make_uint4(0, 0, 0, 0);
    }
  };
  UNROLL for (u32 quarter = 0; quarter < AHEAD; quarter++) load_rows(0, quarter);

  float4 sums[TILES][ROW_TILES];
  UNROLL for (u32 i = 0; i < TILES; i++) {
    UNROLL for (u32 j = 0; j < ROW_TILES; j++) sums[i][j] = zeros();
  }
  ROLLED for (u32 round = 0; chunk_of(round) < weight.chunks(); round++) {
    await_copies<STAGES - 1>();
    Block of_tiles[TILES];
    UNROLL for (u32 i = 0; i < TILES; i++) of_tiles[i].load(stage_of(round) + i * TILE_CHUNK);
    copy_weights(round + STAGES);
    UNROLL for (u32 quarter = 0; quarter < 4; quarter++) {
      const uint4(&of_rows)[ROW_TILES] = b[quarter % AHEAD];
      UNROLL for (u32 i = 0; i < TILES; i++) {
        const uint4 low = of_tiles[i].operand(2 * quarter), high = of_tiles[i].operand(2 * quarter + 1);
        UNROLL for (u32 j = 0; j < ROW_TILES; j++) mma_bf16(sums[i][j], low, of_rows[j].x, of_rows[j].y);
        UNROLL for (u32 j = 0; j < ROW_TILES; j++) mma_bf16(sums[i][j], high, of_rows[j].z, of_rows[j].w);
      }
      load_rows(round + (quarter + AHEAD) / 4, (quarter + AHEAD) % 4);
    }
  }

  __syncthreads();  // The rings are free.
  float4* const of_warps = (float4*)shared_memory();
  UNROLL for (u32 i = 0; i < TILES; i++) {
    UNROLL for (u32 j = 0; j < ROW_TILES; j++) of_warps[(i * ROW_TILES + j) * 32 * WARPS + threadIdx.x] = sums[i][j];
  }
  __syncthreads();  // Every warp's chunks are summed.
  const Output output({out, out_stride, out_dtype}, rows, outputs, first_tile, first_row);
  ROLLED for (u32 place = warp(); place < TILES * ROW_TILES; place += WARPS) {
    const u32 i = place / ROW_TILES, j = place % ROW_TILES;
    float4 total = ending == ADD ? output.load(i, j) : zeros();
    UNROLL for (u32 from = 0; from < WARPS; from++) total = add(total, of_warps[(place * WARPS + from) * 32 + lane()]);
    if (ending == GATE) {
      output.store_gated(i, j, total);
    } else {
      output.store(i, j, total);
    }
  }
}
