// wgmma, which rounds as the mmas that it replaces.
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

// Where an operand in shared memory has the value at this depth of a column of b, or of a row of a.
const char* element(uint64_t descriptor, bool is_transposed, unsigned depth, unsigned line) {
  const auto field = [&](unsigned bit) { return (size_t)(descriptor >> bit & 0x3fff) * 16; };
  const size_t start = field(0), leading_offset = field(16), stride_offset = field(32);
  const size_t offset = is_transposed ? line / 64 * leading_offset + depth / 8 * stride_offset + depth % 8 * 128 + line % 64 * 2
                                      : line / 8 * stride_offset + line % 8 * 128 + depth * 2;
  return (const char*)gpu_shared_memory() + swizzled(start + offset);
}

void check_operand(uint64_t descriptor, bool is_transposed, unsigned first_line, unsigned lines) {
  if (descriptor >> 46 != 1 << 16) fault("a descriptor whose swizzle is not emulated");
  for (unsigned depth = 0; depth < 16; depth += is_transposed ? 1 : 8) {
    for (unsigned line = first_line; line < first_line + lines; line += is_transposed ? 8 : 1) {
      read_for_wgmma(element(descriptor, is_transposed, depth, line), 16);
    }
  }
}

// The first of the running warp's rows of a.
unsigned first_row() { return place.thread / 32 % 4 * 16; }

void check_shared_memory(const Wgmma& wgmma) {
  if (!wgmma.a) check_operand(wgmma.a_descriptor, false, first_row(), 16);
  check_operand(wgmma.b_descriptor, wgmma.is_transposed, 0, 8 * wgmma.tiles);
}

// Computes one wgmma of the warp whose first thread is `warp`.
void compute(const Thread* warp, size_t index, int capability) {
  const Wgmma& first = warp[0].started[index].wgmma;
  check_shared_memory(first);
  WarpOperands operands[32], *lanes[32];
  for (unsigned lane = 0; lane < 32; lane++) {
    const Wgmma& own = warp[lane].started[index].wgmma;
    if (own.a_descriptor != first.a_descriptor || own.b_descriptor != first.b_descriptor) {
      fault("the lanes of a warp disagree on a wgmma");
    }
    lanes[lane] = &operands[lane];
    for (unsigned i = 0; i < 4; i++) {
      const unsigned depth = lane % 4 * 2 + 8 * (i / 2), row = first_row() + lane / 4 + 8 * (i % 2);
      memcpy(operands[lane].a + i, own.a ? (const char*)(own.a + i) : element(own.a_descriptor, false, depth, row), 4);
    }
    if (!own.adds) memset(own.c, 0, 16 * own.tiles);
  }
  for (unsigned tile = 0; tile < first.tiles; tile++) {
    for (unsigned lane = 0; lane < 32; lane++) {
      memcpy(operands[lane].c, warp[lane].started[index].wgmma.c + 4 * tile, 16);
      for (unsigned i = 0; i < 4; i++) {
        const unsigned depth = lane % 4 * 2 + i % 2 + 8 * (i / 2);
        memcpy((char*)operands[lane].b + 2 * i, element(first.b_descriptor, first.is_transposed, depth, 8 * tile + lane / 4), 2);
      }
    }
    run_warp_operation(first.mma, lanes, capability);
    for (unsigned lane = 0; lane < 32; lane++) memcpy(warp[lane].started[index].wgmma.c + 4 * tile, operands[lane].c, 16);
  }
}

}  // namespace

void forget_wgmmas() { std::fill_n(threads, place.threads, Thread{}); }

void finish_wgmmas(unsigned pending, int capability) {
  if (capability != 90 || (place.thread | 127) >= place.threads) fault("a wgmma without Hopper's warpgroups");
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
