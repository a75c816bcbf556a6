// What a kernel that was built for the host asks of the emulated GPU.
#pragma once

// What the 32 lanes of a warp do together.
enum WarpOperation { SYNC_WARP, SHUFFLE, LOAD_MATRICES, LOAD_TRANSPOSED, MMA_BF16, MMA_F16, MMA_TF32, WGMMA_WAIT };

// A lane's operands, and afterwards its results.
struct WarpOperands {
  unsigned a[4], b[2];
  float c[4];
  const void* row;
};

// A thread's part of a wgmma. Its registers are used as late as they may be.
struct Wgmma {
  WarpOperation mma;
  float* c;
  // Null if operand a is in shared memory.
  const unsigned* a;
  unsigned long long a_descriptor, b_descriptor;
  unsigned tiles;
  bool is_transposed, adds;
};

struct ThreadPlace {
  unsigned thread, block, threads, blocks;
};

extern "C" {
__attribute__((const)) ThreadPlace gpu_place();
__attribute__((const)) void* gpu_shared_memory();
void gpu_barrier();
void gpu_warp(WarpOperation operation, WarpOperands* operands);
void gpu_copy_async(void* to, const void* from, unsigned bytes, bool copies);
void gpu_prefetch(const void* from, unsigned bytes);
void gpu_commit_copies();
void gpu_await_copies(int pending);
void gpu_fence();
// Adds `addend`, or starts again from zero if the old value, which it returns, is at `limit`.
unsigned gpu_atomic(unsigned* at, unsigned addend, unsigned limit);
void gpu_await_prerequisite();
void gpu_fence_async_proxy();
void gpu_mbarrier_init(void* mbarrier, unsigned arrivals);
void gpu_mbarrier_arrive(void* mbarrier, unsigned bytes);
void gpu_mbarrier_wait(void* mbarrier, unsigned parity);
void gpu_tma_copy_box(void* to, const void* map, unsigned first, unsigned second, unsigned third, void* mbarrier);
void gpu_wgmma_fence();
void gpu_wgmma(const Wgmma* wgmma);
void gpu_wgmma_commit();
void gpu_wgmma_wait(int pending);
unsigned gpu_fma_bf16x2(unsigned a, unsigned b, unsigned c);
float gpu_approximate_exp2(float x);
float gpu_approximate_reciprocal(float x);
unsigned short gpu_round_to_bf16(float x);
unsigned short gpu_round_to_f16(float x);
float gpu_widen_f16(unsigned short bits);
}

// What a module exports beside its kernel.
struct KernelInfo {
  unsigned parameters;
  unsigned short sizes[32];
  void (*call)(const unsigned long long* arguments);
};
