// Adds a multiple of each row to that of the output. One block a row.
#include "common.cuh"

extern "C" __global__ void KERNEL(const float* x, float factor, float* out, u32 width, u32 stride) {
  await_earlier_kernels();
  const u64 row = (u64)blockIdx.x * stride;
  for (u32 i = threadIdx.x; i < width; i += blockDim.x) out[row + i] += x[row + i] * factor;
}
