// Sets each row to its head rows side by side, in the precision of the GEMM that follows. One thread for each value.
#include "routing.cuh"

extern "C" __global__ void KERNEL(const Plan* plan, const float* x, u32 x_stride, u32 heads, u32 dim, void* out,
                                  u32 stride, u32 dtype) {
  await_earlier_kernels();
  const u32 row_blocks = (heads * dim + blockDim.x - 1) / blockDim.x;
  const u32 row = blockIdx.x / row_blocks, column = blockIdx.x % row_blocks * blockDim.x + threadIdx.x;
  if (row >= plan->rows || column >= heads * dim) return;
  Rows{out, stride, dtype}.store(row, column, x[((u64)row * heads + column / dim) * x_stride + column % dim]);
}
