// Gates the second half of each row by the first, where a GEMM cannot. One block a row.
#include "math.cuh"

extern "C" __global__ void KERNEL(const float* x, u32 x_stride, u32 width, void* out,
                                  u32 stride, u32 dtype) {
  await_earlier_kernels();
  const float* row = x + (u64)blockIdx.x * x_stride;
  for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
    Rows{out, stride, dtype}.store(blockIdx.x, i, gated(row[i], row[width + i]));
  }
}
