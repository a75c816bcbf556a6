// Writes rotated keys and values to a pool of eight bits, as activations.rs quantizes them. One warp
// for each row and KV head.
#include "math.cuh"
#include "step.cuh"

// Stores the codes of one key or value, and returns its scale.
DEVICE u16 quantize(const float* x, u32 dim, signed char* to, u32 pitch) {
  u32 reach = 0;
  for (u32 i = lane(); i < dim; i += 32) reach = max(reach, __float_as_uint(x[i]) & 0x7fffffff);
  reach = reduce_lanes<32>(reach, [](u32 a, u32 b) { return max(a, b); });
  const u32 scale = pack_bf16(0.0f, __uint_as_float(reach) / 127.0f);
  const float gain = __uint_as_float(scale) > 1e-30f ? 1.0f / __uint_as_float(scale) : 0.0f;
  auto code = [&](u32 i) {
    return i < dim ? __float_as_uint(fminf(fmaxf(x[i] * gain, -127.0f), 127.0f) + ROUNDER) & 0xff : 0;
  };
  for (u32 i = lane(); i < pitch / 2; i += 32) ((u16*)to)[i] = (u16)(code(2 * i) | code(2 * i + 1) << 8);
  return (u16)(scale >> 16);
}

extern "C" __global__ void KERNEL(const Step* __restrict__ step, const float* qkv,
                                  u32 stride, u16* layer, u32 query_heads, u32 kv_heads, u32 dim) {
  await_earlier_kernels();
  const u32 index = blockIdx.x * (blockDim.x / 32) + warp(), head = index % kv_heads;
  if (index / kv_heads >= step->rows) return;
  const Row row = step->row(index / kv_heads);
  const float* key = qkv + (u64)(index / kv_heads) * stride + (query_heads + head) * dim;
  const Int8Pages pages(Pages(layer, kv_heads, dim));
  const u32 block = row.slot / BLOCK_TOKENS, key_slot = row.slot % BLOCK_TOKENS, value_slot = BLOCK_TOKENS + key_slot;
  const u16 of_key = quantize(key, dim, pages.of(block, head, key_slot), pages.pitch);
  const u16 of_value = quantize(key + kv_heads * dim, dim, pages.of(block, head, value_slot), pages.pitch);
  if (lane() > 0) return;
  // As in rope_store.cu, a value that is not finite spoils its key instead.
  const bool is_spoilt = (of_value & 0x7f80) == 0x7f80;
  *pages.scale(block, head, key_slot) = is_spoilt ? BF16_NAN : of_key;
  *pages.scale(block, head, value_slot) = is_spoilt ? 0 : of_value;
}
