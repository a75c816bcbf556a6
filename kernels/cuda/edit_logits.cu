// Writes the logits of each sample request that has edits or a mask, as shaping.rs changes them. One block a
// sample request.
#include "step.cuh"

#define IS_REPEATED 0x80000000u

extern "C" __global__ void __launch_bounds__(1024)
    KERNEL(const Step* __restrict__ step, const u32* __restrict__ words,
           const float* all, u32 stride, u32 vocab, float* all_shaped,
           u32 shaped_stride) {
  await_earlier_kernels();
  if (blockIdx.x >= step->requests) return;
  const LogitsEdits& logits_edits = step->request(blockIdx.x).logits_edits;
  if (logits_edits.is_empty()) return;
  const float* raw = all + (u64)blockIdx.x * stride;
  float* shaped = all_shaped + (u64)blockIdx.x * shaped_stride;
  auto write = [&](u32 id, float logit) {
    const bool is_masked =
        id / 32 < logits_edits.mask.len && !(words[logits_edits.mask.at + id / 32] >> id % 32 & 1);
    shaped[id] = is_masked ? minus_infinity() : logit;
  };

  for (u32 id = threadIdx.x; id < vocab; id += blockDim.x) write(id, raw[id]);
  ROLLED for (u32 list = 0; list < 2; list++) {
    __syncthreads();  // What this list replaces is written.
    const Words edits = logits_edits.edits[list];
    for (u32 i = 2 * threadIdx.x; i < edits.len; i += 2 * blockDim.x) {
      const u32 key = words[edits.at + i], id = key & ~IS_REPEATED;
      if (id >= vocab) continue;
      float logit = raw[id];
      if (key & IS_REPEATED) {
        logit = logit > 0.0f ? logit / logits_edits.repetition : logit * logits_edits.repetition;
      }
      write(id, logit + __uint_as_float(words[edits.at + i + 1]));
    }
  }
}
