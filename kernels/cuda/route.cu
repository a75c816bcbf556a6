// Chooses each row's experts and weighs them. One warp a row, in which lane j ends with choice j.
#include "math.cuh"
#include "routing.cuh"
#include "step.cuh"

#define PER_LANE (MAX_EXPERTS / 32)
#define EACH_EXPERT UNROLL for (u32 n = 0, expert = lane(); n < PER_LANE; n++, expert += 32)
#define DROPPED 0xffffffffffffffffull

// Lower for a larger value, and among equal values for a lower index. It is never zero. Any NaN comes first.
DEVICE u64 rank_of(float value, u32 index) {
  const u32 bits = value != value ? 0x7fc00000u : __float_as_uint(value + 0.0f);
  return (u64)(bits >> 31 ? bits : ~bits & 0x7fffffffu) << 32 | (index + 1);
}

DEVICE u32 index_of(u64 rank) { return (u32)rank - 1; }

DEVICE float value_of(u64 rank) {
  const u32 key = (u32)(rank >> 32);
  return __uint_as_float(key >> 31 ? key : ~key & 0x7fffffffu);
}

// The best rank after `last` among the experts from `first` up to `end`.
DEVICE u64 next_best(const u64 (&ranks)[PER_LANE], u64 last, u32 first, u32 end) {
  u64 best = DROPPED;
  EACH_EXPERT {
    if (expert >= first && expert < end && ranks[n] > last) best = Least()(best, ranks[n]);
  }
  return reduce_lanes<32>(best, Least());
}

// Drops the experts outside the `kept` groups whose two best experts have the largest sums.
DEVICE void drop_groups(u64 (&ranks)[PER_LANE], u32 groups, u32 size, u32 kept) {
  u64 of_group = DROPPED;
  ROLLED for (u32 group = 0; group < groups; group++) {
    const u64 best = next_best(ranks, 0, group * size, (group + 1) * size);
    const u64 second = next_best(ranks, best, group * size, (group + 1) * size);
    if (lane() == group) of_group = rank_of(value_of(best) + value_of(second), group);
  }
  u32 mask = 0;
  ROLLED for (u32 round = 0; round < kept; round++) {
    const u64 best = reduce_lanes<32>(of_group, Least());
    mask |= 1u << index_of(best);
    if (of_group == best) of_group = DROPPED;
  }
  EACH_EXPERT {
    if (expert < groups * size && !(mask >> expert / size & 1)) ranks[n] = DROPPED;
  }
}

extern "C" __global__ void __launch_bounds__(128, 1)
    KERNEL(const Step* __restrict__ step, u32 takes_sampled, const float* logits, u32 stride,
           const float* __restrict__ selection_bias, u32 experts, u32 active, u32 is_softmax,
           u32 renormalizes, u32 groups, u32 kept_groups, float scale, Assignment* assignments) {
  await_earlier_kernels();
  const u32 row = blockIdx.x * (blockDim.x / 32) + warp();
  if (row >= (takes_sampled ? step->requests : step->rows)) return;
  const float* of_row = logits + (u64)row * stride;

  u64 ranks[PER_LANE];
  float peak = minus_infinity();
  EACH_EXPERT {
    ranks[n] = DROPPED;
    if (expert >= experts) continue;
    const float logit = of_row[expert];
    const float score = is_softmax ? logit : sigmoid(logit);
    peak = fmaxf(peak, logit);
    ranks[n] = rank_of(selection_bias ? score + selection_bias[expert] : score, expert);
  }
  peak = reduce_lanes<32>(peak, Greatest());
  if (groups > 1) drop_groups(ranks, groups, experts / groups, kept_groups);

  u32 chosen = 0;
  u64 last = 0;
  ROLLED for (u32 choice = 0; choice < active; choice++) {
    last = next_best(ranks, last, 0, experts);
    if (lane() == choice) chosen = index_of(last);
  }
  const float weight = is_softmax ? exponential(of_row[chosen] - peak) : sigmoid(of_row[chosen]);

  float total = 1.0f;
  if (renormalizes) {
    total = reduce_lanes<32>(lane() < active ? weight : 0.0f, Sum()) + (is_softmax ? 0.0f : 1e-20f);
  } else if (is_softmax) {
    float share = 0.0f;
    for (u32 expert = lane(); expert < experts; expert += 32) share += exponential(of_row[expert] - peak);
    total = reduce_lanes<32>(share, Sum());
  }
  if (lane() < active) assignments[(u64)row * active + lane()] = {chosen, weight / total * scale};
}
