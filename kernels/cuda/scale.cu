// Multiplies each value by a factor. One block a row.
#include "common.cuh"

extern "C" __global__ void KERNEL(float factor, float* x, u32 width, u32 stride) {
  await_earlier_kernels();
  float* row = x + (u64)blockIdx.x * stride;
  for (u32 i = threadIdx.x; i < width; i += blockDim.x) row[i] *= factor;
}
