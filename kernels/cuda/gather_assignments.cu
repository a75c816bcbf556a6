// Gives each assignment its own copy of the fp32 row that it reads: in 16 bits, and in the order of its
// expert's inputs if experts have `orders`. One block an assignment.
#include "routing.cuh"

extern "C" __global__ void KERNEL(const Plan* plan, const Assignment* assignments, u32 active,
                                  const float* x, u32 uses, const u32* __restrict__ orders, u32 width,
                                  void* out, u32 stride, u32 dtype) {
  await_earlier_kernels();
  if (blockIdx.x >= plan->rows * active) return;
  const float* row = x + (u64)(blockIdx.x / uses) * stride;
  const u64 order = (u64)assignments[blockIdx.x].expert * width;
  for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
    Rows{out, stride, dtype}.store(blockIdx.x, i, row[orders ? orders[order + i] : i]);
  }
}
