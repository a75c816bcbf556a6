// Normalises each row's compressed KV, rotates its key, and writes both to their pool. One block a row.
#include "latent.cuh"
#include "math.cuh"

// The bits of 2^127. Anything smaller stays finite when it is rounded or quantized.
#define TOO_LARGE 0x7f000000u

extern "C" __global__ void KERNEL(const Step* __restrict__ step, const float* projected, u32 stride,
                                  const float* __restrict__ norm, float eps, const float* __restrict__ angles,
                                  u32 angle_stride, u32 is_interleaved, u16* layer, u32 pool_dim, u32 rank,
                                  u32 rope_at, u32 rope_dim, u32 is_int8) {
  await_earlier_kernels();
  if (blockIdx.x >= step->rows) return;
  const Row& row = step->row(blockIdx.x);
  const float* x = projected + (u64)blockIdx.x * stride;
  float squares = 0.0f;
  for (u32 i = threadIdx.x; i < rank; i += blockDim.x) squares = fmaf(x[i], x[i], squares);
  const float norm_scale = 1.0f / sqrtf(reduce_block(squares, 0.0f, Sum()) / (float)rank + eps);
  auto value = [&](u32 column) {
    if (column < rank) return x[column] * norm_scale * norm[column];
    if (column < rope_at || column >= rope_at + rope_dim) return 0.0f;
    return rotated_value(x + rank, angles + (u64)row.position * angle_stride, rope_dim, is_interleaved, column - rope_at);
  };

  // The bits of the largest magnitude among some columns, which is a NaN if any value is.
  auto reach = [&](u32 first, u32 end) {
    u32 most = 0;
    for (u32 i = first + threadIdx.x; i < end; i += blockDim.x) most = max(most, __float_as_uint(value(i)) & 0x7fffffff);
    return reduce_block(most, 0u, [](u32 a, u32 b) { return max(a, b); });
  };
  const u32 compressed_reach = reach(0, rank);
  // Attention gives a later token's compressed KV a weight of zero, which hides it only if it is finite. So one that
  // is not is stored as zeros, and its rotated key as NaN, which spoils just the rows that see it.
  const bool is_spoilt = compressed_reach >= TOO_LARGE;
  const StoredLatent latent(Pages(layer, 1, pool_dim), row.slot);
  if (!is_int8) {
    for (u32 i = threadIdx.x; i < 2 * pool_dim; i += blockDim.x) {
      *latent.value(i) = !is_spoilt ? (u16)pack_bf16(value(i), 0.0f) : i < rope_at ? 0 : BF16_NAN;
    }
    return;
  }

  const u32 compressed_scale = is_spoilt ? 0 : int8_scale(compressed_reach);
  const u32 rotated_scale = is_spoilt ? BF16_NAN << 16 : int8_scale(reach(rope_at, rope_at + rope_dim));
  for (u32 i = 2 * threadIdx.x; i < 2 * pool_dim; i += 2 * blockDim.x) {
    const float gain = int8_gain(i < rope_at ? compressed_scale : rotated_scale);
    *(u16*)latent.code(i) = (u16)(int8_code(value(i), gain) | int8_code(value(i + 1), gain) << 8);
  }
  if (threadIdx.x < 2) *latent.scale(threadIdx.x) = (u16)((threadIdx.x ? rotated_scale : compressed_scale) >> 16);
}
