// A row of logits in segments, which scan_logits.cu summarises and sample.cu chooses among.
#pragma once
#include "math.cuh"
#include "step.cuh"

#define NO_RANK 0xffffffffffffffffull
// The ranks after this one have a score of minus infinity.
#define LAST_UNMASKED 0xff7fffffffffffffull
#define LOWEST_FINITE -3.40282347e38f

// Orders tokens from the highest score to the lowest, ties by id, which is the low half.
DEVICE u64 rank_of(u32 id, float score) {
  const u32 bits = __float_as_uint(score + 0.0f);
  return (u64)(bits >> 31 ? bits : bits ^ 0x7fffffffu) << 32 | id;
}

// Minus infinity for NO_RANK.
DEVICE float score_of(u64 rank) {
  const u32 bits = min((u32)(rank >> 32), __float_as_uint(minus_infinity()));
  return __uint_as_float(bits >> 31 ? bits : bits ^ 0x7fffffffu);
}

// A warp reduces 32-bit integers in one instruction, where shuffles take five rounds.
template <>
DEVICE u64 reduce_lanes<32, u64, Least>(u64 value, Least) {
  const u32 high = __reduce_min_sync(ALL_LANES, (u32)(value >> 32));
  return (u64)high << 32 | __reduce_min_sync(ALL_LANES, value >> 32 == high ? (u32)value : ~0u);
}

// `value` is not NaN.
template <>
DEVICE float reduce_lanes<32, float, Greatest>(float value, Greatest) {
  return score_of((u64)__reduce_min_sync(ALL_LANES, (u32)(rank_of(0, value) >> 32)) << 32);
}

// A request's logits as the model gave them, and after its edits and its mask.
enum LogitsKind { RAW, SHAPED };

// What one warp found in SEGMENT_LOGITS logits. It depends on those logits and their request alone.
struct alignas(16) Segment {
  // The rank of its likeliest token, for each LogitsKind.
  u64 first[2];
  // The highest raw logit, and the sum of exp(logit - peak). Both include the vocabulary's padding.
  float peak, total;
  // With shaped logits that are tempered from the segment's own best: a bound on tempered logit plus
  // noise, and the sum of their exponentials. They round otherwise than the sampler does, so they may
  // rule tokens out but never choose one. They are zero where no decision needs them.
  float score_bound, mass_estimate;
};

static_assert(sizeof(Segment) == SEGMENT_BYTES, "the host allocates these");
static_assert(SEGMENT_LOGITS == 32 * 8, "a lane takes eight logits");

DEVICE u32 segments_in(u32 logits) { return (logits + SEGMENT_LOGITS - 1) / SEGMENT_LOGITS; }

DEVICE bool has_top_k(const SampleRequest& request, u32 vocab) { return request.top_k > 0 && request.top_k < vocab; }

// A prompt's token is only scored, so no token is drawn for it.
DEVICE bool needs_noise(const SampleRequest& request) {
  return request.temperature > 0.0f && (request.candidates > 0 || request.given == NOT_GIVEN);
}

// The Gumbel noise of a request's position, as noise.rs has it.
struct Noise {
  u64 state;

  DEVICE Noise(const SampleRequest& request)
      : state(split_mix((u64)request.key_high << 32 | request.key_low, request.position)) {}

  DEVICE u32 bits(u32 id) const { return (u32)(split_mix(state, id) >> 32); }
};

// A lane's eight logits of a segment, in two runs of four. Those past the row's end are minus infinity,
// so they rank after every token and have no mass.
struct LaneLogits {
  u32 first_id;
  float4 runs[2] = {};

  DEVICE LaneLogits(const float* row, u32 count, u32 segment) : first_id(segment * SEGMENT_LOGITS + 4 * lane()) {
    if (first_id < count) runs[0] = *(const float4*)(row + first_id);
    if (first_id + 128 < count) runs[1] = *(const float4*)(row + first_id + 128);
    end_at(count);
  }

  DEVICE void end_at(u32 count) {
    if (first_id + 128 + 4 <= count) return;
    UNROLL for (u32 run = 0; run < 2; run++) {
      const u32 id = first_id + 128 * run;
      if (id >= count) runs[run].x = minus_infinity();
      if (id + 1 >= count) runs[run].y = minus_infinity();
      if (id + 2 >= count) runs[run].z = minus_infinity();
      if (id + 3 >= count) runs[run].w = minus_infinity();
    }
  }

  // Calls `visit` with each id and its logit. UNROLLED_RUNS of 1 halves the code that a short pass has to fetch.
  template <int UNROLLED_RUNS = 2, typename Visit>
  DEVICE void each(Visit visit) const {
    float4 four = runs[0];
    _Pragma("unroll UNROLLED_RUNS") for (u32 run = 0; run < 2; run++) {
      const u32 id = first_id + 128 * run;
      visit(id, four.x);
      visit(id + 1, four.y);
      visit(id + 2, four.z);
      visit(id + 3, four.w);
      four = runs[1];
    }
  }

  // The highest in the segment that is not NaN.
  DEVICE float peak() const {
    float peak = minus_infinity();
    each([&](u32, float logit) { peak = fmaxf(peak, logit); });
    return reduce_lanes<32>(peak, Greatest());
  }

  // The rank of the segment's likeliest token, whose logit is `peak`.
  DEVICE u64 first(float peak) const {
    u32 first = ~0u;
    each([&](u32 id, float logit) { first = min(first, logit == peak ? id : ~0u); });
    return rank_of(__reduce_min_sync(ALL_LANES, first), peak);
  }
};
