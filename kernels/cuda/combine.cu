// Adds the weighted sum of a row's assignments to its output. One thread for each value.
#include "routing.cuh"

extern "C" __global__ void KERNEL(const Plan* plan, const Assignment* assignments, u32 active,
                                  const float* x, float* out, u32 width, u32 stride) {
  await_earlier_kernels();
  const u32 row_blocks = (width + blockDim.x - 1) / blockDim.x;
  const u32 row = blockIdx.x / row_blocks, column = blockIdx.x % row_blocks * blockDim.x + threadIdx.x;
  if (row >= plan->rows || column >= width) return;
  float sum = 0.0f;
  _Pragma("unroll 4") for (u32 choice = 0; choice < active; choice++) {
    const u64 assignment = (u64)row * active + choice;
    sum = fmaf(assignments[assignment].weight, x[assignment * stride + column], sum);
  }
  out[(u64)row * stride + column] += sum;
}
