// Merges the splits of the rows whose keys several blocks shared out. One thread for each pair of
// a row's output values.
#include "attention.cuh"

// The bounds free enough registers for the loads of eight splits to be in flight together.
extern "C" __global__ void __launch_bounds__(128, 1)
    KERNEL(const Step* __restrict__ step, const float2* partials, u32 query_heads,
           u32 dim, u32 window, u32 is_bidirectional, const float* __restrict__ sinks, void* out, u32 stride,
           u32 dtype) {
  await_earlier_kernels();
  const u32 pairs = query_heads * dim / 2, row_blocks = (pairs + blockDim.x - 1) / blockDim.x;
  const u32 row = blockIdx.x / row_blocks, pair = blockIdx.x % row_blocks * blockDim.x + threadIdx.x;
  if (row >= step->rows || pair >= pairs) return;
  const u32 first = step->row(row).first_partial, splits = step->row(row).last_seen(is_bidirectional) / SPLIT_KEYS + 1;
  if (first == NO_PARTIALS) return;

  Merged merged;
  merged.start(sinks, pair / (dim / 2));
  float even = 0.0f, odd = 0.0f;
  const u32 first_split = first_seen(step->row(row).window_position, window) / SPLIT_KEYS;
  _Pragma("unroll 8") for (u32 split = first_split; split < splits; split++) {
    const float2* from = partials + partial_at(first + split, pair / (dim / 2), query_heads, dim);
    const float2 weights = from[0], values = from[1 + pair % (dim / 2)];
    const Blend blend = merged.take(weights.x, weights.y);
    even = blend(even, values.x);
    odd = blend(odd, values.y);
  }
  const float share = approximate_reciprocal(merged.total);
  Rows{out, stride, dtype}.store(row, 2 * pair, even * share, odd * share);
}
