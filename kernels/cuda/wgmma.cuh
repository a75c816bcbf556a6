// What the kernels with a producer and wgmma consumers share: descriptors, and a ring of stages.
//
// A wgmma has to give the bits of the mmas that it replaces. A node checks that before it uses one.
#pragma once
#include "common.cuh"
#include "ptx_hopper.cuh"

// Describes a swizzled panel that starts at a multiple of 1,024 bytes.
struct Descriptor {
  // The start and the leading offset, in units of 16 bytes.
  u32 low;

  // A transposed operand that is wider than one panel finds the next `apart` x 16 bytes on.
  DEVICE Descriptor(const uint4* panel, u32 apart = 1) : low(apart << 16 | (shared_address(panel) & 0x3ffff) / 16) {}

  // With its start moved by `pieces` x 16 bytes.
  DEVICE u64 at(u32 pieces) const {
    const u64 swizzle_128_bytes = 1ull << 62;
    const u64 eight_lines_apart = (u64)(1024 / 16) << 32;
    return swizzle_128_bytes | eight_lines_apart | (low + pieces);
  }
};

template <typename T, u32 COUNT>
DEVICE void pin(T (&registers)[COUNT]) {
  UNROLL for (u32 i = 0; i < COUNT; i++) pin(registers[i]);
}

// The warp's number, in a form that the compiler knows to be the same for all lanes.
DEVICE u32 uniform_warp() { return __shfl_sync(ALL_LANES, warp(), 0, 32); }

// One arrival, which follows all that the warp's lanes have done.
DEVICE void arrive_as_warp(u64* mbarrier, bool arrives = true) {
  __syncwarp();
  if (lane() == 0 && arrives) mbarrier_arrive(mbarrier);
}

// A thread's place in a ring of COUNT stages. Each has an mbarrier for being full, and one for being empty again.
template <u32 COUNT>
struct Ring {
  u64* mbarriers;
  u32 stage = 0, parity = 0;

  DEVICE u64* full() const { return plus_bytes(mbarriers, 8 * stage); }
  DEVICE u64* empty(u32 of_stage) const { return plus_bytes(mbarriers, 8 * of_stage) + COUNT; }
  DEVICE u64* empty() const { return empty(stage); }

  // A barrier of the whole block has to follow.
  DEVICE void init(u32 arrivals_when_full, u32 arrivals_when_empty) const {
    if (threadIdx.x < 2 * COUNT) {
      mbarrier_init(mbarriers + threadIdx.x, threadIdx.x < COUNT ? arrivals_when_full : arrivals_when_empty);
    }
    fence_async_proxy();  // TMA may use the mbarriers.
  }

  DEVICE void await_full() const { mbarrier_wait(full(), parity); }
  // In the first pass round the ring this returns at once.
  DEVICE void await_empty() const { mbarrier_wait(empty(), parity ^ 1); }

  DEVICE void advance() {
    if (++stage < COUNT) return;
    stage = 0;
    parity ^= 1;
  }
};
