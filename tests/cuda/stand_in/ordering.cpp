// The order that __syncwarp and mbarriers give to a block's accesses between two barriers.
//
// A warp's arrival at an mbarrier passes on only what came before its last __syncwarp. That is stricter than
// a GPU, on which it also passes on the arriving thread's own accesses.
#include <algorithm>

#include "machine.h"

uint64_t now = 1;

namespace {

// They need no reset between blocks, since they only know of earlier times.
VectorClock clocks[MAX_WARPS];

}  // namespace

void VectorClock::merge(const VectorClock& other) {
  for (unsigned agent = 0; agent < MAX_AGENTS; agent++) times[agent] = std::max(times[agent], other.times[agent]);
}

VectorClock& own_clock() { return clocks[place.thread / 32]; }

void sync_warp() { own_clock().times[place.thread / 32] = now++; }
