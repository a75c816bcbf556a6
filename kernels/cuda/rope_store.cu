// Rotates the first `rotated` values of each query and key, and if it `stores` writes keys and values to
// a bfloat16 pool. One warp for each row and each query head or KV head.
#include "step.cuh"

// Visits this lane's share of `count` indices, where `i` is its `n`th. `most` bounds `count`.
#define EACH_OF_LANE(count, most) \
  UNROLL for (u32 n = 0, i = lane(); n < (most) / 32; n++, i += 32) if (i < (count))

extern "C" __global__ void KERNEL(const Step* __restrict__ step, float* qkv, u32 stride,
                                  const float* __restrict__ angles, u32 angle_stride, u16* layer,
                                  u32 query_heads, u32 kv_heads, u32 dim, u32 rotated, u32 stores) {
  const u32 heads = query_heads + kv_heads, half = rotated / 2;
  const u32 index = blockIdx.x * (blockDim.x / 32) + warp(), head = index % heads;
  const bool exists = index / heads < step->rows;
  const Row row = exists ? step->row(index / heads) : Row{};
  const bool is_key = stores && head >= query_heads;
  float* x = qkv + (u64)(index / heads) * stride + head * dim;
  const float* cosines = angles + (u64)row.position * angle_stride;

  // All loads come before the first store, so that they are in flight together.
  float cosine[MAX_HEAD_DIM / 64], sine[MAX_HEAD_DIM / 64];
  EACH_OF_LANE(half, MAX_HEAD_DIM / 2) {
    cosine[n] = cosines[i];
    sine[n] = cosines[half + i];
  }
  await_earlier_kernels();
  if (!exists) return;
  float a[MAX_HEAD_DIM / 64], b[MAX_HEAD_DIM / 64], values[MAX_HEAD_DIM / 32] = {};
  EACH_OF_LANE(half, MAX_HEAD_DIM / 2) {
    a[n] = x[i];
    b[n] = x[half + i];
  }
  EACH_OF_LANE(is_key ? dim : 0, MAX_HEAD_DIM) values[n] = x[kv_heads * dim + i];

  const Pages pages(layer, kv_heads, dim);
  u16* key = pages.key(row.slot / BLOCK_TOKENS, is_key ? head - query_heads : 0, row.slot % BLOCK_TOKENS);
  // Attention gives a later token's value a weight of zero, which hides it only if it is finite.
  // So one that is not is stored as zero, and its key as NaN, which spoils just the rows that see it.
  bool is_spoilt = false;
  if (is_key) {
    EACH_OF_LANE(pages.pitch, MAX_HEAD_DIM) {
      const u16 value = (u16)pack_bf16(values[n], 0.0f);
      const bool is_finite = (value & 0x7f80) != 0x7f80;
      is_spoilt |= !is_finite;
      key[pages.key_to_value() + i] = is_finite ? value : 0;
      if (i >= dim) key[i] = 0;
    }
    is_spoilt = reduce_lanes<32>((u32)is_spoilt, Sum()) > 0;
  }

  EACH_OF_LANE(half, MAX_HEAD_DIM / 2) {
    const float first = fmaf(a[n], cosine[n], -(b[n] * sine[n]));
    const float second = fmaf(b[n], cosine[n], a[n] * sine[n]);
    x[i] = first;
    x[half + i] = second;
    if (is_key) {
      const u32 pair = pack_bf16(first, second);
      key[i] = is_spoilt ? BF16_NAN : (u16)pair;
      key[half + i] = (u16)(pair >> 16);
    }
  }
  for (u32 i = rotated + lane(); is_key && i < dim; i += 32) {
    key[i] = is_spoilt ? BF16_NAN : (u16)pack_bf16(x[i], 0.0f);
  }
}
