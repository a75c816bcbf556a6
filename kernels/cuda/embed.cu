// Looks up each row's token in a packed weight that has `count` tokens from `first_token` on. Any other
// token gives zeros. One block a row.
#include "step.cuh"

extern "C" __global__ void KERNEL(const Step* __restrict__ step, const SampledToken* sampled, u32 first_token,
                                  u32 count, const u32* __restrict__ table, u32 dtype, u32 chunks, float* out,
                                  u32 stride) {
  await_earlier_kernels();
  const u32 row = blockIdx.x;
  if (row >= step->rows) return;
  const u32 token = step->token(row, sampled) - first_token;
  // The inverse of the packing that gemm.cuh describes.
  const u32* tile = table + (u64)(token / 16) * chunks * 512;
  const u32 line = token % 2 * 8 + token % 16 / 2;
  float* values = out + (u64)row * stride;
  for (u32 word = threadIdx.x; word < chunks * 32; word += blockDim.x) {
    const u32 bits = token < count ? tile[word / 32 * 512 + swizzled(line, word / 4 % 8) * 4 + word % 4] : 0;
    if (dtype == F32) {
      values[word] = __uint_as_float(bits);
    } else if (dtype == F16) {
      ((float2*)values)[word] = make_float2(widen_f16((u16)bits), widen_f16((u16)(bits >> 16)));
    } else {
      ((float2*)values)[word] =
          make_float2(__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u));
    }
  }
}
