// Paged flash attention with grouped queries, for prefill, decoding and verification alike.
//
// A block takes a task for one KV head. Each of its four warps has 16 queries, and a lane has two
// of those. Keys and values pass through two stages of shared memory, KEYS at a time from a
// multiple of KEYS, so a query meets the same tiles whatever else its step holds.
//
// Heads have up to DIM values. A block mixes MIXED of them, which is as many as fit in registers.
// With WGMMA the four warps multiply as one warpgroup, which gives the same bits.
#include "attention.cuh"
#include "kv_tiles.cuh"
#if WGMMA
#include "wgmma.cuh"
#endif

#define SLICES (DIM / MIXED)

// Multiplies what this lane's queries have for each key by the scale of that key, or of its value.
DEVICE void rescale_keys(float4 (&scores)[KEYS / 8], u32 tile, u32 of_values) {
  UNROLL for (u32 k = 0; k < KEYS / 8; k++) {
    const float2 by = ((const float2*)scales_of(tile))[of_values * KEYS / 2 + 4 * k + here(threadIdx.x) % 4];
    scores[k] = make_float4(scores[k].x * by.x, scores[k].y * by.y, scores[k].z * by.x, scores[k].w * by.y);
  }
}

// This lane's part of its warp's queries, from value 16d on. The registers are needed for the sums.
DEVICE uint4& query_operand(u32 d) { return shared_memory()[KV_TILES_END + 128 * d + threadIdx.x]; }

// Query `h` of this lane's two, in the result of an mma.
DEVICE float& even(float4& sums, u32 h) { return h ? sums.z : sums.x; }
DEVICE float& odd(float4& sums, u32 h) { return h ? sums.w : sums.y; }

// Operand a for the values of 16 keys.
DEVICE uint4 weight_operand(float4 low, float4 high) {
  return make_uint4(pack_bf16(low.x, low.y), pack_bf16(low.z, low.w), pack_bf16(high.x, high.y),
                    pack_bf16(high.z, high.w));
}

#if WGMMA
DEVICE void multiply_keys(float4 (&scores)[KEYS / 8], const uint4* keys) {
  // As many queries at a time as the registers have room for.
  constexpr u32 BATCH = DIM == 128 ? 8 : 4;
  pin(scores);
  UNROLL for (u32 first = 0; first < DIM / 16; first += BATCH) {
    uint4 queries[BATCH];
    UNROLL for (u32 d = 0; d < BATCH; d++) queries[d] = query_operand(first + d);
    pin(queries);
    wgmma_fence();
    UNROLL for (u32 d = first; d < first + BATCH; d++) {
      wgmma<BF16, KEYS / 8>(scores, queries[d - first], panel_descriptor(keys) + d / 4 * PANEL + d % 4 * 2);
    }
    wgmma_commit();
    wgmma_wait<0>();  // The scores are there.
  }
  pin(scores);
}

DEVICE void multiply_values(float4 (&sums)[MIXED / 8], const float4 (&scores)[KEYS / 8], const uint4* values) {
  uint4 weights[KEYS / 16];
  UNROLL for (u32 k = 0; k < KEYS / 16; k++) weights[k] = weight_operand(scores[2 * k], scores[2 * k + 1]);
  pin(weights);
  pin(sums);
  wgmma_fence();
  UNROLL for (u32 k = 0; k < KEYS / 16; k++) {
    UNROLL for (u32 panel = 0; panel < MIXED / 64; panel++) {
      wgmma<BF16, 8, true>(sums + 8 * panel, weights[k], panel_descriptor(values) + panel * PANEL + 16 * k * 8);
    }
  }
  wgmma_commit();
  wgmma_wait<0>();  // The sums are there.
  pin(sums);
}
#else
DEVICE void multiply_keys(float4 (&scores)[KEYS / 8], const uint4* keys) {
  const u32 own = here(threadIdx.x) % 32;
  UNROLL for (u32 d = 0; d < DIM / 16; d++) {
    const uint4 queries = query_operand(d);
    UNROLL for (u32 k = 0; k < KEYS / 16; k++) {
      const uint4 b = load_matrices(keys + piece_at(16 * k + own / 16 * 8 + own % 8, 2 * d + own / 8 % 2));
      mma_bf16(scores[2 * k], queries, b.x, b.y);
      mma_bf16(scores[2 * k + 1], queries, b.z, b.w);
    }
  }
}

DEVICE void multiply_values(float4 (&sums)[MIXED / 8], const float4 (&scores)[KEYS / 8], const uint4* values) {
  const u32 own = here(threadIdx.x) % 32;
  UNROLL for (u32 k = 0; k < KEYS / 16; k++) {
    const uint4 weights = weight_operand(scores[2 * k], scores[2 * k + 1]);
    UNROLL for (u32 d = 0; d < MIXED / 16; d++) {
      const uint4 b = load_matrices_transposed(values + piece_at(16 * k + own % 16, 2 * d + own / 16));
      mma_bf16(sums[2 * d], weights, b.x, b.y);
      mma_bf16(sums[2 * d + 1], weights, b.z, b.w);
    }
  }
}
#endif

// The running softmax within one split. Four lanes share a query, and each totals its own keys.
struct Split {
  float peak[2], total[2];
  float4 values[MIXED / 8];

  DEVICE void clear() {
    peak[0] = peak[1] = minus_infinity();
    total[0] = total[1] = 0.0f;
    UNROLL for (u32 i = 0; i < MIXED / 8; i++) values[i] = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
  }

  // Query `h` sees the tile's keys from number `first[h]` to number `last[h]`. A warp that
  // is not busy has zeros for queries, and only takes part in the wgmmas.
  DEVICE void take(u32 tile, const int (&first)[2], const int (&last)[2], float scale, bool is_busy) {
    float4 scores[KEYS / 8];
    UNROLL for (u32 k = 0; k < KEYS / 8; k++) scores[k] = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    multiply_keys(scores, keys_of(tile));
    if (is_busy) {
      if (INT8_KV) rescale_keys(scores, tile, 0);
      const int first_key = here(threadIdx.x) % 4 * 2;
      UNROLL for (u32 h = 0; h < 2; h++) weigh(scores, h, first[h] - first_key, last[h] - first_key, scale);
      if (INT8_KV) rescale_keys(scores, tile, 1);
    }
    multiply_values(values, scores, values_of(tile));
  }

  // Turns a query's scores into weights, and rescales what it has so far. `from` and `last` count
  // from this lane's first key.
  DEVICE void weigh(float4 (&scores)[KEYS / 8], u32 h, int from, int last, float scale) {
    if (last < KEYS - 7) {
      UNROLL for (int k = 0; k < KEYS / 8; k++) {
        if (8 * k > last) even(scores[k], h) = minus_infinity();
        if (8 * k + 1 > last) odd(scores[k], h) = minus_infinity();
      }
    }
    if (from > 0) {
      UNROLL for (int k = 0; k < KEYS / 8; k++) {
        if (8 * k < from) even(scores[k], h) = minus_infinity();
        if (8 * k + 1 < from) odd(scores[k], h) = minus_infinity();
      }
    }
    float highest = minus_infinity();
    UNROLL for (u32 k = 0; k < KEYS / 8; k++) {
      highest = fmaxf(highest, fmaxf(even(scores[k], h), odd(scores[k], h)));
    }
    const float earlier = peak[h];
    peak[h] = fmaxf(earlier, reduce_lanes<4>(highest, Greatest()) * scale);
    // Tiles before a query's window leave it with no peak, and with weights of zero.
    const float higher = peak[h] == minus_infinity() ? 0.0f : peak[h];
    const float rescale = weight_of(earlier - higher);
    total[h] *= rescale;
    UNROLL for (u32 k = 0; k < KEYS / 8; k++) {
      float &first = even(scores[k], h), &second = odd(scores[k], h);
      first = weight_of(first * scale - higher);
      second = weight_of(second * scale - higher);
      total[h] += first + second;
    }
    UNROLL for (u32 i = 0; i < MIXED / 8; i++) {
      even(values[i], h) *= rescale;
      odd(values[i], h) *= rescale;
    }
  }
};

// One of a lane's two queries. Past the task's last it is that one again, and is not written.
struct Query {
  u32 row, head;
  bool exists;

  DEVICE Query(const Task& task, u32 kv_head, u32 group, u32 h) {
    const u32 index = 16 * warp() + 8 * h + here(lane()) / 4;
    const u32 number = task.first_query + min(index, task.queries - 1);
    row = task.first_row + number / group;
    head = kv_head * group + number % group;
    exists = index < task.queries;
  }

  DEVICE const float* in(const float* qkv, u32 stride, u32 dim) const {
    return qkv + (u64)row * stride + head * dim;
  }
};

extern "C" __global__ void __launch_bounds__(128, 1)
    KERNEL(const Step* __restrict__ step, const float* qkv, u32 qkv_stride, u16* layer,
           u32 query_heads, u32 kv_heads, u32 dim, u32 window, u32 is_bidirectional, float scale,
           const float* __restrict__ sinks, void* out, u32 out_stride, u32 out_dtype, float2* partials) {
  const Pages pages(layer, kv_heads, dim);
  const Rows attended = {out, out_stride, out_dtype};
  for (u32 index = blockIdx.x; index < step->tasks * kv_heads * SLICES; index += gridDim.x) {
    const Task& task = step->task(index / SLICES / kv_heads);
    const u32 kv_head = index / SLICES % kv_heads, first_value = index % SLICES * MIXED;
    const u32 first_key = max(task.first_key, first_seen(task.window_position, window) / SPLIT_KEYS * SPLIT_KEYS);
    const u32 end_key = task.end_key;
    if (first_key >= end_key) continue;
    auto query = [&](u32 h) { return Query(task, kv_head, query_heads / kv_heads, h); };
    const KvTiles tiles = {pages, step, task, step->table(task.table), kv_head, first_value, end_key};
    await_earlier_kernels();
    tiles.start(first_key);

    const bool is_busy = 16 * warp() < task.queries;
    u32 firsts[2], lasts[2];
    UNROLL for (u32 h = 0; h < 2; h++) {
      firsts[h] = first_seen(step->row(query(h).row).window_position, window);
      lasts[h] = step->row(query(h).row).last_seen(is_bidirectional);
    }
    const u32 first_pair = here(lane()) % 4 * 2;
    const float* rows[2] = {query(0).in(qkv, qkv_stride, dim), query(1).in(qkv, qkv_stride, dim)};
    UNROLL for (u32 d = 0; d < DIM / 16; d++) {
      auto pair = [&](u32 h, u32 first) {
        const u32 column = 16 * d + first + first_pair;
        const float2 values = is_busy && column < dim ? *(const float2*)(rows[h] + column) : make_float2(0, 0);
        return pack_bf16(values.x, values.y);
      };
      query_operand(d) = make_uint4(pair(0, 0), pair(1, 0), pair(0, 8), pair(1, 8));
    }

    Merged merged[2];
    UNROLL for (u32 h = 0; h < 2; h++) merged[h].start(sinks, query(h).head);
    Split split;
    float4 values[MIXED / 8];
    UNROLL for (u32 i = 0; i < MIXED / 8; i++) values[i] = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    ROLLED for (u32 start = first_key; start < end_key; start += SPLIT_KEYS) {
      split.clear();
      ROLLED for (u32 key = start; key < min(start + SPLIT_KEYS, end_key); key += KEYS) {
        tiles.await(key);
#if WGMMA
        fence_async_proxy();  // wgmma may read this thread's part of the tile.
#endif
        __syncthreads();  // This tile has arrived, and the other stage is free.
        tiles.prefetch_after(key);
        const int first[2] = {(int)(firsts[0] - key), (int)(firsts[1] - key)};
        const int last[2] = {(int)(lasts[0] - key), (int)(lasts[1] - key)};
        if (WGMMA || is_busy) split.take(key, first, last, scale, is_busy);
      }
      if (!is_busy) continue;
      UNROLL for (u32 h = 0; h < 2; h++) {
        split.total[h] = reduce_lanes<4>(split.total[h], Sum());
      }
      if (task.is_partial) break;
      UNROLL for (u32 h = 0; h < 2; h++) {
        if (start > lasts[h] || start + SPLIT_KEYS <= firsts[h]) continue;
        const Blend blend = merged[h].take(split.peak[h], split.total[h]);
        UNROLL for (u32 i = 0; i < MIXED / 8; i++) {
          even(values[i], h) = blend(even(values[i], h), even(split.values[i], h));
          odd(values[i], h) = blend(odd(values[i], h), odd(split.values[i], h));
        }
      }
    }

    const u32 first_column = first_value + here(lane()) % 4 * 2;
    UNROLL for (u32 h = 0; h < 2; h++) {
      const Query q = query(h);
      if (!q.exists || task.first_key > lasts[h]) continue;
      if (task.is_partial) {
        const u32 number = step->row(q.row).first_partial + task.first_key / SPLIT_KEYS;
        float2* to = partials + partial_at(number, q.head, query_heads, dim);
        if (first_column == 0) to[0] = make_float2(split.peak[h], split.total[h]);
        UNROLL for (u32 i = 0; i < MIXED / 8; i++) {
          const float2 pair = make_float2(even(split.values[i], h), odd(split.values[i], h));
          if (first_column + 8 * i < dim) to[1 + first_column / 2 + 4 * i] = pair;
        }
      } else {
        const float share = 1.0f / merged[h].total;
        UNROLL for (u32 i = 0; i < MIXED / 8; i++) {
          if (first_column + 8 * i >= dim) continue;
          attended.store(q.row, q.head * dim + first_column + 8 * i, even(values[i], h) * share,
                         odd(values[i], h) * share);
        }
      }
    }
    __syncthreads();  // Both stages are free for the next task.
  }
  // The next kernel waits for this one alone, even if it had no task.
  await_earlier_kernels();
}
