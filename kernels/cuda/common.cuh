// Lanes, precisions and reductions.
//
// Each .cu file is one kernel, named KERNEL, on a one-dimensional grid. The host defines every name
// in capitals that a file does not define itself.
#pragma once
#include "ptx.cuh"

#define ALL_LANES 0xffffffffu
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

DEVICE u32 lane() { return threadIdx.x % 32; }
DEVICE u32 warp() { return threadIdx.x / 32; }
DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

// From Hopper on, a kernel starts while the one before it still runs. Until it has called this, it may
// write nothing, and read only what no kernel writes: weights and the step's records. Only those may be
// `const __restrict__`, since the compiler moves such loads across the wait.
//
// It lets the next kernel start first, so that a GEMM loads its weights while the short kernels before it still wait.
DEVICE void await_earlier_kernels() {
  launch_dependents();
  await_prerequisite();
}

// The same for a GEMM, which lets the next kernel start only after the wait. That bounds how many kernels wait at once.
DEVICE void await_earlier_kernels_as_gemm() {
  await_prerequisite();
  launch_dependents();
}

// The compiler folds constant bytes into an instruction's address, which it does not always do for an index.
template <typename T>
DEVICE T* plus_bytes(T* at, u32 bytes) { return (T*)((char*)at + bytes); }

// A panel in shared memory has lines of 128 bytes. This is where 16 of them lie, in TMA's and wgmma's 128-byte
// swizzle. The same piece of eight neighbouring lines, which ldmatrix reads at once, falls in eight groups of banks.
DEVICE u32 swizzled(u32 line, u32 piece) { return line * 8 + (piece ^ line % 8); }

// Rows in one of the precisions BF16, F16 and F32. `stride` is a multiple of 64 values, and the
// values between a row's end and the next row are zero, so whole vectors may be read.
struct Rows {
  void* values;
  u32 stride;
  u32 dtype;

  DEVICE void store(u32 row, u32 column, float x) const {
    const u64 at = (u64)row * stride + column;
    if (dtype == F32) {
      ((float*)values)[at] = x;
    } else {
      ((u16*)values)[at] = (u16)(dtype == BF16 ? pack_bf16(x, x) : pack_f16(x, x));
    }
  }

  // `column` is even.
  DEVICE void store(u32 row, u32 column, float x, float y) const {
    const u64 at = ((u64)row * stride + column) / 2;
    if (dtype == F32) {
      ((float2*)values)[at] = make_float2(x, y);
    } else {
      ((u32*)values)[at] = dtype == BF16 ? pack_bf16(x, y) : pack_f16(x, y);
    }
  }
};

// Combines the values of each LANES neighbouring lanes, in an order that never varies. `combine`
// commutes, so they all get the same bits.
template <int LANES, typename T, typename Combine>
DEVICE T reduce_lanes(T value, Combine combine) {
  UNROLL for (int apart = LANES / 2; apart > 0; apart /= 2) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, apart));
  }
  return value;
}

// The same over a block, through the first 256 bytes of shared memory.
template <typename T, typename Combine>
DEVICE T reduce_block(T value, T neutral, Combine combine) {
  T* of_warps = (T*)shared_memory();
  value = reduce_lanes<32>(value, combine);
  if (lane() == 0) of_warps[warp()] = value;
  __syncthreads();  // Every warp has written.
  value = lane() < blockDim.x / 32 ? of_warps[lane()] : neutral;
  __syncthreads();  // Every warp has read.
  return reduce_lanes<32>(value, combine);
}

struct Sum {
  template <typename T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Least {
  DEVICE u64 operator()(u64 a, u64 b) const { return b < a ? b : a; }
};

// Ignores a NaN, which spreads through the sum that follows.
struct Greatest {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};
