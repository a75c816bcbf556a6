// What the attention kernels share: a warp's 16 queries, their running softmax, and their output.
//
// Keys come KEYS at a time from a multiple of KEYS, so a query meets the same tiles whatever else its step holds.
// Heads have up to DIM values. A block mixes MIXED of them, which is as many as fit in registers.
#pragma once
#include "attention.cuh"

#define SLICES (DIM / MIXED)

#define ATTENTION_PARAMETERS                                                                                \
  const Step *__restrict__ step, const float *qkv, u32 qkv_stride, u16 *layer, u32 query_heads, u32 kv_heads, \
      u32 dim, u32 window, u32 is_bidirectional, float scale, const float *__restrict__ sinks, void *out,   \
      u32 out_stride, u32 out_dtype, float2 *partials
#define ATTENTION_ARGUMENTS \
  {step, qkv, qkv_stride, query_heads, kv_heads, dim, window, is_bidirectional, scale, sinks, {out, out_stride, out_dtype}, partials}

struct Attention {
  const Step* step;
  const float* qkv;
  u32 qkv_stride, query_heads, kv_heads, dim, window, is_bidirectional;
  float scale;
  const float* sinks;
  Rows out;
  float2* partials;

  // A job is a task for one KV head and one slice of its values.
  DEVICE u32 jobs() const { return step->tasks * kv_heads * SLICES; }
  // The longest come first, so blocks take them in one direction and then in the other.
  DEVICE static u32 job_in(u32 round) { return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }
  DEVICE const Task& task(u32 job) const { return step->task(job / SLICES / kv_heads); }
  DEVICE u32 kv_head(u32 job) const { return job / SLICES % kv_heads; }
  DEVICE static u32 first_value(u32 job) { return job % SLICES * MIXED; }

  // Splits before the window are skipped.
  DEVICE u32 first_key(const Task& task) const {
    return max(task.first_key, first_seen(task.window_position, window) / SPLIT_KEYS * SPLIT_KEYS);
  }
};

typedef float4 Scores[KEYS / 8];
typedef float4 Values[MIXED / 8];

// Query `h` of this lane's two, in the result of an mma.
DEVICE float& even(float4& sums, u32 h) { return h ? sums.z : sums.x; }
DEVICE float& odd(float4& sums, u32 h) { return h ? sums.w : sums.y; }

template <u32 COUNT>
DEVICE void clear(float4 (&sums)[COUNT]) {
  UNROLL for (u32 i = 0; i < COUNT; i++) sums[i] = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
}

// Operand a for the values of the tile's keys from 16 k on.
DEVICE uint4 weight_operand(const Scores& weights, u32 k) {
  const float4 low = weights[2 * k], high = weights[2 * k + 1];
  return make_uint4(pack_bf16(low.x, low.y), pack_bf16(low.z, low.w), pack_bf16(high.x, high.y),
                    pack_bf16(high.z, high.w));
}

// The running softmax within one split. Four lanes share a query, and each totals its own keys.
struct Split {
  float peak[2], total[2];
  Values values;

  DEVICE void start() {
    peak[0] = peak[1] = minus_infinity();
    total[0] = total[1] = 0.0f;
    clear(values);
  }

  // Turns a query's scores into weights, and rescales what it has so far. It sees the keys from number `from` to
  // number `last`, counted from this lane's first.
  DEVICE void weigh(Scores& scores, u32 h, int from, int last, float scale) {
    if (last < KEYS - 7 || from > 0) {
      UNROLL for (int k = 0; k < KEYS / 8; k++) {
        if (8 * k > last || 8 * k < from) even(scores[k], h) = minus_infinity();
        if (8 * k + 1 > last || 8 * k + 1 < from) odd(scores[k], h) = minus_infinity();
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
      first = weight_of(fmaf(first, scale, -higher));
      second = weight_of(fmaf(second, scale, -higher));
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
};

// A warp's part of a job: the task's 16 queries from number `first_query` on.
struct Queries {
  const Attention& attention;
  u32 job, first_query;
  // The keys that each of the lane's queries sees.
  u32 firsts[2], lasts[2];
  Merged merged[2];
  Values values;
  Split split;

  DEVICE Queries(const Attention& attention, u32 job, u32 first_query)
      : attention(attention), job(job), first_query(first_query) {
    UNROLL for (u32 h = 0; h < 2; h++) {
      const Query own = query(h);
      firsts[h] = first_seen(attention.step->row(own.row).window_position, attention.window);
      lasts[h] = attention.step->row(own.row).last_seen(attention.is_bidirectional);
      merged[h].start(attention.sinks, own.head);
    }
    clear(values);
  }

  DEVICE Query query(u32 h) const {
    const Task& task = attention.task(here(job));
    const u32 group = attention.query_heads / attention.kv_heads, index = first_query + 8 * h + here(lane()) / 4;
    const u32 number = task.first_query + min(index, task.queries - 1);
    return {task.first_row + number / group, attention.kv_head(job) * group + number % group, index < task.queries};
  }

  // Calls `take(d, operand)` with operand a for the queries' values from 16 d on.
  template <typename Take>
  DEVICE void load(Take take) const {
    const u32 first_pair = here(lane()) % 4 * 2;
    const float* rows[2];
    UNROLL for (u32 h = 0; h < 2; h++) {
      const Query own = query(h);
      rows[h] = attention.qkv + (u64)own.row * attention.qkv_stride + own.head * attention.dim + first_pair;
    }
    UNROLL for (u32 d = 0; d < DIM / 16; d++) {
      auto pair = [&](u32 h, u32 first) {
        const bool exists = 16 * d + first + first_pair < attention.dim;
        const float2 both = exists ? *(const float2*)(rows[h] + 16 * d + first) : make_float2(0, 0);
        return pack_bf16(both.x, both.y);
      };
      take(d, make_uint4(pair(0, 0), pair(1, 0), pair(0, 8), pair(1, 8)));
    }
  }

  // Turns the scores of a tile into weights.
  DEVICE void weigh(Scores& scores, u32 tile, const float* key_scales) {
    UNROLL for (int k = 0; k < INT8_KV * KEYS / 8; k++) {
      const float2 by = ((const float2*)key_scales + here(lane()) % 4)[4 * k];
      scores[k] = make_float4(scores[k].x * by.x, scores[k].y * by.y, scores[k].z * by.x, scores[k].w * by.y);
    }
    const u32 own_key = tile + here(lane()) % 4 * 2;
    UNROLL for (u32 h = 0; h < 2; h++) {
      split.weigh(scores, h, (int)(firsts[h] - own_key), (int)(lasts[h] - own_key), attention.scale);
    }
  }

  // Ends the split from key `start` on. That of a partial task is merged by attention_merge.cu.
  DEVICE void end_split(u32 start, bool is_partial) {
    UNROLL for (u32 h = 0; h < 2; h++) split.total[h] = reduce_lanes<4>(split.total[h], Sum());
    if (is_partial) return;
    UNROLL for (u32 h = 0; h < 2; h++) {
      if (start > lasts[h] || start + SPLIT_KEYS <= firsts[h]) continue;
      const Blend blend = merged[h].take(split.peak[h], split.total[h]);
      UNROLL for (u32 i = 0; i < MIXED / 8; i++) {
        even(values[i], h) = blend(even(values[i], h), even(split.values[i], h));
        odd(values[i], h) = blend(odd(values[i], h), odd(split.values[i], h));
      }
    }
  }

  DEVICE void store() {
    const Task& task = attention.task(here(job));
    const u32 dim = attention.dim, first_column = Attention::first_value(job) + here(lane()) % 4 * 2;
    UNROLL for (u32 h = 0; h < 2; h++) {
      const Query own = query(h);
      if (!own.exists || task.first_key > lasts[h]) continue;
      if (task.is_partial) {
        const u32 number = attention.step->row(own.row).first_partial + task.first_key / SPLIT_KEYS;
        float2* to = attention.partials + partial_at(number, own.head, attention.query_heads, dim);
        if (first_column == 0) to[0] = make_float2(split.peak[h], split.total[h]);
        UNROLL for (u32 i = 0; i < MIXED / 8; i++) {
          const float2 pair = make_float2(even(split.values[i], h), odd(split.values[i], h));
          if (first_column + 8 * i < dim) to[1 + first_column / 2 + 4 * i] = pair;
        }
        continue;
      }
      const float share = approximate_reciprocal(merged[h].total);
      UNROLL for (u32 i = 0; i < MIXED / 8; i++) {
        if (first_column + 8 * i >= dim) continue;
        attention.out.store(own.row, own.head * dim + first_column + 8 * i, even(values[i], h) * share,
                            odd(values[i], h) * share);
      }
    }
  }
};
