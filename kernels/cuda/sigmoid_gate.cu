// Multiplies each value by the sigmoid of its gate. One thread a value.
#include "math.cuh"

extern "C" __global__ void KERNEL(const float* x, const float* gate, u32 width, void* out, u32 stride, u32 dtype) {
  await_earlier_kernels();
  const u32 row_blocks = (width - 1) / blockDim.x + 1, row = blockIdx.x / row_blocks;
  const u32 column = blockIdx.x % row_blocks * blockDim.x + threadIdx.x;
  if (column >= width) return;
  const u64 at = (u64)row * stride + column;
  Rows{out, stride, dtype}.store(row, column, x[at] * approximate_sigmoid(gate[at]));
}
