// Copies the row of each sample request. One block a sample request.
#include "step.cuh"

extern "C" __global__ void KERNEL(const Step* __restrict__ step, const float* x,
                                  float* out, u32 stride) {
  await_earlier_kernels();
  if (blockIdx.x >= step->requests) return;
  const float4* from = (const float4*)(x + (u64)step->request(blockIdx.x).row * stride);
  float4* to = (float4*)(out + (u64)blockIdx.x * stride);
  for (u32 i = threadIdx.x; i < stride / 4; i += blockDim.x) to[i] = from[i];
}
