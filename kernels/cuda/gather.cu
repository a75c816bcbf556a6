// Copies the row of each draw. One block a draw.
#include "step.cuh"

extern "C" __global__ void KERNEL(const Step* __restrict__ step, const float* x,
                                  float* out, u32 stride) {
  await_earlier_kernels();
  if (blockIdx.x >= step->draws) return;
  const float4* from = (const float4*)(x + (u64)step->draw(blockIdx.x).row * stride);
  float4* to = (float4*)(out + (u64)blockIdx.x * stride);
  for (u32 i = threadIdx.x; i < stride / 4; i += blockDim.x) to[i] = from[i];
}
