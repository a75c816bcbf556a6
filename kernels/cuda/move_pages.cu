// Moves pages between one layer of a pool and a staging buffer, where they lie end to end, so that one copy
// carries them however scattered their blocks are. Sizes are in units of 16 bytes.
#include "common.cuh"

extern "C" __global__ void KERNEL(uint4* layer, u32 page_pitch, const u32* __restrict__ blocks, uint4* staging,
                                  u32 pages, u32 page_size, u32 unpacks) {
  await_earlier_kernels();
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= pages * page_size) return;
  uint4* in_pool = layer + (u64)blocks[index / page_size] * page_pitch + index % page_size;
  if (unpacks) {
    *in_pool = staging[index];
  } else {
    staging[index] = *in_pool;
  }
}
