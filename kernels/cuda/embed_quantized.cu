// Looks up each row's token in a quantized weight that has `count` tokens from `first_token` on. Any other
// token gives zeros. One block a row, and one thread for each lane's part of a chunk.
#include "quantized.cuh"
#include "step.cuh"

extern "C" __global__ void KERNEL(const Step* __restrict__ step, const SampledToken* sampled, u32 first_token,
                                  u32 count, const uint4* __restrict__ table, u32 inputs, float* out, u32 stride) {
  await_earlier_kernels();
  if (blockIdx.x >= step->rows) return;
  const u32 token = step->token(blockIdx.x, sampled) - first_token;
  float* row = out + (u64)blockIdx.x * stride;
  if (token >= count) {
    for (u32 i = threadIdx.x; i < inputs; i += blockDim.x) row[i] = 0.0f;
    return;
  }
  const u32 chunks = (inputs + 127) / 128, pair = token % 16 / 2;
  const bool is_second = token % 2;
  auto own = [&](float2 both) { return is_second ? both.y : both.x; };
  // In two steps, since 2^133 is no float.
  const float gain = power_of_two((is_second ? Codes::exponent(1) : Codes::exponent(0)) - 64);
  for (u32 index = threadIdx.x; index < 4 * chunks; index += blockDim.x) {
    const uint4* chunk = table + ((u64)(token / 16) * chunks + index / 4) * TILE_CHUNK;
    Codes codes;
    codes.load(chunk, 4 * pair + index % 4);
    UNROLL for (u32 m = 0; m < 8; m++) {
      const Factors factors(chunk, pair, m / 2);
      auto weight = [&](float value) {
        return fmaf(value * gain * power_of_two(64) - own(factors.zero), own(factors.scale[m % 2]), -own(factors.minimum));
      };
      UNROLL for (u32 half = 0; half < 2; half++) {
        const float2 values = widen_bf16x2(is_second ? codes.values(m, 1, half) : codes.values(m, 0, half));
        const u32 input = index / 4 * 128 + 16 * m + 8 * half + index % 4 * 2;
        if (input < inputs) row[input] = weight(values.x);
        if (input + 1 < inputs) row[input + 1] = weight(values.y);
      }
    }
  }
}
