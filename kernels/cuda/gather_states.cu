// Sets rows to their slots of a pool of states, or to zeros. One block a row.
#include "step.cuh"

extern "C" __global__ void KERNEL(const Step* __restrict__ step, u32 list, float* out,
                                  u32 width, u32 stride, u16* pool, u32 heads, u32 dim) {
  await_earlier_kernels();
  const u32 state_slot = step->state_slot(list, blockIdx.x);
  const Pages pages(pool, heads, dim);
  for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
    const u32 stored = state_slot == NO_SLOT ? 0 : *pages.state(state_slot, i);
    out[(u64)blockIdx.x * stride + i] = __uint_as_float(stored << 16);
  }
}
