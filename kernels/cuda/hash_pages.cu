// Hashes pages where they lie, one block a page. Sizes are in units of 16 bytes.
//
// Each 8 bytes go through a bijection that depends on their place, and the results are added, so a
// change to any one of them changes the hash.
#include "math.cuh"

extern "C" __global__ void KERNEL(const uint4* layer, u32 page_pitch, const u32* __restrict__ blocks,
                                  u32 page_size, u64* hashes) {
  await_earlier_kernels();
  const uint4* page = layer + (u64)blocks[blockIdx.x] * page_pitch;
  u64 sum = 0;
  for (u32 i = threadIdx.x; i < page_size; i += blockDim.x) {
    const uint4 v = page[i];
    sum += split_mix((u64)v.y << 32 | v.x, 2 * i) + split_mix((u64)v.w << 32 | v.z, 2 * i + 1);
  }
  sum = reduce_block(sum, 0ull, Sum());
  if (threadIdx.x == 0) hashes[blockIdx.x] = sum;
}
