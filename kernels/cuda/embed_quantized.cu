// Looks up each row's token in a quantized weight. One block a row.
#include "quantized.cuh"
#include "step.cuh"

extern "C" __global__ void KERNEL(const Step* __restrict__ step, const Pick* picks,
                                  const uint4* __restrict__ codes, const unsigned char* __restrict__ factors,
                                  u32 factor_bytes, u32 inputs, float* out, u32 stride) {
  if (blockIdx.x >= step->rows) return;
  const u32 token = step->token(blockIdx.x, picks);
  const Quantized table = {codes, factors, factor_bytes, (inputs + 31) / 32};
  for (u32 index = threadIdx.x; index < table.blocks; index += blockDim.x) {
    Block block;
    block.load(table, token / 16, token % 16 / 2, index);
    UNROLL for (u32 i = 0; i < 32; i++) {
      const float weight = token % 2 ? block.weight(1, i) : block.weight(0, i);
      if (32 * index + i < inputs) out[(u64)blockIdx.x * stride + 32 * index + i] = weight;
    }
  }
}
