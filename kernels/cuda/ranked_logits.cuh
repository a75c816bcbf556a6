// One block's view of a row of logits. It finds the likeliest tokens without sorting, and reads only the
// segments that can hold them.
#pragma once
#include "logit_segments.cuh"

#define SHORTLIST_TOKENS 2048

struct Shared {
  u64 of_warps[32];
  u64 bound;
  u32 counts[256];
  u32 digit, before, within;
  u32 shortlisted, listed;
  u64 top[MAX_TOP_LOGPROBS];
  u64 shortlist[SHORTLIST_TOKENS];
};

DEVICE Shared& shared() { return *(Shared*)shared_memory(); }
DEVICE u32 block_warps() { return blockDim.x / 32; }

// A rank that at least `wanted` threads' ranks are at or below, and about twice as many, or else NO_RANK.
// Each warp offers its `depth`th rank, and the bound covers five warps in eight.
DEVICE u64 bound_of_first(u64 rank, u32 wanted) {
  const u32 most_warps = (5 * block_warps() + 7) / 8;
  const u32 depth = (wanted + most_warps - 1) / most_warps;
  u64 offered = 0;
  ROLLED for (u32 i = 0; i < depth && offered != NO_RANK; i++) {
    offered = reduce_lanes<32>(rank, Least());
    if (rank == offered) rank = NO_RANK;
  }
  if (lane() == 0) shared().of_warps[warp()] = offered;
  __syncthreads();  // Every warp has offered a rank.
  if (warp() == 0) {
    offered = lane() < block_warps() ? shared().of_warps[lane()] : NO_RANK;
    u32 covered = 0;
    for (u32 i = 0; i < block_warps(); i++) covered += shared().of_warps[i] <= offered ? depth : 0;
    offered = reduce_lanes<32>(covered >= wanted ? offered : NO_RANK, Least());
    if (lane() == 0) shared().bound = offered;
  }
  __syncthreads();  // The bound is known.
  return shared().bound;
}

// Calls `visit` with this thread's share of `count` segments. Neighbours go to different warps, since a
// vocabulary has its common tokens side by side.
template <typename Visit>
DEVICE void each_own_segment(const Segment* segments, u32 count, Visit visit) {
  ROLLED for (u32 index = lane() * block_warps() + warp(); index < count; index += blockDim.x) visit(segments[index]);
}

struct Logits {
  const float* values;
  u32 count;
  const Segment* segments;
  LogitsKind kind;
  // Unless it is zero, shared memory lists the tokens up to this rank. There is room for one such list.
  u64 last_shortlisted = 0;

  // The least rank that `rank_for` gives to any of this thread's segments.
  template <typename RankFor>
  DEVICE u64 own_least(RankFor rank_for) const {
    u64 least = NO_RANK;
    each_own_segment(segments, segments_in(count), [&](const Segment& one) { least = Least()(least, rank_for(one)); });
    return least;
  }

  DEVICE u64 own_first() const {
    return own_least([&](const Segment& segment) { return segment.first[kind]; });
  }

  // Calls `visit` with the id and the logit of this thread's share of the tokens up to rank `last`, in
  // the segments that are wanted. The shares and their order never vary.
  template <typename IsWanted, typename Visit>
  DEVICE void each_in_segments(u64 last, IsWanted is_wanted, Visit visit) const {
    ROLLED for (u32 start = warp(); start < segments_in(count); start += blockDim.x) {
      const u32 own = start + lane() * block_warps();
      const bool is_read = own < segments_in(count) && segments[own].first[kind] <= last && is_wanted(segments[own]);
      ROLLED for (u32 lanes = __ballot_sync(ALL_LANES, is_read); lanes != 0; lanes &= lanes - 1) {
        const LaneLogits logits(values, count, start + (__ffs(lanes) - 1) * block_warps());
        logits.each<1>([&](u32 id, float logit) {
          if (rank_of(id, logit) <= last) visit(id, logit);
        });
      }
    }
  }

  // Visits at least the tokens that `each_in_segments` does, up to rank `last`, in any order.
  template <typename IsWanted, typename Visit>
  DEVICE void each(u64 last, IsWanted is_wanted, Visit visit) const {
    if (last > last_shortlisted) return each_in_segments(last, is_wanted, visit);
    ROLLED for (u32 i = threadIdx.x; i < shared().shortlisted; i += blockDim.x) {
      const u64 rank = shared().shortlist[i];
      if (rank <= last) visit((u32)rank, score_of(rank));
    }
  }

  template <typename Visit>
  DEVICE void each(u64 last, Visit visit) const {
    each(last, [](const Segment&) { return true; }, visit);
  }

  // Returns a rank up to `last` that covers the `wanted` likeliest tokens up to there, and a few more.
  // It counts those tokens in `shortlisted`, and lists them if they fit.
  DEVICE u64 shortlist(u32 wanted, u64 last) {
    // Each segment's first token is a token of its own.
    last = Least()(last, bound_of_first(own_first(), wanted));
    if (threadIdx.x == 0) shared().shortlisted = 0;
    __syncthreads();  // The shortlist is empty.
    each_in_segments(last, [](const Segment&) { return true; }, [&](u32 id, float logit) {
      const u32 place = atomicAdd(&shared().shortlisted, 1u);
      if (place < SHORTLIST_TOKENS) shared().shortlist[place] = rank_of(id, logit);
    });
    __syncthreads();  // The shortlist is complete.
    last_shortlisted = shared().shortlisted <= SHORTLIST_TOKENS ? last : 0;
    return last;
  }

  // A rank that just the `wanted` likeliest tokens up to rank `last` are at or below: a radix select, a
  // byte at a time.
  DEVICE u64 cut(u32 wanted, u64 last) {
    last = shortlist(wanted, last);
    if (shared().shortlisted <= wanted) return last;
    u64 prefix = 0;
    ROLLED for (u32 shift = 56;; shift -= 8) {
      for (u32 i = threadIdx.x; i < 256; i += blockDim.x) shared().counts[i] = 0;
      __syncthreads();  // The counts are clear.
      each(last, [&](u32 id, float logit) {
        const u64 digits = rank_of(id, logit) >> shift;
        if (digits >> 8 == prefix) atomicAdd(&shared().counts[digits & 255], 1u);
      });
      __syncthreads();  // The counts are complete.
      if (warp() == 0) find_digit(wanted);
      __syncthreads();  // The digit is known.
      prefix = prefix << 8 | shared().digit;
      wanted -= shared().before;
      last = Least()(last, prefix << shift | ((1ull << shift) - 1));
      if (wanted == shared().within || shift == 0) return last;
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
