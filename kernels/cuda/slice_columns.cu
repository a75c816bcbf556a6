// Copies `width` columns of each row, from a column on, into narrower rows. One block a row.
#include "common.cuh"

extern "C" __global__ void KERNEL(const float* x, u32 column, u32 stride,
                                  float* out, u32 width, u32 out_stride) {
  await_earlier_kernels();
  for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
    out[(u64)blockIdx.x * out_stride + i] = x[(u64)blockIdx.x * stride + column + i];
  }
}
