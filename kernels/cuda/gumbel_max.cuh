// Gumbel-max sampling under top-k, top-p and min-p: the order of the kept tokens by their scores, each a
// tempered logit plus noise.
//
// The segments' summaries only say what need not be read. Every score and every mass that decides
// anything is computed as the reference computes it.
#pragma once
#include "ranked_logits.cuh"

// The mass of the likeliest token.
#define UNIT_MASS 4294967296.0f
// Ten times what rounding can put between the estimate of the total mass and the true one.
#define MASS_TOLERANCE 1e-4f

struct GumbelMax {
  Logits& logits;
  const SampleRequest& request;
  // The rank of the likeliest token, whose logit is finite.
  u64 first;
  // The cuts keep no token after this rank.
  u64 last = LAST_UNMASKED;
  // Top-p keeps a token if the likelier ones have less than some mass, which lies between these two.
  u64 least_wanted = 0, most_wanted = 0;
  // Min-p's lowest tempered logit.
  float lowest = minus_infinity();
  // Scores below the threshold are looked for only if there is none above it. About `contenders`
  // segments can reach it.
  float threshold = minus_infinity();
  u32 contenders;

  DEVICE GumbelMax(Logits& logits, u64 first, const SampleRequest& request)
      : logits(logits), request(request), first(first), contenders(8 + 2 * request.candidates) {
    if (request.min_p > 0.0f) lowest = logarithm(request.min_p);
    const bool is_cut = has_top_k(request, logits.count);
    if (is_cut) last = logits.cut(request.top_k, last);
    if (request.top_p < 1.0f) {
      is_cut ? count_wanted_mass(last) : estimate_wanted_mass();
      if (most_wanted <= (u64)UNIT_MASS) last = first;
    }
    if (!is_cut && last != first) threshold = score_of_contenders();
  }

  DEVICE float tempered(float logit) const { return (logit - score_of(first)) / request.temperature; }
  DEVICE float tempered_best(const Segment& segment) const { return tempered(score_of(segment.first[SHAPED])); }

  // No token of the segment has a higher score. The margins are a hundred times what rounding needs.
  DEVICE float score_bound(const Segment& segment) const {
    return fmaf(tempered_best(segment), 0.9999f, segment.score_bound + 0.002f);
  }

  DEVICE float score_of_contenders() const {
    const u64 own = logits.own_least([&](const Segment& segment) {
      const bool is_kept = segment.first[SHAPED] <= last && tempered_best(segment) >= lowest;
      return is_kept ? rank_of(threadIdx.x, score_bound(segment)) : NO_RANK;
    });
    return score_of(bound_of_first(own, contenders));
  }

  DEVICE u64 mass_up_to(u64 rank) const {
    u64 sum = 0;
    logits.each(rank, [&](u32, float logit) { sum += mass(tempered(logit)); });
    return reduce_block(sum, 0ull, Sum());
  }

  DEVICE void count_wanted_mass(u64 top_k_last) {
    least_wanted = most_wanted = mass_to_keep(request.top_p, mass_up_to(top_k_last));
  }

  DEVICE void estimate_wanted_mass() {
    float sum = 0.0f;
    each_own_segment(logits.segments, segments_in(logits.count), [&](const Segment& segment) {
      sum += segment.mass_estimate * exponential(tempered_best(segment));
    });
    const float total = reduce_block(sum, 0.0f, Sum()) * UNIT_MASS;
    // Each token's mass is rounded down to a whole number.
    least_wanted = mass_to_keep(request.top_p, (u64)(total * (1.0f - MASS_TOLERANCE)) - logits.count);
    most_wanted = mass_to_keep(request.top_p, (u64)(total * (1.0f + MASS_TOLERANCE)));
  }

  DEVICE bool top_p_keeps(u64 rank) {
    if (rank == first) return true;
    const u64 likelier = mass_up_to(rank - 1);
    // Only an estimate leaves this open, so there is no top-k.
    if (likelier >= least_wanted && likelier < most_wanted) count_wanted_mass(LAST_UNMASKED);
    return likelier < least_wanted;
  }

  // The first rank by score from `from` on, if that score reaches the threshold. Otherwise any from
  // there on, or NO_RANK.
  DEVICE u64 leader_above_threshold(u64 from) const {
    const Noise noise(request);
    float lead = threshold;
    u64 leader = NO_RANK;
    auto can_lead = [&](const Segment& segment) {
      return tempered_best(segment) >= lowest && score_bound(segment) >= threshold;
    };
    logits.each(last, can_lead, [&](u32 id, float logit) {
      const float own = tempered(logit);
      const u32 bits = noise.bits(id);
      if (own < lowest || own + gumbel_bound(bits) < lead) return;
      const float score = own + gumbel(bits);
      if (rank_of(id, score) < from) return;
      leader = Least()(leader, rank_of(id, score));
      lead = fmaxf(lead, score);
    });
    return reduce_block(leader, NO_RANK, Least());
  }

  // The first kept token's rank by score from `from` on, which is zero for the winner, or else NO_RANK.
  DEVICE u64 next(u64 from) {
    if (from == 0 && last == first) return rank_of((u32)first, gumbel(Noise(request).bits((u32)first)));
    while (true) {
      const u64 leader = leader_above_threshold(from);
      if (score_of(leader) < threshold) {
        // This ends, since more contenders than threads have a score of minus infinity.
        contenders = min(4 * contenders, 2 * blockDim.x);
        threshold = fmaxf(score_of(leader), score_of_contenders());
        continue;
      }
      if (request.top_p >= 1.0f || leader == NO_RANK) return leader;
      // Top-p needs no cut of its own. If the winner among more tokens is kept, it is the winner among
      // those kept. If not, neither is any less likely token, and the rest compete again.
      const u64 rank = rank_of((u32)leader, logits.values[(u32)leader]);
      if (top_p_keeps(rank)) return leader;
      last = rank - 1;
    }
  }
};
