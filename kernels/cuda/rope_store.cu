// Rotates queries and keys, and if it `stores` writes keys and values to a bfloat16 pool. One warp
// for each row and each query head or KV head.
#include "step.cuh"

extern "C" __global__ void KERNEL(const Step* __restrict__ step, float* qkv, u32 stride,
                                  const float* __restrict__ angles, u32 angle_stride, u16* layer,
                                  u32 query_heads, u32 kv_heads, u32 dim, u32 stores) {
  const u32 heads = query_heads + kv_heads, half = dim / 2;
  const u32 index = blockIdx.x * (blockDim.x / 32) + warp(), head = index % heads;
  if (index / heads >= step->rows) return;
  const Row row = step->row(index / heads);
  float* x = qkv + (u64)(index / heads) * stride + head * dim;

  const bool is_key = stores && head >= query_heads;
  const Pages pages(layer, kv_heads, dim);
  u16* key = pages.key(row.block, is_key ? head - query_heads : 0, row.position % BLOCK_TOKENS);
  // Attention gives a later token's value a weight of zero, which hides it only if it is finite.
  // So one that is not is stored as zero, and its key as NaN, which spoils just the rows that see it.
  bool is_spoilt = false;
  if (is_key) {
    for (u32 i = lane(); i < pages.pitch; i += 32) {
      const u16 value = i < dim ? (u16)pack_bf16(x[kv_heads * dim + i], 0.0f) : 0;
      const bool is_finite = (value & 0x7f80) != 0x7f80;
      is_spoilt |= !is_finite;
      key[pages.key_to_value() + i] = is_finite ? value : 0;
      if (i >= dim) key[i] = 0;
    }
    is_spoilt = reduce_lanes<32>((u32)is_spoilt, Sum()) > 0;
  }

  const float* cosines = angles + (u64)row.position * angle_stride;
  for (u32 i = lane(); i < half; i += 32) {
    const float a = x[i], b = x[half + i], cosine = cosines[i], sine = cosines[half + i];
    const float first = fmaf(a, cosine, -(b * sine)), second = fmaf(b, cosine, a * sine);
    x[i] = first;
    x[half + i] = second;
    if (is_key) {
      const u32 pair = pack_bf16(first, second);
      key[i] = is_spoilt ? BF16_NAN : (u16)pair;
      key[half + i] = (u16)(pair >> 16);
    }
  }
}
