// Inline PTX for sm_90a: mbarriers, TMA and wgmma.
#pragma once
#include "ptx.cuh"

// The host's description of a matrix in global memory, and of the box that one copy takes from it.
struct __align__(64) TensorMap {
  u64 opaque[16];
};

// Makes this thread's earlier writes to shared memory visible to TMA and wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Each phase of the mbarrier ends after one arrival and the bytes that it announced.
DEVICE void mbarrier_init(u64* mbarrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(mbarrier)) : "memory");
}

DEVICE void mbarrier_arrive_expecting(u64* mbarrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)),
               "r"(bytes)
               : "memory");
}

// Waits for the end of the phase whose number has this parity.
DEVICE void mbarrier_wait(u64* mbarrier, u32 parity) {
  asm volatile(
      "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
      " @!ended bra again; }" ::"r"(shared_address(mbarrier)),
      "r"(parity)
      : "memory");
}

// Starts to copy the box at this column and row. What lies outside the matrix arrives as zeros.
DEVICE void tma_copy_box(uint4* to, const TensorMap& map, u32 column, u32 row, u64* mbarrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(mbarrier))
      : "memory");
}

// Starts to copy a multiple of 16 bytes.
DEVICE void tma_copy_bytes(uint4* to, const void* from, u32 bytes, u64* mbarrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(to)),
      "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(shared_address(mbarrier))
      : "memory");
}

// Keeps the compiler from moving a register's other uses across the wgmma fence or wait beside it.
DEVICE void pin(float4& x) { asm volatile("" : "+f"(x.x), "+f"(x.y), "+f"(x.z), "+f"(x.w)::"memory"); }
DEVICE void pin(uint4& x) { asm volatile("" : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)::"memory"); }

// Comes between the writing of registers and a wgmma that uses them.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Makes a group of the wgmmas that this warp has started since the last group.
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all of this warp's groups but the latest PENDING.
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

#define SUMS_1(i) "+f"(c[i].x), "+f"(c[i].y), "+f"(c[i].z), "+f"(c[i].w)
#define SUMS_2(i) SUMS_1(i), SUMS_1(i + 1)
#define SUMS_4(i) SUMS_2(i), SUMS_2(i + 2)
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 8)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
#define PLACES_2 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PLACES_4 PLACES_2 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PLACES_8 PLACES_4 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PLACES_16 PLACES_8 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PLACES_32 PLACES_16 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// The four warps of a warpgroup start c += a b, where b is in shared memory and has COUNT x 8 columns.
// A warp's a and each c[j] are those of an mma. A column of b is contiguous, or if TRANSPOSED, a row.
#define START_WGMMA(type, tiles, columns, inputs)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type              \
               " {" PLACES_##tiles "}, " inputs ";"                                               \
               : SUMS_##tiles(0)                                                                  \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"((int)TRANSPOSED))
#define WGMMA_OF(type)                                                                            \
  if constexpr (COUNT == 2) START_WGMMA(type, 2, 16, "{%8, %9, %10, %11}, %12, 1, 1, 1, %13");          \
  if constexpr (COUNT == 4) START_WGMMA(type, 4, 32, "{%16, %17, %18, %19}, %20, 1, 1, 1, %21");        \
  if constexpr (COUNT == 8) START_WGMMA(type, 8, 64, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37");        \
  if constexpr (COUNT == 16) START_WGMMA(type, 16, 128, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69");     \
  if constexpr (COUNT == 32) START_WGMMA(type, 32, 256, "{%128, %129, %130, %131}, %132, 1, 1, 1, %133");

template <u32 PRECISION, u32 COUNT, bool TRANSPOSED = false>
DEVICE void wgmma(float4* c, const uint4& a, u64 b) {
  static_assert(COUNT >= 2 && COUNT <= 32 && (COUNT & (COUNT - 1)) == 0, "no such wgmma is defined");
  if constexpr (PRECISION == BF16) {
    WGMMA_OF("bf16")
  } else {
    WGMMA_OF("f16")
  }
}
