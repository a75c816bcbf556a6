// One mma in each block, which is one warp, to record how the tensor cores round.
//
// A sample's a is 16 rows of eight words, its b is 8 columns of eight words, and its c is 16 x 8.
#include "common.cuh"

extern "C" __global__ void KERNEL(const u32* all_a, const u32* all_b,
                                  float2* all_c, u32 dtype) {
  await_earlier_kernels();
  const u32 group = lane() / 4, word = lane() % 4;
  const u32* a = all_a + blockIdx.x * 128 + group * 8 + word;
  const u32* b = all_b + blockIdx.x * 64 + group * 8 + word;
  float2* c = all_c + blockIdx.x * 64 + group * 4 + word;
  const uint4 fragment = make_uint4(a[0], a[64], a[4], a[68]);
  float4 sums = make_float4(c[0].x, c[0].y, c[32].x, c[32].y);
  if (dtype == BF16) {
    mma_bf16(sums, fragment, b[0], b[4]);
  } else if (dtype == F16) {
    mma_f16(sums, fragment, b[0], b[4]);
  } else {
    mma_tf32(sums, fragment, b[0], b[4]);
  }
  c[0] = make_float2(sums.x, sums.y);
  c[32] = make_float2(sums.z, sums.w);
}
