// Puts fp32 rows in the order of a quantized weight's inputs, in bfloat16. One block a row.
#include "common.cuh"

extern "C" __global__ void KERNEL(const float* x, const u32* __restrict__ order, u32 width,
                                  void* out, u32 stride) {
  await_earlier_kernels();
  const Rows ordered = {out, stride, BF16};
  for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
    ordered.store(blockIdx.x, i, x[(u64)blockIdx.x * stride + order[i]]);
  }
}
