// Samples one token a block. It gives the reference's token, and sorts nothing.
#include "math.cuh"
#include "step.cuh"

#define NO_RANK 0xffffffffffffffffull

struct Shared {
  u64 for_reductions[32];
  u32 counts[256];
  u32 digit, before, within;
  u32 listed;
  u64 top[MAX_TOP_LOGPROBS];
};

DEVICE Shared& shared() { return *(Shared*)shared_memory(); }

// Orders tokens from the highest score to the lowest, ties by id, which is the low half.
DEVICE u64 rank_of(u32 id, float score) {
  const u32 bits = __float_as_uint(score + 0.0f);
  return (u64)(bits >> 31 ? bits : bits ^ 0x7fffffffu) << 32 | id;
}

struct Logits {
  const float* values;
  u32 count;

  // Calls `visit` with the id and the logit of this thread's share of the tokens.
  template <typename Visit>
  DEVICE void each(Visit visit) const {
    _Pragma("unroll 2") for (u32 id = 4 * threadIdx.x; id < count; id += 4 * blockDim.x) {
      const float4 four = *(const float4*)(values + id);
      visit(id, four.x);
      if (id + 1 < count) visit(id + 1, four.y);
      if (id + 2 < count) visit(id + 2, four.z);
      if (id + 3 < count) visit(id + 3, four.w);
    }
  }

  // A rank that just the `wanted` likeliest tokens are at or below, found a byte at a time.
  DEVICE u64 cut(u32 wanted) const {
    if (wanted >= count) return NO_RANK;
    u64 prefix = 0;
    for (u32 shift = 56;; shift -= 8) {
      for (u32 i = threadIdx.x; i < 256; i += blockDim.x) shared().counts[i] = 0;
      __syncthreads();  // The counts are clear.
      each([&](u32 id, float logit) {
        const u64 digits = rank_of(id, logit) >> shift;
        if (digits >> 8 == prefix) atomicAdd(&shared().counts[digits & 255], 1u);
      });
      __syncthreads();  // The counts are complete.
      if (warp() == 0) find_digit(wanted);
      __syncthreads();  // The digit is known.
      prefix = prefix << 8 | shared().digit;
      wanted -= shared().before;
      if (wanted == shared().within || shift == 0) return prefix << shift | ((1ull << shift) - 1);
    }
  }

  // One warp finds the count that holds the `wanted`th token. Each lane has eight counts.
  static DEVICE void find_digit(u32 wanted) {
    const u32* counts = shared().counts + 8 * lane();
    u32 total = 0, before = 0;
    for (u32 i = 0; i < 8; i++) total += counts[i];
    for (u32 apart = 1; apart < 32; apart *= 2) {
      const u32 other = __shfl_xor_sync(ALL_LANES, total, apart);
      if (lane() & apart) before += other;
      total += other;
    }
    for (u32 i = 0; i < 8; before += counts[i++]) {
      if (before >= wanted || before + counts[i] < wanted) continue;
      shared().digit = 8 * lane() + i;
      shared().before = before;
      shared().within = counts[i];
    }
  }
};

// Ranks the tokens that the cuts keep by their tempered logits plus noise. Returns the first rank from
// `from` on, which is zero for the winner, or else NO_RANK.
DEVICE u64 race(const Logits& logits, u32 likeliest, const SampleRequest& request, u64 from) {
  const float best = logits.values[likeliest], temperature = request.temperature;
  const float lowest = request.min_p > 0.0f ? logarithm(request.min_p) : minus_infinity();
  const u64 noise = split_mix((u64)request.key_high << 32 | request.key_low, request.position);
  auto bits_of = [&](u32 id) { return (u32)(split_mix(noise, id) >> 32); };
  auto mass_up_to = [&](u64 last) {
    u64 sum = 0;
    logits.each([&](u32 id, float logit) {
      if (rank_of(id, logit) <= last) sum += mass((logit - best) / temperature);
    });
    return reduce_block(sum, 0ull, Sum());
  };

  u64 last = request.top_k > 0 ? logits.cut(request.top_k) : NO_RANK;
  const u64 wanted = request.top_p < 1.0f ? mass_to_keep(request.top_p, mass_up_to(last)) : 0;
  // Top-p needs no cut of its own. If the winner among more tokens is kept, it is the winner among
  // those kept. If not, neither is any less likely token, and the rest race again.
  while (true) {
    float lead = gumbel(bits_of(likeliest));
    u64 leader = rank_of(likeliest, lead);
    if (leader < from) {
      lead = minus_infinity();
      leader = NO_RANK;
    }
    logits.each([&](u32 id, float logit) {
      if (rank_of(id, logit) > last) return;
      const float tempered = (logit - best) / temperature;
      const u32 bits = bits_of(id);
      if (tempered < lowest || tempered + gumbel_bound(bits) < lead) return;
      const float score = tempered + gumbel(bits);
      if (rank_of(id, score) < from) return;
      leader = Least()(leader, rank_of(id, score));
      lead = fmaxf(lead, score);
    });
    leader = reduce_block(leader, NO_RANK, Least());
    const u32 winner = (u32)leader;
    if (request.top_p >= 1.0f || winner == likeliest || leader == NO_RANK) return leader;
    last = rank_of(winner, logits.values[winner]) - 1;
    if (mass_up_to(last) < wanted) return leader;
  }
}

// The same for a greedy request, whose tokens are ranked by their logits.
DEVICE u64 next_likeliest(const Logits& logits, u64 from) {
  u64 first = NO_RANK;
  logits.each([&](u32 id, float logit) {
    if (rank_of(id, logit) >= from) first = Least()(first, rank_of(id, logit));
  });
  return reduce_block(first, NO_RANK, Least());
}

// The rank of the last token that top-p keeps, of those from rank `first` to rank `last`. Each pass halves
// the range, and then shrinks it to the tokens that it holds. Masses are whole numbers, so `race` agrees.
DEVICE u64 top_p_cut(const Logits& logits, u64 first, u64 last, const SampleRequest& request) {
  const float best = logits.values[(u32)first], temperature = request.temperature;
  u64 wanted = 0;
  // The first pass has all tokens in its front half, and so gives their total.
  for (u64 middle = last; first < last; middle = first + (last - first) / 2) {
    u64 front_mass = 0, front_last = first, back_first = last;
    logits.each([&](u32 id, float logit) {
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

// The softmax of the tempered logits that top-k, top-p and min-p keep. A greedy request has that of all
// its logits.
struct ProcessedLogprobs {
  const float* values;
  float best, temperature = 1.0f, lowest = minus_infinity(), log_total;
  u64 last = NO_RANK;

  // `first` is the rank of the likeliest token.
  DEVICE ProcessedLogprobs(const Logits& logits, u64 first, const SampleRequest& request)
      : values(logits.values), best(logits.values[(u32)first]) {
    if (request.temperature > 0.0f) {
      temperature = request.temperature;
      if (request.top_k > 0) last = logits.cut(request.top_k);
      if (request.top_p < 1.0f) last = top_p_cut(logits, first, last, request);
      if (request.min_p > 0.0f) lowest = logarithm(request.min_p);
    }
    float total = 0.0f;
    logits.each([&](u32 id, float logit) { total += exponential(processed_logit(id, logit)); });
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
  const u64 own = rank_of(token, logits.values[token]);
  u32 count = 0;
  logits.each([&](u32 id, float logit) { count += rank_of(id, logit) < own; });
  return reduce_block(count, 0u, Sum());
}

// Writes what `report` gives for each of the `listed` likeliest tokens, likeliest first.
template <typename Report>
DEVICE void list_likeliest(const Logits& logits, u32 listed, Report report, Ranked* top) {
  if (listed == 0) return;
  const u64 last = logits.cut(listed);
  logits.each([&](u32 id, float logit) {
    const u64 rank = rank_of(id, logit);
    if (rank <= last) shared().top[atomicAdd(&shared().listed, 1u)] = rank;
  });
  __syncthreads();  // The list is full, in no order.
  if (threadIdx.x >= listed) return;
  const u64 own = shared().top[threadIdx.x];
  u32 place = 0;
  for (u32 i = 0; i < listed; i++) place += shared().top[i] < own;
  top[place] = report((u32)own);
}

// Inlined, this would make the kernel spill registers, for raw requests too.
DEVICE_NOINLINE void report_processed(Logits logits, u64 first, u32 winner, u32 listed,
                                      const SampleRequest& request, SampledToken& pick) {
  const ProcessedLogprobs processed(logits, first, request);
  if (threadIdx.x == 0) pick.chosen = processed(winner);
  list_likeliest(logits, listed, processed, pick.top);
}

extern "C" __global__ void __launch_bounds__(1024, 1)
    KERNEL(const Step* __restrict__ step, const float* all, u32 stride, u32 width,
           u32 vocab, const float* all_shaped, u32 shaped_stride, SampledToken* sampled) {
  await_earlier_kernels();
  static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch asks for too little");
  if (blockIdx.x >= step->requests) return;
  const SampleRequest& request = step->request(blockIdx.x);
  SampledToken& pick = sampled[request.slot];
  const Logits raw = {all + (u64)blockIdx.x * stride, width}, logits = {raw.values, vocab};

  if (threadIdx.x == 0) shared().listed = 0;
  float peak = minus_infinity(), total = 0.0f;
  u64 first = NO_RANK;
  raw.each([&](u32 id, float logit) {
    peak = fmaxf(peak, logit);
    if (id < vocab) first = Least()(first, rank_of(id, logit));
  });
  peak = reduce_block(peak, minus_infinity(), Greatest());
  raw.each([&](u32, float logit) { total += exponential(logit - peak); });
  total = reduce_block(total, 0.0f, Sum());
  if (total != total) {
    if (threadIdx.x == 0) {
      pick.chosen = Ranked{0, total};
      pick.rank = 0;
      pick.listed = 0;
    }
    return;
  }
  const float log_total = logarithm(total);
  auto report = [&](u32 id) { return Ranked{id, logits.values[id] - peak - log_total}; };

  Logits shaped = logits;
  if (!request.logits_edits.is_empty()) {
    shaped.values = all_shaped + (u64)blockIdx.x * shaped_stride;
    first = NO_RANK;
    shaped.each([&](u32 id, float logit) { first = Least()(first, rank_of(id, logit)); });
  }
  first = reduce_block(first, NO_RANK, Least());
  const bool is_scored = request.candidates == 0 && request.given != NOT_GIVEN;
  const bool races = request.temperature > 0.0f && !is_scored;
  u32 found = 0;
  u64 rank = 0;
  ROLLED for (u32 index = 0; index < max(request.candidates, 1u); index++) {
    const u64 from = index == 0 ? 0 : rank + 1;
    rank = races ? race(shaped, (u32)first, request, from) : index == 0 ? first : next_likeliest(shaped, from);
    if (rank == NO_RANK) break;
    if (threadIdx.x == 0 && index == 0) pick.chosen = report(request.given != NOT_GIVEN ? request.given : (u32)rank);
    if (shaped.values[(u32)rank] == minus_infinity()) continue;
    if (threadIdx.x == 0) pick.top[found] = report((u32)rank);
    found++;
  }
  const u32 listed = request.candidates > 0 ? found : min(request.top_logprobs, vocab);
  const u32 given_rank = request.given != NOT_GIVEN ? 1 + count_likelier(logits, request.given) : 0;
  if (threadIdx.x == 0) {
    pick.rank = given_rank;
    pick.listed = listed;
  }
  if (request.reports_processed) {
    report_processed(shaped, first, (u32)rank, listed, request, pick);
  } else if (request.candidates == 0) {
    list_likeliest(logits, listed, report, pick.top);
  }
}
