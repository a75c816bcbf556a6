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
  if (threadIdx.x == 0) pick.listed = listed;
  if (request.candidates > 0 || listed == 0) return;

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
  pick.top[place] = report((u32)own);
}
