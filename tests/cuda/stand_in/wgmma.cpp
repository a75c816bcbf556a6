// wgmma with operand a in registers, which rounds as the mmas that it replaces.
//
// It is computed as late as it may be, at the wait, from what registers and shared memory hold then.
// Shared memory is checked at its start as well. The descriptor's fields are those of the PTX manual.
#include <algorithm>
#include <cstring>
#include <vector>

#include "machine.h"

namespace {

struct Started {
  Wgmma wgmma;
  unsigned group;
};

struct Thread {
  std::vector<Started> started;
  unsigned groups = 0;
  bool is_fenced = false;
} threads[1024];

// Where b has a column's value at this depth.
const char* element(const Wgmma& wgmma, unsigned depth, unsigned column) {
  const auto field = [&](unsigned bit) { return (size_t)(wgmma.descriptor >> bit & 0x3fff) * 16; };
  const size_t start = field(0), leading_offset = field(16), stride_offset = field(32);
  const size_t offset = wgmma.is_transposed
                            ? column / 64 * leading_offset + depth / 8 * stride_offset + depth % 8 * 128 + column % 64 * 2
                            : column / 8 * stride_offset + column % 8 * 128 + depth * 2;
  return (const char*)gpu_shared_memory() + swizzled(start + offset);
}

void check_shared_memory(const Wgmma& wgmma) {
  if (wgmma.descriptor >> 46 != 1 << 16) fault("a descriptor whose swizzle is not emulated");
  for (unsigned depth = 0; depth < 16; depth += wgmma.is_transposed ? 1 : 8) {
    for (unsigned column = 0; column < 8 * wgmma.tiles; column += wgmma.is_transposed ? 8 : 1) {
      read_for_wgmma(element(wgmma, depth, column), 16);
    }
  }
}

// Computes one wgmma of the warp whose first thread is `warp`.
void compute(const Thread* warp, size_t index, int capability) {
  const Wgmma& first = warp[0].started[index].wgmma;
  check_shared_memory(first);
  WarpOperands operands[32], *lanes[32];
  for (unsigned tile = 0; tile < first.tiles; tile++) {
    for (unsigned lane = 0; lane < 32; lane++) {
      const Wgmma& own = warp[lane].started[index].wgmma;
      if (own.descriptor != first.descriptor) fault("the lanes of a warp disagree on a wgmma");
      lanes[lane] = &operands[lane];
      memcpy(operands[lane].a, own.a, 16);
      memcpy(operands[lane].c, own.c + 4 * tile, 16);
      for (unsigned i = 0; i < 4; i++) {
        const unsigned depth = lane % 4 * 2 + i % 2 + 8 * (i / 2);
        memcpy((char*)operands[lane].b + 2 * i, element(own, depth, 8 * tile + lane / 4), 2);
      }
    }
    run_warp_operation(first.mma, lanes, capability);
    for (unsigned lane = 0; lane < 32; lane++) memcpy(warp[lane].started[index].wgmma.c + 4 * tile, operands[lane].c, 16);
  }
}

}  // namespace

void forget_wgmmas() { std::fill_n(threads, place.threads, Thread{}); }

void finish_wgmmas(unsigned pending, int capability) {
  if (capability != 90 || place.threads % 128) fault("a wgmma without Hopper's warpgroups");
  Thread* warp = threads + place.thread / 32 * 32;
  size_t count = 0;
  for (; count < warp->started.size() && warp->groups - warp->started[count].group > pending; count++) {
    compute(warp, count, capability);
  }
  for (Thread* lane = warp; lane < warp + 32; lane++) lane->started.erase(lane->started.begin(), lane->started.begin() + count);
}

void require_no_wgmma_in_flight() {
  if (!threads[place.thread].started.empty()) fault("a race with a wgmma that was never waited for");
}

void gpu_wgmma_fence() { threads[place.thread].is_fenced = true; }

void gpu_wgmma(const Wgmma* wgmma) {
  Thread& thread = threads[place.thread];
  if (!thread.is_fenced) fault("a race for want of a wgmma fence");
  if (place.thread % 128 == 0) check_shared_memory(*wgmma);
  thread.started.push_back({*wgmma, thread.groups});
}

void gpu_wgmma_commit() {
  threads[place.thread].groups++;
  threads[place.thread].is_fenced = false;
}

void gpu_wgmma_wait(int pending) {
  WarpOperands operands;
  operands.b[0] = pending;
  gpu_warp(WGMMA_WAIT, &operands);
}
