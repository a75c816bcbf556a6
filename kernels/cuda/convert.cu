// Rounds fp32 rows to a weight's precision, where their producer did not. One block a row.
#include "common.cuh"

extern "C" __global__ void KERNEL(const float* x, void* out, u32 stride, u32 dtype) {
  await_earlier_kernels();
  const Rows rounded = {out, stride, dtype};
  const float2* pairs = (const float2*)(x + (u64)blockIdx.x * stride);
  for (u32 i = threadIdx.x; i < stride / 2; i += blockDim.x) {
    const float2 pair = pairs[i];
    rounded.store(blockIdx.x, 2 * i, pair.x, pair.y);
  }
}
