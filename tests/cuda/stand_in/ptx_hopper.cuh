// Takes the place of kernels/cuda/ptx_hopper.cuh on the host.
#pragma once
#include "ptx.cuh"

struct TensorMap {
  u64 opaque[16];
};

#define fence_async_proxy gpu_fence_async_proxy
#define mbarrier_init gpu_mbarrier_init
#define mbarrier_arrive_expecting gpu_mbarrier_arrive
inline void mbarrier_arrive(u64* mbarrier) { gpu_mbarrier_arrive(mbarrier, 0); }
#define mbarrier_wait gpu_mbarrier_wait
inline void tma_prefetch_map(const TensorMap&) {}
inline void tma_copy_box(uint4* to, const TensorMap& map, u32 first, u32 second, u32 third, u64* mbarrier) {
  gpu_tma_copy_box(to, &map, first, second, third, mbarrier);
}

template <int REGISTERS>
inline void shrink_registers() {}
template <int REGISTERS>
inline void grow_registers() {}

inline void pin(float4&) {}
inline void pin(uint4&) {}

#define wgmma_fence gpu_wgmma_fence
#define wgmma_commit gpu_wgmma_commit
template <int PENDING>
inline void wgmma_wait() { gpu_wgmma_wait(PENDING); }

template <u32 PRECISION, u32 COUNT, bool TRANSPOSED = false, bool ADDS = true>
UNCHECKED void wgmma(float4* c, const uint4& a, u64 b) {
  const Wgmma operands = {PRECISION == BF16 ? MMA_BF16 : MMA_F16, &c->x, &a.x, 0, b, COUNT, TRANSPOSED, ADDS};
  gpu_wgmma(&operands);
}

template <u32 PRECISION, u32 COUNT, bool ADDS = true>
UNCHECKED void wgmma_from_shared(float4* c, u64 a, u64 b) {
  const Wgmma operands = {PRECISION == BF16 ? MMA_BF16 : MMA_F16, &c->x, nullptr, a, b, COUNT, false, ADDS};
  gpu_wgmma(&operands);
}
