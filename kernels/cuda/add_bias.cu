// Adds one row to each row. One block a row.
#include "common.cuh"

extern "C" __global__ void KERNEL(const float* __restrict__ bias, float* x, u32 width,
                                  u32 stride) {
  await_earlier_kernels();
  float* row = x + (u64)blockIdx.x * stride;
  for (u32 i = threadIdx.x; i < width; i += blockDim.x) row[i] += bias[i];
}
