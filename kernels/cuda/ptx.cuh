// Inline PTX, one instruction to a function. The tests replace this file and ptx_hopper.cuh, and no
// others, to run the kernels on a CPU.
#pragma once

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__
#define DEVICE_NOINLINE __device__ __noinline__

// A block's shared memory, all of which the launch asks for.
DEVICE uint4* shared_memory() {
  extern __shared__ __align__(1024) uint4 block_memory[];
  return block_memory;
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Gives `x` back, but keeps the compiler from moving what is computed from it out of a loop, where
// it would take up registers.
DEVICE u32 here(u32 x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Stores to global memory if `stores`, with no branch that the compiler could move other work into.
#define DEFINE_STORE_IF(T, type, value, ...)                                                         \
  DEVICE void store_if(T* to, T x, bool stores) {                                                    \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p st.global." type " [%0], " value "; }" ::"l"( \
                     __cvta_generic_to_global(to)),                                                  \
                 "r"((u32)stores), __VA_ARGS__                                                       \
                 : "memory");                                                                        \
  }
DEFINE_STORE_IF(u16, "u16", "%2", "h"(x))
DEFINE_STORE_IF(u32, "u32", "%2", "r"(x))
DEFINE_STORE_IF(float, "f32", "%2", "f"(x))
DEFINE_STORE_IF(float2, "v2.f32", "{%2, %3}", "f"(x.x), "f"(x.y))

// Starts to copy 16 bytes from global to shared memory.
DEVICE void copy_async(uint4* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from))
               : "memory");
}

// Starts to copy 16 bytes, or else writes zeros and reads nothing.
DEVICE void copy_async_or_zero(uint4* to, const void* from, bool copies) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(copies ? 16 : 0)
               : "memory");
}

// Starts to copy 4 or 8 bytes, or else writes zeros and reads nothing.
template <typename T>
DEVICE void copy_word_async(T* to, const T* from, bool copies = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "n"(sizeof(T)), "r"(copies ? (u32)sizeof(T) : 0)
               : "memory");
}

// Makes a group of the copies that this thread has started since the last group.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest PENDING. Other threads see the bytes only
// after a barrier.
template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Starts to bring a multiple of 16 bytes into the L2 cache, from Hopper on.
DEVICE void prefetch_to_l2(const void* from, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)), "r"(bytes)
               : "memory");
#endif
}

// Loads four 8 x 8 matrices of 16-bit values. Lane 8m + r names row r of matrix m. Of each matrix,
// lane 4g + t gets columns 2t and 2t + 1 of row g.
DEVICE uint4 load_matrices(const uint4* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

// The same, but lane 4g + t gets rows 2t and 2t + 1 of column g.
DEVICE uint4 load_matrices_transposed(const uint4* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

// c += a b, where a has 16 rows, b has 8 columns, and the sum runs over eight 32-bit words.
// Lane 4g + t holds
//   in a: word t of row g, of row g + 8, then word t + 4 of row g, of row g + 8;
//   in b: words t and t + 4 of column g;
//   in c: columns 2t and 2t + 1 of row g, then of row g + 8.
#define DEFINE_MMA(name, shape, type)                                                 \
  DEVICE void name(float4& c, uint4 a, u32 b0, u32 b1) {                              \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "      \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"    \
                 : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)                         \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));         \
  }
DEFINE_MMA(mma_bf16, "m16n8k16", "bf16")
DEFINE_MMA(mma_f16, "m16n8k16", "f16")
DEFINE_MMA(mma_tf32, "m16n8k8", "tf32")

// Rounds two values to nearest, ties to even. The instruction's first source is the high half.
DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 pack_f16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float widen_f16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// a b + c for both halves, each rounded once to bfloat16.
DEVICE u32 fma_bf16x2(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// Both halves set to the low one, or to the high one. The compiler folds this into the instruction that follows.
DEVICE u32 broadcast_half(u32 pair, bool is_high) {
  u32 both;
  if (is_high) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(both) : "r"(pair));
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(both) : "r"(pair));
  }
  return both;
}

// x & mask | bits in one instruction. With two constants the compiler would take two.
DEVICE u32 and_or(u32 x, u32 mask, u32 bits) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(x), "r"(mask), "r"(bits));
  return result;
}

// 2^x and 1 / x from the special function unit, to about 22 bits. Subnormal values count as zero.
DEVICE float approximate_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float approximate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Programmatic dependent launch: the next kernel of the stream may start once every block of this
// one has called this or has ended.
DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits until the kernel before this one has ended, and its writes are visible.
DEVICE void await_prerequisite() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
