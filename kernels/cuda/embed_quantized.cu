// Looks up each row's token in a quantized weight that has `count` tokens from `first_token` on. Any other
// token gives zeros. One block a row.
#include "quantized.cuh"
#include "step.cuh"

extern "C" __global__ void KERNEL(const Step* __restrict__ step, const SampledToken* sampled, u32 first_token,
                                  u32 count, const uint4* __restrict__ codes, const unsigned char* __restrict__ factors,
                                  u32 factor_bytes, u32 inputs, float* out, u32 stride) {
  await_earlier_kernels();
  if (blockIdx.x >= step->rows) return;
  const u32 token = step->token(blockIdx.x, sampled) - first_token;
  if (token >= count) {
    for (u32 i = threadIdx.x; i < inputs; i += blockDim.x) out[(u64)blockIdx.x * stride + i] = 0.0f;
    return;
  }
  const Quantized table = {codes, factors, factor_bytes, (inputs + 31) / 32};
  for (u32 index = threadIdx.x; index < table.blocks; index += blockDim.x) {
    Block block;
    block.load(table, token / 16, token % 16 / 2, index);
    float* values = out + (u64)blockIdx.x * stride + 32 * index;
    UNROLL for (u32 pair = 0; pair < 16; pair++) {
      const float2 weights = token % 2 ? block.weights(1, pair) : block.weights(0, pair);
      if (32 * index + 2 * pair < inputs) values[2 * pair] = weights.x;
      if (32 * index + 2 * pair + 1 < inputs) values[2 * pair + 1] = weights.y;
    }
  }
}
