// Takes the place of kernels/cuda/ptx.cuh, and of the compiler's built-ins, on the host.
#pragma once
#include "instructions.h"

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define DEVICE inline
#define DEVICE_NOINLINE inline

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { u32 x, y, z, w; };
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }

struct Index { u32 x; };
#define threadIdx (Index{gpu_place().thread})
#define blockIdx (Index{gpu_place().block})
#define blockDim (Index{gpu_place().threads})
#define gridDim (Index{gpu_place().blocks})

#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define sqrtf __builtin_sqrtf
#define __ffs __builtin_ffs
#define ceil __builtin_ceil
#define __syncthreads gpu_barrier
#define __threadfence gpu_fence

inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline u32 __byte_perm(u32 low, u32 high, u32 selectors) {
  const u64 bytes = (u64)high << 32 | low;
  u32 result = 0;
  for (u32 i = 0; i < 4; i++) result |= (u32)(bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) { return ((u64)high << 32 | low) >> shift % 32; }
inline u32 min(u32 a, u32 b) { return a < b ? a : b; }
inline u32 max(u32 a, u32 b) { return a < b ? b : a; }
inline float4 __ldcg(const float4* at) { return *at; }
inline u32 atomicAdd(u32* at, u32 addend) { return gpu_atomic(at, addend, ~0u); }
inline u32 atomicInc(u32* at, u32 limit) { return gpu_atomic(at, 1, limit); }

// These touch only their own stack, which needs no checks.
#define UNCHECKED __attribute__((no_sanitize("thread", "alignment"))) inline

template <typename T>
UNCHECKED T shuffle_from(u32 lanes, T value, u32 source) {
  WarpOperands operands;
  __builtin_memcpy(operands.a, &value, sizeof(T));
  operands.b[0] = source;
  operands.b[1] = lanes;
  gpu_warp(SHUFFLE, &operands);
  __builtin_memcpy(&value, operands.a, sizeof(T));
  return value;
}

template <typename T>
inline T __shfl_xor_sync(u32 lanes, T value, u32 apart) {
  return shuffle_from(lanes, value, threadIdx.x % 32 ^ apart);
}

template <typename T>
inline T __shfl_sync(u32 lanes, T value, u32 source, u32 width) {
  return shuffle_from(lanes, value, threadIdx.x % 32 / width * width + source % width);
}

inline void __syncwarp() { gpu_warp(SYNC_WARP, nullptr); }

UNCHECKED u32 __reduce_min_sync(u32 lanes, u32 value) {
  for (u32 apart = 1; apart < 32; apart *= 2) value = min(value, __shfl_xor_sync(lanes, value, apart));
  return value;
}

UNCHECKED u32 __ballot_sync(u32 lanes, bool vote) {
  u32 votes = (u32)vote << threadIdx.x % 32;
  for (u32 apart = 1; apart < 32; apart *= 2) votes |= __shfl_xor_sync(lanes, votes, apart);
  return votes;
}

inline uint4* shared_memory() { return (uint4*)gpu_shared_memory(); }
inline u32 shared_address(const void* at) { return (const char*)at - (const char*)gpu_shared_memory(); }
inline u32 here(u32 x) { return x; }
template <typename T>
inline void store_if(T* to, T x, bool stores) {
  if (stores) *to = x;
}
inline void copy_async(uint4* to, const void* from) { gpu_copy_async(to, from, 16, true); }
inline void copy_async_or_zero(uint4* to, const void* from, bool copies) { gpu_copy_async(to, from, 16, copies); }
template <typename T>
inline void copy_word_async(T* to, const T* from, bool copies = true) { gpu_copy_async(to, from, sizeof(T), copies); }
#define prefetch_to_l2 gpu_prefetch
#define commit_copies gpu_commit_copies
template <int PENDING>
inline void await_copies() { gpu_await_copies(PENDING); }

template <WarpOperation OPERATION>
UNCHECKED uint4 emulated_load(const uint4* row) {
  WarpOperands operands;
  operands.row = row;
  gpu_warp(OPERATION, &operands);
  return {operands.a[0], operands.a[1], operands.a[2], operands.a[3]};
}
#define load_matrices emulated_load<LOAD_MATRICES>
#define load_matrices_transposed emulated_load<LOAD_TRANSPOSED>

template <WarpOperation OPERATION>
UNCHECKED void emulated_mma(float4& c, uint4 a, u32 b0, u32 b1) {
  WarpOperands operands = {{a.x, a.y, a.z, a.w}, {b0, b1}, {c.x, c.y, c.z, c.w}, nullptr};
  gpu_warp(OPERATION, &operands);
  c = {operands.c[0], operands.c[1], operands.c[2], operands.c[3]};
}
#define mma_bf16 emulated_mma<MMA_BF16>
#define mma_f16 emulated_mma<MMA_F16>
#define mma_tf32 emulated_mma<MMA_TF32>

inline u32 pack_bf16(float low, float high) {
  return gpu_round_to_bf16(low) | (u32)gpu_round_to_bf16(high) << 16;
}
inline u32 pack_f16(float low, float high) {
  return gpu_round_to_f16(low) | (u32)gpu_round_to_f16(high) << 16;
}
#define widen_f16 gpu_widen_f16
#define fma_bf16x2 gpu_fma_bf16x2
#define approximate_exp2 gpu_approximate_exp2
#define approximate_reciprocal gpu_approximate_reciprocal
inline u32 broadcast_half(u32 pair, bool is_high) { return (is_high ? pair >> 16 : pair & 0xffff) * 0x10001; }
inline u32 and_or(u32 x, u32 mask, u32 bits) { return (x & mask) | bits; }

// A dependent is held to start as early as it could, whenever this is called.
inline void launch_dependents() {}
#define await_prerequisite gpu_await_prerequisite

template <typename T>
UNCHECKED T argument(const u64* slot) {
  T value;
  __builtin_memcpy(&value, slot, sizeof(T));
  return value;
}

// Describes a kernel to the driver: its parameters' sizes, and how to call it.
template <auto KERNEL_FUNCTION, typename... Parameters>
constexpr KernelInfo describe_kernel(void (*)(Parameters...)) {
  auto call = [](const u64* arguments) {
    struct Call {
      Call(Parameters... values) { KERNEL_FUNCTION(values...); }
    };
    // Braces evaluate from left to right. Only the last argument may be longer than its slot.
    Call{argument<Parameters>(arguments++)...};
  };
  return {sizeof...(Parameters), {sizeof(Parameters)...}, call};
}
