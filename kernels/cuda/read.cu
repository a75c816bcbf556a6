// Reads memory as fast as it can be read: the yardstick for bandwidth.
#include "common.cuh"

extern "C" __global__ void KERNEL(const uint4* memory, u32 count, u32* sink) {
  await_earlier_kernels();
  u32 mixed = 0;
  const u32 threads = gridDim.x * blockDim.x;
  _Pragma("unroll 8") for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += threads) {
    const uint4 v = memory[i];
    mixed += v.x ^ v.y ^ v.z ^ v.w;
  }
  // The compiler cannot know that this is all but never true, so it keeps the loads.
  if (mixed == 0x9e3779b9u) atomicAdd(sink, 1u);
}
