// Samples one token a block, from what scan_logits.cu found in each segment of its row. It gives the
// reference's token. A greedy request reads one logit, and the others read a few segments.
#include "gumbel_max.cuh"

// The first rank from `from` to `last`, or else NO_RANK.
DEVICE u64 next_likeliest(const Logits& logits, u64 from, u64 last) {
  u64 first = NO_RANK;
  logits.each(last, [&](u32 id, float logit) {
    if (rank_of(id, logit) >= from) first = Least()(first, rank_of(id, logit));
  });
  return reduce_block(first, NO_RANK, Least());
}

// The rank of the last token that top-p keeps, of those from rank `first` to rank `last`. Each pass halves
// the range, and then shrinks it to the tokens that it holds. Masses are whole numbers, so GumbelMax agrees.
DEVICE u64 top_p_cut(const Logits& logits, u64 first, u64 last, const SampleRequest& request) {
  const float best = score_of(first), temperature = request.temperature;
  u64 wanted = 0;
  // The first pass has all tokens in its front half, and so gives their total.
  for (u64 middle = last; first < last; middle = first + (last - first) / 2) {
    u64 front_mass = 0, front_last = first, back_first = last;
    logits.each(last, [&](u32 id, float logit) {
      const u64 rank = rank_of(id, logit);
      if (rank > middle) {
        back_first = Least()(back_first, rank);
      } else if (rank >= first) {
        front_mass += mass((logit - best) / temperature);
        front_last = rank > front_last ? rank : front_last;
      }
    });
    front_mass = reduce_block(front_mass, 0ull, Sum());
    if (middle == last) wanted = mass_to_keep(request.top_p, front_mass);
    if (front_mass >= wanted) {
      last = ~reduce_block(~front_last, NO_RANK, Least());
    } else {
      wanted -= front_mass;
      first = reduce_block(back_first, NO_RANK, Least());
    }
  }
  return last;
}

// The softmax of all raw logits.
struct RawLogprobs {
  const float* values;
  float peak = minus_infinity(), log_total;

  // Segments are merged in an order that the width alone fixes.
  DEVICE RawLogprobs(const float* values, const Segment* segments, u32 width) : values(values) {
    each_own_segment(segments, segments_in(width), [&](const Segment& segment) { peak = fmaxf(peak, segment.peak); });
    peak = reduce_block(peak, minus_infinity(), Greatest());
    float total = 0.0f;
    each_own_segment(segments, segments_in(width), [&](const Segment& segment) {
      total += segment.total * exponential(segment.peak - peak);
    });
    total = reduce_block(total, 0.0f, Sum());
    log_total = total > 0.0f ? logarithm(total) : __uint_as_float(BF16_NAN << 16);
  }

  DEVICE Ranked operator()(u32 id) const { return Ranked{id, values[id] - peak - log_total}; }
};

// The softmax of the tempered logits that top-k, top-p and min-p keep. A greedy request has that of all
// its logits.
struct ProcessedLogprobs {
  const float* values;
  float best, temperature = 1.0f, lowest = minus_infinity(), log_total;
  u64 last = LAST_UNMASKED;

  // `first` is the rank of the likeliest token.
  DEVICE ProcessedLogprobs(Logits& logits, u64 first, const SampleRequest& request)
      : values(logits.values), best(score_of(first)) {
    if (request.temperature > 0.0f) {
      temperature = request.temperature;
      if (has_top_k(request, logits.count)) last = logits.cut(request.top_k, last);
      if (request.top_p < 1.0f) last = top_p_cut(logits, first, last, request);
      if (request.min_p > 0.0f) lowest = logarithm(request.min_p);
    }
    float total = 0.0f;
    // Not from the shortlist, whose order varies.
    logits.each_in_segments(last, [](const Segment&) { return true; }, [&](u32 id, float logit) {
      total += exponential(processed_logit(id, logit));
    });
    log_total = logarithm(reduce_block(total, 0.0f, Sum()));
  }

  DEVICE float processed_logit(u32 id, float logit) const {
    const float tempered = (logit - best) / temperature;
    return rank_of(id, logit) > last || tempered < lowest ? minus_infinity() : tempered;
  }

  DEVICE Ranked operator()(u32 id) const { return Ranked{id, processed_logit(id, values[id]) - log_total}; }
};

// How many tokens come before `token`.
DEVICE u32 count_likelier(const Logits& logits, u32 token) {
  u32 count = 0;
  logits.each(rank_of(token, logits.values[token]) - 1, [&](u32, float) { count++; });
  return reduce_block(count, 0u, Sum());
}

// Writes what `report` gives for each of the `listed` likeliest tokens, likeliest first.
template <typename Report>
DEVICE void list_likeliest(Logits& logits, u32 listed, Report report, Ranked* top) {
  if (listed == 0) return;
  if (threadIdx.x == 0) shared().listed = 0;
  const u64 last = logits.cut(listed, NO_RANK);
  logits.each(last, [&](u32 id, float logit) { shared().top[atomicAdd(&shared().listed, 1u)] = rank_of(id, logit); });
  __syncthreads();  // The list is full, in no order.
  if (threadIdx.x >= listed) return;
  const u64 own = shared().top[threadIdx.x];
  u32 place = 0;
  for (u32 i = 0; i < listed; i++) place += shared().top[i] < own;
  top[place] = report((u32)own);
}

// Inlined, this would make the kernel spill registers, for raw requests too.
DEVICE_NOINLINE void report_processed(const float* values, u32 vocab, const Segment* segments, u64 first, u32 winner,
                                      const SampleRequest& request, SampledToken& pick) {
  Logits logits = {values, vocab, segments, SHAPED};
  const ProcessedLogprobs processed(logits, first, request);
  if (threadIdx.x == 0) pick.chosen = processed(winner);
  list_likeliest(logits, min(request.top_logprobs, vocab), processed, pick.top);
}

// Lists the request's candidates, which `next` ranks, and returns the first. Masked tokens have no rank.
template <typename Next>
DEVICE u32 list_candidates(const SampleRequest& request, const RawLogprobs& logprobs, SampledToken& pick, Next next) {
  u32 winner = 0, found = 0;
  ROLLED for (u64 from = 0; found < max(request.candidates, 1u); found++) {
    const u64 rank = next(from);
    if (rank == NO_RANK) break;
    if (found == 0) winner = (u32)rank;
    if (threadIdx.x == 0 && request.candidates > 0) pick.top[found] = logprobs((u32)rank);
    from = rank + 1;
  }
  if (threadIdx.x == 0 && request.candidates > 0) pick.listed = found;
  return winner;
}

// Returns the winner among the shaped logits, of which `first` is the first rank.
DEVICE u32 draw(Logits shaped, u64 first, const SampleRequest& request, const RawLogprobs& logprobs, SampledToken& pick) {
  // A mask can rule out every token of a draft, and a penalty can overflow. Neither leaves anything to temper.
  const bool is_finite = score_of(first) - score_of(first) == 0.0f;
  if (needs_noise(request) && is_finite) {
    GumbelMax sampler(shaped, first, request);
    return list_candidates(request, logprobs, pick, [&](u64 from) { return sampler.next(from); });
  }
  if (request.candidates > 0) {
    const u64 last = shaped.shortlist(request.candidates, LAST_UNMASKED);
    list_candidates(request, logprobs, pick, [&](u64 from) { return next_likeliest(shaped, from, last); });
  }
  return (u32)first;
}

extern "C" __global__ void __launch_bounds__(768, 1)
    KERNEL(const Step* __restrict__ step, const float* all, u32 stride, u32 width, u32 vocab, const float* all_shaped,
           u32 shaped_stride, const Segment* all_segments, u32 segments_stride, SampledToken* sampled) {
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch asks for too little");
  if (blockIdx.x >= step->requests) return;
  const SampleRequest& request = step->request(blockIdx.x);
  SampledToken& pick = sampled[request.slot];
  const Segment* segments = all_segments + (u64)blockIdx.x * segments_stride;
  Logits raw = {all + (u64)blockIdx.x * stride, vocab, segments, RAW};
  const bool is_edited = !request.logits_edits.is_empty();
  const Logits shaped = {is_edited ? all_shaped + (u64)blockIdx.x * shaped_stride : raw.values, vocab, segments, SHAPED};

  await_earlier_kernels();
  const RawLogprobs logprobs(raw.values, segments, width);
  if (logprobs.log_total != logprobs.log_total) {
    if (threadIdx.x == 0) {
      pick.chosen = Ranked{0, logprobs.log_total};
      pick.rank = 0;
      pick.listed = 0;
    }
    return;
  }
  const u64 first = reduce_block(shaped.own_first(), NO_RANK, Least());
  const u32 winner = draw(shaped, first, request, logprobs, pick);
  const bool is_given = request.given != NOT_GIVEN;
  const u32 given_rank = is_given ? 1 + count_likelier(raw, request.given) : 0;
  const u32 listed = min(request.top_logprobs, vocab);
  if (threadIdx.x == 0) {
    pick.chosen = logprobs(is_given ? request.given : winner);
    pick.rank = given_rank;
    if (request.candidates == 0) pick.listed = listed;
  }
  if (request.reports_processed) {
    report_processed(shaped.values, vocab, segments, first, winner, request, pick);
  } else if (request.candidates == 0) {
    list_likeliest(raw, listed, logprobs, pick.top);
  }
}
