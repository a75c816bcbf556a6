// Puts bfloat16 rows in the order in which wgmma meets a quantized weight's inputs: in each chunk, a
// pair from each of its four blocks in turn. One thread for four pairs.
#include "common.cuh"

extern "C" __global__ void KERNEL(const u32* x, u32 stride, u32 rows, u32 blocks, uint4* out) {
  await_earlier_kernels();
  const u32 out_pitch = (blocks + 3) / 4 * 16, index = blockIdx.x * blockDim.x + threadIdx.x;
  const u32 row = index / out_pitch, chunk = index % out_pitch / 16;
  if (row >= rows) return;
  auto pair = [&](u32 within) {
    const u32 block = 4 * chunk + within;
    return block < blocks ? x[(u64)row * stride / 2 + 16 * block + index % 16] : 0;
  };
  out[index] = make_uint4(pair(0), pair(1), pair(2), pair(3));
}
