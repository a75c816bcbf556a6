// RMS norm of each value head of the delta rule, times the SiLU of its gates. One warp for each row and head.
#include "math.cuh"

#define LANE_VALUES (MAX_DELTA_DIM / 32)

extern "C" __global__ void KERNEL(const float* x, u32 rows, const float* projected, u32 projected_stride, u32 gates_at,
                                  const float* __restrict__ weight, u32 heads, u32 dim, float eps, void* out, u32 stride,
                                  u32 dtype) {
  const u32 index = blockIdx.x * (blockDim.x / 32) + warp(), row = index / heads, first = index % heads * dim;
  float weights[LANE_VALUES], values[LANE_VALUES], gates[LANE_VALUES], squares = 0.0f;
  UNROLL for (u32 n = 0, i = lane(); n < LANE_VALUES; n++, i += 32) weights[n] = i < dim ? weight[i] : 0.0f;
  await_earlier_kernels();
  if (row >= rows) return;
  UNROLL for (u32 n = 0, i = lane(); n < LANE_VALUES; n++, i += 32) {
    values[n] = i < dim ? x[(u64)row * stride + first + i] : 0.0f;
    gates[n] = i < dim ? projected[(u64)row * projected_stride + gates_at + first + i] : 0.0f;
    squares = fmaf(values[n], values[n], squares);
  }
  const float scale = 1.0f / sqrtf(reduce_lanes<32>(squares, Sum()) / (float)dim + eps);
  UNROLL for (u32 n = 0, i = lane(); n < LANE_VALUES; n++, i += 32) {
    if (i < dim) Rows{out, stride, dtype}.store(row, first + i, gated(gates[n], values[n] * scale * weights[n]));
  }
}
