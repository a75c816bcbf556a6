// Rotates the first `rotated` values of each query and key, and writes keys and values to their pool.
// One warp for each row and each query head or KV head.
#include "math.cuh"
#include "step.cuh"

// Visits this lane's share of `count` pairs, where `i` is its `n`th.
#define LANE_PAIRS (MAX_HEAD_DIM / 64)
#define EACH_OF_LANE(count) UNROLL for (u32 n = 0, i = lane(); n < LANE_PAIRS; n++, i += 32) if (i < (count))

// A key or a value, with zeros after its end.
typedef float2 Head[LANE_PAIRS];

DEVICE bool is_finite(u32 bf16) { return (bf16 & 0x7f80) != 0x7f80; }

// Attention gives a later token's value a weight of zero, which hides it only if it is finite.
// So one that is not is stored as zero, and its key as NaN, which spoils just the rows that see it.
DEVICE void store_bf16(const Head& key, const Head& value, Pages pages, u32 head, u32 slot) {
  u32* to = (u32*)pages.key(slot / BLOCK_TOKENS, head, slot % BLOCK_TOKENS);
  u32 spoilt = 0;
  EACH_OF_LANE(pages.pitch / 2) {
    const u32 pair = pack_bf16(value[n].x, value[n].y);
    const u32 kept = (is_finite(pair) ? 0xffff : 0) | (is_finite(pair >> 16) ? 0xffff0000u : 0);
    spoilt += kept != ~0u;
    to[pages.key_to_value() / 2 + i] = pair & kept;
  }
  spoilt = reduce_lanes<32>(spoilt, Sum());
  EACH_OF_LANE(pages.pitch / 2) to[i] = spoilt ? BF16_NAN * 0x10001u : pack_bf16(key[n].x, key[n].y);
}

// Stores the codes of a key or a value as activations.rs makes them, and returns its scale.
DEVICE u16 quantize(const Head& x, signed char* to, u32 pitch) {
  auto size = [](float value) { return __float_as_uint(value) & 0x7fffffff; };
  u32 reach = 0;
  UNROLL for (u32 n = 0; n < LANE_PAIRS; n++) reach = max(reach, max(size(x[n].x), size(x[n].y)));
  reach = reduce_lanes<32>(reach, [](u32 a, u32 b) { return max(a, b); });
  const u32 scale = int8_scale(reach);
  const float gain = int8_gain(scale);
  EACH_OF_LANE(pitch / 2) ((u16*)to)[i] = (u16)(int8_code(x[n].x, gain) | int8_code(x[n].y, gain) << 8);
  return (u16)(scale >> 16);
}

DEVICE void store_int8(const Head& key, const Head& value, Int8Pages pages, u32 head, u32 slot) {
  const u32 block = slot / BLOCK_TOKENS, key_slot = slot % BLOCK_TOKENS, value_slot = BLOCK_TOKENS + key_slot;
  const u16 of_key = quantize(key, pages.of(block, head, key_slot), pages.pitch);
  const u16 of_value = quantize(value, pages.of(block, head, value_slot), pages.pitch);
  if (lane() > 0) return;
  // A code of 127 times a larger scale could round to infinity.
  const bool is_spoilt = (of_value & 0x7fff) >= 0x7c00;
  *pages.scale(block, head, key_slot) = is_spoilt ? BF16_NAN : of_key;
  *pages.scale(block, head, value_slot) = is_spoilt ? 0 : of_value;
}

extern "C" __global__ void KERNEL(const Step* __restrict__ step, float* qkv, u32 stride,
                                  const float* __restrict__ angles, u32 angle_stride, u16* layer,
                                  u32 query_heads, u32 kv_heads, u32 dim, u32 rotated, u32 is_int8) {
  launch_dependents();
  const u32 heads = query_heads + kv_heads, half = rotated / 2;
  const u32 index = blockIdx.x * (blockDim.x / 32) + warp(), head = index % heads;
  const bool exists = index / heads < step->rows;
  const Row row = exists ? step->row(index / heads) : Row{};
  const bool is_key = head >= query_heads;
  float* x = qkv + (u64)(index / heads) * stride + head * dim;
  const float* cosines = angles + (u64)row.position * angle_stride;

  // All loads come before the first store, so that they are in flight together.
  float cosine[LANE_PAIRS], sine[LANE_PAIRS];
  EACH_OF_LANE(half) {
    cosine[n] = cosines[i];
    sine[n] = cosines[half + i];
  }
  await_earlier_kernels();
  if (!exists) return;
  float a[LANE_PAIRS], b[LANE_PAIRS];
  Head key = {}, value = {};
  EACH_OF_LANE(half) {
    a[n] = x[i];
    b[n] = x[half + i];
  }
  EACH_OF_LANE(is_key ? dim / 2 : 0) {
    value[n] = ((const float2*)(x + kv_heads * dim))[i];
    if (i >= half) key[n] = ((const float2*)x)[i];
  }

  float* turned = (float*)shared_memory() + warp() * MAX_HEAD_DIM;
  EACH_OF_LANE(half) {
    x[i] = turned[i] = fmaf(a[n], cosine[n], -(b[n] * sine[n]));
    x[half + i] = turned[half + i] = fmaf(b[n], cosine[n], a[n] * sine[n]);
  }
  if (!is_key) return;
  __syncwarp();  // The rotated key is there.
  EACH_OF_LANE(half) key[n] = ((const float2*)turned)[i];
  const Pages pages(layer, kv_heads, dim);
  if (is_int8) {
    store_int8(key, value, pages, head - query_heads, row.slot);
  } else {
    store_bf16(key, value, pages, head - query_heads, row.slot);
  }
}
