// How the splits of a query's keys are merged, by one formula wherever it happens.
//
// Keys are split at multiples of SPLIT_KEYS. Each split is summed from nothing, and gives its peak
// score, the total of its weights and its weighted values. Scores are in powers of two.
#pragma once
#include "math.cuh"
#include "step.cuh"

// Adds a split's value to that of the splits before it.
struct Blend {
  float earlier, latest;

  DEVICE float operator()(float so_far, float of_split) const {
    return fmaf(of_split, latest, so_far * earlier);
  }
};

struct Merged {
  float peak = minus_infinity();
  float total = 0.0f;

  // An attention sink is a score with no value, which comes before the first split.
  DEVICE void start(const float* sinks, u32 head) {
    if (!sinks) return;
    peak = sinks[head] * LOG2_E;
    total = 1.0f;
  }

  DEVICE Blend take(float split_peak, float split_total) {
    const float higher = fmaxf(peak, split_peak);
    const Blend blend = {weight_of(peak - higher), weight_of(split_peak - higher)};
    peak = higher;
    total = blend(total, split_total);
    return blend;
  }
};

// The first key that a query at `position` sees through a window of `window` keys.
DEVICE u32 first_seen(u32 position, u32 window) { return max(position + 1, window) - window; }

// A split that waits for attention_merge.cu: its peak and total, then its values in pairs.
DEVICE u64 partial_at(u32 index, u32 head, u32 query_heads, u32 dim) {
  return ((u64)index * query_heads + head) * (1 + dim / 2);
}
