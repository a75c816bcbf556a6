// Rounds rows to bfloat16, into their slots of a pool of states. One block a row.
#include "step.cuh"

extern "C" __global__ void KERNEL(const Step* __restrict__ step, u32 list, const float* x,
                                  u32 width, u32 stride, u16* pool, u32 heads, u32 dim) {
  await_earlier_kernels();
  const u32 state_slot = step->state_slot(list, blockIdx.x);
  if (state_slot == NO_SLOT) return;
  const Pages pages(pool, heads, dim);
  for (u32 i = threadIdx.x; i < width; i += blockDim.x) {
    const float value = x[(u64)blockIdx.x * stride + i];
    *pages.state(state_slot, i) = (u16)pack_bf16(value, value);
  }
}
