// Inline PTX for sm_90a: mbarriers, TMA and wgmma.
#pragma once
#include "ptx.cuh"

// The host's description of a tensor in global memory, and of the box that one copy takes from it.
struct __align__(64) TensorMap {
  u64 opaque[16];
};

// Makes this thread's earlier writes to shared memory visible to TMA and wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Each phase of the mbarrier ends after so many arrivals and the bytes that they announced.
DEVICE void mbarrier_init(u64* mbarrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(mbarrier)), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_arrive(u64* mbarrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(mbarrier)) : "memory");
}

DEVICE void mbarrier_arrive_expecting(u64* mbarrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)),
               "r"(bytes)
               : "memory");
}

// Waits for the end of the phase whose number has this parity. A new mbarrier is in phase 0.
DEVICE void mbarrier_wait(u64* mbarrier, u32 parity) {
  asm volatile(
      "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
      " @!ended bra again; }" ::"r"(shared_address(mbarrier)),
      "r"(parity)
      : "memory");
}

DEVICE void tma_prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Starts to copy the box at these coordinates, of which the first is the innermost. What lies outside the tensor
// arrives as zeros.
DEVICE void tma_copy_box(uint4* to, const TensorMap& map, u32 first, u32 second, u32 third, u64* mbarrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
      "l"(&map), "r"(first), "r"(second), "r"(third), "r"(shared_address(mbarrier))
      : "memory");
}

// A warpgroup gives up registers, or takes those that another has given up.
template <int REGISTERS>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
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
#define PLACES_4 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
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

// Calls `form` with the type, the tiles and columns of b, and the numbers of the seven operands after the sums.
#define EACH_WGMMA(form, type)                                                        \
  if constexpr (COUNT == 4) form(type, 4, 32, 16, 17, 18, 19, 20, 21, 22);            \
  if constexpr (COUNT == 8) form(type, 8, 64, 32, 33, 34, 35, 36, 37, 38);            \
  if constexpr (COUNT == 16) form(type, 16, 128, 64, 65, 66, 67, 68, 69, 70);         \
  if constexpr (COUNT == 32) form(type, 32, 256, 128, 129, 130, 131, 132, 133, 134);  \
  static_assert(COUNT == 4 || COUNT == 8 || COUNT == 16 || COUNT == 32, "no such wgmma is defined");
#define WGMMA_NAME(type, tiles, columns) \
  "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" PLACES_##tiles "}, "
#define WGMMA_FROM_REGISTERS(type, tiles, columns, a0, a1, a2, a3, of_b, adding, transposed)                        \
  asm volatile(WGMMA_NAME(type, tiles, columns) "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #of_b ", %" #adding \
               ", 1, 1, %" #transposed ";"                                                                          \
               : SUMS_##tiles(0)                                                                                    \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"((int)ADDS), "n"((int)TRANSPOSED))
#define WGMMA_FROM_SHARED(type, tiles, columns, of_a, of_b, adding, ...)                                \
  asm volatile(WGMMA_NAME(type, tiles, columns) "%" #of_a ", %" #of_b ", %" #adding ", 1, 1, 0, 0;" \
               : SUMS_##tiles(0)                                                                        \
               : "l"(a), "l"(b), "n"((int)ADDS))

// The four warps of a warpgroup start c += a b, or without ADDS c = a b. Operand b is in shared memory and has
// COUNT x 8 columns. A column of b is contiguous, or if TRANSPOSED, a row. A warp's a and each c[j] are those of an mma.
template <u32 PRECISION, u32 COUNT, bool TRANSPOSED = false, bool ADDS = true>
DEVICE void wgmma(float4* c, const uint4& a, u64 b) {
  if constexpr (PRECISION == BF16) {
    EACH_WGMMA(WGMMA_FROM_REGISTERS, "bf16")
  } else {
    EACH_WGMMA(WGMMA_FROM_REGISTERS, "f16")
  }
}

// The same with operand a in shared memory, where it has 16 contiguous rows for each warp.
template <u32 PRECISION, u32 COUNT, bool ADDS = true>
DEVICE void wgmma_from_shared(float4* c, u64 a, u64 b) {
  if constexpr (PRECISION == BF16) {
    EACH_WGMMA(WGMMA_FROM_SHARED, "bf16")
  } else {
    EACH_WGMMA(WGMMA_FROM_SHARED, "f16")
  }
}
