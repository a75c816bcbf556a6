// RMS norm of each query and key head, in place. One warp for each row and head.
#include "common.cuh"

extern "C" __global__ void KERNEL(float* qkv, u32 stride, u32 rows, const float* __restrict__ weights,
                                  u32 weight_stride, u32 query_heads, u32 heads, u32 dim, float eps) {
  await_earlier_kernels();
  const u32 index = blockIdx.x * (blockDim.x / 32) + warp(), head = index % heads;
  if (index / heads >= rows) return;
  float* x = qkv + (u64)(index / heads) * stride + head * dim;
  const float* weight = weights + (head < query_heads ? 0 : weight_stride);
  float squares = 0.0f;
  for (u32 i = lane(); i < dim; i += 32) squares = fmaf(x[i], x[i], squares);
  const float scale = 1.0f / sqrtf(reduce_lanes<32>(squares, Sum()) / (float)dim + eps);
  for (u32 i = lane(); i < dim; i += 32) x[i] = x[i] * scale * weight[i];
}
