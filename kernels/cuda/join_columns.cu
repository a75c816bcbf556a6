// Puts the shards of an all-gather side by side. One block for each row of each rank.
//
// A rank's rows have the stride of its own columns, and lie in a part of `part_size` x 16 bytes. A value
// has `size` bytes.
#include "common.cuh"

template <typename Unit>
DEVICE void copy(char* to, const char* from, u32 bytes) {
  for (u32 i = threadIdx.x; i < bytes / sizeof(Unit); i += blockDim.x) ((Unit*)to)[i] = ((const Unit*)from)[i];
}

extern "C" __global__ void KERNEL(const uint4* parts, u32 part_size, const u32* __restrict__ edges, u32 ranks,
                                  u32 size, u32 is_aligned, char* out, u32 out_stride) {
  await_earlier_kernels();
  const u32 rank = blockIdx.x % ranks, row = blockIdx.x / ranks;
  const u32 width = edges[rank + 1] - edges[rank], stride = (width + 63) / 64 * 64;
  const char* from = (const char*)(parts + (u64)rank * part_size) + (u64)row * stride * size;
  char* to = out + ((u64)row * out_stride + edges[rank]) * size;
  if (is_aligned) {
    copy<uint4>(to, from, width * size);
  } else {
    copy<u16>(to, from, width * size);
  }
}
