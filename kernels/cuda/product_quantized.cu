// A product with quantized weights, which are rounded to bfloat16 on their way to the tensor cores.
//
// A block takes TILES tiles and ROW_TILES x 8 rows. Its warps take the chunks in turn, each summing
// its own from zero, and their sums are added in order. So every tiling gives the same bits.
#include "product.cuh"
#include "quantized.cuh"

#define WARPS 8

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    KERNEL(const uint4* __restrict__ codes, const unsigned char* __restrict__ factors, u32 factor_bytes,
           u32 blocks, u32 outputs, const uint4* __restrict__ x, u32 x_pitch, u32 rows, void* out,
           u32 out_stride, u32 out_dtype, u32 ending) {
  const Quantized weight = {codes, factors, factor_bytes, blocks};
  const u32 row_blocks = (rows + 8 * ROW_TILES - 1) / (8 * ROW_TILES);
  const u32 first_tile = blockIdx.x / row_blocks * TILES;
  const u32 first_row = blockIdx.x % row_blocks * 8 * ROW_TILES;

  float4 sums[TILES][ROW_TILES];
  UNROLL for (u32 i = 0; i < TILES; i++) {
    UNROLL for (u32 j = 0; j < ROW_TILES; j++) sums[i][j] = zeros();
  }
  ROLLED for (u32 chunk = warp(); 4 * chunk < blocks; chunk += WARPS) {
    const u32 block = 4 * chunk + lane() % 4;
    Block of_tiles[TILES];
    UNROLL for (u32 i = 0; i < TILES; i++) {
      of_tiles[i].load(weight, min(first_tile + i, (outputs - 1) / 16), lane() / 4, block);
    }
    UNROLL for (u32 quarter = 0; quarter < 4; quarter++) {
      uint4 b[ROW_TILES];
      UNROLL for (u32 j = 0; j < ROW_TILES; j++) {
        const u64 start = (u64)min(lane() / 4 + first_row + 8 * j, rows - 1) * x_pitch;
        b[j] = block < blocks ? x[start + 4 * block + quarter] : make_uint4(0, 0, 0, 0);
      }
      UNROLL for (u32 i = 0; i < TILES; i++) {
        const uint4 low = of_tiles[i].operand(8 * quarter), high = of_tiles[i].operand(8 * quarter + 4);
        UNROLL for (u32 j = 0; j < ROW_TILES; j++) mma_bf16(sums[i][j], low, b[j].x, b[j].y);
        UNROLL for (u32 j = 0; j < ROW_TILES; j++) mma_bf16(sums[i][j], high, b[j].z, b[j].w);
      }
    }
  }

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
