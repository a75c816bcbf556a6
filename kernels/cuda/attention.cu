// Paged flash attention with grouped queries, for prefill, decoding and verification alike.
//
// A block takes a task for one KV head. Each of its four warps has 16 queries, and a lane has two
// of those. Keys and values pass through two stages of shared memory, KEYS at a time from a
// multiple of KEYS, so a query meets the same tiles whatever else its step holds.
//
// Heads have up to DIM values. A block mixes MIXED of them, which is as many as fit in registers.
// If the pool is NARROW, its whole numbers enter a stage as bfloat16, with their scales after them.
#include "attention.cuh"

#define SLICES (DIM / MIXED)
// In units of 16 bytes.
#define KEY_PITCH (DIM / 8)
#define VALUE_PITCH (MIXED / 8)
#define SCALES (KEYS * (KEY_PITCH + VALUE_PITCH))
#define STAGE (SCALES + NARROW * KEYS / 2)

// The same 16 bytes of eight neighbouring keys fall in eight different groups of banks.
template <u32 PITCH>
DEVICE u32 piece_at(u32 key, u32 piece) {
  return key * PITCH + (piece ^ key % 8);
}

// A warp copies its quarter of a tile, which lies in one page. Slots past the task's end may hold
// anything, so they are not read.
template <u32 PITCH>
DEVICE void copy_quarter(uint4* to, const u16* from, u32 pitch, u32 first_piece, u32 keys) {
  const u32 thread = here(threadIdx.x), piece = thread % PITCH;
  if (keys >= KEYS / 4 && pitch == DIM) {
    // The usual case, with constant strides and nothing to leave out.
    const u32 first_key = thread % 32 / PITCH;
    from += first_key * DIM + 8 * (first_piece + piece);
    to += thread / 32 * (KEYS / 4) * PITCH;
    UNROLL for (u32 key = 0; key < KEYS / 4; key += 32 / PITCH) {
      copy_async(to + piece_at<PITCH>(first_key + key, piece), from + key * DIM);
    }
    return;
  }
  ROLLED for (u32 i = 0; i < KEYS / 4 * PITCH / 32; i++) {
    const u32 key = 32 / PITCH * i + thread % 32 / PITCH;
    const bool exists = key < keys && 8 * (first_piece + piece) < pitch;
    copy_async_or_zero(to + piece_at<PITCH>(thread / 32 * (KEYS / 4) + key, piece),
                       from + (exists ? key * pitch + 8 * (first_piece + piece) : 0), exists);
  }
}

// The same from eight bits, through registers.
template <u32 PITCH>
DEVICE void widen_quarter(uint4* to, const signed char* from, u32 pitch, u32 first_piece, u32 keys) {
  const u32 thread = here(threadIdx.x), piece = thread % PITCH, column = 8 * (first_piece + piece);
  ROLLED for (u32 slot = thread % 32 / PITCH; slot < KEYS / 4; slot += 32 / PITCH) {
    const u64 codes = slot < keys && column < pitch ? *(const u64*)(from + slot * pitch + column) : 0;
    auto two = [&](u32 i) {
      return pack_bf16((float)(signed char)(codes >> 16 * i), (float)(signed char)(codes >> (16 * i + 8)));
    };
    to[piece_at<PITCH>(thread / 32 * (KEYS / 4) + slot, piece)] = make_uint4(two(0), two(1), two(2), two(3));
  }
}

// Multiplies what this lane's queries have for each key by the scale of that key, or of its value.
DEVICE void rescale_keys(float4 (&scores)[KEYS / 8], const uint4* stage, u32 of_values) {
  UNROLL for (u32 k = 0; k < KEYS / 8; k++) {
    const float2 by = ((const float2*)(stage + SCALES))[of_values * KEYS / 2 + 4 * k + here(threadIdx.x) % 4];
    scores[k] = make_float4(scores[k].x * by.x, scores[k].y * by.y, scores[k].z * by.x, scores[k].w * by.y);
  }
}

// This lane's part of its warp's queries, from value 16d on. The registers are needed for the sums.
DEVICE uint4& query_operand(u32 d) { return shared_memory()[2 * STAGE + 128 * d + threadIdx.x]; }

// Query `h` of this lane's two, in the result of an mma.
DEVICE float& even(float4& sums, u32 h) { return h ? sums.z : sums.x; }
DEVICE float& odd(float4& sums, u32 h) { return h ? sums.w : sums.y; }

// The running softmax within one split. Four lanes share a query, and each totals its own keys.
struct Split {
  float peak[2], total[2];
  float4 values[MIXED / 8];

  DEVICE void clear() {
    peak[0] = peak[1] = minus_infinity();
    total[0] = total[1] = 0.0f;
    UNROLL for (u32 i = 0; i < MIXED / 8; i++) values[i] = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
  }

  // Query `h` sees the tile's keys up to number `last[h]`, `window` of them at most.
  DEVICE void take(const uint4* stage, const int (&last)[2], int window, float scale) {
    const u32 own = here(threadIdx.x) % 32;
    float4 scores[KEYS / 8];
    UNROLL for (u32 k = 0; k < KEYS / 8; k++) scores[k] = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    UNROLL for (u32 d = 0; d < DIM / 16; d++) {
      const uint4 queries = query_operand(d);
      UNROLL for (u32 k = 0; k < KEYS / 16; k++) {
        const u32 key = 16 * k + own / 16 * 8 + own % 8;
        const uint4 keys = load_matrices(stage + piece_at<KEY_PITCH>(key, 2 * d + own / 8 % 2));
        mma_bf16(scores[2 * k], queries, keys.x, keys.y);
        mma_bf16(scores[2 * k + 1], queries, keys.z, keys.w);
      }
    }
    if (NARROW) rescale_keys(scores, stage, 0);
    UNROLL for (u32 h = 0; h < 2; h++) weigh(scores, h, last[h] - (int)(own % 4 * 2), window, scale);
    if (NARROW) rescale_keys(scores, stage, 1);

    UNROLL for (u32 k = 0; k < KEYS / 16; k++) {
      const float4 low = scores[2 * k], high = scores[2 * k + 1];
      const uint4 weights = make_uint4(pack_bf16(low.x, low.y), pack_bf16(low.z, low.w),
                                       pack_bf16(high.x, high.y), pack_bf16(high.z, high.w));
      UNROLL for (u32 d = 0; d < MIXED / 16; d++) {
        const u32 at = piece_at<VALUE_PITCH>(16 * k + own % 16, 2 * d + own / 16);
        const uint4 mixed = load_matrices_transposed(stage + KEYS * KEY_PITCH + at);
        mma_bf16(values[2 * d], weights, mixed.x, mixed.y);
        mma_bf16(values[2 * d + 1], weights, mixed.z, mixed.w);
      }
    }
  }

  // Turns a query's scores into weights, and rescales what it has so far. `last` counts from this
  // lane's first key.
  DEVICE void weigh(float4 (&scores)[KEYS / 8], u32 h, int last, int window, float scale) {
    if (last < KEYS - 7) {
      UNROLL for (int k = 0; k < KEYS / 8; k++) {
        if (8 * k > last) even(scores[k], h) = minus_infinity();
        if (8 * k + 1 > last) odd(scores[k], h) = minus_infinity();
      }
    }
    if (last >= window) {
      UNROLL for (int k = 0; k < KEYS / 8; k++) {
        if (8 * k <= last - window) even(scores[k], h) = minus_infinity();
        if (8 * k < last - window) odd(scores[k], h) = minus_infinity();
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
  u32 row, head, position;
  bool exists;

  DEVICE Query(const Task& task, u32 kv_head, u32 group, u32 h) {
    const u32 index = 16 * warp() + 8 * h + here(lane()) / 4;
    const u32 number = task.first_query + min(index, task.queries - 1);
    row = task.first_row + number / group;
    head = kv_head * group + number % group;
    position = task.first_position + number / group;
    exists = index < task.queries;
  }

  DEVICE const float* in(const float* qkv, u32 stride, u32 dim) const {
    return qkv + (u64)row * stride + head * dim;
  }
};

extern "C" __global__ void __launch_bounds__(128, 1)
    KERNEL(const Step* __restrict__ step, const float* __restrict__ qkv, u32 qkv_stride, u16* layer,
           u32 query_heads, u32 kv_heads, u32 dim, u32 window, float scale, void* out,
           u32 out_stride, u32 out_dtype, float2* partials) {
  const Pages pages(layer, kv_heads, dim);
  const Rows attended = {out, out_stride, out_dtype};
  for (u32 index = blockIdx.x; index < step->tasks * kv_heads * SLICES; index += gridDim.x) {
    const Task& task = step->task(index / SLICES / kv_heads);
    const u32 kv_head = index / SLICES % kv_heads, first_value = index % SLICES * MIXED;
    const u32 earliest = task.first_position + task.first_query / (query_heads / kv_heads);
    const u32 first_key = max(task.first_key, first_seen(earliest, window) / SPLIT_KEYS * SPLIT_KEYS);
    const u32 end_key = task.end_key;
    if (first_key >= end_key) continue;
    const u32* table = step->table(task.table);
    auto query = [&](u32 h) { return Query(task, kv_head, query_heads / kv_heads, h); };
    auto stage = [](u32 key) { return shared_memory() + key / KEYS % 2 * STAGE; };
    auto fill = [&](u32 tile) {
      const u32 first = tile + warp() * KEYS / 4, keys = first < end_key ? end_key - first : 0;
      const u32 block = table[min(first, end_key - 1) / BLOCK_TOKENS];
      if (NARROW) {
        const NarrowPages narrow(pages);
        const u32 slot = first % BLOCK_TOKENS, own = here(lane()) % 16, of_values = here(lane()) / 16;
        widen_quarter<KEY_PITCH>(stage(tile), narrow.of(block, kv_head, slot), pages.pitch, 0, keys);
        widen_quarter<VALUE_PITCH>(stage(tile) + KEYS * KEY_PITCH, narrow.of(block, kv_head, BLOCK_TOKENS + slot),
                                   pages.pitch, first_value / 8, keys);
        if (own >= KEYS / 4) return;
        const u32 bits = own < keys ? *narrow.scale(block, kv_head, of_values * BLOCK_TOKENS + slot + own) : 0;
        ((u32*)(stage(tile) + SCALES))[of_values * KEYS + warp() * KEYS / 4 + own] = bits << 16;
        return;
      }
      const u16* from = pages.key(block, kv_head, first % BLOCK_TOKENS);
      copy_quarter<KEY_PITCH>(stage(tile), from, pages.pitch, 0, keys);
      copy_quarter<VALUE_PITCH>(stage(tile) + KEYS * KEY_PITCH, from + pages.key_to_value(),
                                pages.pitch, first_value / 8, keys);
      commit_copies();
    };
    fill(first_key);

    const bool is_busy = 16 * warp() < task.queries;
    const u32 positions[2] = {query(0).position, query(1).position};
    const u32 first_pair = here(lane()) % 4 * 2;
    const float* rows[2] = {query(0).in(qkv, qkv_stride, dim), query(1).in(qkv, qkv_stride, dim)};
    UNROLL for (u32 d = 0; d < DIM / 16; d++) {
      auto pair = [&](u32 h, u32 first) {
        const u32 column = 16 * d + first + first_pair;
        const float2 values = column < dim ? *(const float2*)(rows[h] + column) : make_float2(0, 0);
        return pack_bf16(values.x, values.y);
      };
      query_operand(d) = make_uint4(pair(0, 0), pair(1, 0), pair(0, 8), pair(1, 8));
    }

    Merged merged[2];
    Split split;
    float4 values[MIXED / 8];
    UNROLL for (u32 i = 0; i < MIXED / 8; i++) values[i] = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    ROLLED for (u32 start = first_key; start < end_key; start += SPLIT_KEYS) {
      split.clear();
      ROLLED for (u32 key = start; key < min(start + SPLIT_KEYS, end_key); key += KEYS) {
        await_copies<0>();
        __syncthreads();  // This tile has arrived, and the other stage is free.
        if (key + KEYS < end_key) fill(key + KEYS);
        const int last[2] = {(int)(positions[0] - key), (int)(positions[1] - key)};
        if (is_busy) split.take(stage(key), last, (int)window, scale);
      }
      if (!is_busy) continue;
      UNROLL for (u32 h = 0; h < 2; h++) {
        split.total[h] = reduce_lanes<4>(split.total[h], Sum());
      }
      if (task.is_partial) break;
      UNROLL for (u32 h = 0; h < 2; h++) {
        if (start > positions[h] || start + SPLIT_KEYS <= first_seen(positions[h], window)) continue;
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
      if (!q.exists || task.first_key > q.position) continue;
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
}
