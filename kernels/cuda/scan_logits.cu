// The part of sampling that reads every logit. It applies a request's edits and mask, as logits_edits.rs
// does, and summarises each segment of its row for sample.cu.
//
// A row has `row_blocks` blocks, each with a run of segments. One warp summarises a segment, so the
// number of blocks changes no bit.
#include "logit_segments.cuh"

#define IS_REPEATED 0x80000000u

// Writes the shaped logits of the tokens from `start` to `end`.
DEVICE void edit_logits(const LogitsEdits& logits_edits, const u32* words, const float* raw, u32 start, u32 end,
                        float* shaped) {
  auto write = [&](u32 id, float logit) {
    const bool is_masked =
        id / 32 < logits_edits.mask.len && !(words[logits_edits.mask.at + id / 32] >> id % 32 & 1);
    shaped[id] = is_masked ? minus_infinity() : logit;
  };

  for (u32 segment = start / SEGMENT_LOGITS + warp(); segment < segments_in(end); segment += blockDim.x / 32) {
    LaneLogits(raw, end, segment).each([&](u32 id, float logit) {
      if (id < end) write(id, logit);
    });
  }
  ROLLED for (u32 list = 0; list < 2; list++) {
    __syncthreads();  // What this list replaces is written.
    const Words edits = logits_edits.edits[list];
    for (u32 i = 2 * threadIdx.x; i < edits.len; i += 2 * blockDim.x) {
      const u32 key = words[edits.at + i], id = key & ~IS_REPEATED;
      if (id < start || id >= end) continue;
      float logit = raw[id];
      if (key & IS_REPEATED) {
        logit = logit > 0.0f ? logit / logits_edits.repetition : logit * logits_edits.repetition;
      }
      // A token that is ruled out stays so if its penalty overflows, where the sum is NaN.
      write(id, fmaxf(logit + __uint_as_float(words[edits.at + i + 1]), minus_infinity()));
    }
  }
  __syncthreads();  // The shaped logits are written.
}

DEVICE void summarise_softmax(const LaneLogits& raw, float peak, Segment& segment) {
  // A finite peak gives a segment of minus infinities a total of zero, not NaN.
  segment.peak = fmaxf(peak, LOWEST_FINITE);
  float total = 0.0f;
  raw.each([&](u32, float logit) { total += exponential(logit - segment.peak); });
  segment.total = reduce_lanes<32>(total, Sum());
}

// What a request without top-k needs to know of its tempered logits.
struct Tempering {
  Noise noise;
  // Applied twice in place of a division. The temperature's own reciprocal could overflow.
  float inverse_root;
  bool has_top_p;

  DEVICE Tempering(const SampleRequest& request)
      : noise(request), inverse_root(1.0f / sqrtf(request.temperature)), has_top_p(request.top_p < 1.0f) {}

  DEVICE void summarise(const LaneLogits& shaped, Segment& segment) const {
    const float best = fmaxf(score_of(segment.first[SHAPED]), LOWEST_FINITE);
    auto tempered = [&](float logit) { return (logit - best) * inverse_root * inverse_root; };
    float bound = minus_infinity(), sum = 0.0f;
    shaped.each([&](u32 id, float logit) { bound = fmaxf(bound, tempered(logit) + gumbel_bound(noise.bits(id))); });
    segment.score_bound = reduce_lanes<32>(bound, Greatest());
    if (!has_top_p) return;
    shaped.each([&](u32, float logit) { sum += exponential(tempered(logit)); });
    segment.mass_estimate = reduce_lanes<32>(sum, Sum());
  }
};

extern "C" __global__ void __launch_bounds__(256, 4)
    KERNEL(const Step* __restrict__ step, const u32* __restrict__ words, u32 row_blocks, const float* all, u32 stride,
           u32 width, u32 vocab, float* all_shaped, u32 shaped_stride, Segment* all_segments, u32 segments_stride) {
  const u32 row = blockIdx.x / row_blocks;
  if (row >= step->requests) return;
  const SampleRequest& request = step->request(row);
  const bool is_edited = !request.logits_edits.is_empty();
  const bool is_tempered = needs_noise(request) && !has_top_k(request, vocab);
  const Tempering tempering(request);
  const u32 block_segments = (segments_in(width) + row_blocks - 1) / row_blocks;
  const u32 start = blockIdx.x % row_blocks * block_segments, end = min(start + block_segments, segments_in(width));
  const float* raw = all + (u64)row * stride;
  float* shaped = all_shaped + (u64)row * shaped_stride;

  await_earlier_kernels();
  if (is_edited) {
    edit_logits(request.logits_edits, words, raw, start * SEGMENT_LOGITS, min(end * SEGMENT_LOGITS, vocab), shaped);
  }
  ROLLED for (u32 index = start + warp(); index < end; index += blockDim.x / 32) {
    Segment segment = {};
    LaneLogits logits(raw, width, index);
    float peak = logits.peak();
    summarise_softmax(logits, peak, segment);
    if ((index + 1) * SEGMENT_LOGITS > vocab) {
      logits.end_at(vocab);
      peak = logits.peak();
    }
    segment.first[RAW] = segment.first[SHAPED] = logits.first(peak);
    if (is_edited) {
      logits = LaneLogits(shaped, vocab, index);
      segment.first[SHAPED] = logits.first(logits.peak());
    }
    if (is_tempered) tempering.summarise(logits, segment);
    if (lane() == 0) all_segments[(u64)row * segments_stride + index] = segment;
  }
}
