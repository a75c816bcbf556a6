// Sums `count` parts of bfloat16 values as a binary tree, and rounds each sum to bfloat16. The result is
// added to the residual, or if there is none replaces the first part. One thread for each 16 bytes of a part.
#include "common.cuh"

DEVICE float low(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }
DEVICE u32 add(u32 a, u32 b) { return pack_bf16(low(a) + low(b), high(a) + high(b)); }
DEVICE uint4 add(uint4 a, uint4 b) { return make_uint4(add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w)); }

DEVICE void accumulate(float4& to, u32 first, u32 second) {
  const float4 old = to;
  to = make_float4(old.x + low(first), old.y + high(first), old.z + low(second), old.w + high(second));
}

extern "C" __global__ void KERNEL(uint4* parts, u32 count, u32 part_size, float4* residual) {
  await_earlier_kernels();
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= part_size) return;
  uint4 nodes[LEAVES];
  UNROLL for (u32 i = 0; i < LEAVES; i++) {
    nodes[i] = i < count ? parts[(u64)i * part_size + index] : make_uint4(0, 0, 0, 0);
  }
  UNROLL for (u32 apart = 1; apart < LEAVES; apart *= 2) {
    UNROLL for (u32 i = 0; i < LEAVES; i += 2 * apart) {
      if (i + apart < count) nodes[i] = add(nodes[i], nodes[i + apart]);
    }
  }
  if (!residual) {
    parts[index] = nodes[0];
    return;
  }
  accumulate(residual[2 * (u64)index], nodes[0].x, nodes[0].y);
  accumulate(residual[2 * (u64)index + 1], nodes[0].z, nodes[0].w);
}
