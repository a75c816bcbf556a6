// The emulated GPU, as the stand-in driver and the emulation's own files see it. One kernel runs at
// a time, and one thread of it, under the driver's lock.
#pragma once
#include <cstddef>
#include <cstdint>
#include <string>

#include "instructions.h"

// ---- threads.cpp

struct Launch {
  const KernelInfo* kernel;
  int device, capability;
  unsigned blocks, threads, shared_bytes;
  // Whether it is a programmatic dependent of the kernel before it.
  bool starts_early;
  unsigned long long arguments[64];
};

// Returns what went wrong, or nothing.
std::string run_kernel(const Launch& launch);

// The running thread.
extern ThreadPlace place;
bool is_on_own_stack(const void* address);
// Lets every other warp run as far as it can. The kernel faults if all do so and none gets anywhere.
void yield_to_other_warps();
void note_progress();
// Ends the running kernel.
[[noreturn]] void fault(const char* what);

// ---- ordering.cpp

// Warps are numbered first, and then the mbarriers of a block, on behalf of their copies.
constexpr unsigned MAX_WARPS = 32, MAX_AGENTS = MAX_WARPS + 48;

// For each agent, the time up to which its accesses come before those of the clock's owner.
struct VectorClock {
  uint64_t times[MAX_AGENTS] = {};

  void merge(const VectorClock& other);
};

// Advances at each synchronisation within a block.
extern uint64_t now;
// That of the running warp.
VectorClock& own_clock();
// All that the running warp's lanes have done comes before what they do next.
void sync_warp();

// ---- warp.cpp

void run_warp_operation(WarpOperation operation, WarpOperands* const* lanes, int capability);

// ---- tma.cpp

void forget_mbarriers();
void require_no_tma_in_flight();

// Where the 128-byte swizzle puts a byte of shared memory.
inline size_t swizzled(size_t offset) { return offset ^ (offset >> 7 & 7) << 4; }

// ---- wgmma.cpp

void forget_wgmmas();
// Computes the running warp's wgmmas, but for those of the latest `pending` groups.
void finish_wgmmas(unsigned pending, int capability);
void require_no_wgmma_in_flight();

// ---- tensor_core.cpp

struct MmaOperands {
  // Of a's columns and b's rows, so many are in use.
  unsigned depth;
  // The exponent of subnormal values in the precision of a and b.
  int subnormal_exponent;
  float a[16][16], b[16][8], c[16][8];
};

// Whether Hopper's sums are aligned with a bit less than on the real GPU.
extern bool misrounds;

// c += a b, rounded as by a GPU of this compute capability.
void multiply_and_add(MmaOperands& mma, int capability);

// ---- memory.cpp

void* allocate_global(int device, size_t bytes);
// Returns the size, or zero if the device has no allocation that starts there.
size_t free_global(int device, void* start);
bool is_global(int device, const void* start, size_t bytes);

void begin_launch(const Launch& launch);
void end_launch();
void begin_block();
void pass_barrier();
// Checks 16 bytes of shared memory that a whole warp reads.
void read_for_warp(const void* row);
// Checks shared memory that a wgmma reads, which ordinary writes reach only through a proxy fence.
void read_for_wgmma(const void* at, size_t bytes);
// Checks a thread's access to an mbarrier.
void access_mbarrier(const void* at, bool initialises);
// Checks global memory that TMA reads.
void read_for_tma(const void* at, size_t bytes);
// Marks shared memory as the target of a TMA copy, and then as written by it.
void begin_tma_write(void* at, size_t bytes);
void end_tma_write(void* at, size_t bytes, unsigned agent);
