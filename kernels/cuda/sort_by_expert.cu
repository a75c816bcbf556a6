// Sorts a step's assignments by expert, and cuts each expert's into tiles of `tile_rows`. One block.
//
// The order within an expert varies from run to run. No bit depends on it, since a row is one column
// of an mma's operand b.
#include "routing.cuh"
#include "step.cuh"

extern "C" __global__ void __launch_bounds__(MAX_EXPERTS, 1)
    KERNEL(const Step* __restrict__ step, u32 takes_sampled, const Assignment* assignments,
           u32 experts, u32 active, u32 tile_rows, Plan* plan, u32* sorted) {
  u32* const counts = (u32*)shared_memory();
  u32* const cursors = counts + MAX_EXPERTS;
  const u32 rows = takes_sampled ? step->requests : step->rows, expert = threadIdx.x;
  await_earlier_kernels();
  counts[expert] = 0;
  __syncthreads();  // The counts are cleared.
  for (u32 i = threadIdx.x; i < rows * active; i += blockDim.x) atomicAdd(&counts[assignments[i].expert], 1u);
  __syncthreads();  // Every assignment is counted.

  if (expert < experts) {
    u32 first = 0, tiles = 0;
    for (u32 earlier = 0; earlier < expert; earlier++) {
      first += counts[earlier];
      tiles += (counts[earlier] + tile_rows - 1) / tile_rows;
    }
    cursors[expert] = first;
    for (u32 done = 0; done < counts[expert]; done += tile_rows) {
      plan->tile(tiles++) = {expert, first + done, min(tile_rows, counts[expert] - done)};
    }
    if (expert == experts - 1) *plan = {rows, tiles};
  }
  __syncthreads();  // Every expert has its place.
  for (u32 i = threadIdx.x; i < rows * active; i += blockDim.x) {
    sorted[atomicAdd(&cursors[assignments[i].expert], 1u)] = i;
  }
}
