// Gives the logits of a trimmed vocabulary their places in the whole one. One thread a place.
#include "common.cuh"

extern "C" __global__ void KERNEL(const float* x, u32 stride, const float* __restrict__ columns,
                                  float unlikely, float* out, u32 width, u32 out_stride) {
  await_earlier_kernels();
  const u32 row_blocks = (width + blockDim.x - 1) / blockDim.x;
  const u32 row = blockIdx.x / row_blocks, i = blockIdx.x % row_blocks * blockDim.x + threadIdx.x;
  if (i >= width) return;
  out[(u64)row * out_stride + i] = columns[i] < 0 ? unlikely : x[(u64)row * stride + (u32)columns[i]];
}
